//! Starts one process, with its user, its environment, and its pipes or terminal.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child};

use casemate_protocol::control::{Command, Output, Size, Stream};
use rustix::process::{Gid, Uid};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::Winsize;
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::trust_store;
use crate::user::User;

pub struct Launched {
    pub child: Child,
    /// Our ends of the streams that the host is to attach.
    pub streams: HashMap<Stream, OwnedFd>,
    pub terminal: Option<Terminal>,
}

pub struct Terminal {
    pub master: OwnedFd,
    /// Held until the process ends, since it may close its own and open `/dev/tty` later.
    pub slave: Option<OwnedFd>,
}

/// Starts `command` in the container that this thread is in, in a session of its own and in the
/// cgroup whose `cgroup.procs` is `procs_file`. `pre_exec` is the child's last step. It must take no lock but the
/// allocator's, which the C library keeps usable after a fork.
pub fn launch(
    command: &Command,
    procs_file: File,
    pre_exec: impl Fn(&User) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<Launched> {
    let user = User::find(&command.user)?;
    let (program, args) = command.args.split_first().ok_or(ErrorKind::NotFound)?;
    let workdir = Path::new(&command.workdir);
    fs::create_dir_all(workdir)
        .map_err(|error| io::Error::other(format!("cannot make {}: {error}", workdir.display())))?;

    let mut child = process::Command::new(program);
    child.args(args).current_dir(workdir).env_clear().env("HOME", &user.home);
    child.env("HOSTNAME", &*rustix::system::uname().nodename().to_string_lossy());
    child.envs(matches!(command.output, Output::Terminal(_)).then_some(("TERM", "xterm")));
    child.envs(command.env.iter().cloned()).envs(trust_store::variables(command));
    let (streams, terminal) = connect(&mut child, command, &user)
        .map_err(|error| io::Error::other(format!("cannot make its streams: {error}")))?;

    let has_terminal = terminal.is_some();
    let enter = move || {
        rustix::io::write(&procs_file, b"0")?;
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        pre_exec(&user)
    };
    // SAFETY: it only allocates and makes system calls, both of which work between fork and exec.
    unsafe { child.pre_exec(enter) };
    Ok(Launched { child: child.spawn()?, streams, terminal })
}

pub fn become_user(user: &User) -> io::Result<()> {
    set_thread_groups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))?;
    set_thread_gid(Gid::from_raw(user.gid))?;
    Ok(set_thread_uid(Uid::from_raw(user.uid))?)
}

pub fn resize(terminal: impl AsFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

/// The child's ends belong to the user, who could not otherwise open `/dev/stdout`.
fn connect(
    child: &mut process::Command,
    command: &Command,
    user: &User,
) -> io::Result<(HashMap<Stream, OwnedFd>, Option<Terminal>)> {
    let wanted = command.streams();
    let mut ours = HashMap::new();
    if let Output::Terminal(size) = command.output {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        resize(&master, size)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        fchown(&slave, Some(user.uid), None)?;
        child.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave.try_clone()?);
        for stream in wanted {
            ours.insert(stream, master.try_clone()?);
        }
        return Ok((ours, Some(Terminal { master, slave: Some(slave) })));
    }
    let mut child_end = |stream| {
        if !wanted.contains(&stream) {
            return Ok(process::Stdio::null());
        }
        let (reader, writer) = io::pipe()?;
        fchown(&reader, Some(user.uid), Some(user.gid))?;
        let (parent, child): (OwnedFd, OwnedFd) = match stream {
            Stream::Stdin => (writer.into(), reader.into()),
            Stream::Stdout | Stream::Stderr => (reader.into(), writer.into()),
        };
        ours.insert(stream, parent);
        io::Result::Ok(child.into())
    };
    child.stdin(child_end(Stream::Stdin)?);
    child.stdout(child_end(Stream::Stdout)?).stderr(child_end(Stream::Stderr)?);
    Ok((ours, None))
}
