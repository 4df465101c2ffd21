//! Tells which of the files that look like secrets git tracks, and hides the rest.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use casemate_policy::share::{Access, Fence};
use casemate_shares::{ANNOUNCED_SECRET, INDEX_LIMIT, Index, secret_refusal, text};
use sha2::{Digest, Sha256};

use crate::git::own_directory;
use crate::{Surveyor, read};

/// The most files that get a rule of their own. The server hides the rest as it meets them.
const FENCE_LIMIT: usize = 1000;

impl Surveyor<'_> {
    pub(crate) fn hide(&mut self, files: Vec<PathBuf>) {
        let mut indexes = HashMap::new();
        for file in files {
            let rest = Path::new("/").join(file.strip_prefix(&self.share.host).unwrap_or(&file));
            let shown = text(rest.as_os_str().as_bytes());
            // For a link, it is the file behind it that holds the secret.
            let Some(real) = file.canonicalize().ok().filter(|own| own.is_file()) else { continue };
            if self.share.reveal.iter().any(|glob| glob.covers(rest.as_os_str().as_bytes()))
                || !real.starts_with(&self.share.host)
            {
                continue;
            }
            if self.is_tracked(&real, &mut indexes) {
                self.findings.survey.tracked.insert(shown);
                continue;
            }
            if self.share.access == Access::ReadWrite {
                // Without the mark it is still hidden now.
                let _ = fs::create_dir_all(&self.user.marks)
                    .and_then(|()| fs::write(self.mark(&real), ""));
            }
            if self.findings.fences.len() < FENCE_LIMIT || real != file {
                self.findings
                    .fences
                    .push(Fence::hide(&real, secret_refusal(ANNOUNCED_SECRET, &shown)));
            }
            self.findings.hidden.push(rest.strip_prefix("/").unwrap_or(&rest).into());
        }
        self.findings.hidden.sort();
    }

    /// A guest can put any name in the index, for the next guest to profit by. So a file that was hidden
    /// from one counts as tracked only once the index has its content, which no guest knew.
    fn is_tracked(&self, file: &Path, indexes: &mut HashMap<PathBuf, Option<Index>>) -> bool {
        let Some((top, own)) =
            file.ancestors().skip(1).find_map(|top| Some((top, own_directory(top)?)))
        else {
            return false;
        };
        let index = indexes.entry(own).or_insert_with_key(|own| {
            let bytes = read(&own.join("index"), INDEX_LIMIT)?;
            std::panic::catch_unwind(|| Index::parse(&bytes)).ok()?
        });
        let path = file.strip_prefix(top).unwrap_or(file).as_os_str().as_bytes();
        let Some(index) = index.as_ref().filter(|own| own.tracks(path)) else { return false };
        let mark = self.mark(file);
        !mark.exists()
            || read(file, INDEX_LIMIT).is_some_and(|own| index.holds(path, &own))
                && fs::remove_file(mark).is_ok()
    }

    fn mark(&self, file: &Path) -> PathBuf {
        self.user.marks.join(hex::encode(Sha256::digest(file.as_os_str().as_bytes())))
    }
}
