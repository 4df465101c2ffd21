//! Shares: which of the host's files a guest is given, and with which limits.

mod glob;
mod guard;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use crate::fold::fold_case;
pub use glob::{Glob, GlobError, Part, Token, any_covers};
pub use guard::{Guard, PathRule, PathState, Refusal};

/// The most shares in one sandbox.
pub const SHARE_LIMIT: usize = 64;

/// One directory or file of the host, and its place in the guest.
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
    /// The secret files that the guest may see.
    #[serde(default = "everything")]
    pub reveal: Vec<Glob>,
    /// What the guest may change, though the host would run it unasked.
    #[serde(default)]
    pub writable: Vec<Glob>,
    /// Whether the host keeps what the guest changes or removes.
    #[serde(default)]
    pub undo: bool,
    /// How much the guest may use.
    pub limits: Quota,
}

/// A record's policy without `reveal` is that of a run that hid no secret file.
fn everything() -> Vec<Glob> {
    vec![Glob::everything()]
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
    /// Files, directories and links that it has made, less those that it has removed.
    pub files: u32,
    /// Files and directories that are open at once.
    pub open_handles: u32,
    /// Bytes of old files that the host keeps for `undo`.
    #[serde(default)]
    pub undo: u64,
}

impl Quota {
    /// The most that `open_handles` can be. Each takes one of the server's descriptors.
    pub(crate) const MOST_HANDLES: u32 = 16000;
}

impl Default for Quota {
    fn default() -> Self {
        let open_handles = Self::MOST_HANDLES;
        Self { bytes_written: 1 << 40, files: 500_000, open_handles, undo: 10 << 30 }
    }
}

/// What is wrong with a `--share` flag.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum ShareFlagError {
    #[error("give HOST:GUEST or HOST:GUEST:ro, such as ./repo:/work")]
    Paths,
    #[error("its guest path {0}")]
    GuestPath(&'static str),
    #[error("{0:?} {1}")]
    Pattern(String, GlobError),
    #[error("{0:?} is none of ro, rw, no-undo, reveal[=PATTERN] and writable=PATTERN")]
    Option(String),
}

impl Share {
    /// With the default settings.
    pub fn new(source: String, host: PathBuf, guest: String, access: Access) -> Self {
        Self {
            source,
            host,
            guest,
            access,
            hide: Vec::new(),
            read_only: Vec::new(),
            protect_git: true,
            reveal: Vec::new(),
            writable: Vec::new(),
            undo: true,
            limits: Quota::default(),
        }
    }

    /// What `HOST:GUEST[:OPTION,...]` means. A relative `HOST` stays so.
    pub fn from_flag(flag: &str, source: String) -> Result<Self, ShareFlagError> {
        let (paths, options) = match flag.rsplit_once(':') {
            Some((paths, options)) if !options.starts_with('/') => (paths, Some(options)),
            _ => (flag, None),
        };
        // Only the guest's path is sure to start with a slash, so the host's may hold a colon.
        let at = paths.rfind(":/").filter(|at| *at > 0 && !paths[at + 1..].contains(':'));
        let at = at.ok_or(ShareFlagError::Paths)?;
        let guest = guest_path(&paths[at + 1..]).map_err(ShareFlagError::GuestPath)?;
        let mut share = Self::new(source, paths[..at].into(), guest, Access::ReadWrite);
        for option in options.into_iter().flat_map(|all| all.split(',')) {
            let glob =
                |text: &str| text.parse().map_err(|why| ShareFlagError::Pattern(text.into(), why));
            match option.split_once('=').map_or((option, None), |own| (own.0, Some(own.1))) {
                ("ro", None) => share.access = Access::ReadOnly,
                ("rw", None) => share.access = Access::ReadWrite,
                ("no-undo", None) => share.undo = false,
                ("reveal", pattern) => share.reveal.push(glob(pattern.unwrap_or("**"))?),
                ("writable", Some(pattern)) => share.writable.push(glob(pattern)?),
                _ => return Err(ShareFlagError::Option(option.into())),
            }
        }
        share.accept_paths(&[], |_| true);
        Ok(share)
    }

    /// Lets a pattern start with the share's own path: in the guest, on the host, or one of `others`.
    ///
    /// It keeps its plain meaning too. So `/src` in a share at `/src` names the whole share only if
    /// `has_entry` says that the share holds no `src`.
    pub fn accept_paths(&mut self, others: &[&Path], has_entry: impl Fn(&Path) -> bool) {
        let tops = [&[Path::new(&self.guest), &self.host], others].concat();
        for list in [&mut self.hide, &mut self.read_only, &mut self.reveal, &mut self.writable] {
            for top in &tops {
                let is_meant = |short: &Glob| {
                    !short.is_everything() || !has_entry(top.strip_prefix("/").unwrap_or(top))
                };
                let short = list.iter().filter_map(|glob| glob.without(top));
                let new = Vec::from_iter(short.filter(|own| is_meant(own) && !list.contains(own)));
                list.extend(new);
            }
        }
    }

    /// Whether both are the same share. In a pod, several can have one path in the guest.
    pub fn is(&self, other: &Self) -> bool {
        (&self.guest, &self.source) == (&other.guest, &other.source)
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

pub(crate) fn guest_path(text: &str) -> Result<String, &'static str> {
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if !text.starts_with('/') || names.is_empty() || names.contains(&"..") {
        return Err("must be absolute, below /, and without `..`, such as /work");
    }
    if text.len() > 1024 || text.contains('\0') {
        return Err("must have at most 1024 bytes, and no zero byte");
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

    fn texts(globs: &[Glob]) -> Vec<&str> {
        globs.iter().map(Glob::text).collect()
    }

    #[test]
    fn a_flags_options_lift_the_defaults() {
        let flag = "a:/w:reveal=.env,no-undo,writable=/w/.vscode,reveal";
        let share = Share::from_flag(flag, String::new()).unwrap();
        assert_eq!(texts(&share.reveal), [".env", "**"]);
        assert_eq!(texts(&share.writable), ["/w/.vscode", "/.vscode"]);
        assert!(!share.undo && share.access == Access::ReadWrite);
    }

    #[test]
    fn a_pattern_may_start_with_the_shares_own_path() {
        let hidden = |pattern: &str, has_entry: bool| {
            let mut share = Share::from_flag("./app:/src", String::new()).unwrap();
            share.hide = vec![pattern.parse().unwrap()];
            share.accept_paths(&[Path::new("/home/u/app")], |_| has_entry);
            texts(&share.hide[1..]).join(" ")
        };
        for pattern in ["/src/a/*.key", "/SRC//a/*.key", "./app/a/*.key", "/home/u/app/a/*.key"] {
            assert_eq!(hidden(pattern, true), "/a/*.key", "{pattern}");
        }
        assert_eq!([hidden("/src/**", true), hidden("/src/**", false)], ["", "/**"]);
        assert_eq!([hidden("src", false), hidden("/srcs/a", false)], ["", ""]);
    }
}
