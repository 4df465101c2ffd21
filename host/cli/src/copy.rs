//! `casemate cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};
use casemate_control::{CopyOut, Text};
use casemate_state::{Home, printable};

use crate::exec::connect;
use crate::{NO, YES, note, say_json, units};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate cp ./project work:/src        makes /src, or /src/project if /src exists
  casemate cp ./project/. work:/src      copies the directory's contents
  casemate cp work:/src/report.txt .")]
pub struct Args {
    /// A file or directory of the host, or RUN:PATH
    source: OsString,
    /// RUN:PATH, or a path on the host
    destination: OsString,
    /// The most to take from the guest
    #[arg(long, value_name = "SIZE", default_value = "64G", value_parser = units::mib)]
    max_size: u32,
    /// Copy out hooks, settings and other files that the host would run by itself, too
    #[arg(long)]
    no_protect: bool,
    /// Keep nothing of what a copy out replaces, so that `casemate undo` cannot put it back
    #[arg(long)]
    no_undo: bool,
    /// Print the totals as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    ensure!(
        args.source != "-" && args.destination != "-",
        "cp takes no tar stream: pipe one through `casemate exec -i`"
    );
    let totals = match (in_guest(&args.source), in_guest(&args.destination)) {
        (None, Some((run, path))) => connect(home, run)?
            .copy_in(args.source.as_ref(), path)
            .map(|totals| (totals, Vec::new())),
        (Some((run, path)), None) => {
            let limit = u64::from(args.max_size) << 20;
            let to = CopyOut {
                destination: Text(args.destination.clone()),
                protect: !args.no_protect,
                undo: !args.no_undo,
            };
            connect(home, run)?.copy_out(home, path, &to, limit)
        }
        _ => bail!(
            "give one side as RUN:PATH, and one as a path on the host (./a:b if it has a colon)"
        ),
    };
    let (totals, refusals) = totals.context("cannot copy")?;
    if args.json {
        say_json(&serde_json::to_string(&totals)?)?;
    } else if totals.skipped > 0 {
        note(&format!("left out {} devices, sockets or FIFOs", totals.skipped));
    }
    refusals.iter().for_each(|reason| note(&format!("left out: {}", printable(reason))));
    Ok(if refusals.is_empty() { YES } else { NO })
}

fn in_guest(argument: &OsStr) -> Option<(&str, &OsStr)> {
    let mut parts = argument.as_bytes().splitn(2, |byte| *byte == b':');
    let run = str::from_utf8(parts.next()?).ok()?;
    let path = OsStr::from_bytes(parts.next()?);
    (run.starts_with(|c: char| c.is_ascii_alphanumeric()) && !run.contains('/'))
        .then_some((run, path))
}
