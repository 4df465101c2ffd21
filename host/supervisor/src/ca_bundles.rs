//! Reads files of CA certificates.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::string::FromUtf8Error;

use anyhow::{Context, Result};

/// Where distributions keep the CAs that they trust.
pub(crate) const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The largest file of CAs.
const BUNDLE_LIMIT: u64 = 4 << 20;

pub(crate) fn read_cas(path: PathBuf) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(BUNDLE_LIMIT).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the CAs in {}", path.display()))?;
    // The lossy conversion alone is slow enough to show in a start.
    let fix = |error: FromUtf8Error| String::from_utf8_lossy(error.as_bytes()).into();
    let text = String::from_utf8(bytes).unwrap_or_else(fix);
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}
