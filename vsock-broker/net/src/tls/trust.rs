//! Which servers' certificates are believed. There is no way to believe them all.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use casemate_protocol::broker::ROOTS;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::mutex::lock;

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Default)]
pub struct Trust {
    /// By the name of their file.
    private: Mutex<BTreeMap<String, Certificates>>,
    /// By those names. Each is made at first use, since reading the host's CAs is slow.
    configs: Mutex<HashMap<Vec<String>, ClientConfig>>,
}

impl Trust {
    /// Takes all of these files, or none. Each is trusted only where a rule names it.
    pub fn add(&self, files: BTreeMap<String, String>) -> Result<()> {
        let read = |(name, text): (String, String)| {
            let certificates = certificates(text.as_bytes());
            let (usable, _) =
                RootCertStore::empty().add_parsable_certificates(certificates.clone());
            ensure!(usable > 0, "the policy's ca {name:?} holds no certificate in PEM form");
            Ok((name, certificates))
        };
        let files: Vec<_> = files.into_iter().map(read).collect::<Result<_>>()?;
        lock(&self.private).extend(files);
        Ok(())
    }

    /// Trusts the host's CAs and those in these files.
    pub fn config(&self, files: &[&str]) -> Result<ClientConfig> {
        let key = files.iter().map(|file| file.to_string()).collect();
        let mut configs = lock(&self.configs);
        if let Some(config) = configs.get(&key) {
            return Ok(config.clone());
        }
        let known = lock(&self.private);
        let private: Certificates =
            files.iter().flat_map(|file| known.get(*file)).flatten().cloned().collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&fs::read(ROOTS).unwrap_or_default()));
        roots.add_parsable_certificates(private.clone());
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), super::provider()).build();
        let usual = usual.ok().context("the host trusts no CA: install ca-certificates")?;
        let config = ClientConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { usual, private }))
            .with_no_client_auth();
        Ok(configs.entry(key).or_insert(config).clone())
    }
}

fn certificates(pem: &[u8]) -> Certificates {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

/// The usual checks, with one exception that OpenSSL makes too. A server may present the very
/// certificate that the policy trusts, though it is marked as a CA, as `openssl req -x509` does.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    private: Certificates,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(own, chain, name, ocsp, now) {
            // Its dates are checked before this is.
            Err(Error::InvalidCertificate(CertificateError::Other(error)))
                if format!("{error:?}").contains("CaUsedAsEndEntity")
                    && self.private.contains(own) =>
            {
                rustls::client::verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
