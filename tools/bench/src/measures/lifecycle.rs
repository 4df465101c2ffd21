//! Starting, entering and ending a sandbox.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::{Measure, Trial, anything, casemate, figure, sandboxes, vmms};
use crate::instance::{Instance, Mark};
use crate::runtimes::{self, Job, Kind};

/// For a guest to come to rest.
const REST: Duration = Duration::from_millis(200);

/// Each phase of a start, and the first event that ends it. The first output ends the last.
const PHASES: [(&str, Option<&str>, &str); 5] = [
    ("start.prepare", Some("run.start"), "Of a start: until the record begins"),
    ("start.jail", Some("jail.start"), "Of a start: until the VMM's jail has been checked"),
    ("start.guest", Some("guest.ready"), "Of a start: until the guest's init speaks"),
    ("start.container", Some("process.start"), "Of a start: until the command is asked for"),
    ("start.command", None, "Of a start: until its first output"),
];

pub(super) const START: Measure = Measure {
    name: "start",
    figures: |_| {
        let phases = PHASES.map(|(name, _, title)| figure(name, "ms", title));
        [figure("start", "ms", "Start to first output")].into_iter().chain(phases).collect()
    },
    skip_reason: |case| if case.figure == "start" { None } else { casemate(case) },
    trial: start,
    is_slow: false,
};

pub(super) const BURST: Measure = Measure {
    name: "burst",
    figures: |options| {
        let title = format!("{} starts at once, to the last one's output", options.settings.burst);
        vec![figure("burst", "ms", &title)]
    },
    skip_reason: anything,
    trial: burst,
    is_slow: true,
};

pub(super) const EXEC: Measure = Measure {
    name: "exec",
    figures: |_| vec![figure("exec", "ms", "One more command, to its first output")],
    skip_reason: sandboxes,
    trial: exec,
    is_slow: false,
};

pub(super) const TEARDOWN: Measure = Measure {
    name: "teardown",
    figures: |_| vec![figure("teardown", "ms", "Last output to the runtime's exit")],
    skip_reason: anything,
    trial: teardown,
    is_slow: false,
};

pub(super) const RESTORE: Measure = Measure {
    name: "restore",
    figures: |_| vec![figure("restore", "ms", "A snapshot's restore, to the guest's first output")],
    skip_reason: |case| vmms(case).or_else(|| runtimes::lacks_snapshots(case.name)),
    trial: restore,
    is_slow: false,
};

fn start(trial: &mut Trial) -> Result<()> {
    let instance = trial.start(&Job::default())?;
    let up = instance.mark();
    trial.add_duration("start", instance.start, up);
    if trial.kind != Kind::Casemate {
        return Ok(());
    }
    let events = events(trial, &instance)?;
    let mut last = Timestamp::try_from(instance.start_time)?;
    let output = last + (up.at - instance.start.at);
    for (figure, kind, _) in PHASES {
        let end = kind.map_or(Ok(output), |kind| {
            let event = events.iter().find(|event| event["kind"] == kind);
            let time = event.and_then(|event| event["time"].as_str()?.parse().ok());
            time.with_context(|| format!("the record has no {kind}"))
        })?;
        trial.add_sample(figure, end.duration_since(last).as_secs_f64() * 1e3);
        last = end;
    }
    Ok(())
}

pub(super) fn events(trial: &Trial, instance: &Instance) -> Result<Vec<Value>> {
    let arguments = ["events", "--format=json", &instance.name()];
    let text = runtimes::casemate_output(trial.workspace, &arguments)?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn burst(trial: &mut Trial) -> Result<()> {
    let workspace = trial.workspace;
    let job = Job::default();
    let launches =
        (0..workspace.options.settings.burst).map(|_| trial.runtime.launch(workspace, &job));
    let launches = launches.collect::<Result<Vec<_>>>()?;
    let wall = workspace.wall.now();
    let all = launches.into_iter().map(|launch| launch.spawn_at(workspace, wall));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.iter_mut().try_for_each(|instance| instance.expect("up").map(drop))?;
    let at = Instant::now();
    let end = Mark { at, exits: all.iter().map(Instance::exits).sum(), wall: workspace.wall.now() };
    trial.add_duration("burst", all.first().context("a burst has no sandbox")?.start, end);
    Ok(())
}

fn exec(trial: &mut Trial) -> Result<()> {
    let sandbox = trial.start(&Job::default())?;
    thread::sleep(REST);
    let launch = trial.runtime.exec(trial.workspace, &sandbox)?;
    let exits = sandbox.exits();
    let mut second = launch.spawn(trial.workspace)?;
    second.expect("up")?;
    let up = sandbox.mark();
    succeed(&mut second)?;
    trial.add_duration("exec", Mark { exits, ..second.start }, up);
    Ok(())
}

/// A VMM alone is killed, as each has its own idea of what a guest's reset means.
fn teardown(trial: &mut Trial) -> Result<()> {
    let is_bare = trial.kind == Kind::Vmm;
    let mut instance = trial.start(&Job::of((!is_bare).then_some("exit")))?;
    let start = Instant::now();
    if is_bare {
        instance.stop();
    } else {
        succeed(&mut instance)?;
    }
    trial.add_sample("teardown", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

/// The second restore is timed, so that the snapshot is as warm as one that is in use.
fn restore(trial: &mut Trial) -> Result<()> {
    let workspace = trial.workspace;
    let directory = trial.workspace.new_directory()?;
    let mut source = trial.start(&Job::of(["restore:0"]))?;
    let connection = source.accept()?;
    source.expect("waiting")?;
    thread::sleep(REST);
    let taken = trial.runtime.snapshot(workspace, &source, directory.path());
    taken.map_err(|error| source.explain(&error))?;
    drop((source, connection));
    trial.runtime.restore(workspace, directory.path())?.expect("back")?;
    thread::sleep(REST);
    let mut clone = trial.runtime.restore(workspace, directory.path())?;
    clone.expect("back")?;
    trial.add_duration("restore", clone.start, clone.mark());
    Ok(())
}

fn succeed(instance: &mut Instance) -> Result<()> {
    let ended = instance.wait().and_then(|status| {
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    });
    ended.map_err(|error| instance.explain(&error))
}
