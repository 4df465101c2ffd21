//! Says why a sandbox broke.

use std::os::unix::process::ExitStatusExt;

use anyhow::anyhow;
use casemate_jailer::Role;

use crate::jails::Death;
use crate::printable;
use crate::sandbox::Message;

const CONSOLE_LINES: usize = 8;
const LINE_LIMIT: usize = 200;

/// What the end of a jail means. `runs_guest` is the role whose clean exit is the guest's own.
pub(crate) fn diagnose(death: &Death, runs_guest: Role) -> Option<Message> {
    let role = if death.role == Role::Files { "file server" } else { death.role.name() };
    let said = String::from_utf8_lossy(&death.stderr);
    let said = said.lines().rfind(|line| !line.is_empty()).map(shown);
    Some(Message::Broke(match (&death.status, said) {
        // The guest has let go of the share, and its changes are in the record.
        (Ok(status), _) if status.success() && death.role == Role::Files => return None,
        (Ok(status), _) if status.success() && death.role == runs_guest => {
            return Some(Message::Stopped);
        }
        (Ok(status), _) if status.success() => {
            return Some(Message::Echo(anyhow!("the {role} ended")));
        }
        (Ok(status), Some(said)) if status.signal().is_none() => {
            anyhow!("the {role} failed: {said}")
        }
        (Ok(status), _) => anyhow!("the {role} was ended by {status}"),
        (Err(error), _) => anyhow!("cannot watch the {role}: {error}"),
    }))
}

/// The console's last lines as the rest of a message, with a panic's reason if that came earlier.
pub(crate) fn last_words(console: &[u8]) -> String {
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
        let words = last_words(console.as_bytes());
        assert!(words.contains("| Kernel panic - why\n") && !words.contains('\x1b'));
        assert_eq!(words.matches("trace").count(), CONSOLE_LINES - 1);
    }
}
