//! Tells which of the files that look like secrets git tracks, and hides the rest.
//!
//! A guest can put any name in the index, for the next guest to profit by. So each writable share leaves a
//! mark, which lists those that were tracked. Any other counts only once the index has its content.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use casemate_policy::share::{Access, PathRule, any_covers};
use casemate_shares::{ANNOUNCED_SECRET, INDEX_LIMIT, Index, secret_refusal, text};
use sha2::{Digest, Sha256};

use crate::git::own_directory;
use crate::{Scanner, read};

/// The most files that get a rule of their own. The server hides the rest as it meets them.
const RULE_LIMIT: usize = 1000;

impl Scanner<'_> {
    pub(crate) fn hide(&mut self, files: Vec<PathBuf>) {
        let top = &self.share.host;
        let mut indexes = HashMap::new();
        let mut tracked = BTreeSet::new();
        for file in files {
            let rest = Path::new("/").join(file.strip_prefix(top).unwrap_or(&file));
            let shown = text(rest.as_os_str().as_bytes());
            // For a link, it is the file behind it that holds the secret.
            let real = file.canonicalize().ok().filter(|own| own.is_file() && own.starts_with(top));
            let Some(real) = real else { continue };
            if self.is_tracked(&real, &mut indexes) {
                tracked.insert(digest(&real) + "\n");
                self.findings.scan.tracked.insert(shown);
            } else if !any_covers(&self.share.reveal, rest.as_os_str().as_bytes()) {
                if self.findings.rules.len() < RULE_LIMIT || real != file {
                    let rule = PathRule::hide(&real, secret_refusal(ANNOUNCED_SECRET, &shown));
                    self.findings.rules.push(rule);
                }
                self.findings.hidden.push(rest.strip_prefix("/").unwrap_or(&rest).into());
            }
        }
        self.findings.hidden.sort();
        if self.share.access == Access::ReadWrite && !top.is_file() {
            // If the state directory cannot be written, the run's record is the next thing to fail.
            let marks = &self.user.marks;
            let list = String::from_iter(tracked);
            let _ =
                fs::create_dir_all(marks).and_then(|()| fs::write(marks.join(digest(top)), list));
        }
    }

    fn is_tracked(&self, file: &Path, indexes: &mut HashMap<PathBuf, Option<Index>>) -> bool {
        let Some((top, own)) =
            file.ancestors().skip(1).find_map(|top| Some((top, own_directory(top)?)))
        else {
            return false;
        };
        let index = indexes
            .entry(own)
            .or_insert_with_key(|own| Index::parse(read(&own.join("index"), INDEX_LIMIT)?));
        let path = file.strip_prefix(top).unwrap_or(file);
        let content = read(file, INDEX_LIMIT);
        let holds =
            index.as_ref().and_then(|own| own.holds(path.as_os_str().as_bytes(), &content?));
        let mut marks =
            file.ancestors().flat_map(|own| fs::read_to_string(self.user.marks.join(digest(own))));
        holds.is_some_and(|is_same| is_same || marks.all(|list| list.contains(&digest(file))))
    }
}

fn digest(path: &Path) -> String {
    hex::encode(Sha256::digest(path.as_os_str().as_bytes()))
}
