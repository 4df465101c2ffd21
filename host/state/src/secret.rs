//! Reads a secret from its source on the host, with nothing that a guest could have written.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use casemate_images::{passes_through, resolution_steps};
use casemate_jailer::Mask;
use casemate_policy::{Policy, Source};
use casemate_protocol::broker::Secret;
use casemate_record::CredentialSource;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, pidfd_open, pidfd_send_signal};

use crate::home::Home;
use crate::policy_file::{beneath, writable_roots};

use crate::error::{Context, Error, Result};

/// A shorter secret would be found, and replaced, all over innocent answers.
const LENGTHS: std::ops::RangeInclusive<usize> = 4..=16 << 10;
/// How long a credential's command may take.
const COMMAND_LIMIT: Duration = Duration::from_secs(60);

/// A source, as it was found before the guest started.
#[derive(Clone)]
pub struct SecretReader {
    source: Source,
    home: Home,
    /// Where the policy's relative paths start.
    directory: PathBuf,
    /// The files that it names, which the sandbox's shares keep from change.
    files: Vec<PathBuf>,
    /// The policy's writable shares. They are masked from the first reading on, so that a command
    /// which needs one fails at the start.
    shares: Vec<PathBuf>,
}

/// The file that a source is, or those that its command's words name.
pub fn named_files(source: &Source, directory: &Path) -> Vec<PathBuf> {
    match source {
        Source::Env(_) => Vec::new(),
        Source::File(path) => vec![beneath(directory, path)],
        Source::Command(words) => {
            let paths = words.iter().map(|word| beneath(directory, word));
            paths.filter(|path| path.is_file()).collect()
        }
    }
}

impl SecretReader {
    /// For one of this policy's sources.
    pub fn new(home: &Home, policy: &Policy, source: &Source) -> Self {
        Self {
            source: source.clone(),
            home: home.clone(),
            directory: fs::canonicalize(&policy.directory)
                .unwrap_or_else(|_| policy.directory.clone()),
            files: named_files(source, &policy.directory),
            shares: writable_roots(policy),
        }
    }

    /// As a policy names it.
    pub fn kind(&self) -> CredentialSource {
        match self.source {
            Source::Env(_) => CredentialSource::Env,
            Source::File(_) => CredentialSource::File,
            Source::Command(_) => CredentialSource::Command,
        }
    }

    /// No error quotes what was read.
    pub fn read(&self) -> Result<Secret> {
        keep_out_of_core_dumps()?;
        let bytes = match &self.source {
            Source::Env(name) => {
                // A name that is not one may be the secret itself, pasted in the wrong place.
                let is_name = name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
                let shown = if is_name { name } else { "its variable" };
                let unset = || Error::NotFound(format!("{shown} is not set"));
                std::env::var_os(name).ok_or_else(unset)?.into_vec()
            }
            Source::File(path) => {
                let path = beneath(&self.directory, path);
                let bytes = File::open(&path).and_then(bounded);
                self.home.check_author(&path)?;
                bytes.context(format!("cannot read {}", path.display()))?
            }
            Source::Command(words) => self.run(words)?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        if !LENGTHS.contains(&text.len()) {
            return Err(Error::Invalid(format!(
                "a secret has from 4 to 16,384 characters, and this has {}",
                text.len()
            )));
        }
        if !text.chars().all(|c| (' '..='~').contains(&c)) {
            return Err(Error::Invalid(
                "a secret goes in a header, so it must be one line of ASCII".into(),
            ));
        }
        Ok(Secret::new(text.into()))
    }

    /// What an interpreter loads cannot be listed beforehand. So the command finds each directory that
    /// a guest has been able to write empty, but for the files that it names.
    fn run(&self, words: &[String]) -> Result<Vec<u8>> {
        let [program, args @ ..] = words else {
            return Err(Error::Invalid("its command is empty".into()));
        };
        let is_path = program.contains('/');
        let path = if is_path { beneath(&self.directory, program) } else { program.into() };
        let mut command = Command::new(path);
        command.args(args);
        let _unchanged = self.home.lock_taints(File::lock_shared)?;
        let mask = self.mask()?;
        let Some(nearest) = self.nearest(&mask.roots).cloned() else {
            return output(command.current_dir(&self.directory), program);
        };
        mask.apply(&mut command);
        output(&mut command, program).map_err(|error| {
            Error::Invalid(format!(
                "{error:#}\nThe command sees only the files that it names in {}, as in every \
                 directory that a sandbox has been able to write. If it needs more, name that as \
                 arguments or move it elsewhere. If the directory is no longer shared, review it \
                 and run: rm -r {}",
                nearest.display(),
                self.home.taint_entry(&nearest).display()
            ))
        })
    }

    /// The root that a command is most likely to have missed.
    fn nearest<'a>(&self, roots: &'a [PathBuf]) -> Option<&'a PathBuf> {
        let shared =
            |root: &&PathBuf| root.iter().zip(&self.directory).take_while(|(a, b)| a == b).count();
        roots.iter().max_by_key(shared)
    }

    fn mask(&self) -> Result<Mask> {
        let mut roots = [self.home.tainted()?, self.shares.clone()].concat();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        let mut files = Vec::new();
        for path in Vec::from_iter(self.files.iter().filter(|path| passes_through(path, &roots))) {
            // It is read before it is checked, so that no change can come in between.
            let read = fs::read(path).and_then(|bytes| Ok((bytes, path.metadata()?.permissions())));
            let (bytes, mode) = read.context(format!("cannot read {}", path.display()))?;
            self.home.check_author(path)?;
            for spelling in resolution_steps(path) {
                // A share of just this file has nothing else to mask.
                roots.retain(|root| *root != spelling);
                if roots.iter().any(|root| spelling.starts_with(root))
                    && spelling.components().all(|name| name != Component::ParentDir)
                {
                    files.push((spelling, bytes.clone(), mode.clone()));
                }
            }
        }
        Ok(Mask { roots, files, directory: self.directory.clone() })
    }
}

/// A dump to a program ignores the size limit, so memory is also left out of any that is made. The
/// jails inherit that.
fn keep_out_of_core_dumps() -> Result<()> {
    let none = Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(Resource::Core, none).map_err(io::Error::from)?;
    match fs::write("/proc/self/coredump_filter", "0") {
        // A kernel that makes no dumps.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.context("cannot keep secrets out of core dumps"),
    }
}

fn bounded(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(2 * *LENGTHS.end() as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// Its stderr is dropped, since it could hold the secret.
fn output(command: &mut Command, program: &str) -> Result<Vec<u8>> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().context(format!("cannot run {program}"))?;
    let pidfd =
        pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).map_err(io::Error::from)?;
    let stdout = child.stdout.take().ok_or(io::Error::other("no pipe"))?;
    let (done, result) = mpsc::channel();
    thread::Builder::new().spawn(move || done.send((bounded(stdout), child.wait())).is_ok())?;
    let (output, status) = result.recv_timeout(COMMAND_LIMIT).map_err(|_| {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
        Error::Invalid(format!("{program} took more than {COMMAND_LIMIT:?}"))
    })?;
    let status = status?;
    if !status.success() {
        return Err(Error::Invalid(format!(
            "{program} failed with {status}: run it yourself to see why"
        )));
    }
    Ok(output?)
}
