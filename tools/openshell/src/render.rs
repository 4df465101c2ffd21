//! Writes the policy file.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use crate::bodies::Table;
use crate::endpoint::{Endpoint, Kind, Outcome};
use crate::path::Path;
use crate::report::{Report, printable, quote};
use crate::{ImportError, address};

/// A longer list gets a line for each item.
const WIDTH: usize = 100;

pub(crate) fn policy(
    name: &str,
    endpoints: &[Endpoint],
    report: &Report,
) -> Result<String, ImportError> {
    let mut text = comment(&format!("Converted from the OpenShell policy {}.", quote(name)));
    text.push_str("version = 1\n");
    for endpoint in endpoints.iter().filter(|own| own.outcome != Outcome::LeftOut) {
        let entry = endpoint.entry.name.as_ref().map(|name| format!(", in {name}"));
        let source = format!("From line {}{}", endpoint.line, entry.unwrap_or_default());
        for rule in rules(endpoint) {
            text.push('\n');
            if endpoint.outcome == Outcome::Kept {
                text += &(comment(&source) + &rule);
            } else {
                text += &comment(&format!("{source}. It would allow more than the original."));
                text.extend(rule.lines().map(comment));
            }
            if text.len() > casemate_policy::FILE_LIMIT {
                return Err(report.too_large(endpoint.line));
            }
        }
    }
    Ok(text)
}

/// One rule, or with `connect_to` one for each port.
fn rules(endpoint: &Endpoint) -> impl Iterator<Item = String> {
    let Endpoint { hosts, ranges, .. } = endpoint;
    let ports = endpoint.ports.iter().flatten();
    let start =
        |ports: String| format!("[[egress]]\nhost = {}\nports = [{ports}]\n", string(&hosts.text));
    let is_name = hosts.address().is_none();
    let starts = match address::single(ranges).filter(|_| is_name && hosts.is_exact()) {
        Some(ip) => Vec::from_iter(ports.map(|port| {
            let target = string(SocketAddr::new(ip, *port));
            format!("{}connect_to = {target}\n", start(port.to_string()))
        })),
        None => {
            let ports = Vec::from_iter(ports.map(u16::to_string)).join(", ");
            vec![start(ports) + &list("addresses", ranges.iter().filter(|_| is_name))]
        }
    };
    let requests = requests(endpoint);
    starts.into_iter().map(move |start| start + &requests)
}

fn requests(endpoint: &Endpoint) -> String {
    let allow = match &endpoint.table {
        _ if endpoint.kind == Kind::Tunnel => return "protocol = \"tcp\"\n".into(),
        Some(own) => table(own, &endpoint.scope.around),
        None if endpoint.allows_all() => String::new(),
        None if endpoint.allow.is_empty() => "allow = []\n".into(),
        None => list("allow", &endpoint.allow),
    };
    allow + &list("deny", &endpoint.deny)
}

fn table(table: &Table, path: &Path) -> String {
    let (name, [allow, deny]) = match table.is_graphql {
        true => ("graphql", ["allow", "deny"]),
        false => ("jsonrpc", ["methods", "deny_methods"]),
    };
    let key = |key: &str, names: &BTreeSet<String>| list(&format!("{name}.{key}"), names);
    [
        format!("{name}.path = {}\n", string(path)),
        key(allow, &table.allow),
        key("tools", &table.tools),
        key(deny, &table.deny),
        key("deny_tools", &table.deny_tools),
    ]
    .concat()
}

/// Nothing, if there are no items.
fn list(key: &str, items: impl IntoIterator<Item: Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(string));
    let line = format!("{key} = [{}]\n", items.join(", "));
    match items.len() {
        0 => String::new(),
        _ if line.len() <= WIDTH => line,
        _ => format!("{key} = [\n    {},\n]\n", items.join(",\n    ")),
    }
}

/// Every value is printable ASCII by now, which Rust and TOML quote alike.
fn string(value: impl Display) -> String {
    format!("{:?}", value.to_string())
}

fn comment(text: &str) -> String {
    format!("# {}\n", printable(text))
}
