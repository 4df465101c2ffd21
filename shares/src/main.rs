//! Serves one share, in a jail that holds nothing else. Its standard input is a [`Briefing`], as JSON.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use casemate_jailer::{SHARE, inherited};
use casemate_shares::{Briefing, serve};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let briefing = serde_json::from_str(&io::read_to_string(io::stdin())?);
    let Briefing { terms, guest, recorder } = briefing.context("cannot read its briefing")?;
    let (guest, recorder) = (inherited(guest)?.into(), inherited(recorder)?.into());
    Ok(serve(terms, File::open("/")?.into(), SHARE.to_bytes(), &guest, recorder)?)
}
