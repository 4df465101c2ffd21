//! What is remembered of each device, and the lock on it.
//!
//! Both are one file, `/var/lib/casemate/gpus/ADDRESS`. Root makes it, in a folder that only root can
//! change, and may give it to a user. So it is rewritten in place: one sector, which a disk writes whole.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Address, Host};

const FOLDER: &str = "var/lib/casemate/gpus";
const VERSION: u32 = 1;
const SECTOR: usize = 512;
/// The most characters of a text in it, so that all fit.
const TEXT_LIMIT: usize = 150;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    version: u32,
    /// The last run to lease it.
    #[serde(default)]
    pub(crate) holder: Option<String>,
    /// The run that has had it since its last reset.
    pub(crate) tenant: Option<String>,
    /// Whether it has been scrubbed since its last tenant.
    pub(crate) scrubbed: bool,
    pub(crate) quarantine: Option<String>,
    /// What held it before `bind`.
    pub(crate) host_driver: Option<String>,
}

impl State {
    /// What cannot be understood is a quarantine.
    fn parse(bytes: &[u8]) -> Self {
        let state =
            serde_json::from_slice::<Self>(bytes).ok().filter(|state| state.version == VERSION);
        let quarantine = (!bytes.is_empty()).then(|| "its state cannot be read".into());
        state.unwrap_or(Self { quarantine, ..Self::default() })
    }
}

/// A device's state, which nobody else can change or lease while this lives.
pub(crate) struct Locked {
    pub(crate) file: File,
    pub(crate) state: State,
}

impl Locked {
    /// Returns when the change is on the disk.
    pub(crate) fn change(&mut self, change: impl FnOnce(&mut State)) -> Result<()> {
        change(&mut self.state);
        let plain = |c: &char| c.is_ascii_graphic() && !matches!(c, '"' | '\\') || *c == ' ';
        let quarantine = self
            .state
            .quarantine
            .as_ref()
            .map(|text| text.chars().filter(plain).take(TEXT_LIMIT).collect());
        let json =
            serde_json::to_string(&State { version: VERSION, quarantine, ..self.state.clone() })?;
        ensure!(json.len() < SECTOR, "a device's state is too long");
        let written = self.file.write_all_at(format!("{json:0$}\n", SECTOR - 1).as_bytes(), 0);
        written
            .and_then(|()| self.file.set_len(SECTOR as u64))
            .and_then(|()| self.file.sync_all())
            .context("cannot store a device's state")
    }
}

impl Host {
    pub(crate) fn state(&self, address: Address) -> State {
        match File::open(self.state_path(address)) {
            Ok(file) => read(&file),
            Err(error) if error.kind() == ErrorKind::NotFound => State::default(),
            Err(_) => State::parse(b"?"),
        }
    }

    /// The run that has leased it. Asking holds a shared lock for a moment.
    pub(crate) fn holder(&self, address: Address) -> Option<String> {
        let file = File::open(self.state_path(address)).ok()?;
        file.try_lock_shared().is_err().then(|| read(&file).holder.unwrap_or_else(|| "?".into()))
    }

    /// `None` if someone has leased it.
    pub(crate) fn lock(&self, address: Address) -> Result<Option<Locked>> {
        let (path, folder) = (self.state_path(address), self.root.join(FOLDER));
        let open = || {
            let is_new = !path.exists();
            fs::create_dir_all(&folder)?;
            let file = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o644)
                .open(&path)?;
            if is_new {
                // Whatever the umask, anyone may list devices.
                file.set_permissions(fs::Permissions::from_mode(0o644))?;
                for folder in folder.ancestors().take(2) {
                    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
                    File::open(folder)?.sync_all()?;
                }
            }
            std::io::Result::Ok(file)
        };
        let file = open().with_context(|| {
            format!(
                "cannot open {} (as root, `casemate gpu bind {address} --user UID` lets a user)",
                path.display()
            )
        })?;
        // Someone who is only asking for its holder soon lets go.
        for _ in 0..200 {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Locked { state: read(&file), file })),
                Err(TryLockError::WouldBlock) if self.holder(address).is_some() => break,
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    fn state_path(&self, address: Address) -> PathBuf {
        self.root.join(FOLDER).join(address.to_string())
    }
}

fn read(file: &File) -> State {
    let mut bytes = [0; SECTOR];
    State::parse(file.read_at(&mut bytes, 0).map_or(b"?", |length| &bytes[..length]))
}
