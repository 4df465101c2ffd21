//! Copies a process's standard streams, as opaque bytes.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

/// Copies until either side closes, which is no error: the other side then sees the same.
/// `watch` sees each piece first.
pub(crate) fn copy(from: impl AsFd, to: impl AsFd, watch: impl Fn(&[u8])) -> io::Result<()> {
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

/// Copies standard input. A background job waits for its terminal, since reading would stop it.
pub(crate) fn copy_input(to: impl AsFd) -> io::Result<()> {
    let is_in_background = || {
        rustix::termios::tcgetpgrp(io::stdin())
            .is_ok_and(|group| group != rustix::process::getpgrp())
    };
    while is_in_background() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    copy(io::stdin(), to, |_| ())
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
