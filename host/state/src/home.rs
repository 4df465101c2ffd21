//! Where a user's runs, keys and cache are kept.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use casemate_images::Cache;
use casemate_record::{PublicKey, SigningKey};

use crate::error::{Context, Error, Result, Source};

/// In a run's directory while it runs: its control socket.
pub(crate) const SOCKET: &str = "control";
/// There too: the files of its canaries.
pub const CANARY_DIRECTORY: &str = "canaries";
/// There too: a template that is being made.
pub(crate) const DRAFT_DIRECTORY: &str = "template";
/// In a run's directory, the end of its guest's console.
pub const CONSOLE_FILE: &str = "console.log";
const KEY: &str = "signing.key";
/// A link to the newest run. No run can have this name.
const LATEST: &str = ".latest";
/// The fewest characters of an id that stand for it.
const SHORTEST_ID: usize = 4;
/// The same for a container's id, which is a name of 64 hexadecimal digits.
const SHORTEST_CONTAINER_ID: usize = 12;
const NAME_LIMIT: usize = 255;

/// One user's state.
#[derive(Clone)]
pub struct Home {
    /// The state directory.
    pub state: PathBuf,
    cache: PathBuf,
    /// Gets the lines that the user should see.
    pub note: fn(&str),
}

/// A new run's directory, locked for as long as its supervisor lives.
pub struct RunDirectory {
    /// The run's id.
    pub id: String,
    /// Where it is.
    pub path: PathBuf,
    /// The directory, open.
    pub lock: File,
}

impl Home {
    /// `$CASEMATE_HOME` and `$CASEMATE_CACHE`, or the XDG directories. `note` gets the lines that the
    /// user should see along the way.
    pub fn from_env(note: fn(&str)) -> Result<Self> {
        let set =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let directory = |own, xdg, default| {
            let base = || set(xdg).or_else(|| Some(std::env::home_dir()?.join(default)));
            let directory = set(own).or_else(|| Some(base()?.join("casemate")));
            let directory =
                directory.ok_or_else(|| Error::Invalid(format!("set {own} or HOME")))?;
            Ok::<_, Error>(std::path::absolute(directory)?)
        };
        let state = directory("CASEMATE_HOME", "XDG_STATE_HOME", ".local/state")?;
        Ok(Self::new(state, directory("CASEMATE_CACHE", "XDG_CACHE_HOME", ".cache")?, note))
    }

    /// State and cache in the given directories.
    pub fn new(state: PathBuf, cache: PathBuf, note: fn(&str)) -> Self {
        Self { state, cache, note }
    }

    /// The same, with either directory moved.
    pub fn with(self, state: Option<PathBuf>, cache: Option<PathBuf>) -> Self {
        Self::new(state.unwrap_or(self.state), cache.unwrap_or(self.cache), self.note)
    }

    /// The directory of the cache.
    pub fn cache_directory(&self) -> &Path {
        &self.cache
    }

    /// Where it is noted which secret files git tracked in each writable share.
    pub fn tracked_directory(&self) -> PathBuf {
        self.state.join("tracked")
    }

    /// The cache.
    pub fn cache(&self) -> Cache {
        Cache::new(&self.cache, self.note)
    }

    /// The directory of the run with this name, id or start of an id, or of the newest run.
    pub fn find(&self, run: Option<&str>) -> Result<PathBuf> {
        let Some(run) = run else {
            let latest = self.state.join("names").join(LATEST);
            let none = "there has been no run yet, or the newest was removed";
            return fs::canonicalize(latest).or(Err(Error::NotFound(none.into())));
        };
        if let Some(directory) = self.find_exactly(run) {
            return Ok(directory);
        }
        let mut ids = self.entries("runs")?;
        ids.retain(|id| run.len() >= SHORTEST_ID && id.starts_with(run));
        if run.len() >= SHORTEST_CONTAINER_ID && run.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let is_meant = |name: &String| name.len() == 64 && name.starts_with(run);
            ids.extend(self.entries("names")?.into_iter().filter(is_meant));
        }
        if ids.len() > 1 {
            return Err(Error::Invalid(format!(
                "the ids of {} runs start with {run:?}",
                ids.len()
            )));
        }
        let found = ids.first().and_then(|id| self.find_exactly(id));
        found.ok_or_else(|| Error::NotFound(format!("there is no run with the name or id {run:?}")))
    }

    /// The directory of the run with this name or whole id.
    pub fn find_exactly(&self, run: &str) -> Option<PathBuf> {
        let places = ["runs", "names"].map(|kind| self.state.join(kind).join(run));
        places.iter().filter(|_| is_name(run)).find_map(|place| fs::canonicalize(place).ok())
    }

    /// The key that checks this user's records, if there has been a run.
    pub fn public_key(&self) -> Result<Option<PublicKey>> {
        let key = self.read_key(KEY, str::parse::<SigningKey>)?;
        Ok(key.map(|key| key.public().clone()))
    }

    /// The key that signs them, which is made if there is none.
    pub fn signing_key(&self) -> Result<SigningKey> {
        let generate = || Ok(format!("{}\n", SigningKey::generate()?.expose()));
        self.key(KEY, str::parse, generate)
    }

    /// The key in the file of this name, which is made if there is none.
    pub(crate) fn key<K, E: Into<Source>>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<K, E>,
        generate: fn() -> Result<String>,
    ) -> Result<K> {
        if let Some(key) = self.read_key(name, parse)? {
            return Ok(key);
        }
        // Written whole and then linked, so that of two first runs both get the same key.
        let mut file = tempfile::NamedTempFile::new_in(self.private_directory("")?)
            .context(format!("cannot write in {}", self.state.display()))?;
        file.write_all(generate()?.as_bytes())?;
        file.as_file().sync_all()?;
        let stored = file.persist_noclobber(self.state.join(name));
        let unstored = || Error::Invalid(format!("cannot store {name}: {:?}", stored.err()));
        self.read_key(name, parse)?.ok_or_else(unstored)
    }

    /// An id for a run.
    pub fn new_id() -> Result<String> {
        Ok(random_hex(8)?)
    }

    /// A name passes to the new run, unless the run that has it is still going.
    pub fn create_run(&self, id: String, name: Option<&str>) -> Result<RunDirectory> {
        let runs = self.private_directory("runs")?;
        let names = self.private_directory("names")?;
        let naming = File::open(&names)?;
        naming.lock()?;
        name.map_or(Ok(()), |name| self.check_name(name))?;
        let path = runs.join(&id);
        fs::create_dir(&path).context(format!("cannot make {}", path.display()))?;
        let lock = File::open(&path)?;
        lock.lock()?;
        name.into_iter().chain([LATEST]).try_for_each(|name| self.link(name, &id))?;
        Ok(RunDirectory { id, path, lock })
    }

    /// Gives a run one more name, unless it has that already.
    pub fn add_name(&self, id: &str, name: &str) -> Result<()> {
        let naming = File::open(self.state.join("names"))?;
        naming.lock()?;
        if self.find_exactly(name).is_some_and(|directory| directory.ends_with(id)) {
            return Ok(());
        }
        self.check_name(name).and_then(|()| Ok(self.link(name, id)?))
    }

    fn check_name(&self, name: &str) -> Result<()> {
        require_name(name, "run")?;
        let holder = if self.run_directory(name).exists() {
            format!("{name:?} is the id of another run")
        } else if is_running(&self.state.join("names").join(name)) {
            format!("a sandbox named {name:?} is running")
        } else {
            return Ok(());
        };
        Err(Error::Conflict(holder + ": choose another name"))
    }

    fn link(&self, name: &str, id: &str) -> io::Result<()> {
        let names = self.state.join("names");
        let next = names.join(format!(".{id}"));
        symlink(Path::new("../runs").join(id), &next)?;
        fs::rename(next, names.join(name))
    }

    /// The directory of the run with this id.
    pub fn run_directory(&self, id: &str) -> PathBuf {
        self.state.join("runs").join(id)
    }

    /// The names in one of the state's directories, which need not exist yet.
    pub(crate) fn entries(&self, directory: &str) -> Result<Vec<String>> {
        let path = self.state.join(directory);
        match fs::read_dir(&path) {
            Ok(entries) => {
                Ok(entries.flatten().flat_map(|entry| entry.file_name().into_string()).collect())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(error).context(format!("cannot read {}", path.display())),
        }
    }

    /// Removes a run's directory, and the names that lead to it.
    pub(crate) fn remove_run(&self, directory: &Path) -> io::Result<()> {
        let names = self.state.join("names");
        let naming = File::open(&names)?;
        naming.lock()?;
        for name in fs::read_dir(&names)? {
            let name = name?.path();
            if fs::read_link(&name).is_ok_and(|run| run.file_name() == directory.file_name()) {
                fs::remove_file(name)?;
            }
        }
        fs::remove_dir_all(directory)
    }

    fn read_key<K, E: Into<Source>>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<K, E>,
    ) -> Result<Option<K>> {
        let path = self.state.join(name);
        let key = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(Source::from).and_then(|text| parse(&text).map_err(Into::into)),
        };
        key.map(Some).context(format!("cannot read {}", path.display()))
    }

    pub(crate) fn private_directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.state.join(name);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.context(format!("cannot make {} (CASEMATE_HOME moves it)", path.display()))?;
        Ok(path)
    }
}

/// This many random bytes, in hexadecimal.
pub fn random_hex(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).map_err(io::Error::other)?;
    Ok(hex::encode(random))
}

/// Whether the run in this directory still has its supervisor.
pub fn is_running(directory: &Path) -> bool {
    File::open(directory).is_ok_and(|directory| directory.try_lock_shared().is_err())
}

/// The path of the control socket in a run's directory, through /proc, as it must fit in 108 bytes.
pub fn socket_path(directory: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd())
}

/// Whether anything takes connections on the socket in a run's directory.
pub fn is_listening(directory: &Path) -> bool {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let connect = || {
        // A supervisor that is stopped would keep a blocking call waiting once its queue is full.
        let directory = File::open(directory)?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        std::io::Result::Ok(rustix::net::connect(
            socket,
            &SocketAddrUnix::new(socket_path(&directory))?,
        ))
    };
    matches!(connect(), Ok(Ok(()) | Err(rustix::io::Errno::AGAIN)))
}

pub(crate) fn require_name(name: &str, what: &str) -> Result<()> {
    if !is_name(name) {
        return Err(Error::Invalid(format!(
            "{name:?} cannot name a {what}: use up to {NAME_LIMIT} letters, digits, _ . + and -, starting with a letter or digit"
        )));
    }
    Ok(())
}

/// Whether a run can have this name.
pub fn is_name(text: &str) -> bool {
    text.len() <= NAME_LIMIT
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn home() -> (tempfile::TempDir, Home) {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::new(directory.path().canonicalize().unwrap(), PathBuf::new(), |_| ());
        (directory, home)
    }

    #[test]
    fn a_name_passes_on_only_when_its_run_is_over() {
        let (_directory, home) = home();
        let first = home.create_run(Home::new_id().unwrap(), Some("job")).unwrap();
        assert!(home.create_run(Home::new_id().unwrap(), Some("job")).is_err());
        first.lock.unlock().unwrap();
        let second = home.create_run(Home::new_id().unwrap(), Some("job")).unwrap();
        assert_eq!(home.find(Some("job")).unwrap(), second.path);
        assert_eq!(home.find(None).unwrap(), second.path);
        assert_eq!(home.find(Some(&first.id)).unwrap(), first.path);
        assert_eq!(home.find(Some(&first.id[..12])).unwrap(), first.path);
        assert!(home.find(Some(&first.id[..3])).is_err());
    }

    #[test]
    fn a_name_cannot_be_a_path() {
        let (_directory, home) = home();
        home.create_run(Home::new_id().unwrap(), None).unwrap();
        for name in ["..", "../runs", "/tmp", "", "a/b"] {
            assert!(
                home.create_run(Home::new_id().unwrap(), Some(name)).is_err()
                    && home.find(Some(name)).is_err(),
                "{name}"
            );
        }
    }

    #[test]
    fn the_key_is_made_once_and_is_private() {
        let (directory, home) = home();
        assert_eq!(home.signing_key().unwrap().public(), home.signing_key().unwrap().public());
        assert_eq!(
            fs::metadata(directory.path().join(KEY)).unwrap().permissions().mode() & 0o077,
            0
        );
    }
}
