//! Makes a case of a run's record.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use casemate_judge::{Basis, Case, Change, Evidence, Gap, Origin, Source};
use casemate_protocol::evidence::{Omission, RUN_LIMIT};
use casemate_record::{
    Action, BrokerEvent, Decision, Entry, Event, EvidenceItem, FileEvent, Outcome, Part, Status,
    Verification,
};

/// The most requests, connections, commands and files that are weighed.
const EVIDENCE_LIMIT: usize = 200_000;
/// The most text that is read. Only a forged record has more.
const TEXT_LIMIT: u64 = 2 * RUN_LIMIT as u64;
/// The most of a command line that is read.
const COMMAND_LIMIT: u64 = 4096;
const NOTHING_KEPT: &str =
    "the run kept no evidence: give its policy [evidence] capture = \"bodies\"";

/// What later events refer back to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Id {
    Request(u64),
    Connection(u64),
    Process(u32),
}

#[derive(Default)]
struct Reading {
    directory: PathBuf,
    case: Case,
    /// With a hole for each that has turned out to be none.
    evidence: Vec<Option<Evidence>>,
    /// Where each is in `evidence`.
    numbered: HashMap<Id, usize>,
    /// Where each share is in the guest, and on the host.
    shares: HashMap<u32, (PathBuf, PathBuf)>,
    writable: Vec<String>,
    /// The host's paths at or beneath which the guest may have written so far.
    authored: HashSet<PathBuf>,
    /// Each host and port that was spoken to in HTTP, as a URL has them.
    authorities: HashSet<String>,
    room: u64,
    has_capture: bool,
    has_output: bool,
}

/// Nothing of a broken record is read.
pub fn read(directory: &Path, record: &Verification) -> io::Result<Case> {
    let mut reading = Reading::new(directory);
    if record.status != Status::Broken {
        for entry in casemate_record::entries(directory)? {
            if reading.evidence.len() == EVIDENCE_LIMIT {
                let why = format!(
                    "only {EVIDENCE_LIMIT} of its requests, commands and files are weighed"
                );
                reading.case.gaps.push(Gap::Output(why));
                break;
            }
            let Entry { seq, event, .. } = entry?;
            reading.note(seq, event)?;
        }
    }
    Ok(reading.finish(record))
}

impl Reading {
    fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), room: TEXT_LIMIT, ..Self::default() }
    }

    fn finish(self, record: &Verification) -> Case {
        let Self { mut case, evidence, writable, authorities, .. } = self;
        if record.status != Status::Broken && !self.has_output {
            let why = if self.has_capture { "the record has no output" } else { NOTHING_KEPT };
            case.gaps.push(Gap::Output(why.into()));
        }
        let is_opaque = |evidence: &Evidence| match &evidence.source {
            Source::Connection { host, port, .. } => {
                let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
                !authorities.contains(&format!("{host}:{port}"))
            }
            _ => true,
        };
        case.evidence = evidence.into_iter().flatten().filter(is_opaque).collect();
        case.basis = match record.status {
            Status::Whole => Basis::Record { shares: writable },
            _ => Basis::Unverified(record.message.clone()),
        };
        case
    }

    fn note(&mut self, seq: u64, event: Event) -> io::Result<()> {
        match event {
            Event::Broker(event) => self.note_network(seq, event),
            Event::File { share, event } => self.note_file(seq, share, event),
            Event::ProcessStart { process, args, .. } => {
                let command = self.blob(&args, COMMAND_LIMIT)?;
                let command = command.trim_end_matches('\0').replace('\0', " ");
                let source = Source::Command { command, exit_code: None };
                let evidence = self.add(seq, Some(Id::Process(process)), source);
                evidence.origin = if process == 0 { Origin::Own } else { Origin::Reported };
            }
            Event::ProcessExit { process, exit_code: code, .. } => {
                if let Some(Source::Command { exit_code, .. }) = self.source(Id::Process(process)) {
                    *exit_code = Some(code.into());
                }
            }
            // How a command ends when it is stopped says nothing of its work.
            Event::RunEnd { outcome: Outcome::Stopped, .. } => {
                self.source(Id::Process(0)).into_iter().for_each(|source| *source = Source::Given);
            }
            Event::ShareAdd { share, guest_path, host_path, writable, .. } => {
                self.shares.insert(share, (guest_path.clone().into(), host_path.into()));
                self.writable.extend(writable.then_some(guest_path));
            }
            Event::EvidenceKeep(item) => self.keep(seq, item)?,
            _ => {}
        }
        Ok(())
    }

    fn note_network(&mut self, seq: u64, event: BrokerEvent) {
        let refusal =
            event.decision().and_then(Decision::denial).map(|why| format!("refused: {why}"));
        match event {
            BrokerEvent::HttpRequest { request, method, url, acts, .. } => {
                self.authorities.extend(authority(&url));
                let status = Err(refusal.unwrap_or_else(|| "it got no answer".into()));
                let source = Source::Request { method, url, acts, status };
                self.add(seq, Some(Id::Request(request)), source);
            }
            BrokerEvent::HttpResponse { request, status: given, error, .. } => {
                if let Some(Source::Request { status, .. }) = self.source(Id::Request(request)) {
                    // A client may well stop reading once it has what it wants.
                    let error = error.filter(|own| !own.starts_with("the guest did not take"));
                    *status = given.filter(|_| error.is_none()).ok_or(error.unwrap_or_default());
                }
            }
            BrokerEvent::NetConnect { connection, host, port, .. } => {
                let id = Id::Connection(connection);
                if self.source(id).is_none() {
                    self.add(seq, Some(id), Source::Connection { host, port, failure: refusal });
                }
            }
            BrokerEvent::NetClose { connection, bytes_out: 0, bytes_in: 0, error } => {
                if let Some(Source::Connection { failure, .. }) =
                    self.source(Id::Connection(connection))
                {
                    *failure = error;
                }
            }
            _ => {}
        }
    }

    fn note_file(&mut self, seq: u64, share: u32, event: FileEvent) {
        let (path, change) = match event {
            FileEvent::Changed { path, change: casemate_record::Change::Removed, .. } => {
                (path, Change::Removed)
            }
            FileEvent::Changed { path, .. } => (path, Change::Written),
            FileEvent::Request { action, path, decision } => {
                let is_writing = matches!(
                    action,
                    Action::Open { write: true, .. }
                        | Action::Create { .. }
                        | Action::Rename { .. }
                        | Action::Truncate { .. }
                        | Action::Write
                );
                match decision {
                    Decision::Deny { .. } if is_writing || action == Action::Remove => {
                        (path, Change::Refused)
                    }
                    Decision::Allow { .. } if is_writing => {
                        for path in [path.as_str()].into_iter().chain(action.other_path()) {
                            self.authored.extend(self.on_host(share, path));
                        }
                        return;
                    }
                    _ => return,
                }
            }
            FileEvent::Withheld { .. } | FileEvent::End { .. } => return,
        };
        self.add(seq, None, Source::Change { path, change });
    }

    fn keep(&mut self, seq: u64, item: EvidenceItem) -> io::Result<()> {
        let EvidenceItem { part, body, left_out, truncated, secrets } = item;
        self.has_capture = true;
        let text = body.map(|name| self.blob(&name, self.room)).transpose()?.unwrap_or_default();
        self.room = self.room.saturating_sub(text.len() as u64);
        // The guest can dress any claim as a secret, and its user reads what the mask hides.
        let is_masked = secrets > 0 && matches!(part, Part::Output { .. });
        let lack = match left_out {
            Some(Omission::Full) => Some("was not kept, as the run had reached its limit"),
            Some(Omission::Unreadable) => Some("was not there to be read"),
            _ if truncated || self.room == 0 => Some("was kept only in part"),
            _ => is_masked.then_some("had text taken out as a secret"),
        };
        let gap = |what: &str| lack.map(|lack| format!("{what} {lack} (event {seq})"));
        let evidence = match part {
            Part::Task => {
                self.case.task = text;
                return Ok(());
            }
            Part::Output { path } => {
                let name = path.as_deref().unwrap_or("the output");
                self.case.gaps.extend(gap(name).map(Gap::Output));
                self.case.output = text;
                self.has_output = true;
                return Ok(());
            }
            Part::Response { request } if left_out == Some(Omission::Model) => {
                self.numbered.remove(&Id::Request(request)).inspect(|&at| self.evidence[at] = None);
                return Ok(());
            }
            Part::Response { request } => self.evidence(Id::Request(request)),
            Part::Process { process } => self.evidence(Id::Process(process)),
            Part::File { share, path } => {
                let is_own = self
                    .on_host(share, &path)
                    .is_none_or(|path| path.ancestors().any(|own| self.authored.contains(own)));
                let evidence = self.add(seq, None, Source::Read { path });
                evidence.origin = if is_own { Origin::Own } else { Origin::Observed };
                Some(evidence)
            }
        };
        if let Some(evidence) = evidence {
            evidence.text = text;
        }
        self.case.gaps.extend(gap("some material").map(Gap::Material));
        Ok(())
    }

    fn add(&mut self, seq: u64, id: Option<Id>, source: Source) -> &mut Evidence {
        self.numbered.extend(id.map(|id| (id, self.evidence.len())));
        let evidence =
            Evidence { seq: Some(seq), source, text: String::new(), origin: Origin::Observed };
        self.evidence.push_mut(None).insert(evidence)
    }

    fn evidence(&mut self, id: Id) -> Option<&mut Evidence> {
        self.evidence[*self.numbered.get(&id)?].as_mut()
    }

    fn source(&mut self, id: Id) -> Option<&mut Source> {
        self.evidence(id).map(|evidence| &mut evidence.source)
    }

    /// One file of the host can be in two shares.
    fn on_host(&self, share: u32, path: &str) -> Option<PathBuf> {
        let (guest, host) = self.shares.get(&share)?;
        Some(host.join(Path::new(path).strip_prefix(guest).ok()?))
    }

    fn blob(&self, name: &str, limit: u64) -> io::Result<String> {
        let mut bytes = Vec::new();
        casemate_record::blob(&self.directory, name)?.take(limit).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// `HOST:PORT`.
fn authority(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let own = rest.split('/').next()?;
    let has_port = own.rsplit(']').next()?.contains(':');
    let usual = if scheme == "https" { 443 } else { 80 };
    Some(if has_port { own.into() } else { format!("{own}:{usual}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_with_a_mask_in_it_has_not_been_read_whole() {
        let gaps = |part, secrets| {
            let mut reading = Reading::new(Path::new("/nonexistent"));
            let item = EvidenceItem { part, body: None, left_out: None, truncated: false, secrets };
            reading.note(0, Event::EvidenceKeep(item)).unwrap();
            reading.case.gaps
        };
        assert!(matches!(gaps(Part::Output { path: None }, 1)[..], [Gap::Output(_)]));
        assert!(gaps(Part::Output { path: None }, 0).is_empty());
        assert!(gaps(Part::Process { process: 1 }, 1).is_empty());
    }
}
