//! `casemate assure`: looks for what is left of a sandbox, and asks its supervisor nothing.
//!
//! The record says where to look. What is found there comes from the kernel and the file system.
#![forbid(unsafe_code)]

mod checks;
mod history;
mod level;
mod processes;
mod sockets;

use std::path::Path;
use std::time::Duration;

use casemate_state::Home;
use serde::Serialize;

use checks::Checks;
use history::History;
pub use level::Level;
use processes::Processes;

/// How long an answer may be relied on.
const VALIDITY: Duration = Duration::from_secs(300);

/// The run's record cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the record")]
pub struct ReadError(#[from] std::io::Error);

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
pub fn assure(
    home: &Home,
    directory: &Path,
    distrust: Option<&str>,
) -> Result<Assurance, ReadError> {
    let history = History::read(directory)?;
    let processes = Processes::find(directory, &history);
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
        Vec::from(Checks { home, directory, history: &history, processes }.all().map(surface));
    Ok(Assurance {
        run: directory.file_name().unwrap_or_default().to_string_lossy().into(),
        assurance: surfaces.iter().map(|own| own.result).max().unwrap_or(Level::Unverified),
        time: format!("{time:.3}"),
        expires: format!("{:.3}", time + VALIDITY),
        surfaces,
        beyond_sight: history.not_covered(),
    })
}

/// Whether the run with this directory has had any of its rights taken away.
pub fn was_contained(directory: &Path) -> Result<bool, ReadError> {
    Ok(History::read(directory)?.is_contained)
}
