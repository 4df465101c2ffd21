//! Copies a process's standard streams, as opaque bytes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::signals::{SignalAction, hang_up};
use crate::terminal::is_closed_terminal;

/// Copies until either side closes, which is no error: the other side then sees the same.
/// `watch` sees each piece first.
pub fn copy(from: impl AsFd, to: impl AsFd, watch: impl Fn(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut step = || {
        let length = when_ready(&from, PollFlags::IN, || rustix::io::read(&from, &mut buffer[..]))?;
        let mut rest = &buffer[..length];
        if length > 0 {
            watch(rest);
        }
        while !rest.is_empty() {
            rest = &rest[when_ready(&to, PollFlags::OUT, || rustix::io::write(&to, rest))?..];
        }
        io::Result::Ok(length > 0)
    };
    loop {
        match step() {
            Ok(true) => {}
            Err(error)
                if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                return Err(error);
            }
            _ => return Ok(()),
        }
    }
}

/// Copies one of a command's outputs to ours. If that is a terminal which closes, the command is hung up
/// on, and the rest is dropped.
pub(crate) fn copy_output(
    from: impl AsFd,
    to: impl AsFd,
    deliver: impl Fn(SignalAction) -> bool + Send + 'static,
) -> io::Result<()> {
    match copy(&from, &to, |_| ()) {
        Err(_) if is_closed_terminal(&to) => {
            hang_up(deliver)?;
            copy(from, File::options().write(true).open("/dev/null")?, |_| ())
        }
        result => result,
    }
}

/// Copies stdin, and hangs up likewise. A background job waits for its terminal, since reading would stop it.
pub(crate) fn copy_input(
    to: impl AsFd,
    deliver: impl Fn(SignalAction) -> bool + Send + 'static,
) -> io::Result<()> {
    let is_in_background = || {
        rustix::termios::tcgetpgrp(io::stdin())
            .is_ok_and(|group| group != rustix::process::getpgrp())
    };
    while is_in_background() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let result = copy(io::stdin(), to, |_| ());
    if is_closed_terminal(io::stdin()) { hang_up(deliver) } else { result }
}

/// Whoever started us may have left our streams non-blocking.
fn when_ready(
    fd: &impl AsFd,
    flags: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = rustix::event::poll(&mut [PollFd::new(fd, flags)], None);
            }
            result => return Ok(result?),
        }
    }
}
