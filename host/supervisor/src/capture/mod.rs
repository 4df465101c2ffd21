//! Keeps a run's task, material and output in its record, for `casemate judge`.

mod answer;
mod redact;
mod transcript;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Result, bail};
use casemate_protocol::control::{ProcessId, Stream};
use casemate_protocol::evidence::{
    self, Evidence, ITEM_LIMIT, LEAST_COST, Omission, RUN_LIMIT, Subject,
};
use casemate_record::{Event, EvidenceItem, Part};

use crate::recorder::Recorder;
use crate::secrets::Secrets;
use crate::shares::Shares;
use crate::{Spec, lock, stream};
use answer::AnswerFile;
use transcript::Transcript;

/// What stands for the part of a transcript that was dropped.
const GAP: &[u8] = b"\n[...]\n";

/// What a run's agent was asked, and where it answers.
#[derive(Default)]
pub struct Assignment {
    /// The task, in words.
    pub task: Option<String>,
    /// The guest's path of the file that is the output, in place of the command's standard output.
    pub output_file: Option<String>,
}

/// What has been checked before there is a record.
pub(crate) struct Plan {
    task: Option<String>,
    answer: Option<AnswerFile>,
}

#[derive(Clone)]
pub(crate) struct Capture(Arc<Archive>);

struct Archive {
    recorder: Recorder,
    directory: PathBuf,
    secrets: Secrets,
    answer: Option<AnswerFile>,
    /// The bytes of material that may still be kept.
    room: Mutex<usize>,
    /// Each with the number of its streams that have not ended.
    transcripts: Mutex<BTreeMap<Speaker, (Transcript, u8)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Speaker {
    Process(u32),
    Output,
}

/// Adds a stream to its transcript, which is kept once all of its taps have been dropped.
pub(crate) struct Tap(Capture, Speaker);

impl Plan {
    /// Unless capture is off.
    pub(crate) fn new(spec: &Spec, shares: &Shares) -> Result<Option<Self>> {
        let Assignment { task, output_file } = &spec.assignment;
        let plan = |_| {
            let answer = output_file.as_deref().map(|path| AnswerFile::find(path, shares));
            Ok(Self { task: task.clone(), answer: answer.transpose()? })
        };
        spec.policy.capture().map(plan).transpose()
    }

    pub(crate) fn start(
        self,
        recorder: &Recorder,
        directory: PathBuf,
        secrets: &Secrets,
    ) -> Result<Capture> {
        let capture = Capture(Arc::new(Archive {
            recorder: recorder.clone(),
            directory,
            secrets: secrets.clone(),
            answer: self.answer,
            room: Mutex::new(RUN_LIMIT),
            transcripts: Mutex::default(),
        }));
        let task = self.task.unwrap_or_default().into_bytes();
        capture.keep_start(Part::Task, Ok(task)).map(|()| capture)
    }
}

impl Capture {
    /// Stores what a jail has sent, and gives its event. `share` is the one that the jail serves.
    pub(crate) fn admit(&self, evidence: Evidence, share: Option<u32>) -> Result<Event> {
        let part = match (evidence.subject, share) {
            (Subject::Response(request), None) => Part::Response { request },
            (Subject::File(path), Some(share)) => Part::File { share, path },
            _ => bail!("a jail sent material that it cannot have seen"),
        };
        self.store(part, evidence.content.map(|content| vec![content]), evidence.truncated)
    }

    /// Input has none. The first process is the agent. A process's taps must all be made before any
    /// is dropped.
    pub(crate) fn tap(&self, ProcessId(process): ProcessId, stream: Stream) -> Option<Tap> {
        let speaker = match stream {
            Stream::Stdin => return None,
            Stream::Stdout if process == 0 && self.0.answer.is_none() => Speaker::Output,
            _ => Speaker::Process(process),
        };
        lock(&self.0.transcripts).entry(speaker).or_default().1 += 1;
        Some(Tap(self.clone(), speaker))
    }

    /// Keeps what has not ended, and the output's file. The guest is gone.
    pub(crate) fn finish(&self, note: fn(&str)) -> Result<()> {
        let transcripts = std::mem::take(&mut *lock(&self.0.transcripts));
        for (speaker, (transcript, _)) in transcripts {
            self.keep_transcript(speaker, transcript, true)?;
        }
        let Some(answer) = &self.0.answer else { return Ok(()) };
        let content = answer.read().map_err(|error| {
            note(&format!("cannot keep {} as the output: {error}", answer.guest_path));
            Omission::Unreadable
        });
        self.keep_start(Part::Output { path: Some(answer.guest_path.clone()) }, content)
    }

    fn keep_start(&self, part: Part, mut content: Result<Vec<u8>, Omission>) -> Result<()> {
        let truncated = content.as_ref().is_ok_and(|own| own.len() > ITEM_LIMIT);
        content.iter_mut().for_each(|own| own.truncate(ITEM_LIMIT));
        self.0.recorder.record(&self.store(part, content.map(|own| vec![own]), truncated)?)
    }

    fn keep_transcript(
        &self,
        speaker: Speaker,
        transcript: Transcript,
        is_cut: bool,
    ) -> Result<()> {
        let part = match speaker {
            Speaker::Process(process) => Part::Process { process },
            Speaker::Output => Part::Output { path: None },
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
        let mut kept =
            EvidenceItem { part, body: None, left_out: None, truncated: false, secrets: 0 };
        let pieces = match pieces.and_then(|pieces| self.charge(&kept.part, pieces)) {
            Ok(pieces) => pieces,
            Err(why) => {
                return Ok(Event::EvidenceKeep(EvidenceItem { left_out: Some(why), ..kept }));
            }
        };
        let known = self.0.secrets.forms();
        let mut clean = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            let cuts = (index > 0, is_cut || index + 1 < pieces.len());
            let (text, count) = redact::redact(piece, &known, cuts);
            clean.push(text);
            kept.secrets += count;
        }
        // Left to the next checkpoint, thousands of them would hold up the supervisor.
        let body = self.0.recorder.synced_blob(&self.0.directory, &clean.join(GAP))?;
        Ok(Event::EvidenceKeep(EvidenceItem {
            body: Some(body),
            truncated: is_cut || pieces.len() > 1,
            ..kept
        }))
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
        let room = &mut *lock(&self.0.room);
        *room = room.checked_sub(cost).ok_or(Omission::Full)?;
        Ok(pieces)
    }
}

impl Tap {
    pub(crate) fn add(&self, bytes: &[u8]) {
        if let Some((transcript, _)) = lock(&self.0.0.transcripts).get_mut(&self.1) {
            transcript.add(bytes);
        }
    }

    /// A stream that gives what `guest` does. It ends only once the tap has been dropped.
    pub(crate) fn relay(self, guest: UnixStream) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        thread::Builder::new().spawn(move || {
            let _ = stream::copy(guest, &ours, move |bytes| self.add(bytes));
        })?;
        Ok(theirs)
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
