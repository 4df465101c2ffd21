//! What is remembered of a device across crashes and reboots.

use std::io;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Address;
use crate::store::{Store, printable};

const FILE: &str = "state.json";
const VERSION: u32 = 1;

/// What earlier holders did with a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct History {
    /// The last holder called `begin` and never `finish`.
    pub abandoned: bool,
    /// It has been scrubbed, and has had no tenant since.
    pub scrubbed: bool,
    /// It has had a tenant.
    pub used: bool,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    version: u32,
    pub used: bool,
    pub scrubbed: bool,
    /// It has not been reset since its last tenant.
    pub unfinished: bool,
    pub quarantine: Option<String>,
}

impl State {
    const NEW: Self = Self {
        version: VERSION,
        used: false,
        scrubbed: false,
        unfinished: false,
        quarantine: None,
    };

    fn parse(bytes: &[u8]) -> Result<Self> {
        let state: Self = serde_json::from_slice(bytes)?;
        ensure!(state.version == VERSION, "it has version {}, not {VERSION}", state.version);
        Ok(state)
    }
}

impl Store {
    /// A state that cannot be read is taken to be the worst that it could be.
    pub fn state(&self, address: Address) -> State {
        let read = match self.device_directory(address).and_then(|directory| directory.read(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return State::NEW,
            Err(error) => Err(error.into()),
            Ok(bytes) => State::parse(&bytes),
        };
        let state = read.unwrap_or_else(|error| State {
            used: true,
            unfinished: true,
            quarantine: Some(format!("its state cannot be read ({error})")),
            ..State::NEW
        });
        State { quarantine: state.quarantine.as_deref().map(printable), ..state }
    }

    /// The caller holds the device's lock.
    pub fn save(&self, address: Address, state: &State) -> Result<()> {
        let text = serde_json::to_string_pretty(state)? + "\n";
        self.device_directory(address)
            .and_then(|directory| directory.replace(FILE, text.as_bytes()))
            .with_context(|| format!("cannot write {}/{address}/{FILE}", self.path.display()))
    }
}
