//! An event in OCSF 1.8.0, with its `security_control` profile. `unmapped` holds the whole original.

use casemate_record::{Action, BrokerEvent, Claim, Event, FileEvent, Kind};
use serde_json::{Map, Value, json};

use super::text;

const BASE: u64 = 0;
const FILE: u64 = 1001;
const PROCESS: u64 = 1007;
const FINDING: u64 = 2004;
const ENTITY: u64 = 3004;
const NETWORK: u64 = 4001;
const HTTP: u64 = 4002;
const DNS: u64 = 4003;
const LIFECYCLE: u64 = 6002;
const OTHER: u64 = 99;
/// The activities of the HTTP class, from 1.
const METHODS: [&str; 9] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];

/// A class, an activity, and the attributes of that class.
type Classified = (u64, u64, Value);
const UNCLASSIFIED: Classified = (BASE, OTHER, Value::Null);

/// `original` is a line of the log, and `event` is what it says, unless it is malformed.
pub fn convert(original: Value, event: Option<&Event>) -> Value {
    let [cursor, time, kind] =
        ["cursor", "time", "kind"].map(|name| original[name].as_str().unwrap_or_default());
    let run = cursor.split('.').next().unwrap_or_default();
    let time = time.parse::<jiff::Timestamp>().unwrap_or_default();
    let (class, activity, attributes) = match event {
        Some(event) if event.is_alarm() => {
            let finding = json!({ "uid": cursor, "title": kind });
            (FINDING, 1, json!({ "finding_info": finding, "is_alert": true }))
        }
        Some(event) => classify(event, run),
        None => UNCLASSIFIED,
    };
    let severity = match event {
        Some(Event::AssumptionFail { effect: Claim::Breached, .. }) => 5,
        Some(event) if event.is_alarm() => 4,
        Some(event) if event.is_denied() => 2,
        Some(_) => 1,
        // Unknown.
        None => 0,
    };
    let detail = event.map_or(text::MALFORMED.into(), text::detail);
    let mut all = json!({
        "class_uid": class,
        "category_uid": class / 1000,
        "activity_id": activity,
        "activity_name": (activity == OTHER).then_some(kind),
        "type_uid": class * 100 + activity,
        "severity_id": severity,
        "time": time.as_millisecond(),
        "message": format!("{kind} {detail}").trim_end(),
        "metadata": {
            "version": "1.8.0",
            "profiles": ["security_control"],
            "product": { "name": "Casemate", "vendor_name": "Casemate" },
            "uid": cursor,
            "correlation_uid": run,
            "sequence": original["seq"],
            "event_code": kind,
            "original_time": original["time"],
        },
    });
    let decision = event.and_then(Event::decision).map(|decision| {
        // Allowed is 1 in both lists, and Denied and Blocked are 2.
        let outcome = 1 + u8::from(decision.denial().is_some());
        let rule = json!({ "name": decision.rule() });
        json!({ "action_id": outcome, "disposition_id": outcome, "firewall_rule": rule })
    });
    for part in [attributes].into_iter().chain(decision) {
        if let Value::Object(fields) = part {
            fields.into_iter().for_each(|(name, value)| all[name] = value);
        }
    }
    all = without_nulls(all);
    all["unmapped"] = original;
    all
}

fn classify(event: &Event, run: &str) -> Classified {
    let app = || json!({ "app": { "name": "Casemate sandbox", "uid": run } });
    let process = |activity, number: &u32, command: Option<&String>, exit_code: Option<&u8>| {
        let mut attributes = on_device(run);
        attributes["process"] = json!({ "uid": format!("{run}/{number}"), "cmd_line": command });
        attributes["exit_code"] = json!(exit_code);
        (PROCESS, activity, attributes)
    };
    // The activity is Update, and the status 2 is Failure.
    let renewal = |name: &String, status: Option<u8>| {
        let entity = json!({ "name": name, "type": "Credential" });
        (ENTITY, 3, json!({ "entity": entity, "status_id": status }))
    };
    match event {
        Event::RunStart { .. } => (LIFECYCLE, 3, app()),
        Event::RunEnd { .. } => (LIFECYCLE, 4, app()),
        Event::CredentialRenew { credential, .. } => renewal(credential, None),
        Event::CredentialFail { credential, .. } => renewal(credential, Some(2)),
        Event::ProcessStart { process: id, command, .. } => process(1, id, Some(command), None),
        Event::ProcessExit { process: id, exit_code, .. } => process(2, id, None, Some(exit_code)),
        Event::ProcessKill { process: id, .. } => process(2, id, None, None),
        Event::ProcessSignal { process: id, .. } => process(OTHER, id, None, None),
        Event::Broker(event) => classify_network(event, run),
        Event::File { event, .. } => classify_file(event, run),
        _ => UNCLASSIFIED,
    }
}

fn classify_network(event: &BrokerEvent, run: &str) -> Classified {
    let sandbox = json!({ "uid": run });
    match event {
        BrokerEvent::DnsQuery { host, record_type, .. } => {
            let query = json!({ "hostname": host, "type": text::record_type_name(*record_type) });
            (DNS, 1, json!({ "src_endpoint": sandbox, "query": query }))
        }
        BrokerEvent::NetConnect { host, port, address, decision, .. } => {
            let server =
                json!({ "ip": address.map(|address| address.ip()), "port": port, "name": host });
            let activity = if decision.denial().is_some() { 5 } else { 1 };
            (NETWORK, activity, json!({ "src_endpoint": sandbox, "dst_endpoint": server }))
        }
        BrokerEvent::NetAccept { peer, port, .. } => {
            let client = json!({ "ip": peer.ip(), "port": peer.port() });
            let server = json!({ "uid": run, "port": port });
            (NETWORK, 1, json!({ "src_endpoint": client, "dst_endpoint": server }))
        }
        BrokerEvent::NetClose { bytes_out, bytes_in, .. } => {
            let traffic = json!({ "bytes_out": bytes_out, "bytes_in": bytes_in });
            (NETWORK, 2, json!({ "src_endpoint": sandbox, "traffic": traffic }))
        }
        BrokerEvent::HttpRequest { request, method, url, .. } => {
            let (activity, method) = (1..).zip(METHODS).find(|(_, known)| known == method).unzip();
            let request = json!({
                "uid": request.to_string(),
                "http_method": method,
                "url": { "url_string": url },
            });
            let attributes = json!({ "src_endpoint": sandbox, "http_request": request });
            (HTTP, activity.unwrap_or(OTHER), attributes)
        }
        BrokerEvent::HttpResponse { request, status, bytes_out, bytes_in, .. } => {
            let attributes = json!({
                "http_request": { "uid": request.to_string() },
                "http_response": { "code": status },
                "traffic": { "bytes_out": bytes_out, "bytes_in": bytes_in },
            });
            (HTTP, OTHER, attributes)
        }
        BrokerEvent::CredentialUse { request, .. } => {
            (HTTP, OTHER, json!({ "http_request": { "uid": request.to_string() } }))
        }
        _ => UNCLASSIFIED,
    }
}

fn classify_file(event: &FileEvent, run: &str) -> Classified {
    let (activity, path, kind) = match event {
        FileEvent::Request { action, path, .. } => match action {
            Action::Create { kind, .. } => (1, path, Some(*kind)),
            Action::Write | Action::Truncate { .. } => (3, path, None),
            Action::Remove => (4, path, None),
            Action::Rename { .. } => (5, path, None),
            Action::Touch | Action::Xattr { .. } => (6, path, None),
            Action::Mode { .. } | Action::Owner { .. } => (7, path, None),
            Action::Lookup => (8, path, None),
            Action::Open { .. } => (14, path, None),
        },
        FileEvent::Changed { path, kind, .. } => (OTHER, path, *kind),
        FileEvent::Withheld { path, .. } => (OTHER, path, None),
        FileEvent::End { .. } => return UNCLASSIFIED,
    };
    let type_id = match kind {
        Some(Kind::File) => 1,
        Some(Kind::Directory) => 2,
        _ => 0,
    };
    let mut attributes = on_device(run);
    attributes["file"] =
        json!({ "name": path.rsplit('/').next(), "path": path, "type_id": type_id });
    (FILE, activity, attributes)
}

/// What the classes of system activity all require. The type 6 is Virtual.
fn on_device(run: &str) -> Value {
    json!({ "actor": { "app_uid": run }, "device": { "uid": run, "type_id": 6 } })
}

/// OCSF leaves out what has no value.
fn without_nulls(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let fields = fields.into_iter().map(|(name, value)| (name, without_nulls(value)));
    let fields: Map<_, _> = fields.filter(|(_, value)| !value.is_null()).collect();
    if fields.is_empty() { Value::Null } else { fields.into() }
}
