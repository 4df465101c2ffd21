//! `casemate events`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_runtime::Home;
use serde_json::Value;

use crate::{YES, record, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  casemate events work\n  casemate events --json | grep deny")]
pub struct Args {
    /// A run's name or id, or an exported folder [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    /// Show only the events after the one with this cursor
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// A line of text or of JSON for each event
    #[arg(long, default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn show(home: &Home, args: &Args) -> Result<u8> {
    let folder = record::locate(home, args.run.as_deref())?;
    let unreadable = || format!("cannot read the events in {}", folder.display());
    for line in
        casemate_evidence::events(&folder, args.after.as_deref()).with_context(unreadable)?
    {
        let line = line.with_context(unreadable)?;
        let event = serde_json::from_str(&line).with_context(unreadable)?;
        if args.json || args.format == Format::Json { say_json(&line)? } else { say(&row(&event))? }
    }
    Ok(YES)
}

fn row(event: &Value) -> String {
    let field = |name: &str| match &event[name] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let with = |label: &str, name| {
        Some(field(name))
            .filter(|text| !text.is_empty())
            .map_or(String::new(), |text| format!("{label}{text}"))
    };
    let why =
        if event["decision"] == "deny" { with(": ", "reason") } else { with(", by ", "rule") };
    let detail = match field("kind").as_str() {
        "run.start" => format!(
            "{}{}{}, on the {} engine",
            field("run"),
            with(" named ", "name"),
            with(", in ", "image_reference"),
            field("engine")
        ),
        "jail.start" => format!("{}, pid {}, uid {}", field("role"), field("pid"), field("uid")),
        "limits.set" => format!(
            "{} MiB and {} CPUs, by cgroups v{}",
            field("memory_mib"),
            field("cpus"),
            field("cgroup")
        ),
        "process.start" => format!("#{} {}", field("process"), field("command")),
        "process.signal" => format!("#{} signal {}", field("process"), field("signal")),
        "process.kill" => format!("#{} {}", field("process"), field("reason")),
        "process.exit" => format!(
            "#{} exit code {}{}, as the guest reports",
            field("process"),
            field("exit_code"),
            if event["out_of_memory"] == true { ", out of memory" } else { "" }
        ),
        "copy.start" if event["direction"] == "in" => {
            format!("in, {} to {}", field("host_path"), field("guest_path"))
        }
        "copy.start" => format!("out, {} to {}", field("guest_path"), field("host_path")),
        "copy.end" => format!(
            "{} entries, {} bytes{}",
            field("entries"),
            field("bytes"),
            if event["complete"] == true { "" } else { ", incomplete" }
        ),
        "net.accept" => {
            format!("{} at {} for port {}{why}", field("peer"), field("address"), field("port"))
        }
        "dns.query" => format!("{} {}{why}", field("host"), record_type(&field("record_type"))),
        "net.resolve" => format!("{}{why}", field("host")),
        "net.connect" => {
            let way = with(" at ", "address") + &with(" through ", "proxy");
            format!("{} port {}{way}{why}", field("host"), field("port"))
        }
        "http.request" => {
            format!("#{} {} {}{why}", field("request"), field("method"), field("url"))
        }
        "credential.use" => format!("#{} {}{why}", field("request"), field("credential")),
        "http.response" => format!(
            "#{} {}, {} bytes out, {} in{}",
            field("request"),
            event["status"].as_u64().map_or("no status".into(), |status| status.to_string()),
            field("bytes_out"),
            field("bytes_in"),
            with(": ", "error")
        ),
        "net.close" => format!(
            "{} bytes out, {} in{}",
            field("bytes_out"),
            field("bytes_in"),
            with(": ", "error")
        ),
        "gpu.lease" => format!("{} {}", field("address"), field("model")),
        "gpu.scrub" if event["scrubbed"] == true => field("address") + &with(", by run ", "by"),
        "gpu.scrub" => field("address") + " has not been scrubbed",
        "gpu.reset" => format!(
            "{} {}: {}{}",
            field("address"),
            field("when"),
            field("result"),
            with(", ", "reason")
        ),
        "gpu.release" => {
            field("address") + if event["quarantined"] == true { ", quarantined" } else { "" }
        }
        "share.add" => {
            let access = if event["writable"] == true { "writable" } else { "read-only" };
            format!("{} as {}, {access}{why}", field("host_path"), field("guest_path"))
        }
        "share.end" => {
            format!("{} bytes read, {} written", field("bytes_read"), field("bytes_written"))
        }
        "file.changed" => format!("{} {}{}", field("path"), field("change"), with(", ", "digest")),
        kind if kind.starts_with("file.") && event["decision"] == "allow" => {
            let access = if event["write"] == true { " for writing" } else { "" };
            let detail = [
                (", a ", "type"),
                (" to ", "target"),
                (" to ", "to"),
                (" to ", "mode"),
                (" to ", "size"),
            ];
            let detail = detail.map(|(label, name)| with(label, name)).concat();
            format!("{}{access}{detail}{why}", field("path"))
        }
        "run.end" => format!("{}{}", field("outcome"), with(": ", "reason")),
        _ => field("reason"),
    };
    let time = field("time");
    let clock = time.get(11..23).unwrap_or(&time);
    let row = format!(
        "{:>4} {clock} {:14} {:5} {detail}",
        field("seq"),
        field("kind"),
        field("decision")
    );
    row.trim_end().into()
}

fn record_type(number: &str) -> String {
    match number {
        "1" => "A".into(),
        "28" => "AAAA".into(),
        _ => format!("TYPE{number}"),
    }
}
