//! Takes the samples: round after round, with the runtimes in a new order each time.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::measures::{self, Case, Measure, Trial};
use crate::plan::{Plan, Subject};
use crate::report::{Entrant, FORMAT, Figure, Report, Row};
use crate::runtimes::{self, Absence, Found, Kind};
use crate::stage::Stage;
use crate::{host, statistics, targets, waiting};

/// Before each trial, for the kernel to finish cleaning up after the last.
const PAUSE: Duration = Duration::from_millis(100);
/// A slow measure has a third of the rounds, but no fewer than give an interval.
const SLOW_SHARE: u32 = 3;

/// How far a benchmark has come.
pub struct Progress<'a> {
    /// The measure in hand.
    pub measure: &'a str,
    /// The runtime that is next.
    pub runtime: &'a str,
    /// The trials that are over.
    pub done: u64,
    /// All the trials, once that is known.
    pub total: Option<u64>,
}

struct Player {
    name: String,
    kind: Kind,
    found: Result<Found, Absence>,
}

/// Measures what `plan` asks for. A trial that fails is counted, and the rest go on.
pub fn run(subject: &Subject, plan: &Plan, progress: &mut dyn FnMut(Progress)) -> Result<Report> {
    let (measures, chosen) = choose(plan)?;
    waiting::catch_signals()?;
    let started = jiff::Timestamp::now();
    let stage = Stage::new(subject, plan)?;
    let mut players = Vec::new();
    for (name, kind) in chosen {
        progress(Progress { measure: "finding runtimes", runtime: &name, done: 0, total: None });
        players.push(Player { found: runtimes::find(&stage, &name), name, kind });
        waiting::carry_on()?;
    }

    let mut sheets =
        Vec::from_iter(measures.iter().map(|measure| Sheet::new(measure, plan, &players)));
    let total =
        Some(sheets.iter().map(|sheet| u64::from(sheet.rounds) * sheet.turns.len() as u64).sum());
    let mut done = 0;
    for sheet in &mut sheets {
        for _ in 0..sheet.rounds {
            fastrand::shuffle(&mut sheet.turns);
            for player in sheet.turns.clone() {
                progress(Progress {
                    measure: sheet.measure.name,
                    runtime: &player.name,
                    done,
                    total,
                });
                sheet.try_once(&stage, player);
                waiting::carry_on()?;
                done += 1;
            }
        }
    }

    let mut report = Report {
        format: FORMAT,
        casemate: env!("CARGO_PKG_VERSION").into(),
        started: format!("{started:.0}"),
        machine: host::describe(subject, stage.path()),
        settings: plan.settings,
        runtimes: players.iter().map(Player::entrant).collect(),
        figures: sheets.into_iter().flat_map(|sheet| sheet.figures).collect(),
        targets: Vec::new(),
    };
    report.conclude(plan.targets);
    Ok(report)
}

type Choice = (Vec<&'static Measure>, Vec<(String, Kind)>);

fn choose(plan: &Plan) -> Result<Choice> {
    let mut measures = Vec::from_iter(&measures::ALL);
    let mut runtimes = runtimes::all(plan)?;
    check("measure", &plan.measures, measures::names().collect())?;
    check("runtime", &plan.runtimes, runtimes.iter().map(|(name, _)| name.as_str()).collect())?;
    let is_among =
        |names: &[String], name: &str| names.is_empty() || names.iter().any(|own| own == name);
    measures.retain(|measure| is_among(&plan.measures, measure.name));
    runtimes.retain(|(name, _)| is_among(&plan.runtimes, name));
    measures.retain(|measure| runtimes.iter().any(|(name, _)| is_wanted(plan, measure, name)));
    runtimes.retain(|(name, _)| measures.iter().any(|measure| is_wanted(plan, measure, name)));
    ensure!(!measures.is_empty(), "no target needs those measures of those runtimes");
    ensure!(
        !plan.targets || plan.sandboxes.contains(&targets::SANDBOXES),
        "the targets need {} among --sandboxes",
        targets::SANDBOXES
    );
    Ok((measures, runtimes))
}

fn check(what: &str, asked: &[String], known: Vec<&str>) -> Result<()> {
    asked.iter().try_for_each(|name| {
        ensure!(
            known.contains(&name.as_str()),
            "there is no {what} {name:?}. There are: {}",
            known.join(", ")
        );
        Ok(())
    })
}

fn is_wanted(plan: &Plan, measure: &Measure, runtime: &str) -> bool {
    !plan.targets || targets::needs(measure.name, runtime)
}

impl Player {
    fn entrant(&self) -> Entrant {
        let (about, not_measured) = match &self.found {
            Ok(found) => (found.about.clone(), None),
            Err(Absence::Missing(reason) | Absence::Broken(reason)) => {
                (String::new(), Some(reason.clone()))
            }
        };
        Entrant { name: self.name.clone(), is_vmm: self.kind == Kind::Vmm, about, not_measured }
    }

    fn empty_row(&self, measure: &Measure, plan: &Plan, figure: &str) -> Row {
        let excuse = (measure.excuse)(&Case { plan, figure, name: &self.name, kind: self.kind });
        let mut row = Row { runtime: self.name.clone(), ..Row::default() };
        match (excuse, &self.found) {
            (Some(excuse), _) => row.not_measured = Some(excuse.into()),
            (None, Err(Absence::Missing(reason))) => row.not_measured = Some(reason.clone()),
            (None, Err(Absence::Broken(reason))) => row.failures.push(reason.clone()),
            (None, Ok(_)) => {}
        }
        row
    }
}

/// The figures of one measure, as they fill.
struct Sheet<'a> {
    measure: &'a Measure,
    figures: Vec<Figure>,
    rounds: u32,
    turns: Vec<&'a Player>,
}

impl<'a> Sheet<'a> {
    fn new(measure: &'a Measure, plan: &Plan, players: &'a [Player]) -> Self {
        let wanted = || players.iter().filter(|player| is_wanted(plan, measure, &player.name));
        let mut figures = (measure.figures)(plan);
        for figure in &mut figures {
            figure.rows =
                wanted().map(|player| player.empty_row(measure, plan, &figure.name)).collect();
        }
        let takes_part = |player: &&Player| {
            let mut rows = figures.iter().flat_map(Figure::tried);
            player.found.is_ok() && rows.any(|row| row.runtime == player.name)
        };
        let turns = wanted().filter(takes_part).collect();
        let fewer = (plan.rounds / SLOW_SHARE)
            .max(statistics::FEWEST.try_into().unwrap_or(u32::MAX))
            .min(plan.rounds);
        Self { measure, figures, rounds: if measure.is_slow { fewer } else { plan.rounds }, turns }
    }

    /// Each figure that is due gets a sample or a failure.
    fn try_once(&mut self, stage: &Stage, player: &Player) {
        let Ok(Found { runtime, .. }) = &player.found else { return };
        thread::sleep(PAUSE);
        let mut trial =
            Trial { stage, runtime: &**runtime, kind: player.kind, samples: Vec::new() };
        let failure = (self.measure.trial)(&mut trial).err();
        let failure = failure.map_or("it gave no value".into(), |error| format!("{error:#}"));
        for figure in &mut self.figures {
            let is_due = |row: &&mut Row| row.runtime == player.name && row.not_measured.is_none();
            let Some(row) = figure.rows.iter_mut().find(is_due) else { continue };
            match trial.samples.iter().find(|(name, _)| *name == figure.name) {
                Some((_, sample)) => row.samples.push(*sample),
                None => row.failures.push(failure.clone()),
            }
        }
    }
}
