//! `exec`: one more process in a running container.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_control::terminal::terminal_size;
use casemate_protocol::control::{Command, Output};

use crate::bundle::{capability, command, read_process};
use crate::proxy::{Child, Instruction, ProcessOptions};
use crate::{Runtime, Status};

/// How a process differs from the container's own.
#[derive(Default)]
pub struct ExecOverrides {
    /// Its program and arguments.
    pub args: Vec<String>,
    /// Each `NAME=value` to add.
    pub env: Vec<String>,
    /// Its working directory.
    pub cwd: Option<PathBuf>,
    /// Its user, and perhaps its group.
    pub user: Option<(u32, Option<u32>)>,
    /// Groups to add.
    pub groups: Vec<u32>,
    /// The names of capabilities to add.
    pub capabilities: Vec<String>,
    /// Whether it gets a terminal.
    pub terminal: bool,
    /// Whether it gets `no_new_privs`, if the container's own does not.
    pub no_new_privs: bool,
}

impl Runtime {
    /// Returns when it runs. It is the process in `file`, or else the container's own with `changes`.
    pub fn exec(
        &self,
        id: &str,
        file: Option<&Path>,
        changes: ExecOverrides,
        options: &ProcessOptions,
    ) -> Result<Child> {
        let state = self.state(id)?;
        ensure!(state.status != Status::Paused, "cannot exec in a paused container");
        ensure!(state.status == Status::Running, "container not running");
        let run =
            state.run.filter(|_| !state.is_pause).context("a pause container runs nothing")?;
        let mut base = state.process.context("the container has no process")?;
        let command = match file {
            Some(file) => {
                let mut own = read_process(file)?;
                if own.capabilities().is_none() {
                    own.set_capabilities(base.capabilities().clone());
                }
                command(&own)?
            }
            None => {
                let mut user = base.user().clone();
                if let Some((uid, gid)) = changes.user {
                    user.set_uid(uid).set_gid(gid.unwrap_or(0));
                }
                base.set_user(user);
                changes.apply(command(&base)?)?
            }
        };
        let child = Child::spawn(command.output, options)?;
        child.instruct(&Instruction::Exec(run, id.into(), command.into()))?;
        child.announce(options).map(|()| child)
    }
}

impl ExecOverrides {
    fn apply(self, mut command: Command) -> Result<Command> {
        ensure!(!self.args.is_empty(), "give a command, or --process");
        command.args = self.args.into_iter().map(Into::into).collect();
        let variables = self.env.iter().map(|own| own.split_once('=').unwrap_or((own, "")));
        command.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
        if let Some(cwd) = self.cwd {
            ensure!(cwd.is_absolute(), "--cwd must start with /");
            command.workdir = cwd.into();
        }
        command.output =
            if self.terminal { Output::Terminal(terminal_size()) } else { Output::Pipes };
        let rights = command.rights.as_mut().context("the container's process has no rights")?;
        rights.groups.extend(self.groups);
        rights.no_new_privs |= self.no_new_privs;
        for name in &self.capabilities {
            let bit = capability(name)?;
            rights.capabilities[..3].iter_mut().for_each(|set| *set |= bit);
        }
        Ok(command)
    }
}
