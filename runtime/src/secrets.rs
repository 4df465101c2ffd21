//! Reads credentials from their sources, and makes the placeholders that stand for them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use casemate_policy::{Policy, Source};
use casemate_protocol::briefing::{Loan, Renewal, Renewed, Secret};
use casemate_protocol::control::Command;
use casemate_protocol::frame;
use rustix::process::{Resource, Rlimit};

use crate::lock;
use crate::policy::beneath;

/// A shorter secret would be found, and replaced, all over innocent answers.
const LENGTHS: std::ops::RangeInclusive<usize> = 4..=16 << 10;
const SHORTEST_PLACEHOLDER: usize = 16;
/// How long a credential's command may take.
const COMMAND_LIMIT: Duration = Duration::from_secs(60);

/// The credentials of one run that are bound to a source.
#[derive(Clone)]
pub(crate) struct Secrets {
    held: Vec<Held>,
    /// The latest secret of each credential that has been renewed.
    renewed: Arc<Mutex<HashMap<String, Secret>>>,
    /// Where the policy's relative paths start.
    folder: PathBuf,
}

#[derive(Clone)]
struct Held {
    loan: Loan,
    source: Source,
    guest_env: Vec<String>,
}

impl Secrets {
    pub(crate) fn read(policy: &Policy) -> Result<Self> {
        let (folder, mut held) = (&policy.folder, Vec::new());
        for (name, credential) in policy.credentials() {
            let Some(source) = credential.from.clone() else { continue };
            ensure!(
                policy.uses(name),
                "no rule names the credential {name}: give one credential = \"{name}\""
            );
            let secret = read(&source, folder)
                .with_context(|| format!("cannot get the credential {name}"))?;
            let placeholder = placeholder(secret.expose().len())?;
            let loan =
                Loan { name: name.clone(), placeholder, secret, lifetime: credential.lifetime };
            held.push(Held { loan, source, guest_env: credential.guest_env.clone() });
        }
        Ok(Self { held, renewed: Arc::default(), folder: folder.into() })
    }

    pub(crate) fn loans(&self) -> Vec<Loan> {
        self.held.iter().map(|held| held.loan.clone()).collect()
    }

    /// Each secret, first and latest, as it is and encoded.
    pub(crate) fn forms(&self) -> Vec<String> {
        let renewed = lock(&self.renewed);
        let secrets = self.held.iter().map(|held| &held.loan.secret).chain(renewed.values());
        let forms = |secret: &Secret| {
            let encoded = casemate_evidence::encodings(secret.expose(), "");
            encoded.into_iter().map(|[form, _]| form).chain([secret.expose().into()])
        };
        secrets.flat_map(forms).collect()
    }

    /// Gives a command its placeholders, also in place of any secret that the user put in it.
    pub(crate) fn disguise(&self, command: &mut Command) {
        for Held { loan, guest_env, .. } in &self.held {
            for secret in lock(&self.renewed).get(&loan.name).into_iter().chain([&loan.secret]) {
                let texts =
                    command.args.iter_mut().chain(command.env.iter_mut().map(|(_, value)| value));
                texts.for_each(|text| replace(text, secret, &loan.placeholder));
            }
            command.env.extend(
                guest_env.iter().map(|name| (name.into(), loan.placeholder.clone().into())),
            );
        }
    }

    /// Answers the broker until it has gone.
    pub(crate) fn renew(&self, broker: &UnixStream, note: fn(&str)) -> io::Result<()> {
        while let Some(Renewal(name)) = frame::read(broker)? {
            let held = self
                .held
                .iter()
                .find(|held| held.loan.name == name && held.loan.lifetime.is_some());
            let secret = held.map(|held| read(&held.source, &self.folder)).transpose();
            let secret = secret.inspect_err(|error| {
                note(&format!("cannot renew the credential {name}: {error:#}"))
            });
            let secret = secret.unwrap_or_default();
            lock(&self.renewed).extend(secret.clone().map(|secret| (name, secret)));
            frame::write(broker, &Renewed(secret))?;
        }
        Ok(())
    }
}

/// As long as the secret if that is long enough, so that an answer which holds it keeps its length.
fn placeholder(length: usize) -> Result<String> {
    let mut random = vec![0; length.max(SHORTEST_PLACEHOLDER)];
    getrandom::fill(&mut random).map_err(io::Error::other)?;
    Ok(format!("casemate{}", hex::encode(&random))[..random.len()].into())
}

fn replace(text: &mut OsString, secret: &Secret, placeholder: &str) {
    let (secret, mut rest, mut clean) = (secret.expose().as_bytes(), text.as_bytes(), Vec::new());
    while let Some(at) = rest.windows(secret.len()).position(|part| part == secret) {
        clean.extend([&rest[..at], placeholder.as_bytes()].concat());
        rest = &rest[at + secret.len()..];
    }
    *text = OsString::from_vec([&clean, rest].concat());
}

/// A dump to a program ignores the size limit, so memory is also left out of any that is made. The
/// jails inherit that.
fn keep_out_of_core_dumps() -> Result<()> {
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    match std::fs::write("/proc/self/coredump_filter", "0") {
        // A kernel that makes no dumps.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.context("cannot keep secrets out of core dumps"),
    }
}

/// No error quotes what was read.
pub(crate) fn read(source: &Source, folder: &Path) -> Result<Secret> {
    keep_out_of_core_dumps()?;
    let bytes = match source {
        // A name that is not one may be the secret itself, pasted in the wrong place.
        Source::Env(name)
            if !name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') =>
        {
            std::env::var_os(name).context("its variable is not set")?.into_vec()
        }
        Source::Env(name) => {
            std::env::var_os(name).with_context(|| format!("{name} is not set"))?.into_vec()
        }
        Source::File(path) => {
            let path = beneath(folder, path);
            File::open(&path)
                .and_then(bounded)
                .with_context(|| format!("cannot read {}", path.display()))?
        }
        Source::Command(words) => run(words, folder)?,
    };
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        LENGTHS.contains(&text.len()),
        "a secret has from 4 to 16,384 characters, and this has {}",
        text.len()
    );
    ensure!(
        text.chars().all(|c| (' '..='~').contains(&c)),
        "a secret goes in a header, so it must be one line of ASCII"
    );
    Ok(Secret::new(text.into()))
}

fn bounded(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(2 * *LENGTHS.end() as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// Its standard error is dropped, since it could hold the secret.
fn run(words: &[String], folder: &Path) -> Result<Vec<u8>> {
    let [program, args @ ..] = words else { bail!("its command is empty") };
    let path = if program.contains('/') { beneath(folder, program) } else { program.into() };
    let mut command = process::Command::new(path);
    command
        .args(args)
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let pidfd = rustix::process::pidfd_open(
        rustix::process::Pid::from_child(&child),
        rustix::process::PidfdFlags::empty(),
    )?;
    let (stdout, (done, result)) = (child.stdout.take().context("no pipe")?, mpsc::channel());
    thread::Builder::new().spawn(move || done.send((bounded(stdout), child.wait())).is_ok())?;
    let (output, status) = result.recv_timeout(COMMAND_LIMIT).map_err(|_| {
        let _ = rustix::process::pidfd_send_signal(pidfd, rustix::process::Signal::KILL);
        anyhow!("{program} took more than {COMMAND_LIMIT:?}")
    })?;
    let status = status?;
    ensure!(status.success(), "{program} failed with {status}: run it yourself to see why");
    Ok(output?)
}
