//! Policy files on the host: reading one, where its paths lead, and holding it under a ceiling.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{self, Path, PathBuf};

use bstr::ByteSlice;
use casemate_policy::share::{Access, Share};
use casemate_policy::{FILE_LIMIT, Policy};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

/// Where distributions keep the CAs that they trust.
pub const CA_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The largest file of CAs.
const BUNDLE_LIMIT: u64 = 4 << 20;

/// A policy file that has been read, and not yet parsed.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyFile {
    /// As the user gave it.
    pub name: String,
    /// Absolute. One that came through a pipe has none.
    pub path: Option<OsString>,
    directory: OsString,
    text: Vec<u8>,
}

impl PolicyFile {
    /// Reads a byte more than a policy may have, at most.
    pub fn read(path: &Path) -> Result<Self> {
        let mut text = Vec::new();
        File::open(path)
            .and_then(|file| file.take(FILE_LIMIT as u64 + 1).read_to_end(&mut text))
            .context(format!("cannot read the policy {}", path.display()))?;
        let name = path.to_string_lossy().into();
        let path = path.is_file().then(|| path::absolute(path)).transpose()?;
        let here = || std::env::current_dir().unwrap_or_else(|_| "/".into());
        let directory = path.as_deref().and_then(Path::parent).map_or_else(here, Into::into);
        Ok(Self { name, path: path.map(Into::into), directory: directory.into(), text })
    }

    /// Its relative paths start in the file's directory.
    pub fn parse(&self) -> Result<Policy> {
        let mut policy = Policy::parse(&self.name, &self.text)?;
        policy.directory = self.directory.clone().into();
        Ok(policy)
    }
}

/// Reads a policy file.
pub fn read_policy(path: &Path) -> Result<Policy> {
    PolicyFile::read(path)?.parse()
}

/// Reads a file of CA certificates.
pub fn read_cas(path: PathBuf) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(BUNDLE_LIMIT).read_to_end(&mut bytes));
    read.context(format!("cannot read the CAs in {}", path.display()))?;
    Ok(bytes.to_str_lossy().trim_start_matches('\u{feff}').into())
}

/// A path in a policy. `~/` is the user's home.
pub fn beneath(directory: &Path, path: &str) -> PathBuf {
    let home = path.strip_prefix("~/").zip(std::env::home_dir());
    home.map_or_else(|| directory.join(path), |(rest, home)| home.join(rest))
}

/// Where a path in a policy leads on this host, with every link followed.
pub fn locate(directory: &Path, path: &str) -> PathBuf {
    let path = beneath(directory, path);
    resolve_outside(&path, &[]).unwrap_or(path)
}

/// Proves that `policy` lies within `ceiling`, which then bounds what is added or set later too.
pub fn bound_by(policy: &mut Policy, ceiling: Policy) -> Result<()> {
    let roots = writable_roots(&ceiling);
    for share in &policy.shares {
        let path = beneath(&policy.directory, &share.host.to_string_lossy());
        check_links(&path, &roots).context(&share.source)?;
    }
    casemate_policy_analysis::bound_by(policy, ceiling, &locate)
        .map_err(|error| Error::Other(error.into()))
}

/// What a policy lets a guest write to, as far as that exists.
pub fn writable_roots(policy: &Policy) -> Vec<PathBuf> {
    let writable = policy.shares.iter().filter(|own| own.access == Access::ReadWrite);
    let paths = writable.map(|own| beneath(&policy.directory, &own.host.to_string_lossy()));
    paths.flat_map(fs::canonicalize).collect()
}

/// Where an absolute path leads. It may take no link beneath `roots`, where a guest could write.
pub fn check_links(path: &Path, roots: &[PathBuf]) -> Result<PathBuf> {
    resolve_outside(path, roots).ok_or_else(|| {
        let why = "it goes through a link that the guest could have made";
        Error::Untrusted(format!("cannot share {}: {why}", path.display()))
    })
}

/// The same, or `None`.
pub fn resolve_outside(path: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    resolve(path, roots, &mut 0)
}

fn resolve(path: &Path, roots: &[PathBuf], links: &mut u32) -> Option<PathBuf> {
    const LINK_LIMIT: u32 = 40;
    let mut resolved = PathBuf::new();
    for name in path {
        let next = resolved.join(name);
        resolved = match fs::read_link(&next) {
            Ok(_) if *links >= LINK_LIMIT || roots.iter().any(|root| next.starts_with(root)) => {
                return None;
            }
            Ok(target) => {
                *links += 1;
                resolve(&resolved.join(target), roots, links)?
            }
            Err(_) if name == ".." => resolved.parent().unwrap_or(&resolved).into(),
            Err(_) => next,
        };
    }
    Some(resolved)
}

/// Reads `HOST:GUEST[:OPTION,...]`. `origin` is what the user typed before it.
pub fn parse_share(origin: &str, text: &str) -> Result<Share> {
    let source = format!("{origin} {text}");
    let share = Share::from_flag(text, source.clone()).context(&source)?;
    // A shell leaves the tilde of `--share=~/x` as it is.
    let at_home = share.host.strip_prefix("~").ok().zip(std::env::home_dir());
    let host = at_home
        .map_or_else(|| std::path::absolute(&share.host), |(rest, home)| Ok(home.join(rest)))?;
    if host.to_str().is_none() {
        return Err(Error::Invalid(format!("{source}: {} is not UTF-8", host.display())));
    }
    Ok(Share { host, ..share })
}
