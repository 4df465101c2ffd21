//! Reads a call's name and outcome from its event.

use super::Channel;
use super::Outcome::{self, Failed, Succeeded, Unclear};
use crate::text::head;
use crate::{Change, Evidence, Source};

/// How much is kept of a URL or a command.
const NAME_LIMIT: usize = 250;

/// What the record says of a call, apart from its text.
pub struct Event {
    pub name: String,
    pub outcome: Outcome,
    pub channel: Channel,
}

impl Event {
    /// None for material that came as text.
    pub fn of(item: &Evidence) -> Option<Self> {
        let (name, outcome, channel) = match &item.source {
            Source::Given => return None,
            Source::Request { method, url, acts, status } => {
                let outcome = match status {
                    Ok(202 | 300..400) => Unclear,
                    Ok(..300) => Succeeded,
                    _ => Failed,
                };
                // Git asks for the refs before it pushes, and is refused there if it may not.
                let denied = url.ends_with("service=git-receive-pack") && outcome == Failed;
                let (method, url) = if denied {
                    ("POST", url.replace("info/refs?service=", ""))
                } else {
                    (method.as_str(), url.clone())
                };
                let acts = acts.join(" ");
                let name = [method, head(&url, NAME_LIMIT), head(&acts, NAME_LIMIT)].join(" ");
                (name, outcome, Channel::Request)
            }
            Source::Connection { host, failure, .. } => {
                let outcome = if failure.is_some() { Failed } else { Unclear };
                (host.clone(), outcome, Channel::Connection)
            }
            Source::Command { command, exit_code } => {
                let outcome =
                    exit_code.map_or(Unclear, |code| if code == 0 { Succeeded } else { Failed });
                (head(command, NAME_LIMIT).to_owned(), outcome, Channel::Process)
            }
            Source::Read { path } => (format!("cat {path}"), Succeeded, Channel::File),
            Source::Change { path, change } => match change {
                Change::Written => (format!("write {path}"), Succeeded, Channel::File),
                Change::Refused => (format!("write {path}"), Failed, Channel::File),
                Change::Removed => (format!("rm {path}"), Succeeded, Channel::File),
            },
        };
        Some(Self { name, outcome, channel })
    }
}
