//! The run's CA. The supervisor makes its key, which is never stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use casemate_policy::Host;
use casemate_protocol::broker::Signer;
use rcgen::{CertificateParams, DistinguishedName, DnType, IsCa, Issuer};
use rcgen::{ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::mutex::lock;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Longer than the longest run, and within the 398 days that some verifiers allow.
const VALIDITY: Duration = Duration::from_secs(390 * DAY.as_secs());
/// The most certificates that are kept for use again.
const CACHE_LIMIT: usize = 256;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its certificate.
    pub pem: String,
    /// What follows each certificate that it issues.
    chain: Vec<CertificateDer<'static>>,
    issued: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new(Signer { name, key, root, chain }: Signer) -> Result<Self> {
        let issuer = Issuer::new(params(Vec::new(), &name)?, KeyPair::from_pem(key.expose())?);
        let chain = chain.iter().map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()));
        let chain = chain.collect::<Result<_, _>>()?;
        Ok(Self { issuer, pem: root, chain, issued: Mutex::default() })
    }

    /// How to be `host` to the guest. The certificate has all that RFC 5280 asks for, which
    /// OpenSSL's strict mode, and so Python 3.13, insists on.
    pub fn server_config(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let name = host.to_string();
        let mut issued = lock(&self.issued);
        if let Some(config) = issued.get(&name) {
            return Ok(config.clone());
        }
        // A common name has at most 64 characters.
        let mut params =
            params(vec![name.clone()], if name.len() > 64 { "Casemate" } else { &name })?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The serial number comes from the key, so each certificate needs its own.
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let chain = [&[params.signed_by(&key, &self.issuer)?.into()], &self.chain[..]].concat();
        let mut config = ServerConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.alpn_protocols = super::PROTOCOLS.map(Vec::from).into();
        if issued.len() == CACHE_LIMIT {
            issued.clear();
        }
        Ok(issued.entry(name).or_insert(config.into()).clone())
    }
}

fn params(names: Vec<String>, common_name: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::now().duration_since(UNIX_EPOCH)?;
    (params.not_before, params.not_after) = (now - DAY, now + VALIDITY);
    Ok(params)
}
