//! Keeps a collector up to date with the record, and says when it is too far behind.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use casemate_policy::{Collector, Policy};
use casemate_state::{Home, RunDirectory, SecretReader, beneath, read_cas};
use casemate_uploader::{UploadError, Uploader};

/// How long the end of a run waits for the cosignature on its seal.
const LAST_TRY: Duration = Duration::from_secs(20);

pub(crate) struct Upload {
    nudges: SyncSender<()>,
    results: Receiver<Result<u64, UploadError>>,
    max_lag: Duration,
    /// The size and time of each checkpoint that has yet to be cosigned.
    waiting: VecDeque<(u64, Instant)>,
    cosigned: u64,
    /// Why the latest try failed, if it did.
    outage: Option<String>,
}

/// The way to a policy's collector.
pub fn uploader(home: &Home, policy: &Policy, collector: &Collector) -> Result<Uploader> {
    let make = || {
        let token = SecretReader::new(home, policy, &collector.token).read();
        let token = token.context("cannot get its token")?;
        let read = |name| {
            let path = beneath(&policy.directory, name);
            home.check_author(&path).and_then(|()| read_cas(path))
        };
        let ca = collector.ca.as_deref().map(read).transpose()?;
        anyhow::Ok(Uploader::new(
            &collector.url,
            &collector.key,
            token.expose(),
            ca.as_deref().map(str::as_bytes),
        )?)
    };
    make().context("cannot use the policy's collector")
}

impl Upload {
    pub(crate) fn start(uploader: Uploader, max_lag: Duration, run: &RunDirectory) -> Result<Self> {
        let directory = run.path.clone();
        let run = run.id.clone();
        let (nudges, nudged) = mpsc::sync_channel(1);
        let (done, results) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            nudged.iter().all(|()| done.send(uploader.deliver(&directory, &run)).is_ok())
        })?;
        Ok(Self { nudges, results, max_lag, waiting: VecDeque::new(), cosigned: 0, outage: None })
    }

    /// Takes note of a checkpoint of `signed` events. Gives the reason if the guest must wait, and
    /// an error if the collector refuses the record.
    pub(crate) fn advance(&mut self, signed: u64) -> Result<Option<&str>> {
        self.take_results()?;
        if self.waiting.back().is_none_or(|(size, _)| *size < signed) {
            self.waiting.push_back((signed, Instant::now()));
        }
        self.waiting.retain(|(size, _)| *size > self.cosigned);
        let Some((_, since)) = self.waiting.front() else { return Ok(None) };
        let _ = self.nudges.try_send(());
        Ok((since.elapsed() >= self.max_lag)
            .then(|| self.outage.as_deref().unwrap_or("it is slow")))
    }

    /// Delivers the sealed record, of `signed` events. One that cannot be reached gets three tries.
    pub(crate) fn finish(mut self, signed: u64) -> Result<()> {
        let deadline = Instant::now() + LAST_TRY;
        let mut failures = 0;
        self.results.try_iter().for_each(drop);
        while self.cosigned < signed {
            let _ = self.nudges.try_send(());
            let result =
                self.results.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            self.take(result.ok().context("it does not answer")?)?;
            failures += u8::from(self.outage.is_some());
            if let Some(outage) = self.outage.take().filter(|_| failures > 2) {
                return Err(anyhow!(outage));
            }
        }
        Ok(())
    }

    /// An error is the collector's refusal.
    pub(crate) fn take_results(&mut self) -> Result<()> {
        while let Ok(result) = self.results.try_recv() {
            self.take(result)?;
        }
        Ok(())
    }

    fn take(&mut self, result: Result<u64, UploadError>) -> Result<()> {
        match result {
            Ok(cosigned) => {
                self.cosigned = cosigned;
                self.outage = None;
            }
            Err(error) if error.is_refusal() => {
                return Err(error).context("the collector refuses the record");
            }
            Err(error) => self.outage = Some(error.to_string()),
        }
        Ok(())
    }
}
