//! A host file share beside QEMU's virtiofsd, turn by turn, with the same guest under the same
//! emulation. `cargo xtask bench shares` prepares the image, and passes the program and its name.
//!
//! Each figure is from a guest of its own, and `guest.sh` takes it, so boot is left out.

mod peer;
mod workload;

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use peer::Peer;
use workload::{Share, WORKLOADS, Workload};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "run: cargo xtask bench shares, or with CASEMATE_CACHE set: \
    shares PROGRAM IMAGE [read] [status] [unpack] [checkout] [casemate] [no-undo] [virtiofsd] [ROUNDS]";
const ROUNDS: usize = 5;
const CPUS: u8 = 1;
const MEMORY_MIB: u32 = 512;
/// How long one guest may live.
const TIMEOUT: &str = "600s";
/// What both guests run, with bash, in the share at `/mnt`.
const SCRIPT: &str = include_str!("guest.sh");

fn main() -> ExitCode {
    let Err(error) = Plan::from_arguments().and_then(|plan| plan.run()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("shares: {error}");
    ExitCode::FAILURE
}

/// What serves the share, with its option for `--share` if that is Casemate.
type Side = (&'static str, Option<&'static str>);
const SIDES: [Side; 3] =
    [("casemate", Some("rw")), ("no-undo", Some("no-undo")), ("virtiofsd", None)];

struct Plan {
    program: PathBuf,
    image: String,
    cache: PathBuf,
    workloads: Vec<Workload>,
    sides: Vec<Side>,
    rounds: usize,
}

impl Plan {
    fn from_arguments() -> Result<Self> {
        let mut words = env::args().skip(1);
        let (program, image) = words.next().zip(words.next()).ok_or(USAGE)?;
        let cache = env::var_os("CASEMATE_CACHE").ok_or(USAGE)?.into();
        let mut words: Vec<_> = words.collect();
        let workloads = choose(&mut words, &WORKLOADS);
        let sides = choose(&mut words, &SIDES);
        let rounds = match &words[..] {
            [] => ROUNDS,
            [rounds] => rounds.parse().ok().filter(|rounds| *rounds > 0).ok_or(USAGE)?,
            _ => return Err(USAGE.into()),
        };
        Ok(Self { program: program.into(), image, cache, workloads, sides, rounds })
    }

    fn run(&self) -> Result<()> {
        let peer = Peer::new(&self.cache, &self.image)?;
        let home = tempfile::tempdir()?;
        for &(workload, prepare) in &self.workloads {
            // A share for each side, since git's index holds what one guest saw of the files.
            let turn = |&side| Ok((side, Share::new(workload, prepare)?, Vec::new()));
            let mut turns = self.sides.iter().map(turn).collect::<Result<Vec<_>>>()?;
            for round in 1..=self.rounds {
                for ((side, option), share, times) in &mut turns {
                    let label = format!("{workload}, round {round}, {side}");
                    let took = share.time(|directory, arguments| match option {
                        Some(option) => self.in_casemate(home.path(), directory, option, arguments),
                        None => peer.run(directory, arguments),
                    });
                    let took = took.map_err(|error| format!("{label}: {error}"))?;
                    eprintln!("  {label}: {took:.2} s");
                    times.push(took);
                }
            }
            let mut line = format!("{workload:8}");
            let mut first = None::<f64>;
            for ((name, _), _, times) in &mut turns {
                times.sort_by(f64::total_cmp);
                let last = times.len() - 1;
                let median = times[last / 2].midpoint(times[last.div_ceil(2)]);
                let least = times[0];
                let most = times[last];
                line += &format!("  {name} {median:6.2} s ({least:.2} to {most:.2})");
                line.extend(first.map(|first| format!(", ratio {:.2}", first / median)));
                first = first.or(Some(median));
            }
            println!("{line}");
        }
        Ok(())
    }

    /// Runs the script, and returns its output.
    fn in_casemate(
        &self,
        home: &Path,
        directory: &Path,
        option: &str,
        arguments: &[String],
    ) -> Result<String> {
        let mut run = Command::new(&self.program);
        run.args(["run", "--rm", "--engine", "emulated", "--timeout", TIMEOUT]);
        run.args([format!("--cpus={CPUS}"), format!("--memory={MEMORY_MIB}M")]);
        run.args(["--pull", "never", "--image", &self.image]);
        run.args(["--share", &format!("{}:/mnt:{option}", directory.display())]);
        run.args(["--", "bash", "-c", SCRIPT, "guest.sh"]).args(arguments);
        output(run.env("CASEMATE_HOME", home))
    }
}

/// Those of `all` that `words` names, or else all of them. The names are taken out of `words`.
fn choose<T: Copy>(words: &mut Vec<String>, all: &[(&'static str, T)]) -> Vec<(&'static str, T)> {
    let is_named = |(name, _): &(&str, T)| words.iter().any(|word| word == name);
    let named: Vec<_> = all.iter().copied().filter(is_named).collect();
    words.retain(|word| named.iter().all(|(name, _)| word != name));
    if named.is_empty() { all.into() } else { named }
}

/// What a command prints. It must succeed.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        Ok(text)
    } else {
        Err(format!("{program} failed with {}\n{text}", output.status).trim_end().into())
    }
}

/// `env`, under `sudo` unless we are root.
fn as_root() -> Command {
    if casemate_tests::is_root() {
        return Command::new("env");
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    sudo
}
