//! Has a container's programs trust the run's CA, wherever each of them looks.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use casemate_protocol::control::Command;

/// The run's CA alone.
const CA_FILE: &str = "/etc/casemate/ca.pem";
/// Debian's and Alpine's, which Go reads everywhere. It is made if it is missing.
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
/// Where the tools that rebuild a bundle look, so that it survives installing a package.
const ANCHORS: [&str; 2] = ["/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"];
const KEY_STORE: &str = "/etc/casemate/cacerts";
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";
/// Where the copy of a bundle goes. The second is for a root that is read-only.
const COPIES: [&str; 2] = ["/etc/casemate", "/dev/shm"];

/// The run's CA, which a share could cover in [`CA_FILE`].
static CA_PEM: OnceLock<String> = OnceLock::new();

/// The directories that [`install`] makes and writes in. The last is used only if it is there.
pub const DIRECTORIES: [&str; 4] =
    ["/etc/casemate", "/etc/ssl/certs", ANCHORS[0], "/etc/pki/ca-trust"];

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
    ("NODE_EXTRA_CA_CERTS", CA_FILE),
    ("DENO_CERT", CA_FILE),
];

/// In the container that this thread is in.
pub fn install(ca_pem: &str) -> io::Result<()> {
    CA_PEM.get_or_init(|| ca_pem.into());
    put(CA_FILE.as_ref(), ca_pem.as_bytes())?;
    let others = OTHER_BUNDLES.iter().map(Path::new).filter(|path| path.is_file());
    let first = Some(Path::new(BUNDLE)).filter(|path| path.is_file()).or(others.clone().next());
    let bundle = first.map(fs::read).transpose()?.unwrap_or_default();
    let bundle = format!("{}\n{ca_pem}", String::from_utf8_lossy(&bundle));
    put(BUNDLE.as_ref(), bundle.as_bytes())?;
    for path in others {
        // No variable leads a program away from these, so a copy has to cover them.
        extend(path)?.map(|copy| rustix::mount::mount_bind(copy, path)).transpose()?;
    }
    put(KEY_STORE.as_ref(), &key_store(&bundle))?;
    // Only those tools need these.
    let [usual, rare] = ANCHORS.map(Path::new);
    for directory in [usual].into_iter().chain(rare.is_dir().then_some(rare)) {
        let _ = put(&directory.join("casemate.crt"), ca_pem.as_bytes());
    }
    Ok(())
}

/// What to add to a command's environment. A bundle that it names itself is kept, and gets the CA.
pub fn variables(Command { env, workdir, .. }: &Command) -> Vec<(&'static str, OsString)> {
    let given = |name: &str| env.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
    let mut added = Vec::new();
    for (name, default) in VARIABLES {
        let bundle = Path::new(workdir).join(given(name).map_or(default.as_ref(), Path::new));
        // A share may have been mounted over the default.
        let may_lack = bundle.is_file() && (given(name).is_some() || is_on_share(&bundle));
        let copy = may_lack.then(|| extend(&bundle).ok()).flatten().flatten();
        let value = copy.or_else(|| given(name).is_none().then_some(bundle));
        added.extend(value.map(|value| (name, value.into())));
    }
    // Of two options the later wins, so the user's own still do.
    let mut java = OsString::from(format!("-Djavax.net.ssl.trustStore={KEY_STORE}"));
    java.extend(
        given(JAVA_OPTIONS).into_iter().flat_map(|options| [" ".as_ref(), options.as_os_str()]),
    );
    added.push((JAVA_OPTIONS, java));
    added
}

/// Adds the CA to a bundle. If that is the host's or is read-only, it gives the path of a copy that has it.
fn extend(bundle: &Path) -> io::Result<Option<PathBuf>> {
    let ca_pem = CA_PEM.get().ok_or(io::ErrorKind::NotFound)?;
    let old = fs::read(bundle)?;
    if String::from_utf8_lossy(&old).contains(ca_pem) {
        return Ok(None);
    }
    let append = || write!(File::options().append(true).open(bundle)?, "\n{ca_pem}");
    if !is_on_share(bundle) && append().is_ok() {
        return Ok(None);
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&old);
    let name = format!("casemate-{:016x}.pem", hasher.finish());
    let bytes = [&old[..], b"\n", ca_pem.as_bytes()].concat();
    let mut copies = COPIES.iter().map(|directory| Path::new(directory).join(&name));
    // One that is there already may be in use.
    let copy = copies.find(|copy| copy.is_file() || put(copy, &bytes).is_ok());
    copy.map(Some).ok_or(io::ErrorKind::ReadOnlyFilesystem.into())
}

/// Replaces a file, unless that would change a directory of the host's.
fn put(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    if directory.ancestors().find(|path| path.exists()).is_some_and(is_on_share) {
        return Err(io::Error::other(format!("{} is the host's", directory.display())));
    }
    fs::create_dir_all(directory)?;
    let _ = fs::remove_file(path);
    fs::write(path, bytes)
}

fn is_on_share(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type == libc::FUSE_SUPER_MAGIC)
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
