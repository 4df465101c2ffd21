//! An event as a line for people.

use serde_json::Value;

pub fn row(event: &Value) -> String {
    let [seq, time, kind, decision] =
        ["seq", "time", "kind", "decision"].map(|name| plain(&event[name]));
    let clock = time.get(11..23).unwrap_or(&time);
    format!("{seq:>4} {clock} {kind:14} {decision:5} {}", detail(event)).trim_end().into()
}

/// A value with no quotes, and a list with no brackets.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
        other => other.to_string(),
    }
}

/// All but its number, time, kind and decision.
pub fn detail(event: &Value) -> String {
    let field = |name: &str| plain(&event[name]);
    let with = |label: &str, name| {
        Some(field(name))
            .filter(|text| !text.is_empty())
            .map_or(String::new(), |text| format!("{label}{text}"))
    };
    let why =
        if event["decision"] == "deny" { with(": ", "reason") } else { with(", by ", "rule") };
    match field("kind").as_str() {
        "run.start" => format!(
            "{}{}{}{}, on the {} engine",
            field("run"),
            with(" named ", "name"),
            with(", in ", "image_reference"),
            event["template"]["name"]
                .as_str()
                .map(|name| format!(", from the template {name}"))
                .unwrap_or_default(),
            field("engine")
        ),
        "template.create" => format!("{}, id {}", field("name"), field("id")),
        "template.end" if event["complete"] == true => format!("id {}", field("id")),
        "template.end" => format!("id {}, not made", field("id")),
        "jail.start" => format!("{}, pid {}, uid {}", field("role"), field("pid"), field("uid")),
        "limits.set" => format!(
            "{} MiB and {} CPUs, by cgroups v{}",
            field("memory_mib"),
            field("cpus"),
            field("cgroup")
        ),
        "container.create" => {
            format!("#{} {}{}", field("container"), field("id"), with(", without ", "not_applied"))
        }
        "container.change" => format!("#{} {}", field("container"), field("change")),
        "net.listen" => field("addresses"),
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
            let acts = with(", asking for ", "acts");
            format!("#{} {} {}{acts}{why}", field("request"), field("method"), field("url"))
        }
        "policy.set" => {
            let reach = if event["wider"] == true { "accepted as wider" } else { "no wider" };
            format!("{}, {reach}, by user {}", field("file"), field("uid"))
        }
        "policy.apply" => field("policy"),
        "credential.use" => format!("#{} {}{why}", field("request"), field("credential")),
        "credential.renew" => format!("{}, from its {}", field("credential"), field("from")),
        "credential.fail" => format!("{}: {}", field("credential"), field("reason")),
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
        "share.move" => format!("#{} is now {}", field("share"), field("host_path")),
        "file.withhold" => field("path") + &with(": ", "settings"),
        "share.end" => {
            format!("{} bytes read, {} written", field("bytes_read"), field("bytes_written"))
        }
        "file.changed" => format!("{} {}{}", field("path"), field("change"), with(", ", "digest")),
        kind if kind.starts_with("file.") && event["decision"] == "allow" => {
            let access = if event["write"] == true { " for writing" } else { "" };
            let detail = [
                (", a ", "type"),
                (", ", "name"),
                (" to ", "target"),
                (" to ", "to"),
                (" to ", "mode"),
                (" to ", "owner"),
                (" to ", "size"),
            ];
            let detail = detail.map(|(label, name)| with(label, name)).concat();
            format!("{}{access}{detail}{why}", field("path"))
        }
        "evidence.keep" => {
            let which = [(" to #", "request"), (" #", "process"), (" ", "path")];
            let which = which.map(|(label, name)| with(label, name)).concat();
            let cut = if event["truncated"] == true { ", truncated" } else { "" };
            format!("{}{which}{cut}{}", field("part"), with(", left out: ", "left_out"))
        }
        "run.host" => format!("{}, supervisor {}", field("hostname"), field("pid")),
        "run.contain" => format!("{}, by {}", field("action"), field("by")),
        "monitor.heartbeat" => field("checked"),
        "assumption.fail" => {
            format!("{} is {}: {}", field("assumption"), field("effect"), field("detail"))
        }
        "record.slow" => "the guest is flooding the record, and is slowed".into(),
        "canary.plant" => format!(
            "#{} {} {}, by {}",
            field("canary"),
            field("type"),
            field("name"),
            field("rule")
        ),
        "canary.touch" => {
            format!("#{} seen in {}: {}", field("canary"), field("seen_in"), field("place"))
        }
        "run.end" => format!("{}{}", field("outcome"), with(": ", "reason")),
        _ => field("reason"),
    }
}

pub fn record_type(number: &str) -> String {
    match number {
        "1" => "A".into(),
        "28" => "AAAA".into(),
        _ => format!("TYPE{number}"),
    }
}
