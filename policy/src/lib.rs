//! Parses policies and decides requests by them. Pure: nothing here does I/O.
#![forbid(unsafe_code)]

mod address;
mod decide;
mod file;
mod host;
mod rule;

pub use decide::{Denial, Endpoint, Lookup, Route};
pub use file::{FILE_LIMIT, ParseError};
pub use host::{Host, HostError};

use rule::Rule;
use serde::{Deserialize, Serialize};

/// Everything that a sandbox may do. The default allows nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    egress: Vec<Rule>,
}

impl Policy {
    /// Reads a policy file. Its rules remember `name` and their line as their source.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, ParseError> {
        file::parse(name, bytes).map(|egress| Self { egress })
    }

    /// Adds the rule of an `--allow HOST[:PORT]` flag.
    pub fn allow(&mut self, target: &str) -> Result<(), ParseError> {
        let rule = Rule::from_flag(target)
            .map_err(|message| ParseError { place: format!("--allow {target}"), message })?;
        self.egress.push(rule);
        Ok(())
    }
}
