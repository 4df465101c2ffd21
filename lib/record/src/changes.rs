//! The files that a run changed, by its record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use serde::Serialize;

use crate::{Action, Change, Decision, Event, FileEvent, Kind};

/// What a run did to its shares.
#[derive(Default, Serialize)]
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

/// Works out [`Changes`] from a record's events, in order.
#[derive(Default)]
pub struct ChangeTracker {
    shares: BTreeMap<u32, Share>,
}

/// A share, or a copy out of the guest.
#[derive(Default)]
struct Share {
    host_path: String,
    guest_path: String,
    /// The paths that may have changed, until its list of those that did is complete.
    touched: BTreeSet<String>,
    changed: BTreeMap<String, Changed>,
    has_ended: bool,
}

/// Reads a record, and does not verify it.
pub fn changes(directory: &Path) -> io::Result<Changes> {
    let mut tracker = ChangeTracker::default();
    for entry in crate::entries(directory)? {
        tracker.note(entry?.event);
    }
    Ok(tracker.finish())
}

impl ChangeTracker {
    /// Takes the next event.
    pub fn note(&mut self, event: Event) {
        match event {
            Event::ShareAdd { share, host_path, guest_path, .. }
            | Event::CopyStart {
                share: Some(share),
                destination: Some(host_path),
                guest_path,
                ..
            }
            | Event::CopyStart { share: Some(share), host_path, guest_path, .. } => {
                self.shares.insert(share, Share { host_path, guest_path, ..Share::default() });
            }
            Event::ShareMove { share, host_path } => {
                self.shares.entry(share).and_modify(|share| share.host_path = host_path);
            }
            Event::File { share, event } => {
                self.shares.entry(share).and_modify(|share| share.apply(event));
            }
            _ => {}
        }
    }

    /// What the events so far show.
    pub fn finish(self) -> Changes {
        let complete = self.shares.values().all(|share| share.has_ended);
        let mut files: Vec<_> = self.shares.into_values().flat_map(Share::into_files).collect();
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Changes { complete, files }
    }
}

impl Share {
    fn apply(&mut self, event: FileEvent) {
        match event {
            FileEvent::Changed { path, change, kind, size, digest } => {
                let file = Changed { change: Some(change), kind, size, digest, ..self.file(&path) };
                self.changed.insert(path, file);
            }
            FileEvent::End { .. } => {
                self.has_ended = true;
                self.touched.clear();
            }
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
            r#""share.add","host_path":"/h","guest_path":"/g","writable":true,"decision":"allow","rule":"""#,
            r#""evidence.keep","part":"file","path":"/g/a","truncated":false,"secrets":0"#,
            r#""share.novel""#,
            r#""file.changed","path":"/g/b","change":"removed""#,
            r#""share.end","bytes_read":0,"bytes_written":0"#,
        ];
        let lines = events.map(|rest| format!(r#"{{"seq":0,"time":"","share":0,"kind":{rest}}}"#));
        std::fs::write(directory.path().join(crate::EVENTS_FILE), lines.join("\n") + "\n").unwrap();
        let Changes { complete, files } = changes(directory.path()).unwrap();
        assert!(complete);
        assert_eq!(Vec::from_iter(files.iter().map(|file| file.host_path.as_str())), ["/h/b"]);
    }
}
