//! What a collector is known by, and whom it knows: made in its directory at its first start.

use std::collections::HashSet;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use casemate_record::SigningKey;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sha2::{Digest, Sha256};

pub(crate) const TOKENS: &str = "tokens";
pub(crate) const CERTIFICATE: &str = "tls.pem";
const TLS_KEY: &str = "tls.key";
const SHORTEST_TOKEN: usize = 16;

pub(crate) fn cosigning_key(directory: &Path) -> Result<SigningKey> {
    let made = || Ok(SigningKey::generate_cosigner()?.expose() + "\n");
    let key = read_or_make(directory, "cosigning.key", made)?.parse::<SigningKey>().ok();
    key.filter(|key| key.public().is_cosigner()).context("cosigning.key is not a collector's key")
}

/// Who a token is, as a copy remembers it. Comparing these shows nothing of a token.
pub(crate) fn owner(token: &[u8]) -> String {
    hex::encode(Sha256::digest(token))
}

pub(crate) fn owners(directory: &Path) -> Result<HashSet<String>> {
    let text = read_or_make(directory, TOKENS, || {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(std::io::Error::other)?;
        Ok(hex::encode(random) + "\n")
    })?;
    let mut owners = HashSet::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            ensure!(
                line.len() >= SHORTEST_TOKEN && line.bytes().all(|byte| byte.is_ascii_graphic()),
                "{TOKENS}:{number}: a token is {SHORTEST_TOKEN} or more ASCII characters, with no space"
            );
            owners.insert(owner(line.as_bytes()));
        }
    }
    ensure!(!owners.is_empty(), "{TOKENS} holds no token: add one, or remove the file");
    Ok(owners)
}

/// With the directory's certificate, or else a new one that signs itself for `names`.
pub(crate) fn tls(directory: &Path, names: &[String]) -> Result<Arc<ServerConfig>> {
    let key = read_or_make(directory, TLS_KEY, || Ok(rcgen::KeyPair::generate()?.serialize_pem()))?;
    let chain = read_or_make(directory, CERTIFICATE, || {
        let request = rcgen::CertificateParams::new(names)?;
        Ok(request.self_signed(&rcgen::KeyPair::from_pem(&key)?)?.pem())
    })?;
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>();
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().context("tls.key is not PEM")?;
    let config = ServerConfig::builder_with_provider(casemate_uploader::provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain.context("tls.pem is not PEM")?, key);
    Ok(config.context("cannot use tls.pem with tls.key")?.into())
}

/// What is made can be read only by its owner.
fn read_or_make(
    directory: &Path,
    name: &str,
    make: impl FnOnce() -> Result<String>,
) -> Result<String> {
    let path = directory.join(name);
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let text = make().with_context(|| format!("cannot make {name}"))?;
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            Ok(file.persist_noclobber(&path).map(|_| text)?)
        }
        text => text.with_context(|| format!("cannot read {name}")),
    }
}
