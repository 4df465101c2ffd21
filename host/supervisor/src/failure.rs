//! Says why a sandbox broke.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::anyhow;
use casemate_jailer::Role;
use casemate_state::printable;

use crate::machine::Input;

const CONSOLE_LINES: usize = 8;
const LINE_LIMIT: usize = 200;

/// What the end of a jail means. `runs_guest` is the role whose clean exit is the guest's own.
pub(crate) fn diagnose(
    jail: Role,
    runs_guest: Role,
    status: &io::Result<ExitStatus>,
    stderr: &[u8],
) -> Option<Input> {
    let role = if jail == Role::Files { "file server" } else { jail.name() };
    let said = String::from_utf8_lossy(stderr);
    let said = said.lines().rfind(|line| !line.is_empty()).map(shown);
    Some(Input::Failed(match (status, said) {
        // The guest has let go of the share, and its changes are in the record.
        (Ok(status), _) if status.success() && jail == Role::Files => return None,
        (Ok(status), _) if status.success() && jail == runs_guest => {
            return Some(Input::GuestStopped);
        }
        (Ok(status), _) if status.success() => {
            return Some(Input::PeerClosed(anyhow!("the {role} ended")));
        }
        (Ok(status), Some(said)) if status.signal().is_none() => {
            anyhow!("the {role} failed: {said}")
        }
        (Ok(status), _) => anyhow!("the {role} was ended by {status}"),
        (Err(error), _) => anyhow!("cannot watch the {role}: {error}"),
    }))
}

/// The console's last lines as the rest of a message, with a panic's reason if that came earlier.
pub(crate) fn console_tail(console: &[u8]) -> String {
    let console = String::from_utf8_lossy(console);
    let lines: Vec<_> =
        console.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() {
        return ", and wrote nothing to its console. Check its kernel and memory".into();
    }
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(CONSOLE_LINES));
    let panic =
        earlier.iter().rfind(|line| line.contains("Kernel panic")).map(|line| [*line, "..."]);
    let quoted = panic.iter().flatten().chain(last).map(|line| format!("\n  | {}", shown(line)));
    format!("\nIts console ends:{}", quoted.collect::<String>())
}

fn shown(line: &str) -> String {
    printable(&line.chars().take(LINE_LIMIT).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panics_reason_outlasts_its_trace_and_escapes_are_disarmed() {
        let console = format!("Kernel panic - why\r\n{}\x1b[2J\r\n", "trace\r\n".repeat(50));
        let words = console_tail(console.as_bytes());
        assert!(words.contains("| Kernel panic - why\n") && !words.contains('\x1b'));
        assert_eq!(words.matches("trace").count(), CONSOLE_LINES - 1);
    }
}
