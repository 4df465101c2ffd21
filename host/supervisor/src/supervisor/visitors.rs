//! The commands and copies that clients of the control socket ask for.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Result;
use casemate_protocol::control::{Attach, Command};
use casemate_protocol::tree::Totals;
use casemate_record::{CopyDirection, Event};

use super::CONTAINER;
use super::lead::Stage;
use crate::control::{Answer, Call, Caller, Heard, Remark, Transfer};
use crate::execs::Execs;
use crate::{Order, Sandbox};

pub(super) struct Visitors {
    /// The sandbox's own command, which lends its environment, directory and user.
    base: Command,
    /// Calls that have yet to be taken up, by client.
    waiting: Vec<(u32, Caller, Call)>,
    pub(super) execs: Execs,
    /// By client: the way to answer it, the copy's number, and its stream.
    copies: HashMap<u32, (Caller, u32, UnixStream)>,
    last_copy: u32,
}

impl Visitors {
    pub(super) fn new(base: Command) -> Self {
        let (waiting, execs, copies) = Default::default();
        Self { base, waiting, execs, copies, last_copy: 0 }
    }

    /// Whether no client is waiting for anything.
    pub(super) fn is_empty(&self) -> bool {
        self.execs.is_empty() && self.copies.is_empty()
    }

    /// Takes up the waiting calls, once the sandbox's own command has started.
    pub(super) fn admit(&mut self, sandbox: &mut Sandbox, stage: Stage) -> Result<()> {
        if matches!(stage, Stage::Booting | Stage::Mounting | Stage::Starting) {
            return Ok(());
        }
        for (client, caller, call) in std::mem::take(&mut self.waiting) {
            match (stage, call) {
                (Stage::Running, Call::Exec(order)) => {
                    self.exec(sandbox, (client, caller), order)?
                }
                (Stage::Running, Call::Copy(copy)) => self.copy(sandbox, (client, caller), copy)?,
                (_, Call::Pod(_)) => {
                    caller.answer(&Answer::Refused("the sandbox is no pod".into()))
                }
                _ => caller.answer(&Answer::Refused("the sandbox is ending".into())),
            }
        }
        Ok(())
    }

    pub(super) fn on_client(&mut self, sandbox: &Sandbox, client: u32, heard: Heard) -> Result<()> {
        let remark = match heard {
            Heard::Call(caller, call) => {
                self.waiting.push((client, caller, call));
                return Ok(());
            }
            Heard::Remark(remark) => Some(remark),
            Heard::Left => None,
        };
        self.waiting.retain(|(number, ..)| *number != client);
        if let Some((caller, copy, _)) = self.copies.remove(&client) {
            let (Totals { entries, bytes, .. }, complete) = match remark {
                Some(Remark::Copied { totals, complete }) => (totals, complete),
                _ => Default::default(),
            };
            sandbox.record(&Event::CopyEnd { copy, entries, bytes, complete })?;
            caller.answer(&Answer::Recorded);
        }
        self.execs.on_remark(sandbox, client, remark)
    }

    /// Ends each copy that is still going, and records that.
    pub(super) fn cut_copies(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.copies.drain().try_for_each(|(_, (caller, copy, stream))| {
            let _ = stream.shutdown(Shutdown::Both);
            sandbox.record(&Event::CopyEnd { copy, entries: 0, bytes: 0, complete: false })?;
            caller.answer(&Answer::Recorded);
            Ok(())
        })
    }

    /// Tells those that are left that the sandbox has been ended or isolated.
    pub(super) fn dismiss(&mut self) {
        let refusal = Answer::Refused("the sandbox takes no more commands".into());
        self.waiting.drain(..).for_each(|(_, caller, _)| caller.answer(&refusal));
        self.execs.dismiss();
    }

    fn exec(&mut self, sandbox: &Sandbox, client: (u32, Caller), order: Order) -> Result<()> {
        let deadline = order.timeout.and_then(|limit| Instant::now().checked_add(limit));
        self.execs.start(sandbox, client, CONTAINER, order.over(&self.base), deadline).map(drop)
    }

    fn copy(
        &mut self,
        sandbox: &mut Sandbox,
        (client, caller): (u32, Caller),
        copy: Transfer,
    ) -> Result<()> {
        let Transfer { outward, host_path, guest_path, name } = copy;
        // As for a command, a relative path starts in the working directory.
        let path = std::path::Path::new(&self.base.workdir).join(guest_path).into_os_string();
        if path.len().max(host_path.len()) > 4096 {
            caller.answer(&Answer::Refused("a path is longer than 4096 bytes".into()));
            return Ok(());
        }
        let admitted = outward.as_ref().map(|own| sandbox.admit_copy(own, path.as_ref()));
        let (inward, admitted) = match admitted.transpose() {
            Ok(admitted) => (outward.is_none(), admitted),
            Err(error) => {
                caller.answer(&Answer::Refused(format!("{error:#}")));
                return Ok(());
            }
        };
        self.last_copy += 1;
        sandbox.record(&Event::CopyStart {
            copy: self.last_copy,
            direction: if inward { CopyDirection::In } else { CopyDirection::Out },
            host_path,
            guest_path: match &admitted {
                Some((_, fenced, _)) => casemate_shares::text(fenced.guest_path.as_bytes()),
                None => path.to_string_lossy().into(),
            },
            share: admitted.as_ref().map(|own| own.0),
            destination: outward.map(|own| own.shown()),
        })?;
        let container = CONTAINER;
        let user = self.base.user.clone();
        let stream = sandbox.attach(&match inward {
            true => Attach::CopyIn { container, path, name, user },
            false => Attach::CopyOut { container, path },
        })?;
        let mut streams = vec![stream.try_clone()?];
        if let Some((_, fenced, more)) = admitted {
            caller.answer(&Answer::Fenced(fenced));
            streams.extend(more);
        }
        caller.hand_over(&streams);
        self.copies.insert(client, (caller, self.last_copy, stream));
        Ok(())
    }
}
