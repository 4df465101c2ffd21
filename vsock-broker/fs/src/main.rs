//! Serves one share, in a jail that holds nothing else. Its standard input is a [`ServerConfig`], as JSON.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use casemate_jailer::{SHARE, inherited};
use casemate_protocol::permit::Permit;
use casemate_shares::{Channels, ServerConfig, serve};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let config = serde_json::from_str(&io::read_to_string(io::stdin())?);
    let ServerConfig { share_config, guest, recorder, backup, journal, permit } =
        config.context("cannot read its config")?;
    let channels = Channels {
        recorder: inherited(recorder)?.into(),
        backup: inherited(backup)?.into(),
        journal: journal.map(inherited).transpose()?.map(File::from),
        permit: Permit(inherited(permit)?),
    };
    let guest = inherited(guest)?.into();
    Ok(serve(share_config, channels, File::open("/")?.into(), SHARE.to_bytes(), &guest)?)
}
