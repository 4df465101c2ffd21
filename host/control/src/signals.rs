//! The signals that `run` and `exec` get on their command's behalf.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use casemate_protocol::control::Size;
use signal_hook::consts::*;
pub use signal_hook::iterator::Signals;

use crate::terminal::{is_closed_terminal, terminal_size};

/// How long a command has after the terminal that it was using has closed.
const HANG_UP_GRACE: Duration = Duration::from_secs(10);
/// A closed terminal shows as a signal and on each of its streams. The command gets one SIGHUP for all.
static HAS_HUNG_UP: AtomicBool = AtomicBool::new(false);

/// Those that are about this process itself, and those that cannot be caught.
#[rustfmt::skip]
const KEPT: [i32; 13] = [
    SIGKILL, SIGSTOP, SIGILL, SIGFPE, SIGSEGV, SIGBUS, SIGCHLD, SIGPIPE, SIGTTIN, SIGTTOU, SIGCONT,
    32, 33, // The C library's.
];

/// What a signal asks for.
#[derive(Clone, Copy, Debug)]
pub enum SignalAction {
    /// That the command, or its whole process group, gets this signal.
    Forward {
        /// Its number.
        signal: i32,
        /// Whether the group gets it.
        group: bool,
    },
    /// An end, with no more asking: it is the second SIGINT or SIGTERM, or a hang-up's time is over.
    Abort(i32),
    /// That the guest's terminal gets this size.
    Resize(Size),
    /// A pause, as for Ctrl-Z.
    Suspend,
}

/// Gives each action to `deliver`, until that returns false. `also` are more signals to catch.
pub fn watch(
    also: &[i32],
    deliver: impl Fn(SignalAction) -> bool + Send + 'static,
) -> io::Result<()> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let wanted = [SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];
    let mut signals = Signals::new(wanted.into_iter().chain(hangup).chain(also.iter().copied()))?;
    let mut asked_to_end = false;
    let action = move |signal| match signal {
        SIGWINCH => SignalAction::Resize(terminal_size()),
        SIGTSTP => SignalAction::Suspend,
        SIGINT | SIGTERM if std::mem::replace(&mut asked_to_end, true) => {
            SignalAction::Abort(signal)
        }
        // A terminal sends these to the whole foreground group.
        _ => SignalAction::Forward { signal, group: matches!(signal, SIGINT | SIGQUIT | SIGHUP) },
    };
    let is_news = |signal: &i32| {
        let streams = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        let is_hang_up = *signal == SIGHUP && streams.into_iter().any(is_closed_terminal);
        !is_hang_up || !HAS_HUNG_UP.swap(true, Ordering::SeqCst)
    };
    let pass = move || signals.forever().filter(is_news).map(action).all(deliver);
    thread::Builder::new().spawn(pass).map(drop)
}

/// For a terminal that has closed under a command: SIGHUP, and an end if the command outstays that.
pub(crate) fn hang_up(deliver: impl Fn(SignalAction) -> bool + Send + 'static) -> io::Result<()> {
    if !HAS_HUNG_UP.swap(true, Ordering::SeqCst) {
        deliver(SignalAction::Forward { signal: SIGHUP, group: true });
    }
    let end = move || {
        thread::sleep(HANG_UP_GRACE);
        deliver(SignalAction::Abort(SIGHUP));
    };
    thread::Builder::new().spawn(end).map(drop)
}

/// Catches every signal that can be meant for another process.
pub fn relayed_signals() -> io::Result<Signals> {
    Signals::new((1..=64).filter(|signal| !KEPT.contains(signal)))
}

impl SignalAction {
    /// The signal by which it ends everything. With no command to take them, more of them do.
    pub fn ends(self, has_command: bool) -> Option<i32> {
        match self {
            Self::Abort(signal) => Some(signal),
            Self::Forward { signal: SIGUSR1 | SIGUSR2, .. } | Self::Resize(_) | Self::Suspend => {
                None
            }
            Self::Forward { signal, .. } => (!has_command).then_some(signal),
        }
    }
}

/// A signal by its number or its name, as an image's `StopSignal` gives it.
pub fn signal_number(text: &str) -> Option<i32> {
    const REAL_TIME: i32 = 34;
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let is_named = |signal: &i32| {
        signal_hook::low_level::signal_name(*signal).is_some_and(|own| own[3..] == *name)
    };
    let number = match name.strip_prefix("RTMIN") {
        Some("") => Some(REAL_TIME),
        Some(offset) => offset.parse::<u8>().ok().map(|offset| REAL_TIME + i32::from(offset)),
        None => name.parse().ok().or_else(|| (1..32).find(is_named)),
    };
    number.filter(|number| (1..=64).contains(number))
}

/// As SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn signals_go_by_name_or_number() {
        let numbers =
            ["SIGQUIT", "int", "9", "SIGRTMIN+3", "0", "65", "SIG"].map(super::signal_number);
        assert_eq!(numbers, [Some(3), Some(2), Some(9), Some(37), None, None, None]);
    }
}
