//! Makes the CA under which a run's broker terminates TLS.
//!
//! A program in a template has read its run's CA already, and must trust each clone without that
//! CA's key. So the run certifies the user's template key, which no jail or template holds, and that
//! key certifies a new one for each clone.

use std::time::{Duration, UNIX_EPOCH};

use casemate_protocol::broker::{Secret, Signer};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer};
use rcgen::{KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::home::Home;

const KEY: &str = "templates.key";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// It bounds the life of a template.
const VALIDITY: Duration = Duration::from_secs(20 * 365 * DAY.as_secs());

/// Each CA's name, and how many more may lie beneath it.
const RUN: (&str, u8) = ("Casemate sandbox CA", 2);
const TEMPLATE: (&str, u8) = ("Casemate template CA", 1);
const CLONE: (&str, u8) = ("Casemate clone CA", 0);

/// What a template keeps. None of it is secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Delegation {
    /// What the guest trusts.
    root: String,
    /// The root's certificate for the template key.
    certificate: String,
    /// That key's public half, in hexadecimal.
    public_key: String,
}

/// The CA of a run that is no clone.
pub fn new_signer() -> Result<Signer> {
    let key = new_key()?;
    let root = params(RUN)?.self_signed(&key)?.pem();
    Ok(Signer {
        name: RUN.0.into(),
        key: Secret::new(key.serialize_pem()),
        root,
        chain: Vec::new(),
    })
}

impl Delegation {
    /// From a signer that [`new_signer`] made.
    pub(crate) fn new(home: &Home, signer: &Signer) -> Result<Self> {
        let issuer = Issuer::new(params(RUN)?, KeyPair::from_pem(signer.key.expose())?);
        let key = template_key(home)?;
        let certificate = params(TEMPLATE)?.signed_by(&key, &issuer)?.pem();
        Ok(Self {
            root: signer.root.clone(),
            certificate,
            public_key: hex::encode(key.der_bytes()),
        })
    }

    /// The CA of one more clone.
    pub(crate) fn signer(&self, home: &Home) -> Result<Signer> {
        let issuing = template_key(home)?;
        let key = new_key()?;
        if hex::encode(issuing.der_bytes()) != self.public_key {
            return Err(Error::Invalid(format!(
                "the template was made with another {KEY} than the one in {}: make it again",
                home.state.display()
            )));
        }
        let own = params(CLONE)?.signed_by(&key, &Issuer::new(params(TEMPLATE)?, issuing))?.pem();
        Ok(Signer {
            name: CLONE.0.into(),
            key: Secret::new(key.serialize_pem()),
            root: self.root.clone(),
            chain: vec![own, self.certificate.clone()],
        })
    }
}

/// Every start makes one, and rcgen's default curve takes many times as long.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

fn template_key(home: &Home) -> Result<KeyPair> {
    home.key(KEY, KeyPair::from_pem, || Ok(new_key()?.serialize_pem()))
}

/// With all that RFC 5280 asks of a CA, which OpenSSL's strict mode insists on.
fn params((name, beneath): (&str, u8)) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(beneath));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.use_authority_key_identifier_extension = name != RUN.0;
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().unwrap_or_default();
    params.not_before = now - DAY;
    params.not_after = now + VALIDITY;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    fn openssl_strictly_verifies_a_clones_new_key_by_its_sources_root_and_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::new(directory.path().into(), "".into(), |_| ());
        let source = new_signer().unwrap();
        let delegation = Delegation::new(&home, &source).unwrap();
        let [first, second] = [(); 2].map(|()| delegation.signer(&home).unwrap());
        assert!(first.key != second.key && first.key != source.key);
        let verifies = |root: &str| {
            for (name, text) in
                [("root", root), ("own", &first.chain[0]), ("link", &first.chain[1])]
            {
                fs::write(directory.path().join(name), text).unwrap();
            }
            let args = "verify -x509_strict -CAfile root -untrusted link own".split(' ');
            Command::new("openssl")
                .args(args)
                .current_dir(&directory)
                .output()
                .unwrap()
                .status
                .success()
        };
        assert!(verifies(&source.root) && !verifies(&new_signer().unwrap().root));
        fs::remove_file(directory.path().join(KEY)).unwrap();
        assert!(delegation.signer(&home).err().unwrap().to_string().contains(KEY));
    }

    /// The key was made for this test, and guards nothing.
    #[test]
    fn a_stored_template_key_is_still_read() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(KEY), include_str!("../fixtures/templates-v1.key"))
            .unwrap();
        let home = Home::new(directory.path().into(), "".into(), |_| ());
        let delegation = Delegation::new(&home, &new_signer().unwrap()).unwrap();
        assert!(delegation.public_key.starts_with("04d76ce76dfa22c55ab901c6da1a9d93"));
        delegation.signer(&home).unwrap();
    }
}
