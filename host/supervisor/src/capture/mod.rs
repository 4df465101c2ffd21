//! Keeps a run's task, material and output in its record, for `casemate judge`.

mod output_file;
mod redact;
mod transcript;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use casemate_protocol::control::{ProcessId, Stream};
use casemate_protocol::evidence::{
    self, Evidence, ITEM_LIMIT, LEAST_COST, Omission, RUN_LIMIT, Subject,
};
use casemate_record::{Event, EvidenceItem, Part};

use crate::jails::Jails;
use crate::lock;
use crate::recorder::Recorder;
use crate::secrets::Secrets;
use crate::spec::Spec;
pub(crate) use output_file::OutputFile;
use redact::Redactor;
use transcript::Transcript;

#[derive(Clone)]
pub(crate) struct Capture(Arc<Shared>);

struct Shared {
    recorder: Recorder,
    directory: PathBuf,
    redactor: Redactor,
    output_file: Option<OutputFile>,
    /// The bytes of material that may still be kept.
    budget: Mutex<usize>,
    /// Each with the number of its streams that have not ended.
    transcripts: Mutex<BTreeMap<TranscriptId, (Transcript, u8)>>,
}

/// Which transcript a stream goes to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TranscriptId {
    Process(u32),
    Output,
}

/// Adds a stream to its transcript, which is kept once all of its taps have been dropped.
pub(crate) struct Tap(Capture, TranscriptId);

impl Capture {
    /// `directory` is the record's.
    pub(crate) fn new(
        recorder: Recorder,
        directory: PathBuf,
        secrets: Secrets,
        output_file: Option<OutputFile>,
    ) -> Self {
        Self(Arc::new(Shared {
            recorder,
            directory,
            redactor: Redactor::new(secrets),
            output_file,
            budget: Mutex::new(RUN_LIMIT),
            transcripts: Mutex::default(),
        }))
    }

    /// Starts the parser that redacts, and keeps the task.
    pub(crate) fn start(&self, jails: &Jails, spec: &Spec) -> Result<()> {
        self.0.redactor.start(jails)?;
        let task = spec.main.as_ref().and_then(|main| main.task.clone()).unwrap_or_default();
        self.keep_start(Part::Task, Ok(task.into()))?;
        self.0.redactor.check()
    }

    /// Stores what a jail has sent, and gives its event. `share` is the one that the jail serves.
    pub(crate) fn admit(&self, evidence: Evidence, share: Option<u32>) -> Result<Event> {
        let part = match (evidence.subject, share) {
            (Subject::Response(request), None) => Part::Response { request },
            (Subject::File(path), Some(share)) => Part::File { share, path },
            _ => bail!("a jail sent material that it cannot have seen"),
        };
        let event =
            self.store(part, evidence.content.map(|content| vec![content]), evidence.truncated)?;
        self.0.redactor.check().map(|()| event)
    }

    /// Input has none. The first process is the agent. A process's taps must all be made before any
    /// is dropped.
    pub(crate) fn tap(&self, ProcessId(process): ProcessId, stream: Stream) -> Option<Tap> {
        let id = match stream {
            Stream::Stdin => return None,
            Stream::Stdout if process == 0 && self.0.output_file.is_none() => TranscriptId::Output,
            _ => TranscriptId::Process(process),
        };
        lock(&self.0.transcripts).entry(id).or_default().1 += 1;
        Some(Tap(self.clone(), id))
    }

    /// Keeps what has not ended, and the output's file. The guest is gone.
    pub(crate) fn finish(&self, note: fn(&str)) -> Result<()> {
        let kept = self.keep_rest(note).and_then(|()| self.0.redactor.check());
        self.0.redactor.stop();
        kept
    }

    fn keep_rest(&self, note: fn(&str)) -> Result<()> {
        let transcripts = std::mem::take(&mut *lock(&self.0.transcripts));
        for (id, (transcript, _)) in transcripts {
            self.keep_transcript(id, transcript, true)?;
        }
        let Some(output_file) = &self.0.output_file else { return Ok(()) };
        let content = output_file.read().map_err(|error| {
            note(&format!("cannot keep {} as the output: {error}", output_file.guest_path));
            Omission::Unreadable
        });
        self.keep_start(Part::Output { path: Some(output_file.guest_path.clone()) }, content)
    }

    fn keep_start(&self, part: Part, mut content: Result<Vec<u8>, Omission>) -> Result<()> {
        let truncated = content.as_ref().is_ok_and(|own| own.len() > ITEM_LIMIT);
        content.iter_mut().for_each(|own| own.truncate(ITEM_LIMIT));
        self.0.recorder.record(&self.store(part, content.map(|own| vec![own]), truncated)?)
    }

    fn keep_transcript(
        &self,
        id: TranscriptId,
        transcript: Transcript,
        is_cut: bool,
    ) -> Result<()> {
        let part = match id {
            TranscriptId::Process(process) => Part::Process { process },
            TranscriptId::Output => Part::Output { path: None },
        };
        self.0.recorder.record(&self.store(part, Ok(transcript.pieces()), is_cut)?)
    }

    /// There are gaps between `pieces`, and one after them if `is_cut`.
    fn store(
        &self,
        part: Part,
        pieces: Result<Vec<Vec<u8>>, Omission>,
        is_cut: bool,
    ) -> Result<Event> {
        let mut item =
            EvidenceItem { part, body: None, left_out: None, truncated: false, secrets: 0 };
        let redacted =
            pieces.and_then(|pieces| self.charge(&item.part, pieces)).and_then(|pieces| {
                let redacted =
                    self.0.redactor.redact(&pieces, is_cut).ok_or(Omission::Unreadable)?;
                item.truncated = is_cut || pieces.len() > 1;
                Ok(redacted)
            });
        match redacted {
            Ok((text, secrets)) => {
                // Left to the next checkpoint, thousands of them would hold up the supervisor.
                item.body = Some(self.0.recorder.synced_blob(&self.0.directory, &text)?);
                item.secrets = secrets;
            }
            Err(why) => item.left_out = Some(why),
        }
        Ok(Event::EvidenceKeep(item))
    }

    /// No amount of material keeps the task or the output out.
    fn charge(&self, part: &Part, pieces: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Omission> {
        if let Part::Task | Part::Output { .. } = part {
            return Ok(pieces);
        }
        if pieces.first().is_some_and(|start| evidence::is_binary(start)) {
            return Err(Omission::Binary);
        }
        let cost = pieces.iter().map(Vec::len).sum::<usize>().max(LEAST_COST);
        let budget = &mut *lock(&self.0.budget);
        *budget = budget.checked_sub(cost).ok_or(Omission::Full)?;
        Ok(pieces)
    }
}

impl Tap {
    pub(crate) fn add(&self, bytes: &[u8]) {
        if let Some((transcript, _)) = lock(&self.0.0.transcripts).get_mut(&self.1) {
            transcript.add(bytes);
        }
    }
}

impl Drop for Tap {
    /// The lock is held until it is kept, so that the record is not sealed first. The supervisor
    /// sees to a record that fails.
    fn drop(&mut self) {
        let mut all = lock(&self.0.0.transcripts);
        let Some((_, streams)) = all.get_mut(&self.1) else { return };
        *streams -= 1;
        if *streams == 0
            && let Some((transcript, _)) = all.remove(&self.1)
        {
            let _ = self.0.keep_transcript(self.1, transcript, false);
        }
    }
}
