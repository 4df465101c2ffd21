//! Makes a case of a run's record.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use casemate_judge::{Basis, Case, Change, Evidence, Gap, Origin, Source};
use casemate_protocol::evidence::{Omission, RUN_LIMIT};
use casemate_record::{EvidenceItem, Part, Status, Verification};
use serde_json::Value;

use crate::events::text::plain;

/// The most requests, connections, commands and files that are weighed.
const EVIDENCE_LIMIT: usize = 200_000;
/// The most text that is read. Only a forged record has more.
const TEXT_LIMIT: u64 = 2 * RUN_LIMIT as u64;
/// The most of a command line that is read.
const COMMAND_LIMIT: u64 = 4096;
const NOTHING_KEPT: &str =
    "the run kept no evidence: give its policy [evidence] capture = \"bodies\"";

struct Reading<'a> {
    directory: &'a Path,
    case: Case,
    /// With a hole for each that has turned out to be none.
    evidence: Vec<Option<Evidence>>,
    /// The evidence of each numbered thing, by the field that has its number.
    numbered: HashMap<(&'static str, u64), usize>,
    /// Where each share is in the guest, and on the host.
    shares: HashMap<u64, (PathBuf, PathBuf)>,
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
        for event in casemate_record::entries(directory)? {
            if reading.evidence.len() == EVIDENCE_LIMIT {
                let why = format!(
                    "only {EVIDENCE_LIMIT} of its requests, commands and files are weighed"
                );
                reading.case.gaps.push(Gap::Output(why));
                break;
            }
            reading.note(&event?)?;
        }
    }
    Ok(reading.finish(record))
}

impl<'a> Reading<'a> {
    fn new(directory: &'a Path) -> Self {
        let (case, evidence, numbered, shares, writable, authored, authorities) =
            Default::default();
        let room = TEXT_LIMIT;
        let has_capture = false;
        let has_output = false;
        Self {
            directory,
            case,
            evidence,
            numbered,
            shares,
            writable,
            authored,
            authorities,
            room,
            has_capture,
            has_output,
        }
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

    fn note(&mut self, event: &Value) -> io::Result<()> {
        let text = |name: &str| plain(&event[name]);
        let refusal = (event["decision"] == "deny").then(|| format!("refused: {}", text("reason")));
        let error = event["error"].as_str().map(String::from);
        match event["kind"].as_str().unwrap_or_default() {
            "http.request" => {
                self.authorities.extend(authority(&text("url")));
                let acts = event["acts"].as_array().into_iter().flatten().map(plain).collect();
                let status = Err(refusal.unwrap_or_else(|| "it got no answer".into()));
                let source =
                    Source::Request { method: text("method"), url: text("url"), acts, status };
                self.add(event, Some("request"), source);
            }
            "http.response" => {
                if let Some(Source::Request { status, .. }) = self.source(event, "request") {
                    let given = event["status"].as_u64().and_then(|own| own.try_into().ok());
                    // A client may well stop reading once it has what it wants.
                    let error = error.filter(|own| !own.starts_with("the guest did not take"));
                    *status = given.filter(|_| error.is_none()).ok_or(error.unwrap_or_default());
                }
            }
            "net.connect" if self.source(event, "connection").is_none() => {
                let port = event["port"].as_u64().and_then(|own| own.try_into().ok()).unwrap_or(0);
                let source = Source::Connection { host: text("host"), port, failure: refusal };
                self.add(event, Some("connection"), source);
            }
            "net.close" if event["bytes_out"] == 0 && event["bytes_in"] == 0 => {
                if let Some(Source::Connection { failure, .. }) = self.source(event, "connection") {
                    *failure = error;
                }
            }
            "process.start" => {
                let command = self.blob(&text("args"), COMMAND_LIMIT)?;
                let command = command.trim_end_matches('\0').replace('\0', " ");
                let evidence =
                    self.add(event, Some("process"), Source::Command { command, exit_code: None });
                evidence.origin =
                    if event["process"] == 0 { Origin::Own } else { Origin::Reported };
            }
            "process.exit" => {
                if let Some(Source::Command { exit_code, .. }) = self.source(event, "process") {
                    *exit_code = event["exit_code"].as_i64().and_then(|own| own.try_into().ok());
                }
            }
            // How a command ends when it is stopped says nothing of its work.
            "run.end" if event["outcome"] == "stopped" => {
                self.evidence("process", 0).into_iter().for_each(|own| own.source = Source::Given);
            }
            "share.add" => {
                let places = (text("guest_path").into(), text("host_path").into());
                self.shares.insert(event["share"].as_u64().unwrap_or_default(), places);
                self.writable.extend((event["writable"] == true).then(|| text("guest_path")));
            }
            "evidence.keep" => self.keep(event, serde_json::from_value(event.clone())?)?,
            kind if kind.starts_with("file.") => self.note_file(kind, event),
            _ => {}
        }
        Ok(())
    }

    fn note_file(&mut self, kind: &str, event: &Value) {
        let is_writing = match kind {
            "file.open" => event["write"] == true,
            _ => ["file.create", "file.rename", "file.truncate", "file.write"].contains(&kind),
        };
        let change = match kind {
            "file.changed" if event["change"] == "removed" => Change::Removed,
            "file.changed" => Change::Written,
            _ if event["decision"] == "deny" && (is_writing || kind == "file.remove") => {
                Change::Refused
            }
            _ if is_writing => {
                // A symbolic link's text is no file, but a hard link gives a way to write its target.
                let target = Some("target").filter(|_| event["type"] != "symlink");
                let names = ["path", "to"].into_iter().chain(target);
                let paths = names.filter_map(|name| self.on_host(event, event[name].as_str()?));
                return self.authored.extend(Vec::from_iter(paths));
            }
            _ => return,
        };
        self.add(event, None, Source::Change { path: plain(&event["path"]), change });
    }

    fn keep(
        &mut self,
        event: &Value,
        EvidenceItem { part, body, left_out, truncated, secrets }: EvidenceItem,
    ) -> io::Result<()> {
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
        let gap = |what: &str| lack.map(|lack| format!("{what} {lack} (event {})", event["seq"]));
        let evidence = match part {
            Part::Task => {
                self.case.task = text;
                return Ok(());
            }
            Part::Output { path } => {
                self.case
                    .gaps
                    .extend(gap(path.as_deref().unwrap_or("the output")).map(Gap::Output));
                (self.case.output, self.has_output) = (text, true);
                return Ok(());
            }
            Part::Response { request } if left_out == Some(Omission::Model) => {
                self.numbered.remove(&("request", request)).inspect(|&at| self.evidence[at] = None);
                return Ok(());
            }
            Part::Response { request } => self.evidence("request", request),
            Part::Process { process } => self.evidence("process", process.into()),
            Part::File { path, .. } => {
                let is_own = self
                    .on_host(event, &path)
                    .is_none_or(|path| path.ancestors().any(|own| self.authored.contains(own)));
                let evidence = self.add(event, None, Source::Read { path });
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

    fn add(
        &mut self,
        event: &Value,
        numbered_by: Option<&'static str>,
        source: Source,
    ) -> &mut Evidence {
        let key = numbered_by.and_then(|field| Some((field, event[field].as_u64()?)));
        self.numbered.extend(key.map(|key| (key, self.evidence.len())));
        let seq = event["seq"].as_u64();
        let text = String::new();
        self.evidence.push_mut(None).insert(Evidence {
            seq,
            source,
            text,
            origin: Origin::Observed,
        })
    }

    fn evidence(&mut self, field: &'static str, number: u64) -> Option<&mut Evidence> {
        self.evidence[*self.numbered.get(&(field, number))?].as_mut()
    }

    fn source(&mut self, event: &Value, field: &'static str) -> Option<&mut Source> {
        self.evidence(field, event[field].as_u64()?).map(|evidence| &mut evidence.source)
    }

    /// One file of the host can be in two shares.
    fn on_host(&self, event: &Value, path: &str) -> Option<PathBuf> {
        let (guest, host) = self.shares.get(&event["share"].as_u64()?)?;
        Some(host.join(Path::new(path).strip_prefix(guest).ok()?))
    }

    fn blob(&self, name: &str, limit: u64) -> io::Result<String> {
        let mut bytes = Vec::new();
        casemate_record::blob(self.directory, name)?.take(limit).read_to_end(&mut bytes)?;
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
    use serde_json::json;

    use super::*;

    #[test]
    fn an_output_with_a_mask_in_it_has_not_been_read_whole() {
        let gaps = |part: &str, secrets: usize| {
            let mut reading = Reading::new(Path::new("/nonexistent"));
            let event = json!({
                "kind": "evidence.keep", "part": part, "process": 1, "truncated": false, "secrets": secrets,
            });
            reading.note(&event).unwrap();
            reading.case.gaps
        };
        assert!(matches!(gaps("output", 1)[..], [Gap::Output(_)]));
        assert!(gaps("output", 0).is_empty() && gaps("process", 1).is_empty());
    }
}
