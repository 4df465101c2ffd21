//! `casemate assure`: looks for what is left of a sandbox, and asks its supervisor nothing.
//!
//! The record says where to look. What is found there comes from the kernel and the file system.

mod history;
mod sight;
mod surfaces;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::Home;
use history::History;
use sight::Sight;
pub(crate) use sight::here;

/// How long an answer may be relied on.
const VALIDITY: Duration = Duration::from_secs(300);

/// Whether something has stopped. The greatest that applies wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// It was looked for, and nothing is left.
    Confirmed,
    /// It could not be looked for.
    Unverified,
    /// It is not active, but something is left that could be.
    Partial,
    /// It is active.
    Failed,
}

/// The answer, at one moment.
#[derive(Serialize)]
pub struct Assurance {
    /// The run's id.
    pub run: String,
    /// The worst result of any surface.
    pub assurance: Level,
    /// When the looking began, in RFC 3339.
    pub time: String,
    /// When to ask again.
    pub expires: String,
    /// The eight surfaces.
    pub surfaces: Vec<Surface>,
    /// What no answer from this host covers.
    pub beyond_sight: Vec<String>,
}

/// One way in which an agent could go on.
#[derive(Serialize)]
pub struct Surface {
    /// Which.
    pub surface: &'static str,
    /// The worst that was found.
    pub result: Level,
    /// What was found.
    pub evidence: Vec<String>,
}

/// `distrust` says why the run's record cannot be relied on, if it cannot.
pub fn assure(home: &Home, directory: &Path, distrust: Option<&str>) -> Result<Assurance> {
    let history = History::read(directory).context("cannot read the record")?;
    let sight = Sight::look(directory, &history);
    let time = jiff::Timestamp::now();
    let surface = |(surface, mut findings): (_, Vec<(Level, String)>)| {
        let doubt =
            |why| (Level::Unverified, format!("the record may not name all there is: {why}"));
        findings.extend(distrust.map(doubt));
        findings.sort_by_key(|(level, _)| std::cmp::Reverse(*level));
        let result = findings.first().map_or(Level::Unverified, |(level, _)| *level);
        Surface { surface, result, evidence: findings.into_iter().map(|(_, text)| text).collect() }
    };
    let surfaces =
        Vec::from(surfaces::Scene { home, directory, history: &history, sight }.all().map(surface));
    Ok(Assurance {
        run: directory.file_name().unwrap_or_default().to_string_lossy().into(),
        assurance: surfaces.iter().map(|own| own.result).max().unwrap_or(Level::Unverified),
        time: format!("{time:.3}"),
        expires: format!("{:.3}", time + VALIDITY),
        surfaces,
        beyond_sight: history.beyond_sight(),
    })
}

/// Whether the run with this directory has had any of its rights taken away.
pub fn was_contained(directory: &Path) -> Result<bool> {
    Ok(History::read(directory).context("cannot read the record")?.is_contained)
}
