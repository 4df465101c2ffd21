//! `casemate policy import`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use casemate_openshell::{FILE_LIMIT, Imported, import};
use serde_json::json;

use crate::{YES, note, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate policy import openshell.yaml > policy.toml")]
pub struct Args {
    /// A whole policy or a fragment, in YAML. - is stdin
    file: PathBuf,
    /// Print the policy and the differences as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let name = args.file.to_string_lossy();
    let text = read(&args.file).with_context(|| format!("cannot read {name}"))?;
    let Imported { policy, differences } = import(&name, &text)?;
    if args.json {
        say_json(&json!({ "policy": policy, "differences": differences }).to_string())?;
    } else {
        policy.lines().try_for_each(say)?;
        differences.iter().for_each(|own| note(&own.to_string()));
    }
    Ok(YES)
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut text = Vec::new();
    source.take(FILE_LIMIT as u64 + 1).read_to_end(&mut text).map(|_| text)
}
