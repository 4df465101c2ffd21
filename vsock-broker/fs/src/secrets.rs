//! Hides the well-known secret files that git does not track.

use casemate_policy::share::{Refusal, any_covers};
use casemate_record::Kind;
use rustix::io::Errno;

use crate::denial::{Verdict, unless};
use crate::server::Server;
use crate::tree::Stat;
use crate::{text, wellknown};

/// How much of a file is read to tell whether it holds a secret.
pub const SECRET_SNIFF_LENGTH: usize = 64 << 10;
/// The rule of a file that the user was told of when the share was made.
pub const ANNOUNCED_SECRET: &str = "secret-files";

/// Why the guest may not have a secret file, given its path within the share.
pub fn secret_refusal(rule: &str, path: &str) -> Refusal {
    let remedy = Some(format!("add the option `reveal={path}` to the share"));
    Refusal { remedy, ..Refusal::new(rule, "is hidden, as a secret file that git does not track") }
}

impl Server {
    pub fn is_revealed(&self, path: &[u8]) -> bool {
        any_covers(&self.config.reveal, self.tree.rest(path))
    }

    /// Those that the scan found are among the guard's rules. This finds any that came later.
    pub fn check_secret(&self, path: &[u8], stat: &Stat) -> Verdict {
        if !stat.is(Kind::File) || path == self.tree.root || self.is_revealed(path) {
            return Ok(());
        }
        let whole = self.on_host(path);
        let rest = self.tree.rest(path);
        let names = Vec::from_iter(whole[self.host_root.len()..].split('/').skip(1));
        let is_secret =
            wellknown::is_secret(&names, || self.tree.read_prefix(path, SECRET_SNIFF_LENGTH).ok())
                && !self.is_dependency(&whole)
                && !self.changes.has(path)
                && !self.config.scan.tracked.contains(&text(rest));
        let refusal = is_secret.then(|| secret_refusal("new-secret-files", &text(rest)));
        unless(refusal.as_ref(), Errno::NOENT)
    }
}
