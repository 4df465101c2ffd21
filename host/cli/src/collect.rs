//! `casemate collect` and `casemate deliver`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_collector::{Collector, Settings};
use casemate_state::{Home, is_running};
use serde_json::json;

use crate::{NO, YES, note, say_result, units};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  casemate collect /srv/records --listen 0.0.0.0:7443 --name records.example.com"
)]
pub struct CollectArgs {
    /// Where it keeps its keys, its tokens and the runs
    dir: PathBuf,
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:7443")]
    listen: SocketAddr,
    /// A name or address by which runners reach it, for the certificate that its first start makes
    /// [default: this host's name, and loopback]
    #[arg(long)]
    name: Vec<String>,
    /// How long a run is kept after the last addition to it
    #[arg(long, value_name = "TIME", default_value = "90d", value_parser = units::long_duration)]
    retention: Duration,
    /// Print its address, key and files as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate deliver work --policy policy.toml")]
pub struct DeliverArgs {
    /// The run's name or id
    run: String,
    /// A policy whose [collector] says where to
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Print the number of events that are cosigned as JSON
    #[arg(long)]
    json: bool,
}

pub fn collect(args: CollectArgs) -> Result<u8> {
    let mut names = args.name;
    let ip = args.listen.ip();
    if names.is_empty() {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        names.extend((!ip.is_unspecified()).then(|| ip.to_string()));
        names.extend([host, "localhost".into(), "127.0.0.1".into(), "::1".into()]);
    }
    let host = if names[0].contains(':') { format!("[{}]", names[0]) } else { names[0].clone() };
    let directory = std::path::absolute(args.dir)?;
    let retention = args.retention;
    let collector =
        Collector::open(Settings { directory, address: args.listen, names, retention }, note)?;
    let address = collector.address()?;
    let key = collector.key().to_string();
    let tokens = collector.tokens.to_string_lossy();
    let certificate = collector.certificate.to_string_lossy();
    let url = format!("https://{host}:{}", address.port());
    let about = json!({
        "address": address, "url": url, "key": key, "tokens": tokens, "certificate": certificate,
        "retention_seconds": retention.as_secs(),
    });
    let days = retention.as_secs_f64() / 86400.0;
    let text = format!(
        "Listening on {address}. A run is kept for {days:.1} days after the last addition to it.\n\
         Give each runner a line of {tokens} as collector.token, and {certificate} as collector.pem.\n\
         Then add this to its policy:\n\n\
         [collector]\nurl = \"{url}\"\nkey = \"{key}\"\ntoken = {{ file = \"collector.token\" }}\nca = \"collector.pem\""
    );
    say_result(args.json, &about, &text)?;
    match collector.serve()? {}
}

pub fn deliver(home: &Home, args: &DeliverArgs) -> Result<u8> {
    let directory = home.find(Some(&args.run))?;
    let policy = casemate_state::read_policy(&args.policy)?;
    let run = &args.run;
    ensure!(!is_running(&directory), "{run} is running, and its supervisor delivers its record");
    let collector = policy
        .collector
        .as_ref()
        .with_context(|| format!("{} has no [collector]", args.policy.display()))?;
    home.check_author(&args.policy)?;
    let uploader = casemate_supervisor::uploader(home, &policy, collector)?;
    let id = directory.file_name().unwrap_or_default().to_string_lossy();
    let events = match uploader.deliver(&directory, &id) {
        Ok(events) => events,
        Err(error) if !error.is_refusal() => {
            return Err(error).context("cannot deliver the record");
        }
        Err(error) => {
            note(&format!("the collector refuses the record: {error}"));
            return Ok(NO);
        }
    };
    let text = format!("the collector has cosigned {events} events");
    say_result(args.json, &json!({ "events": events }), &text)?;
    Ok(YES)
}
