//! An event as a line for people.

use casemate_record::{
    Action, BrokerEvent, CopyDirection, Decision, Entry, Event, EvidenceItem, FileEvent, Part,
    variant_name,
};

/// What is said of a line that is JSON, but no event.
pub const MALFORMED: &str = "malformed event";

pub fn row(entry: &Entry) -> String {
    let Entry { seq, kind, event, .. } = entry;
    let row =
        format!("{seq:>4} {} {kind:14} {:5} {}", clock(entry), decision(event), detail(event));
    row.trim_end().into()
}

/// The time of day, to the millisecond.
pub fn clock(entry: &Entry) -> &str {
    entry.time.get(11..23).unwrap_or(&entry.time)
}

pub fn decision(event: &Event) -> &'static str {
    match event.decision() {
        Some(Decision::Allow { .. }) => "allow",
        Some(Decision::Deny { .. }) => "deny",
        None => "",
    }
}

/// All but its number, time, kind and decision.
pub fn detail(event: &Event) -> String {
    match event {
        Event::RunStart { run, name, image_reference, template, engine, .. } => format!(
            "{run}{}{}{}, on the {} engine",
            labelled(" named ", name),
            labelled(", in ", image_reference),
            labelled(", from the template ", template.as_ref().map(|template| &template.name)),
            variant_name(engine)
        ),
        Event::RunHost(host) => format!("{}, supervisor {}", host.hostname, host.pid),
        Event::RunContain { action, by } => format!("{}, by {by}", variant_name(action)),
        Event::RunPause { reason } | Event::RunResume { reason } => variant_name(reason),
        Event::RunEnd { outcome, reason } => variant_name(outcome) + &labelled(": ", reason),
        Event::TemplateCreate { name, id } => format!("{name}, id {id}"),
        Event::TemplateEnd { id, complete } => format!("id {id}{}", when(!complete, ", not made")),
        Event::JailStart { role, pid, uid, .. } => {
            format!("{}, pid {pid}, uid {uid}", variant_name(role))
        }
        Event::LimitsSet { memory_mib, cpus, cgroup, .. } => {
            format!("{memory_mib} MiB and {cpus} CPUs, by cgroups v{cgroup}")
        }
        Event::LimitsMissing { reason } | Event::Unknown { reason, .. } => reason.clone(),
        Event::GuestReady => String::new(),
        Event::ContainerCreate { container, id, not_applied, .. } => {
            format!("#{container} {id}{}", labelled(", without ", not_applied))
        }
        Event::ContainerChange { container, change } => {
            format!("#{container} {}", variant_name(change))
        }
        Event::NetListen { addresses } => labelled("", addresses),
        Event::ProcessStart { process, command, .. } => format!("#{process} {command}"),
        Event::ProcessSignal { process, signal } => format!("#{process} signal {signal}"),
        Event::ProcessKill { process, reason } => format!("#{process} {}", variant_name(reason)),
        Event::ProcessExit { process, exit_code, out_of_memory } => format!(
            "#{process} exit code {exit_code}{}, as the guest reports",
            when(*out_of_memory, ", out of memory")
        ),
        Event::CopyStart { direction, host_path, guest_path, .. } => match direction {
            CopyDirection::In => format!("in, {host_path} to {guest_path}"),
            CopyDirection::Out => format!("out, {guest_path} to {host_path}"),
        },
        Event::CopyEnd { entries, bytes, complete, .. } => {
            format!("{entries} entries, {bytes} bytes{}", when(!complete, ", incomplete"))
        }
        Event::PolicySet { file, wider, uid, .. } => {
            let reach = if *wider { "accepted as wider" } else { "no wider" };
            format!("{file}, {reach}, by user {uid}")
        }
        Event::CredentialRenew { credential, from } => {
            format!("{credential}, from its {}", variant_name(from))
        }
        Event::CredentialFail { credential, reason } => format!("{credential}: {reason}"),
        Event::GpuLease { address, model, .. } => format!("{address} {model}"),
        Event::GpuScrub { address, scrubbed: true, by } => {
            format!("{address}{}", labelled(", by run ", by))
        }
        Event::GpuScrub { address, .. } => format!("{address} has not been scrubbed"),
        Event::GpuReset { address, when, result, reason } => format!(
            "{address} {}: {}{}",
            variant_name(when),
            variant_name(result),
            labelled(", ", reason)
        ),
        Event::GpuRelease { address, quarantined } => {
            format!("{address}{}", when(*quarantined, ", quarantined"))
        }
        Event::ShareAdd { host_path, guest_path, writable, decision, .. } => {
            let access = if *writable { "writable" } else { "read-only" };
            format!("{host_path} as {guest_path}, {access}{}", why(decision))
        }
        Event::ShareMove { share, host_path } => format!("#{share} is now {host_path}"),
        Event::EvidenceKeep(item) => evidence_detail(item),
        Event::MonitorHeartbeat { checked, .. } => labelled("", checked.iter().map(variant_name)),
        Event::AssumptionFail { assumption, effect, detail } => {
            format!("{} is {}: {detail}", assumption.name(), variant_name(effect))
        }
        Event::RecordSlow => "the guest is flooding the record, and is slowed".into(),
        Event::CanaryPlant { canary, kind, name, rule, .. } => {
            format!("#{canary} {} {name}, by {rule}", variant_name(kind))
        }
        Event::Broker(event) => broker_detail(event),
        Event::File { event, .. } => file_detail(event),
    }
}

fn broker_detail(event: &BrokerEvent) -> String {
    let why = event.decision().map(why).unwrap_or_default();
    match event {
        BrokerEvent::DnsQuery { host, record_type, .. } => {
            format!("{host} {}{why}", record_type_name(*record_type))
        }
        BrokerEvent::NetResolve { host, .. } => format!("{host}{why}"),
        BrokerEvent::NetConnect { host, port, address, proxy, .. } => {
            let way = labelled(" at ", address) + &labelled(" through ", proxy);
            format!("{host} port {port}{way}{why}")
        }
        BrokerEvent::NetAccept { peer, address, port, .. } => {
            format!("{peer} at {address} for port {port}{why}")
        }
        BrokerEvent::NetClose { bytes_out, bytes_in, error, .. } => {
            format!("{bytes_out} bytes out, {bytes_in} in{}", labelled(": ", error))
        }
        BrokerEvent::HttpRequest { request, method, url, acts, .. } => {
            format!("#{request} {method} {url}{}{why}", labelled(", asking for ", acts))
        }
        BrokerEvent::CredentialUse { request, credential, .. } => {
            format!("#{request} {credential}{why}")
        }
        BrokerEvent::HttpResponse { request, status, bytes_out, bytes_in, error, .. } => format!(
            "#{request} {}, {bytes_out} bytes out, {bytes_in} in{}",
            status.map_or("no status".into(), |status| status.to_string()),
            labelled(": ", error)
        ),
        BrokerEvent::CanaryTouch { canary, seen_in, place } => {
            format!("#{canary} seen in {}: {place}", variant_name(seen_in))
        }
        BrokerEvent::PolicyApply { policy } => policy.clone(),
        BrokerEvent::Refuse { decision } => decision.denial().unwrap_or_default().into(),
    }
}

fn file_detail(event: &FileEvent) -> String {
    match event {
        FileEvent::Changed { path, change, digest, .. } => {
            format!("{path} {}{}", variant_name(change), labelled(", ", digest))
        }
        FileEvent::Withheld { path, settings } => format!("{path}{}", labelled(": ", settings)),
        FileEvent::End { bytes_read, bytes_written } => {
            format!("{bytes_read} bytes read, {bytes_written} written")
        }
        FileEvent::Request { decision: Decision::Deny { reason, .. }, .. } => reason.clone(),
        FileEvent::Request { action, path, decision } => {
            let how = match action {
                Action::Open { write, .. } => when(*write, " for writing").into(),
                Action::Create { kind, target } => {
                    format!(", a {}{}", variant_name(kind), labelled(" to ", target))
                }
                Action::Xattr { name } => labelled(", ", [name]),
                Action::Rename { to, .. }
                | Action::Mode { mode: to }
                | Action::Owner { owner: to } => labelled(" to ", [to]),
                Action::Truncate { size } => format!(" to {size}"),
                Action::Lookup | Action::Remove | Action::Touch | Action::Write => String::new(),
            };
            format!("{path}{how}{}", why(decision))
        }
    }
}

fn evidence_detail(EvidenceItem { part, truncated, left_out, .. }: &EvidenceItem) -> String {
    let what = match part {
        Part::Task => "task".into(),
        Part::Response { request } => format!("response to #{request}"),
        Part::File { path, .. } => format!("file {path}"),
        Part::Process { process } => format!("process #{process}"),
        Part::Output { path } => format!("output{}", labelled(" ", path)),
    };
    let left_out = labelled(", left out: ", left_out.iter().map(variant_name));
    format!("{what}{}{left_out}", when(*truncated, ", truncated"))
}

fn why(decision: &Decision) -> String {
    match decision {
        Decision::Allow { rule } => labelled(", by ", [rule]),
        Decision::Deny { reason, .. } => labelled(": ", [reason]),
    }
}

/// The items after their label and with commas between them, or nothing if they come to no text.
fn labelled(label: &str, items: impl IntoIterator<Item: ToString>) -> String {
    let text = Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ");
    if text.is_empty() { text } else { format!("{label}{text}") }
}

fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

/// As RFC 3597 writes the type of a DNS record.
pub fn record_type_name(number: u16) -> String {
    match number {
        1 => "A".into(),
        28 => "AAAA".into(),
        _ => format!("TYPE{number}"),
    }
}
