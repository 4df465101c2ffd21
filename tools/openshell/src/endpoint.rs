//! One endpoint, converted without regard to the others.

use std::collections::BTreeSet;
use std::rc::Rc;

use ipnet::IpNet;

use crate::bodies::Table;
use crate::host::{self, Hosts};
use crate::path::{Path, Scope};
use crate::report::{Report, quote};
use crate::requests::{self, Pattern};
use crate::rules::Rules;
use crate::yaml::Node;
use crate::{ImportError, address};

/// Apart from those for credentials.
const KEYS: [&str; 17] = [
    "host",
    "port",
    "ports",
    "path",
    "protocol",
    "tls",
    "enforcement",
    "access",
    "rules",
    "deny_rules",
    "allowed_ips",
    "allow_encoded_slash",
    "persisted_queries",
    "graphql_persisted_queries",
    "graphql_max_body_bytes",
    "json_rpc",
    "mcp",
];
pub(crate) const CREDENTIAL_KEYS: [&str; 7] = [
    "credential_binding",
    "request_body_credential_rewrite",
    "websocket_credential_rewrite",
    "allow_uninspected_credentials",
    "credential_signing",
    "signing_service",
    "signing_region",
];
const REQUEST_KEYS: [&str; 4] = ["access", "rules", "deny_rules", "path"];
const MCP_KEYS: [&str; 4] =
    ["max_body_bytes", "strict_tool_names", "allow_all_known_mcp_methods", "versions"];
/// etcd and Kubernetes. OpenShell blocks them, except under a wildcard without `allowed_ips`.
const BLOCKED_PORTS: [u16; 5] = [2379, 2380, 6443, 10250, 10255];
/// The glob for every program.
pub(crate) const ANY_BINARY: &str = "/**";

/// One of the `network_policies`, as far as its endpoints share it.
#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) name: Option<String>,
    pub(crate) binaries: BTreeSet<String>,
    /// Whether it has a key that is not understood.
    pub(crate) is_doubtful: bool,
}

impl Entry {
    pub(crate) fn for_any_binary() -> Self {
        Self { binaries: [ANY_BINARY.into()].into(), ..Self::default() }
    }

    pub(crate) fn has_binaries(&self) -> bool {
        !self.binaries.is_empty()
    }

    /// Whether it is plainly for every program that `other` is for.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.binaries.contains(ANY_BINARY) || self.binaries.is_superset(&other.binaries)
    }
}

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) line: usize,
    pub(crate) entry: Rc<Entry>,
    pub(crate) hosts: Hosts,
    /// None if they cannot be read, and so could be any.
    pub(crate) ports: Option<BTreeSet<u16>>,
    /// Its `allowed_ips`.
    pub(crate) ranges: BTreeSet<IpNet>,
    pub(crate) kind: Kind,
    pub(crate) scope: Scope,
    pub(crate) allow: Vec<Pattern>,
    pub(crate) deny: Vec<Pattern>,
    pub(crate) table: Option<Table>,
    pub(crate) outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Bytes pass unread.
    Tunnel,
    /// It has no `protocol`, and allows any request.
    Open,
    Inspected,
}

/// From the best to the worst. Whatever is not kept still limits the endpoints that it overlaps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Kept,
    /// Its rule would be wider than the original, and is written for a person to decide on.
    Commented,
    LeftOut,
}

/// Why an endpoint is not understood, and the line that shows it.
type Unsupported = (usize, String);

/// Every key that an endpoint can have.
pub(crate) fn keys() -> Vec<&'static str> {
    [&KEYS[..], &CREDENTIAL_KEYS].concat()
}

impl Endpoint {
    pub(crate) fn read(
        node: &Node,
        entry: &Rc<Entry>,
        report: &mut Report,
    ) -> Result<Self, ImportError> {
        let mut endpoint = Self {
            line: node.line,
            entry: entry.clone(),
            hosts: Hosts::read(node.text_of("host")),
            ports: host::ports(node),
            ranges: address::ranges(node).unwrap_or_default(),
            kind: Kind::Inspected,
            scope: Scope::read(node.text_of("path").unwrap_or_default()),
            allow: Vec::new(),
            deny: Vec::new(),
            table: None,
            outcome: if entry.has_binaries() { Outcome::Kept } else { Outcome::Commented },
        };
        match endpoint.understand(node) {
            Ok(_) if entry.is_doubtful => endpoint.close(),
            Ok((protocol, rules)) => {
                endpoint.convert(node, protocol, &rules, report)?;
                endpoint.place(node, report);
            }
            Err((line, why)) => {
                report.note(line, format!("the endpoint is left out: {why}"));
                endpoint.close();
            }
        }
        Ok(endpoint)
    }

    /// Takes off the ports that OpenShell blocks, as an endpoint that keeps wildcards from them too.
    pub(crate) fn split_blocked(&mut self, report: &mut Report) -> Option<Self> {
        let is_blocking = self.hosts.is_exact() || !self.ranges.is_empty();
        let ports = self.ports.as_mut().filter(|_| is_blocking)?;
        let blocked =
            BTreeSet::from_iter(BLOCKED_PORTS.into_iter().filter(|own| ports.remove(own)));
        for port in &blocked {
            report.note(self.line, format!("port {port} is left out: OpenShell blocks it"));
        }
        if ports.is_empty() {
            self.outcome = Outcome::LeftOut;
        }
        (!blocked.is_empty()).then(|| {
            let mut rest = Self { ports: Some(blocked), kind: Kind::Open, ..self.clone() };
            rest.close();
            rest
        })
    }

    pub(crate) fn leave_out(&mut self, why: &str, report: &mut Report) {
        report.note(self.line, format!("the endpoint is left out: {why}"));
        self.outcome = Outcome::LeftOut;
    }

    pub(crate) fn allows_any(&self) -> bool {
        !self.allow.is_empty() || self.table.as_ref().is_some_and(Table::allows_any)
    }

    pub(crate) fn allows_all(&self) -> bool {
        self.allow.contains(&Pattern::new("*", Path::all()))
    }

    /// What it denies is not known, so it denies all that it could be about.
    fn close(&mut self) {
        self.deny = vec![Pattern::new("*", Path::all())];
        self.outcome = Outcome::LeftOut;
    }

    /// Its protocol and rules, unless something in it could be a limit that would be lost.
    fn understand<'a>(&self, node: &'a Node) -> Result<(Option<&'a str>, Rules<'a>), Unsupported> {
        let nested = |key, known| node.get(key)?.unknown(known);
        let unknown = (node.unknown(&keys()))
            .or(nested("mcp", &MCP_KEYS))
            .or(nested("json_rpc", &["max_body_bytes"]));
        if let Some((key, value)) = unknown {
            return Err((value.line, format!("the unknown key {} could limit it", quote(key))));
        }
        let one_of = |key, values: &[&str]| match node.get(key) {
            Some(own) if !own.text().is_some_and(|text| values.contains(&text)) => {
                Err((own.line, format!("its `{key}` is not one of {}", values.join(", "))))
            }
            own => Ok(own.and_then(Node::text)),
        };
        let protocol =
            one_of("protocol", &["rest", "websocket", "graphql", "mcp", "json-rpc", "tcp"])?;
        one_of("tls", &["skip", "terminate", "passthrough"])?;
        let rules = Rules::read(node).map_err(|why| (node.line, why.into()))?;
        let why = match protocol {
            _ if self.ports.is_none() => "it needs a `port` or `ports`, from 1 to 65535",
            _ if address::ranges(node).is_none() => "its `allowed_ips` are not addresses or ranges",
            _ if node.get("path").is_some_and(|own| own.text().is_none()) => {
                "its `path` is not text"
            }
            Some("tcp") if node.has_any(&REQUEST_KEYS) => "`tcp` takes no rules for requests",
            Some("tcp") if self.hosts.address().is_some() => "`tcp` needs a name in OpenShell",
            Some("mcp" | "json-rpc") if rules.preset.is_some() => "its protocol takes no `access`",
            _ => return Ok((protocol, rules)),
        };
        Err((node.line, why.into()))
    }

    fn convert(
        &mut self,
        node: &Node,
        protocol: Option<&str>,
        rules: &Rules,
        report: &mut Report,
    ) -> Result<(), ImportError> {
        match protocol {
            Some("graphql") => self.table = Some(Table::graphql(rules, report)),
            Some("json-rpc") => self.table = Some(Table::json_rpc(rules, report)),
            Some("mcp") => self.table = Some(Table::mcp(rules, node.get("mcp"), report)),
            None | Some("tcp") if !node.has_any(&REQUEST_KEYS) => {
                let is_tunnel = protocol.is_some() || node.text_of("tls") == Some("skip");
                self.kind = if is_tunnel { Kind::Tunnel } else { Kind::Open };
                self.allow.push(Pattern::new("*", Path::all()));
            }
            _ => {
                let is_websocket = protocol == Some("websocket");
                self.allow = requests::allows(rules, &self.scope, is_websocket, report)?;
                self.deny = requests::denies(rules, report)?;
            }
        }
        if self.table.is_some() && !(self.scope.is_exact() && self.scope.around.can_be_guarded()) {
            self.leave_out("no pattern fits its `path` exactly", report);
        } else if !self.allows_any() {
            self.leave_out("it allows nothing that a rule can", report);
        }
        Ok(())
    }

    /// Keeps it from the hosts and addresses that the original cannot reach.
    fn place(&mut self, node: &Node, report: &mut Report) {
        if let Some(why) = self.hosts.fault.clone() {
            return self.leave_out(&why, report);
        }
        if node.get("port").is_some() && node.get("ports").is_some() {
            report.note(self.line, "`port` is left out: `ports` takes its place");
        }
        if !self.ranges.is_empty() {
            self.confine(report);
        }
    }

    /// `allowed_ips` are all that a name may resolve to. `addresses` come on top of public ones.
    fn confine(&mut self, report: &mut Report) {
        if let Some(ip) = self.hosts.address() {
            if !self.ranges.iter().any(|range| range.contains(&ip)) {
                self.leave_out("its host is not among its `allowed_ips`", report);
            }
        } else if self.ranges.iter().any(|range| address::is_refused(*range)) {
            self.leave_out("its `allowed_ips` include addresses that OpenShell refuses", report);
        } else if let Some(ip) = address::single(&self.ranges).filter(|_| self.hosts.is_exact()) {
            report.note(self.line, format!("the name is not resolved: the rule connects to {ip}"));
        } else {
            let message = "the rule is written as a comment: `addresses` would also let the name \
                           resolve to any public address, which `allowed_ips` does not";
            report.note(self.line, message);
            self.outcome = self.outcome.max(Outcome::Commented);
        }
    }
}
