//! The user's terminal, while a guest's terminal stands behind it.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use casemate_protocol::control::Size;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Stat};
use rustix::termios::{self, OptionalActions, Termios};

static IS_RAW: AtomicBool = AtomicBool::new(false);

/// The size of the terminal on any of our streams, or the traditional one.
pub fn terminal_size() -> Size {
    let sizes = [rustix::stdio::stdout(), rustix::stdio::stderr(), rustix::stdio::stdin()]
        .map(termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(Size { rows: 24, columns: 80 }, |size| Size {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Whether it was a terminal, and its window or connection has gone. `isatty` no longer says so.
pub(crate) fn is_closed_terminal(stream: impl AsFd) -> bool {
    let is_device = |stat: Stat| FileType::from_raw_mode(stat.st_mode).is_char_device();
    let watched = &mut [PollFd::new(&stream, PollFlags::empty())];
    rustix::fs::fstat(&stream).is_ok_and(is_device)
        && rustix::event::poll(watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().contains(PollFlags::HUP)
}

/// What ends a line of ours on standard error just now.
pub fn line_end() -> &'static str {
    if IS_RAW.load(Ordering::Relaxed) && termios::isatty(io::stderr()) { "\r\n" } else { "\n" }
}

/// While it lives every key goes to the guest, Ctrl-C included.
pub struct Raw(Termios);

impl Raw {
    /// For the terminal on standard input.
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        IS_RAW.store(true, Ordering::Relaxed);
        Ok(Self(before))
    }
}

impl Drop for Raw {
    /// Unread input is dropped: it may be the terminal's answer to a guest's query, and the user's
    /// shell would take it for typing.
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        let _ = termios::tcflush(io::stdin(), termios::QueueSelector::IFlush);
        IS_RAW.store(false, Ordering::Relaxed);
    }
}
