//! A pod's containers, each from its creation until nothing is left of it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use casemate_protocol::bundle::ContainerOp;
use casemate_protocol::control::{Command, ContainerId, Exit, Notice, ProcessId, Request};
use casemate_record::{ContainerAction, Event};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use super::volumes::Volumes;
use super::{Ask, Container, OUT_OF_TURN};
use crate::control::{Answer, Caller, Remark};
use crate::execs::Execs;
use crate::{Ending, Home, Sandbox, printable};

/// How long a guest has to kill the only container that it has, before it is ended itself.
const KILL_LIMIT: Duration = Duration::from_secs(3);

pub(super) struct Members {
    all: Vec<Member>,
    made: u32,
    is_single: bool,
    volumes: Volumes,
    execs: Execs,
    /// Those who wait for a [`Notice::ContainerOpDone`], in order, with when it is due.
    tending: VecDeque<(Caller, Instant)>,
    /// The execs of which the guest has yet to speak, with when that is due.
    starting: Vec<(ProcessId, Instant)>,
    /// How long the guest may take over anything.
    patience: Duration,
}

struct Member {
    id: String,
    number: ContainerId,
    command: Command,
    stand_in: (u32, Caller),
    stage: Stage,
    is_built: bool,
    process: Option<ProcessId>,
    /// Who waits for its start.
    starter: Option<Caller>,
    /// Set while the guest owes an answer.
    due: Option<Instant>,
    is_killed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Created,
    Running,
    Retiring(Exit),
    Retired(Exit),
}

impl Members {
    pub(super) fn new(is_single: bool, patience: Duration) -> Self {
        let (all, volumes, execs, tending, starting) = Default::default();
        Self { all, made: 0, is_single, volumes, execs, tending, starting, patience }
    }

    pub(super) fn prepare(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        self.volumes.prepare(sandbox)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether no stand-in has output to take.
    pub(super) fn is_unattended(&self) -> bool {
        self.execs.is_empty()
    }

    /// That of the only container, once that is over.
    pub(super) fn last_exit(&self) -> Option<Exit> {
        self.all.first().filter(|_| self.is_single).and_then(|member| member.last_exit(&self.execs))
    }

    /// What it is for the sandbox to end just now.
    pub(super) fn ending(&self) -> Ending {
        let in_order = self.is_empty().then_some(Exit { status: 0, out_of_memory: false });
        self.last_exit().or(in_order).map_or(Ending::Cut, Ending::Exited)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let others =
            [self.tending.front().map(|own| own.1), self.starting.first().map(|own| own.1)];
        self.all.iter().map(|own| own.due).chain(others).flatten().min()
    }

    /// Gives a guest that has been paused that much longer.
    pub(super) fn postpone(&mut self, time: Duration) {
        let deadlines = self.all.iter_mut().filter_map(|own| own.due.as_mut());
        let deadlines = deadlines.chain(self.starting.iter_mut().map(|own| &mut own.1));
        deadlines.chain(self.tending.iter_mut().map(|own| &mut own.1)).for_each(|due| *due += time);
    }

    /// Lets go of those that are over. False if the VM must end, since only that will kill one.
    pub(super) fn advance(&mut self, sandbox: &mut Sandbox, now: Instant) -> Result<bool> {
        if self.all.iter().any(|own| own.is_killed && own.due.is_some_and(|due| now >= due)) {
            return Ok(false);
        }
        if self.deadline().is_some_and(|due| now >= due) {
            bail!("the guest has not answered for {:?} (see boot_timeout)", self.patience);
        }
        // The only container's stand-in waits for the seal.
        let is_over = |own: &mut Member| !self.is_single && own.last_exit(&self.execs).is_some();
        for member in self.all.extract_if(.., is_over) {
            member.stand_in.1.answer(&Answer::Recorded);
            sandbox.jails.tidy();
        }
        Ok(true)
    }

    pub(super) fn on_ask(
        &mut self,
        home: &Home,
        sandbox: &mut Sandbox,
        client: (u32, Caller),
        ask: Ask,
    ) -> Result<()> {
        let caller = client.1.clone();
        let refuse = |reason: String| {
            caller.answer(&Answer::Refused(reason));
            Ok(())
        };
        let id = match &ask {
            Ask::Start(id) | Ask::Exec(id, _) | Ask::Signal { id, .. } | Ask::Tend(id, _) => id,
            Ask::Create(container) => &container.id,
            Ask::Vacate => return refuse("other containers are running in its VM".into()),
        };
        let found = self.all.iter().position(|member| member.id == *id);
        let state = found.map(|index| (index, self.all[index].stage, self.all[index].is_built));
        match (ask, state) {
            (Ask::Create(container), None) if self.made == 0 || !self.is_single => {
                // If it was the record that failed, the next checkpoint ends the sandbox.
                let created = self.create(home, sandbox, client, *container);
                created.or_else(|error| refuse(format!("{error:#}")))
            }
            (Ask::Create(_), _) => {
                refuse("the VM has a container with that id, or is for one alone".into())
            }
            (Ask::Start(_), Some((index, Stage::Created, true))) => {
                let member = &mut self.all[index];
                let stand_in = member.stand_in.clone();
                let command = member.command.clone();
                member.process =
                    Some(self.execs.start(sandbox, stand_in, member.number, command, None)?);
                (member.stage, member.starter) = (Stage::Running, Some(caller));
                member.due = Some(Instant::now() + self.patience);
                Ok(())
            }
            (Ask::Start(_), _) => refuse("container is not in the created state".into()),
            (Ask::Exec(_, mut command), Some((index, Stage::Running, _))) => {
                sandbox.canaries.add_to(&mut command);
                let number = self.all[index].number;
                let process = self.execs.start(sandbox, client, number, *command, None)?;
                self.starting.push((process, Instant::now() + self.patience));
                Ok(())
            }
            (Ask::Signal { signal, all, .. }, Some((index, ..))) => {
                self.signal(sandbox, index, signal, all, caller)
            }
            (Ask::Tend(_, care), Some((index, Stage::Created | Stage::Running, true))) => {
                self.tend(sandbox, index, care, caller)
            }
            // Orchestrators know these words.
            _ => refuse("container not running".into()),
        }
    }

    pub(super) fn on_remark(
        &mut self,
        sandbox: &mut Sandbox,
        client: u32,
        remark: Remark,
    ) -> Result<()> {
        self.execs.on_remark(sandbox, client, Some(remark))
    }

    pub(super) fn on_left(&mut self, sandbox: &mut Sandbox, client: u32) -> Result<()> {
        self.execs.on_remark(sandbox, client, None)?;
        let theirs = self.all.iter().position(|member| member.stand_in.0 == client);
        theirs.map_or(Ok(()), |index| self.retire(sandbox, index, by_signal(SIGKILL)))
    }

    pub(super) fn on_notice(&mut self, sandbox: &mut Sandbox, notice: Notice) -> Result<()> {
        let find = |wanted: &dyn Fn(&Member) -> bool| self.all.iter().position(wanted);
        let reports = |why: &str| format!("the guest reports: {}", printable(why));
        match notice {
            Notice::Built(number, failure) => {
                let index =
                    find(&|own| own.number == number && !own.is_built).context(OUT_OF_TURN)?;
                let member = &mut self.all[index];
                member.is_built = true;
                member.due.take_if(|_| member.stage == Stage::Created);
                let Some(why) = failure else {
                    member.stand_in.1.answer(&Answer::Done);
                    return Ok(());
                };
                member.stand_in.1.answer(&Answer::Refused(reports(&why)));
                self.retire(sandbox, index, Exit { status: 125, out_of_memory: false })
            }
            Notice::ContainerOpDone(result) => {
                let (caller, _) = self.tending.pop_front().context(OUT_OF_TURN)?;
                caller.answer(
                    &result.map_or_else(|why| Answer::Refused(reports(&why)), Answer::Tended),
                );
                Ok(())
            }
            Notice::Retired(number) => {
                let index = find(&|own| own.number == number).context(OUT_OF_TURN)?;
                let member = &mut self.all[index];
                let Stage::Retiring(exit) = member.stage else { bail!(OUT_OF_TURN) };
                member.stage = Stage::Retired(exit);
                self.volumes.close(number);
                member.settle(&self.execs);
                Ok(())
            }
            notice => self.on_process(sandbox, notice),
        }
    }

    /// As `casemate stop` does.
    pub(super) fn ask_to_end(&mut self, sandbox: &Sandbox) -> Result<()> {
        let running = self.all.iter().filter(|member| member.stage == Stage::Running);
        running
            .filter_map(|own| own.process)
            .try_for_each(|own| sandbox.signal(own, SIGTERM, false))
    }

    /// When the VM is about to be ended under its containers, keeps what they wrote through mappings.
    pub(super) fn flush(&self, sandbox: &mut Sandbox) -> Result<()> {
        let mut requests = Vec::new();
        let mut awaited = Vec::new();
        for member in &self.all {
            match member.stage {
                Stage::Running => requests.push(Request::Retire(member.number, Vec::new())),
                Stage::Retiring(_) => {}
                Stage::Created | Stage::Retired(_) => continue,
            }
            awaited.push(Notice::Retired(member.number));
        }
        if awaited.is_empty() {
            return Ok(());
        }
        sandbox.flush_shares(requests, |notice| {
            awaited.retain(|own| own != notice);
            awaited.is_empty()
        })
    }

    /// Answers each client that waits for the guest. The stand-ins of containers wait on, for the end.
    pub(super) fn refuse_askers(&mut self, reason: &str) {
        self.execs.dismiss();
        let starters = self.all.iter_mut().filter_map(|member| member.starter.take());
        let askers = starters.chain(self.tending.drain(..).map(|(caller, _)| caller));
        askers.for_each(|caller| caller.answer(&Answer::Refused(reason.into())));
    }

    /// Tells all that are left that the sandbox has ended, and why if it failed.
    pub(super) fn dismiss(mut self, failure: Option<String>) {
        let reason = failure.clone().unwrap_or("the pod has ended".into());
        for member in self.all.iter().filter(|member| failure.is_some() || !member.is_built) {
            member.stand_in.1.answer(&Answer::Refused(reason.clone()));
        }
        self.refuse_askers(&reason);
        for Member { stand_in: (_, caller), stage, .. } in &self.all {
            if *stage == Stage::Created {
                caller.answer(&Answer::Ended(Ending::Cut));
            }
            caller.answer(&Answer::Recorded);
        }
    }

    fn create(
        &mut self,
        home: &Home,
        sandbox: &mut Sandbox,
        stand_in: (u32, Caller),
        Container { id, directory, mut bundle, binds, protected, owners, not_applied }: Container,
    ) -> Result<()> {
        let number = ContainerId(self.made);
        self.made += 1;
        home.add_name(&sandbox.directory.id, &id)?;
        sandbox.shares.protect(protected);
        sandbox.canaries.add_to(&mut bundle.command);
        sandbox.secrets.disguise(&mut bundle.command);
        let places =
            self.volumes.open(sandbox, (number, &id), &binds, owners, &mut bundle.mounts)?;
        sandbox.record(&Event::ContainerCreate {
            container: number.0,
            id: id.clone(),
            bundle: directory.to_string_lossy().into(),
            shares: places.iter().map(|place| place.share.0).collect(),
            not_applied,
        })?;
        self.all.push(Member {
            id,
            number,
            command: bundle.command.clone(),
            stand_in,
            stage: Stage::Created,
            is_built: false,
            process: None,
            starter: None,
            due: Some(Instant::now() + self.patience),
            is_killed: false,
        });
        sandbox.send(Request::Build { container: number, bundle: bundle.into(), places })
    }

    fn signal(
        &mut self,
        sandbox: &mut Sandbox,
        index: usize,
        signal: i32,
        all: bool,
        caller: Caller,
    ) -> Result<()> {
        let member = &mut self.all[index];
        if signal == SIGKILL && !std::mem::replace(&mut member.is_killed, true) {
            let limit = if self.is_single { KILL_LIMIT } else { self.patience };
            member.due = member.last_exit(&self.execs).is_none().then(|| Instant::now() + limit);
        }
        match (member.stage, member.process) {
            (Stage::Running, _) if all && signal != SIGKILL => {
                return self.tend(sandbox, index, ContainerOp::Signal(signal), caller);
            }
            (Stage::Running, Some(process)) => sandbox.signal(process, signal, false)?,
            (Stage::Created, _)
                if [SIGKILL, SIGTERM, SIGINT, SIGQUIT, SIGHUP].contains(&signal) =>
            {
                self.retire(sandbox, index, by_signal(signal))?;
            }
            _ => {}
        }
        caller.answer(&Answer::Done);
        Ok(())
    }

    fn tend(
        &mut self,
        sandbox: &Sandbox,
        index: usize,
        care: ContainerOp,
        caller: Caller,
    ) -> Result<()> {
        let number = self.all[index].number;
        let change = match care {
            ContainerOp::Freeze(true) => Some(ContainerAction::Pause),
            ContainerOp::Freeze(false) => Some(ContainerAction::Resume),
            ContainerOp::Limit(_) => Some(ContainerAction::Limit),
            ContainerOp::Signal(_) => Some(ContainerAction::Signal),
            ContainerOp::Measure => None,
        };
        if let Some(change) = change {
            sandbox.record(&Event::ContainerChange { container: number.0, change })?;
        }
        self.tending.push_back((caller, Instant::now() + self.patience));
        sandbox.send(Request::ContainerOp(number, care))
    }

    fn on_process(&mut self, sandbox: &mut Sandbox, notice: Notice) -> Result<()> {
        let process = notice.process().context(OUT_OF_TURN)?;
        self.starting.retain(|own| own.0 != process);
        let Some(index) = self.all.iter().position(|member| member.process == Some(process)) else {
            return self.execs.on_notice(sandbox, notice);
        };
        let (answer, exit) = match &notice {
            Notice::NotStarted { not_found, reason, .. } => {
                let ending = Ending::not_started(&self.all[index].command, *not_found, reason);
                let exit = Exit { status: ending.exit_code(), out_of_memory: false };
                (
                    Answer::Refused(format!("its process cannot start: {}", printable(reason))),
                    Some(exit),
                )
            }
            Notice::Exited(_, exit) => (Answer::Done, Some(*exit)),
            _ => (Answer::Done, None),
        };
        self.execs.on_notice(sandbox, notice)?;
        let member = &mut self.all[index];
        member.starter.take().inspect(|starter| starter.answer(&answer));
        member.settle(&self.execs);
        exit.map_or(Ok(()), |exit| self.retire(sandbox, index, exit))
    }

    fn retire(&mut self, sandbox: &mut Sandbox, index: usize, exit: Exit) -> Result<()> {
        let member = &mut self.all[index];
        match member.stage {
            Stage::Retiring(_) | Stage::Retired(_) => return Ok(()),
            Stage::Created => member.stand_in.1.answer(&Answer::Ended(Ending::Exited(exit))),
            Stage::Running => {}
        }
        member.stage = Stage::Retiring(exit);
        member.due =
            member.due.filter(|_| member.is_killed).or(Some(Instant::now() + self.patience));
        sandbox.record(&Event::ContainerChange {
            container: member.number.0,
            change: ContainerAction::Remove,
        })?;
        let unused = self.volumes.release(sandbox, member.number);
        sandbox.send(Request::Retire(member.number, unused))
    }
}

impl Member {
    /// How it ended, once its files are on the host and its output has been taken.
    fn last_exit(&self, execs: &Execs) -> Option<Exit> {
        let Stage::Retired(exit) = self.stage else { return None };
        (!self.process.is_some_and(|process| execs.has(process))).then_some(exit)
    }

    /// Drops its deadline if the guest owes nothing. A slow reader is no fault of the guest's.
    fn settle(&mut self, execs: &Execs) {
        let is_waiting = self.is_killed || matches!(self.stage, Stage::Retiring(_));
        if !is_waiting || self.last_exit(execs).is_some() {
            self.due = None;
        }
    }
}

fn by_signal(signal: i32) -> Exit {
    Exit { status: Ending::Interrupted(signal).exit_code(), out_of_memory: false }
}
