//! Diagnostics on stderr, for `--debug` and `CASEMATE_LOG`.

use anyhow::{Context, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// `CASEMATE_LOG` goes before `--debug`. It is a level, or a list such as `casemate_jailer=trace,info`.
pub fn filter(debug: bool) -> Result<Option<Targets>> {
    let chosen = std::env::var("CASEMATE_LOG").ok().filter(|filter| !filter.is_empty());
    let Some(filter) = chosen.or(debug.then(|| "casemate=debug".into())) else { return Ok(None) };
    filter
        .parse()
        .map(Some)
        .with_context(|| format!("cannot read CASEMATE_LOG={filter:?}: try debug"))
}

pub fn init(debug: bool) -> Result<()> {
    let Some(targets) = filter(debug)? else { return Ok(()) };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_timer(tracing_subscriber::fmt::time::uptime());
    tracing_subscriber::registry().with(targets).with(lines).init();
    Ok(())
}
