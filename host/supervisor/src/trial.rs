//! A sandbox that Casemate runs for its own ends, one command after another.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use casemate_protocol::control::{Attach, Command, ContainerId, Notice, Output, ProcessId};

use crate::sandbox::OUT_OF_TURN;
use crate::{Ending, Happening, Sandbox, jails};

const CONTAINER: ContainerId = ContainerId(0);
/// How long output may still take, once its command has ended.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Trial<'a> {
    sandbox: &'a mut Sandbox,
    processes: u32,
}

impl<'a> Trial<'a> {
    /// Returns when the guest is up.
    pub(crate) fn start(sandbox: &'a mut Sandbox) -> Result<Self> {
        sandbox.launch()?;
        sandbox.next(None)?;
        sandbox.create_container(CONTAINER)?;
        Ok(Self { sandbox, processes: 0 })
    }

    /// Gives the exit code, and the end of standard output followed by that of standard error.
    pub(crate) fn run(&mut self, command: Command, limit: Duration) -> Result<(u8, String)> {
        let process = ProcessId(self.processes);
        let command = Command { output: Output::Pipes, stdin: false, ..command };
        self.processes += 1;
        self.sandbox.spawn(process, CONTAINER, command.clone())?;
        let deadline = Instant::now().checked_add(limit);
        let mut outputs = Vec::new();
        let exit = loop {
            match self.sandbox.next(deadline)? {
                Some(Happening::Guest(Notice::Started(_))) if outputs.is_empty() => {
                    for stream in command.streams() {
                        let stream = self.sandbox.attach(&Attach::Stream(process, stream))?;
                        let (sender, tail) = std::sync::mpsc::channel();
                        let reader = jails::tail(stream)?;
                        std::thread::Builder::new()
                            .spawn(move || sender.send(reader.join().unwrap_or_default()))?;
                        outputs.push(tail);
                    }
                }
                Some(Happening::Guest(Notice::Exited(_, exit))) => break exit,
                Some(Happening::Guest(Notice::NotStarted { not_found, reason, .. })) => {
                    return Ok((
                        Ending::not_started(&command, not_found, &reason).exit_code(),
                        reason,
                    ));
                }
                Some(_) => bail!(OUT_OF_TURN),
                None => bail!("the guest did not finish a command within {limit:?}"),
            }
        };
        self.sandbox.record_exit(process, exit)?;
        let output =
            outputs.iter().flat_map(|tail| tail.recv_timeout(DRAIN_LIMIT).unwrap_or_default());
        Ok((exit.status, String::from_utf8_lossy(&Vec::from_iter(output)).into()))
    }

    /// The same for a script, as root.
    pub(crate) fn sh(&mut self, script: &str, limit: Duration) -> Result<(u8, String)> {
        let command = Command {
            args: ["/bin/sh", "-c", script].map(Into::into).into(),
            env: vec![("PATH".into(), crate::job::DEFAULT_PATH.into())],
            workdir: "/".into(),
            user: String::new(),
            stdin: false,
            output: Output::Pipes,
            rights: None,
        };
        self.run(command, limit)
    }
}
