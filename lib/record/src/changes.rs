//! The files that a run changed, by its record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Action, Change, Decision, FileEvent, Kind};

/// What a run did to its shares.
#[derive(Serialize)]
pub struct Changes {
    /// Whether every share's server lived to list its changes.
    pub complete: bool,
    /// By path.
    pub files: Vec<Changed>,
}

/// One path that a run changed.
#[derive(Serialize)]
pub struct Changed {
    /// In the guest.
    pub path: String,
    /// On the host.
    pub host_path: String,
    /// How. `None` if the guest was allowed to change it, and the record does not say what came of that.
    pub change: Option<Change>,
    /// What is there now.
    #[serde(rename = "type")]
    pub kind: Option<Kind>,
    /// The length of a file, or of a symbolic link's target.
    pub size: Option<u64>,
    /// The digest of the same.
    pub digest: Option<String>,
}

#[derive(Deserialize)]
struct Head {
    kind: String,
    share: Option<u32>,
}

#[derive(Deserialize)]
struct Move {
    host_path: String,
}

/// A share, or a copy out of the guest.
#[derive(Deserialize)]
struct Share {
    host_path: String,
    guest_path: String,
    /// A copy's own path on the host.
    destination: Option<String>,
    /// The paths that may have changed, until its list of those that did is complete.
    #[serde(skip)]
    touched: BTreeSet<String>,
    #[serde(skip)]
    changed: BTreeMap<String, Changed>,
    #[serde(skip)]
    has_ended: bool,
}

/// Reads a record, and does not verify it.
pub fn changes(directory: &Path) -> io::Result<Changes> {
    let mut shares = BTreeMap::<u32, Share>::new();
    for line in crate::events(directory)? {
        let line = line?;
        let Head { kind, share: Some(number) } = serde_json::from_str(&line)? else { continue };
        match (kind.as_str(), shares.get_mut(&number)) {
            ("share.add" | "copy.start", _) => {
                let mut share: Share = serde_json::from_str(&line)?;
                share.host_path = share.destination.take().unwrap_or(share.host_path);
                shares.insert(number, share);
            }
            ("share.move", Some(share)) => {
                share.host_path = serde_json::from_str::<Move>(&line)?.host_path;
            }
            (kind, Some(share)) if FileEvent::has_kind(kind) => {
                share.apply(serde_json::from_str(&line)?);
            }
            _ => {}
        }
    }
    let complete = shares.values().all(|share| share.has_ended);
    let mut files: Vec<_> = shares.into_values().flat_map(Share::into_files).collect();
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Changes { complete, files })
}

impl Share {
    fn apply(&mut self, event: FileEvent) {
        match event {
            FileEvent::Changed { path, change, kind, size, digest } => {
                let file = Changed { change: Some(change), kind, size, digest, ..self.file(&path) };
                self.changed.insert(path, file);
            }
            FileEvent::End { .. } => (self.has_ended, self.touched) = (true, BTreeSet::new()),
            FileEvent::Request { action, path, decision: Decision::Allow { .. } } => match action {
                Action::Open { write: false, .. } | Action::Touch => {}
                Action::Rename { to, .. } => self.touched.extend([path, to]),
                _ => self.touched.extend([path]),
            },
            FileEvent::Request { .. } | FileEvent::Withheld { .. } => {}
        }
    }

    fn into_files(mut self) -> impl Iterator<Item = Changed> {
        for path in std::mem::take(&mut self.touched) {
            let file = self.file(&path);
            self.changed.entry(path).or_insert(file);
        }
        self.changed.into_values()
    }

    fn file(&self, path: &str) -> Changed {
        let rest = path.strip_prefix(self.guest_path.trim_end_matches('/')).unwrap_or_default();
        let host_path = self.host_path.clone() + rest.trim_end_matches('/');
        Changed { path: path.into(), host_path, change: None, kind: None, size: None, digest: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_events_about_a_share_are_passed_over() {
        let directory = tempfile::tempdir().unwrap();
        let events = [
            r#"{"kind":"share.add","share":0,"host_path":"/h","guest_path":"/g"}"#,
            r#"{"kind":"evidence.keep","share":0,"part":"file","path":"/g/a"}"#,
            r#"{"kind":"share.novel","share":0}"#,
            r#"{"kind":"file.changed","share":0,"path":"/g/b","change":"removed"}"#,
            r#"{"kind":"share.end","share":0,"bytes_read":0,"bytes_written":0}"#,
        ];
        std::fs::write(directory.path().join(crate::EVENTS_FILE), events.join("\n") + "\n")
            .unwrap();
        let Changes { complete, files } = changes(directory.path()).unwrap();
        assert!(complete);
        assert_eq!(Vec::from_iter(files.iter().map(|file| file.host_path.as_str())), ["/h/b"]);
    }
}
