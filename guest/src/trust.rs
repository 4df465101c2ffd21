//! Has a container's programs trust the run's CA, wherever each of them looks.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// The run's CA alone.
const OWN: &str = "/etc/casemate/ca.pem";
/// Debian's and Alpine's, which Go reads everywhere. It is made if it is missing.
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
/// Where the tools that rebuild a bundle look, so that it survives installing a package.
const ANCHORS: [&str; 2] = ["/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"];
const KEY_STORE: &str = "/etc/casemate/cacerts";
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

/// The folders that [`install`] makes and writes in. The last is used only if it is there.
pub const FOLDERS: [&str; 4] = ["/etc/casemate", "/etc/ssl/certs", ANCHORS[0], "/etc/pki/ca-trust"];

/// For programs that bring a bundle of their own.
const VARIABLES: [(&str, &str); 10] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("CARGO_HTTP_CAINFO", BUNDLE),
    ("AWS_CA_BUNDLE", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", OWN),
    ("DENO_CERT", OWN),
];

/// In the container that this thread is in.
pub fn install(authority: &str) -> io::Result<()> {
    let put = |path: &Path, bytes: &[u8]| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let _ = fs::remove_file(path);
        fs::write(path, bytes)
    };
    put(OWN.as_ref(), authority.as_bytes())?;
    let others = OTHER_BUNDLES.iter().map(Path::new).filter(|path| path.is_file());
    let first = Some(Path::new(BUNDLE)).filter(|path| path.is_file()).or(others.clone().next());
    let bundle = first.map(fs::read).transpose()?.unwrap_or_default();
    let bundle = format!("{}\n{authority}", String::from_utf8_lossy(&bundle));
    others.clone().try_for_each(|path| append(path, authority))?;
    put(BUNDLE.as_ref(), bundle.as_bytes())?;
    put(KEY_STORE.as_ref(), &key_store(&bundle))?;
    // Only those tools need these.
    for folder in
        ANCHORS.iter().filter(|folder| **folder == ANCHORS[0] || Path::new(folder).is_dir())
    {
        let _ = put(&Path::new(folder).join("casemate.crt"), authority.as_bytes());
    }
    Ok(())
}

/// What to add to an environment. A bundle that it names itself is kept, and gets the CA.
pub fn variables(env: &[(OsString, OsString)]) -> Vec<(&'static str, OsString)> {
    let given = |name: &str| env.iter().rfind(|own| own.0 == name).map(|own| &own.1);
    let mut added = Vec::new();
    for (name, default) in VARIABLES {
        match given(name).map(Path::new) {
            Some(path) if path.is_file() => {
                drop(fs::read_to_string(OWN).and_then(|own| append(path, &own)))
            }
            Some(_) => {}
            None => added.push((name, default.into())),
        }
    }
    // Of two options the later wins, so the user's own still do.
    let mut java = OsString::from(format!("-Djavax.net.ssl.trustStore={KEY_STORE}"));
    java.extend(given(JAVA_OPTIONS).into_iter().flat_map(|own| [" ".as_ref(), own.as_os_str()]));
    added.push((JAVA_OPTIONS, java));
    added
}

fn append(bundle: &Path, authority: &str) -> io::Result<()> {
    if String::from_utf8_lossy(&fs::read(bundle)?).contains(authority) {
        return Ok(());
    }
    write!(File::options().append(true).open(bundle)?, "\n{authority}")
}

/// Java's JKS format, version 2. Its closing checksum is read only with a password, and none is given.
fn key_store(bundle: &str) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let decode = |block: &str| {
        let (text, _) = block.split_once("-----END")?;
        BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>()).ok()
    };
    let certificates: Vec<_> =
        bundle.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(decode).collect();
    let length = |count: usize, width: usize| (count as u64).to_be_bytes()[8 - width..].to_vec();
    let text = |text: &str| [length(text.len(), 2), text.into()].concat();
    let mut store =
        [&[0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2], &length(certificates.len(), 4)[..]].concat();
    for (index, certificate) in certificates.into_iter().enumerate() {
        // Its kind, name, date, type and bytes.
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend([text(&index.to_string()), vec![0; 8], text("X.509")].concat());
        store.extend([length(certificate.len(), 4), certificate].concat());
    }
    store.extend([0; 20]);
    store
}
