//! What `casemate ps` shows of a sandbox, and what is cleaned up when it ends, however it does.
//!
//! `sandbox.json` is in the run's directory from the sandbox's start until it is removed. A file in
//! `live/` marks each sandbox that has yet to be cleaned up after.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use casemate_record::{Outcome, Published};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::home::{CANARY_DIRECTORY, CONSOLE_FILE, DRAFT_DIRECTORY, Home, SOCKET, is_running};
use crate::output;

const FILE: &str = "sandbox.json";
const VERSION: u32 = 1;
const LIVE: &str = "live";
/// How long the jails of a dead supervisor have to leave their cgroup.
const LINGER: Duration = Duration::from_secs(2);

/// One sandbox, as its user sees it.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// The id of its run.
    pub id: String,
    /// Its name, unless that has passed to a later run.
    pub name: Option<String>,
    /// Its image, unless that is the built-in one.
    pub image: Option<String>,
    /// The start of its command line.
    pub command: String,
    /// `kvm` or `emulated`.
    pub engine: String,
    /// When it was made, in RFC 3339.
    pub created: String,
    /// The process id of its supervisor.
    pub pid: u32,
    /// Its ways in.
    pub published: Vec<Published>,
    /// Whether it runs.
    pub state: State,
    /// Once it has exited, what `run` gave or would have.
    pub exit_code: Option<u8>,
    /// Whether the guest reports having killed a process of the command for lack of memory.
    pub out_of_memory: bool,
    /// Once it has exited, what ended it.
    pub outcome: Option<Outcome>,
    /// For a failure, the reason.
    pub reason: Option<String>,
}

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its supervisor is there.
    Running,
    /// Its supervisor ended it.
    Exited,
    /// Its supervisor was killed, or the host went down.
    #[default]
    Dead,
}

/// `sandbox.json`.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    version: u32,
    /// What the user sees.
    #[serde(flatten)]
    pub summary: Summary,
    /// The directories of its cgroup.
    pub cgroups: Vec<PathBuf>,
    /// Whether only its record is to be kept.
    remove: bool,
}

/// What every format has.
#[derive(Deserialize)]
struct Head {
    version: u32,
}

impl Listing {
    /// With `remove`, only its record outlasts it.
    pub fn new(summary: Summary, remove: bool) -> Self {
        Self { version: VERSION, summary, cgroups: Vec::new(), remove }
    }

    /// One that a power cut has damaged reads as that of a dead sandbox. So does one of a later format,
    /// but that keeps its version, and so is not written over.
    pub fn read(directory: &Path) -> io::Result<Self> {
        let bytes = fs::read(directory.join(FILE))?;
        let id = directory.file_name().unwrap_or_default();
        let mut listing = serde_json::from_slice(&bytes).unwrap_or_else(|_| {
            let version =
                serde_json::from_slice(&bytes).map_or(VERSION, |Head { version }| version);
            Self { version, ..Self::new(Summary::default(), false) }
        });
        listing.summary.id = id.to_string_lossy().into();
        Ok(listing)
    }

    fn write(&self, directory: &Path) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        io::Write::write_all(&mut draft, &serde_json::to_vec(self)?)?;
        Ok(draft.persist(directory.join(FILE)).map(drop)?)
    }
}

/// The name of the cgroup of the run with this id.
pub fn cgroup_name(id: &str) -> String {
    format!("casemate-{id}")
}

impl Home {
    /// The sandboxes, the newest first: those that run, or `all` that have not been removed.
    pub fn sandboxes(&self, all: bool) -> Result<Vec<Summary>> {
        let mut found = Vec::new();
        for id in self.entries(if all { "runs" } else { LIVE })? {
            let directory = self.run_directory(&id);
            let mut summary = match Listing::read(&directory) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                listing => listing.context(format!("cannot read {}", directory.display()))?.summary,
            };
            if summary.state == State::Running && !is_running(&directory) {
                // It may have ended in good order since it was read.
                summary = Listing::read(&directory).map_or(summary, |listing| listing.summary);
                summary.state =
                    if summary.exit_code.is_some() { State::Exited } else { State::Dead };
            }
            summary
                .name
                .take_if(|name| !self.find_exactly(name).is_some_and(|own| own.ends_with(&id)));
            found.extend((all || summary.state == State::Running).then_some(summary));
        }
        found.sort_by(|a, b| b.created.cmp(&a.created));
        Ok(found)
    }

    /// Cleans up after every sandbox whose supervisor has died. Their records stay as they are.
    pub fn reconcile(&self) {
        for id in self.entries(LIVE).unwrap_or_default() {
            let directory = self.run_directory(&id);
            if is_running(&directory) {
                continue;
            }
            // What cannot be done now stays marked, for a later command.
            let _ = match Listing::read(&directory) {
                Ok(mut listing) if listing.version == VERSION => {
                    if listing.summary.state == State::Running {
                        listing.summary.state = State::Dead;
                    }
                    self.retire(&listing)
                }
                Err(error) if error.kind() == ErrorKind::NotFound => self.unmark(&id),
                _ => Ok(()),
            };
        }
    }

    /// Removes a sandbox that has ended. Its record goes too only if `record` is set.
    pub fn remove(&self, directory: &Path, record: bool) -> Result<()> {
        if is_running(directory) {
            return Err(Error::Conflict("it is running: stop it first, or pass --force".into()));
        }
        self.reconcile();
        let removed = if record { self.remove_run(directory) } else { unlist(directory) };
        removed.context(format!("cannot remove files in {}", directory.display()))
    }

    /// Stores the state of a sandbox that is starting.
    pub fn list(&self, listing: &Listing) -> Result<()> {
        let id = &listing.summary.id;
        File::create(self.private_directory(LIVE)?.join(id))
            .and_then(|_| listing.write(&self.run_directory(id)))
            .context("cannot store the sandbox's state")
    }

    /// Stores how a sandbox ended, and removes what it needed to run.
    pub fn retire(&self, listing: &Listing) -> io::Result<()> {
        let id = &listing.summary.id;
        let start = Instant::now();
        let directory = self.run_directory(id);
        unless_missing(fs::remove_file(directory.join(SOCKET)))?;
        unless_missing(fs::remove_dir_all(directory.join(CANARY_DIRECTORY)))?;
        unless_missing(fs::remove_dir_all(directory.join(DRAFT_DIRECTORY)))?;
        for group in listing.cgroups.iter().filter(|group| group.ends_with(cgroup_name(id))) {
            while let Err(error) = unless_missing(fs::remove_dir(group)) {
                if error.kind() != ErrorKind::ResourceBusy || start.elapsed() > LINGER {
                    return listing.write(&directory).and(Err(error));
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
        if listing.remove {
            unlist(&directory)?
        } else {
            listing.write(&directory)?
        }
        self.unmark(id)
    }

    fn unmark(&self, id: &str) -> io::Result<()> {
        unless_missing(fs::remove_file(self.state.join(LIVE).join(id)))
    }
}

fn unlist(directory: &Path) -> io::Result<()> {
    unless_missing(fs::remove_dir_all(directory.join(output::DIRECTORY)))?;
    [CONSOLE_FILE, FILE]
        .iter()
        .try_for_each(|name| unless_missing(fs::remove_file(directory.join(name))))
}

fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
