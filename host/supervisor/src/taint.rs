//! Remembers where the user's guests have been able to write, so that the host runs nothing from
//! there, in this run or a later one.
//!
//! `tainted/DIGEST` in the state directory stands for one writable share. In it are `path`, a link to
//! the share, and an empty file named for each run that had it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use casemate_images::{passes_through, spellings};
use casemate_policy::share::{Access, Share};
use casemate_record::EVENTS_FILE;
use casemate_shares::text;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Home, Sandbox, is_running};

const DIRECTORY: &str = "tainted";
const LINK: &str = "path";
/// How long after its record's last event the guest of a supervisor that was killed may have written.
const UNSEALED_SLACK: Duration = Duration::from_secs(60);

impl Sandbox {
    /// Must come before the guest is given the share.
    pub(crate) fn taint(&self, share: &Share) -> Result<()> {
        if share.access == Access::ReadOnly {
            return Ok(());
        }
        self.has_writable_share.set(true);
        let noted = self.home.taint(&share.host, &self.directory.id);
        noted.with_context(|| format!("cannot note that {} is shared", share.host.display()))
    }
}

impl Home {
    /// Has this process take none of the host's programs from where a guest has been able to write.
    pub fn distrust_shares(&self) -> Result<()> {
        self.tainted().map(casemate_images::distrust)
    }

    /// Refuses a file that the host is to act on, if it is as a guest left it.
    pub fn check_author(&self, path: &Path) -> Result<()> {
        let mut roots = self.tainted()?;
        roots.retain(|root| passes_through(path, std::slice::from_ref(root)));
        if roots.is_empty() {
            return Ok(());
        }
        for spelling in spellings(path) {
            for step in spelling.ancestors().filter(|step| *step == spelling || step.is_symlink()) {
                if let Some(run) = self.author(step, &roots)? {
                    bail!(
                        "the guest of run {run} wrote {0}, so the host does not act on it. \
                         Review it, and then run: touch -h {0}",
                        step.display()
                    );
                }
            }
        }
        Ok(())
    }

    /// The shares that still exist. The others are forgotten.
    pub(crate) fn tainted(&self) -> Result<Vec<PathBuf>> {
        let mut roots = Vec::new();
        for name in self.entries(DIRECTORY)? {
            let entry = self.state.join(DIRECTORY).join(name);
            // Without its link, it is only just being made.
            let Ok(root) = fs::read_link(entry.join(LINK)) else { continue };
            match root.symlink_metadata() {
                Ok(_) => roots.push(root),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    drop(fs::remove_dir_all(entry))
                }
                Err(_) => {}
            }
        }
        Ok(roots)
    }

    /// What to remove for `root` to be trusted again.
    pub(crate) fn taint_entry(&self, root: &Path) -> PathBuf {
        let digest = Sha256::digest(root.as_os_str().as_encoded_bytes());
        self.state.join(DIRECTORY).join(hex::encode(&digest[..16]))
    }

    fn taint(&self, root: &Path, run: &str) -> Result<()> {
        let entry = self.taint_entry(root);
        fs::create_dir_all(&entry)?;
        match symlink(root, entry.join(LINK)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made?,
        }
        // A run that has the share twice keeps its first time.
        Ok(File::options().append(true).create(true).open(entry.join(run)).map(drop)?)
    }

    /// The run whose guest made the last change to a file or link. Only one that was going at the time
    /// can have, so few records are read. A guest can set a file's other times, but not that one.
    fn author(&self, path: &Path, roots: &[PathBuf]) -> Result<Option<String>> {
        let (Ok(file), Some(name)) = (path.symlink_metadata(), path.file_name()) else {
            return Ok(None);
        };
        let changed = ctime(&file);
        let name = text(name.as_encoded_bytes());
        for marker in roots.iter().flat_map(|root| fs::read_dir(self.taint_entry(root))).flatten() {
            let marker = marker?;
            let run = marker.file_name().to_string_lossy().into_owned();
            let record = self.run_directory(&run);
            let Ok(log) = record.join(EVENTS_FILE).metadata() else { continue };
            let end = if is_running(&record) { changed } else { log.modified()? };
            if (marker.metadata()?.modified()?..=end + UNSEALED_SLACK).contains(&changed) {
                let read = search(&record, &name);
                let (wrote, is_sealed) = read.with_context(|| format!("cannot read run {run}"))?;
                if wrote && (!is_sealed || changed <= end) {
                    return Ok(Some(run));
                }
            }
        }
        Ok(None)
    }
}

fn ctime(file: &Metadata) -> SystemTime {
    let nanoseconds = file.ctime_nsec().try_into().unwrap_or_default();
    SystemTime::UNIX_EPOCH + Duration::new(file.ctime().try_into().unwrap_or_default(), nanoseconds)
}

/// Whether a run's guest was allowed to change a file of this name, and whether its record is sealed.
/// The directory is left out, since the guest may have moved it.
fn search(record: &Path, name: &str) -> io::Result<(bool, bool)> {
    let mut wrote = false;
    let mut is_sealed = false;
    for event in casemate_record::entries(record)? {
        let event = event?;
        let is_named =
            |field: &Value| field.as_str().and_then(|own| own.rsplit('/').next()) == Some(name);
        let fields: &[&str] = match event["kind"].as_str().unwrap_or_default() {
            "file.open" if event["write"] != true => &[],
            "file.create" if event["type"] == "symlink" => &["path"],
            kind if kind.starts_with("file.") => &["path", "to", "target"],
            _ => &[],
        };
        wrote |= event["decision"] == "allow" && fields.iter().any(|own| is_named(&event[own]));
        is_sealed = event["kind"] == "run.end";
    }
    Ok((wrote, is_sealed))
}
