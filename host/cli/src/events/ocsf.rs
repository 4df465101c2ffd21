//! An event in OCSF 1.8.0, with its `security_control` profile. `unmapped` holds the whole original.

use std::net::SocketAddr;

use serde_json::{Map, Value, json};

use super::text::{self, plain};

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

pub fn convert(event: Value) -> Value {
    let cursor = plain(&event["cursor"]);
    let run = cursor.split('.').next().unwrap_or_default();
    let (class, activity, own) = classify(&event, run);
    let time = plain(&event["time"]).parse::<jiff::Timestamp>().unwrap_or_default();
    let is_denial = event["decision"] == "deny";
    let severity = match event["kind"].as_str() {
        Some("assumption.fail") if event["effect"] == "breached" => 5,
        Some("assumption.fail" | "canary.touch") => 4,
        _ if is_denial => 2,
        _ => 1,
    };
    let mut all = json!({
        "class_uid": class,
        "category_uid": class / 1000,
        "activity_id": activity,
        "activity_name": (activity == OTHER).then_some(&event["kind"]),
        "type_uid": class * 100 + activity,
        "severity_id": severity,
        "time": time.as_millisecond(),
        "message": format!("{} {}", plain(&event["kind"]), text::detail(&event)).trim_end(),
        "metadata": {
            "version": "1.8.0",
            "profiles": ["security_control"],
            "product": { "name": "Casemate", "vendor_name": "Casemate" },
            "uid": cursor,
            "correlation_uid": run,
            "sequence": event["seq"],
            "event_code": event["kind"],
            "original_time": event["time"],
        },
    });
    let decision = event["rule"].as_str().filter(|_| event["decision"].is_string()).map(|rule| {
        // Allowed is 1 in both lists, and Denied and Blocked are 2.
        let outcome = 1 + u8::from(is_denial);
        json!({ "action_id": outcome, "disposition_id": outcome, "firewall_rule": { "name": rule } })
    });
    for part in [own].into_iter().chain(decision).filter_map(|part| part.as_object().cloned()) {
        part.into_iter().for_each(|(name, value)| all[name] = value);
    }
    all = without_nulls(all);
    all["unmapped"] = event;
    all
}

/// Its class, its activity, and the attributes of that class.
fn classify(event: &Value, run: &str) -> (u64, u64, Value) {
    let kind = plain(&event["kind"]);
    let sandbox = json!({ "uid": run });
    let actor = json!({ "app_uid": run });
    let device = json!({ "uid": run, "type_id": 6 });
    let traffic = json!({ "bytes_out": event["bytes_out"], "bytes_in": event["bytes_in"] });
    let file = |activity| {
        let path = plain(&event["path"]);
        let kind =
            ["file", "folder"].iter().position(|own| event["type"] == *own).map_or(0, |at| at + 1);
        let file = json!({ "name": path.rsplit('/').next(), "path": path, "type_id": kind });
        (FILE, activity, json!({ "actor": actor, "device": device, "file": file }))
    };
    let process = |activity| {
        let process =
            json!({ "uid": format!("{run}/{}", event["process"]), "cmd_line": event["command"] });
        (
            PROCESS,
            activity,
            json!({ "actor": actor, "device": device, "process": process, "exit_code": event["exit_code"] }),
        )
    };
    match kind.as_str() {
        "run.start" | "run.end" => (
            LIFECYCLE,
            if kind == "run.start" { 3 } else { 4 },
            json!({ "app": { "name": "Casemate sandbox", "uid": run } }),
        ),
        "dns.query" => {
            let query = json!({ "hostname": event["host"], "type": text::record_type(&plain(&event["record_type"])) });
            (DNS, 1, json!({ "src_endpoint": sandbox, "query": query }))
        }
        "net.connect" => {
            let mut server = endpoint(&event["address"]);
            (server["name"], server["port"]) = (event["host"].clone(), event["port"].clone());
            let activity = if event["decision"] == "deny" { 5 } else { 1 };
            (NETWORK, activity, json!({ "src_endpoint": sandbox, "dst_endpoint": server }))
        }
        "net.accept" => (
            NETWORK,
            1,
            json!({ "src_endpoint": endpoint(&event["peer"]), "dst_endpoint": { "uid": run, "port": event["port"] } }),
        ),
        "net.close" => (NETWORK, 2, json!({ "src_endpoint": sandbox, "traffic": traffic })),
        "http.request" => {
            let known = (1..).zip(METHODS).find(|(_, method)| event["method"] == *method);
            let request = json!({
                "uid": plain(&event["request"]),
                "http_method": known.map(|(_, method)| method),
                "url": { "url_string": event["url"] },
            });
            (
                HTTP,
                known.map_or(OTHER, |(number, _)| number),
                json!({ "src_endpoint": sandbox, "http_request": request }),
            )
        }
        "http.response" | "credential.use" => {
            let response = event["status"].as_u64().map(|code| json!({ "code": code }));
            let request = json!({ "uid": plain(&event["request"]) });
            (
                HTTP,
                OTHER,
                json!({ "http_request": request, "http_response": response, "traffic": traffic }),
            )
        }
        "credential.renew" | "credential.fail" => {
            let entity = json!({ "name": event["credential"], "type": "Credential" });
            // Update, with the status Failure.
            let status = (kind == "credential.fail").then_some(2);
            (ENTITY, 3, json!({ "entity": entity, "status_id": status }))
        }
        "process.start" => process(1),
        "process.exit" | "process.kill" => process(2),
        "process.signal" => process(OTHER),
        "file.create" => file(1),
        "file.write" | "file.truncate" => file(3),
        "file.remove" => file(4),
        "file.rename" => file(5),
        "file.touch" | "file.xattr" => file(6),
        "file.mode" | "file.owner" => file(7),
        "file.lookup" => file(8),
        "file.open" => file(14),
        "file.changed" | "file.withhold" => file(OTHER),
        "canary.touch" | "assumption.fail" => (
            FINDING,
            1,
            json!({ "finding_info": { "uid": event["cursor"], "title": kind }, "is_alert": true }),
        ),
        _ => (BASE, OTHER, Value::Null),
    }
}

fn endpoint(address: &Value) -> Value {
    let address = plain(address).parse::<SocketAddr>().ok();
    json!({ "ip": address.map(|own| own.ip()), "port": address.map(|own| own.port()) })
}

/// OCSF leaves out what has no value.
fn without_nulls(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let fields = fields.into_iter().map(|(name, value)| (name, without_nulls(value)));
    let fields: Map<_, _> = fields.filter(|(_, value)| !value.is_null()).collect();
    if fields.is_empty() { Value::Null } else { fields.into() }
}
