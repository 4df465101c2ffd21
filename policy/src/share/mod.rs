//! Shares: which of the host's files a guest is given, and on what terms.

mod glob;
mod guard;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use glob::Glob;
pub(crate) use glob::{Part, Token};
pub use guard::{Fence, Guard, Place, Refusal};

/// The most shares in one sandbox.
pub const SHARE_LIMIT: usize = 64;
/// The most patterns in one share.
pub(crate) const PATTERN_LIMIT: usize = 1000;

/// One folder or file of the host, and its place in the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// The file and line, or the flag, that it came from.
    pub source: String,
    /// Its path on the host.
    pub host: PathBuf,
    /// Its path in the guest: absolute, with no dots or doubled slashes.
    pub guest: String,
    /// Whether the guest may change it.
    pub access: Access,
    /// What the guest may not see.
    pub hide: Vec<Glob>,
    /// What the guest may not change.
    pub read_only: Vec<Glob>,
    /// Whether what the host's git would run is kept from change.
    pub protect_git: bool,
    /// How much the guest may use.
    pub limits: Quota,
}

/// Whether the guest may change a share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    /// It may not.
    #[default]
    ReadOnly,
    /// It may.
    ReadWrite,
}

/// How much of one share a guest may use.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Quota {
    /// Bytes written or reserved, in all.
    pub bytes_written: u64,
    /// Files, folders and links that it has made, less those that it has removed.
    pub files: u32,
    /// Files and folders that are open at once.
    pub open_handles: u32,
}

impl Quota {
    /// The most that `open_handles` can be. Each takes one of the server's descriptors.
    pub(crate) const MOST_HANDLES: u32 = 16000;
}

impl Default for Quota {
    fn default() -> Self {
        Self { bytes_written: 1 << 40, files: 500_000, open_handles: Self::MOST_HANDLES }
    }
}

impl Share {
    /// What `HOST:GUEST[:ro]` means. A relative `HOST` stays so.
    pub fn from_flag(flag: &str, source: String) -> Result<Self, String> {
        let (paths, access) = match flag.rsplit_once(':') {
            Some((paths, "ro")) => (paths, Access::ReadOnly),
            Some((paths, "rw")) => (paths, Access::ReadWrite),
            _ => (flag, Access::ReadWrite),
        };
        // Only the guest's path is sure to start with a slash, so the host's may hold a colon.
        let at = paths.rfind(":/").filter(|at| *at > 0 && !paths[at + 1..].contains(':'));
        let at = at.ok_or("give HOST:GUEST or HOST:GUEST:ro, such as ./repo:/work")?;
        Ok(Self {
            source,
            host: paths[..at].into(),
            guest: guest_path(&paths[at + 1..]).map_err(|why| format!("its guest path {why}"))?,
            access,
            hide: Vec::new(),
            read_only: Vec::new(),
            protect_git: true,
            limits: Quota::default(),
        })
    }

    /// Whether both are the same share. In a pod, several can have one path in the guest.
    pub fn is(&self, other: &Self) -> bool {
        (&self.guest, &self.source) == (&other.guest, &other.source)
    }

    /// Whether a policy file gave it, and not a flag or an orchestrator.
    pub(crate) fn is_from_file(&self) -> bool {
        let line = self.source.rsplit_once(':').filter(|_| !self.source.starts_with('-'));
        line.is_some_and(|(_, line)| line.parse::<usize>().is_ok())
    }

    /// Why it cannot join `others`, if it cannot.
    pub fn clash<'a>(&self, others: impl ExactSizeIterator<Item = &'a Self>) -> Option<String> {
        if others.len() >= SHARE_LIMIT {
            return Some(format!("a sandbox has at most {SHARE_LIMIT} shares"));
        }
        let other = others.into_iter().find(|other| other.guest == self.guest)?;
        Some(format!("{} is taken by {}", self.guest, other.source))
    }
}

pub(crate) fn guest_path(text: &str) -> Result<String, String> {
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if !text.starts_with('/') || names.is_empty() || names.contains(&"..") {
        return Err("must be absolute, below /, and without `..`, such as /work".into());
    }
    if text.len() > 1024 || text.contains('\0') {
        return Err("must have at most 1024 bytes, and no zero byte".into());
    }
    Ok(format!("/{}", names.join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_writable_unless_it_says_otherwise() {
        let read = |flag| {
            let share = Share::from_flag(flag, String::new()).ok()?;
            Some(format!("{} {} {:?}", share.host.display(), share.guest, share.access))
        };
        assert_eq!(read("./a://work/./x/").unwrap(), "./a /work/x ReadWrite");
        assert_eq!(read("a:b:/w:ro").unwrap(), "a:b /w ReadOnly");
        for bad in ["a", "a:ro", ":/w", "a:w", "a:/", "a:/w/../x", "a:/w:RO", "a:/w:ro,z"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
