//! What `state`, `list`, `ps` and `events` print, in the forms that runc gives them.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use casemate_protocol::bundle::ContainerOp;
use casemate_state::printable;
use serde_json::{Value, json};

use crate::arguments::Format;
use crate::state::{Runtime, State, Status};

pub fn json(value: &Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value:#}")
}

pub fn list(all: &[State], format: Format, quiet: bool) -> io::Result<()> {
    let all = Vec::from_iter(all.iter().map(State::to_json));
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), printable);
    if quiet {
        return all.iter().try_for_each(|own| writeln!(io::stdout(), "{}", text(&own["id"])));
    }
    if let Format::Json = format {
        return json(&all.into());
    }
    const COLUMNS: [&str; 5] = ["id", "pid", "status", "bundle", "created"];
    let rows = all.iter().map(|own| COLUMNS.map(|name| text(&own[name])));
    let rows = Vec::from_iter([COLUMNS.map(str::to_uppercase)].into_iter().chain(rows));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count() + 3).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let line = String::from_iter(
            (0..).zip(row).map(|(column, cell)| format!("{cell:0$}", width(column))),
        );
        writeln!(io::stdout(), "{}", line.trim_end())
    })
}

/// An orchestrator takes these for the host's, so the proxy process is the only one.
pub fn processes(state: &State, format: Format) -> io::Result<()> {
    let pid = Some(state.proxy.pid).filter(|_| state.status != Status::Stopped);
    if let Format::Json = format {
        return writeln!(io::stdout(), "{}", json!(Vec::from_iter(pid)));
    }
    writeln!(io::stdout(), "{:10}CMD", "PID")?;
    pid.map_or(Ok(()), |pid| writeln!(io::stdout(), "{pid:<10}{}", printable(&state.command())))
}

/// Once, or at each interval until the container has ended.
pub fn events(runtime: &Runtime, id: &str, interval: Option<Duration>) -> Result<()> {
    let mut usage = runtime.cgroup(id, ContainerOp::Measure)?;
    loop {
        let data = json!({
            "cpu": { "usage": { "total": usage.cpu_microseconds.saturating_mul(1000) } },
            "memory": { "usage": { "usage": usage.memory_bytes } },
            "pids": { "current": usage.threads },
        });
        writeln!(io::stdout(), "{}", json!({ "type": "stats", "id": id, "data": data }))?;
        let Some(interval) = interval else { return Ok(()) };
        std::thread::sleep(interval);
        let Ok(next) = runtime.cgroup(id, ContainerOp::Measure) else { return Ok(()) };
        if next.kills > usage.kills {
            writeln!(io::stdout(), "{}", json!({ "type": "oom", "id": id }))?;
        }
        usage = next;
    }
}
