//! `exec`: one more process in a running container.

use anyhow::{Context, Result, ensure};
use casemate_control::Request;
use casemate_control::terminal::terminal_size;
use casemate_protocol::control::{Command, Output};
use oci_spec::runtime::Process;

use crate::arguments::Exec;
use crate::bundle::{capability, command, read_process};
use crate::proxy::{Child, Instruction};
use crate::state::{Runtime, Status};

impl Runtime {
    /// Gives the process's exit code, or with `--detach` 0 once it runs.
    pub fn exec(&self, args: &Exec) -> Result<u8> {
        let state = self.state(&args.id)?;
        ensure!(state.status != Status::Paused, "cannot exec in a paused container");
        ensure!(state.status == Status::Running, "container not running");
        let run =
            state.run.filter(|_| !state.is_pause).context("a pause container runs nothing")?;
        let base = state.process.context("the container has no process")?;
        let command = match &args.process {
            Some(file) => {
                let mut own = read_process(file)?;
                if own.capabilities().is_none() {
                    own.set_capabilities(base.capabilities().clone());
                }
                command(&own)?
            }
            None => with_flags(base, args)?,
        };
        let child = Child::spawn(command.output, &args.options, !args.detach)?;
        let request = Request::Exec { process: Box::new(command.into()) };
        child.instruct(&Instruction::Call { run, container: Some(state.id), request })?;
        child.write_pid_file(&args.options)?;
        if args.detach { Ok(0) } else { child.wait() }
    }
}

/// The container's own process, as the flags change it.
fn with_flags(mut base: Process, args: &Exec) -> Result<Command> {
    ensure!(!args.command.is_empty(), "give a command, or --process");
    if let Some((uid, gid)) = args.user {
        base.user_mut().set_uid(uid).set_gid(gid.unwrap_or(0));
    }
    let mut command = command(&base)?;
    command.args = args.command.iter().map(Into::into).collect();
    let variables = args.env.iter().map(|own| own.split_once('=').unwrap_or((own, "")));
    command.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
    if let Some(cwd) = &args.cwd {
        ensure!(cwd.is_absolute(), "--cwd must start with /");
        command.workdir = cwd.into();
    }
    command.output = if args.tty { Output::Terminal(terminal_size()) } else { Output::Pipes };
    let rights = command.rights.as_mut().context("the container's process has no rights")?;
    rights.groups.extend(&args.additional_gids);
    rights.no_new_privs |= args.no_new_privs;
    for name in &args.cap {
        let bit = capability(name)?;
        rights.capabilities[..3].iter_mut().for_each(|set| *set |= bit);
    }
    Ok(command)
}
