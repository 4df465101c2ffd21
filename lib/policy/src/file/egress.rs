//! The tables `[[egress]]` and `[[quiet]]`.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::{Parser, Result, Text, body, hosts, spelling};
use crate::quiet::Quiet;
use crate::rule::{DEFAULT_PORT, Protocol, Rule};
use crate::{Credential, Policy};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[egress]] table")]
pub(super) struct RuleEntry {
    host: Text,
    ports: Option<Spanned<Vec<i64>>>,
    #[serde(default)]
    protocol: Protocol,
    #[serde(default)]
    addresses: Vec<Text>,
    connect_to: Option<Text>,
    allow: Option<Vec<Text>>,
    #[serde(default)]
    deny: Vec<Text>,
    credential: Option<String>,
    #[serde(default)]
    external_credential: bool,
    ca: Option<String>,
    mcp: Option<body::RpcEntry>,
    jsonrpc: Option<body::RpcEntry>,
    graphql: Option<body::GraphqlEntry>,
    git: Option<body::GitEntry>,
    model: Option<body::ModelEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[quiet]] table")]
pub(super) struct QuietEntry {
    host: Text,
    requests: Vec<Text>,
}

impl Parser<'_> {
    pub(super) fn quiet(&self, entry: &Spanned<QuietEntry>) -> Result<Quiet> {
        Ok(Quiet {
            source: self.place(entry.span()),
            host: self.value(&entry.get_ref().host, hosts)?,
            requests: self.values(&entry.get_ref().requests, spelling::pattern)?,
        })
    }

    /// Adds the rules to a policy that has its credentials already.
    pub(super) fn egress(
        &self,
        entries: Vec<Spanned<RuleEntry>>,
        policy: &mut Policy,
    ) -> Result<()> {
        let mut pushes = 0;
        for entry in entries {
            pushes += entry.get_ref().git.as_ref().map_or(0, body::GitEntry::size);
            if pushes > body::PUSH_LIMIT {
                let message =
                    "`repos` times `push` comes to more than 1 MiB in this file: use wildcards";
                return Err(self.error(entry.span(), message));
            }
            let rule = self.rule(&entry)?;
            if let Some(name) = &rule.credential
                && !policy.credentials.contains_key(name)
            {
                if !entry.get_ref().external_credential {
                    let message = format!("there is no [credentials.{name}] for this rule");
                    return Err(self.error(entry.span(), message));
                }
                let bare = Credential { source: rule.source.clone(), ..Credential::default() };
                policy.credentials.insert(name.clone(), bare);
            }
            if let Some(other) = policy.egress.iter().find(|other| disagree(other, &rule)) {
                let message =
                    format!("{} gives this host and port another connect_to", other.source);
                return Err(self.error(entry.span(), message));
            }
            policy.egress.push(rule);
        }
        Ok(())
    }

    fn rule(&self, spanned: &Spanned<RuleEntry>) -> Result<Rule> {
        let entry = spanned.get_ref();
        if let (Some(target), false) = (&entry.connect_to, entry.addresses.is_empty()) {
            let message = "with connect_to nothing is resolved, so `addresses` would do nothing";
            return Err(self.error(target.span(), message));
        }
        let looks_inside = [&entry.mcp, &entry.jsonrpc].into_iter().any(Option::is_some)
            || entry.graphql.is_some()
            || entry.git.is_some()
            || entry.model.is_some();
        let is_for_http = looks_inside
            || entry.allow.is_some()
            || !entry.deny.is_empty()
            || entry.credential.is_some()
            || entry.ca.is_some();
        if is_for_http && entry.protocol == Protocol::Tcp {
            let message =
                "a \"tcp\" rule sees no requests, so it takes only ports, addresses and connect_to";
            return Err(self.error(spanned.span(), message));
        }
        let allow = entry.allow.as_ref().map(|list| self.values(list, spelling::pattern));
        let connect_to = entry.connect_to.as_ref().map(|text| self.value(text, target));
        let mut rule = Rule {
            source: self.place(spanned.span()),
            host: self.value(&entry.host, hosts)?,
            ports: entry.ports.as_ref().map_or(Ok(vec![DEFAULT_PORT]), |list| self.ports(list))?,
            protocol: entry.protocol,
            addresses: self.values(&entry.addresses, network)?,
            connect_to: connect_to.transpose()?,
            allow: allow.transpose()?.or(looks_inside.then(Vec::new)),
            deny: self.values(&entry.deny, spelling::denials)?.concat(),
            inside: Vec::new(),
            credential: entry.credential.clone(),
            ca: entry.ca.clone(),
        };
        entry.mcp.iter().try_for_each(|table| self.rpc(&mut rule, table, true))?;
        entry.jsonrpc.iter().try_for_each(|table| self.rpc(&mut rule, table, false))?;
        entry.graphql.iter().try_for_each(|table| self.graphql(&mut rule, table))?;
        entry.git.iter().try_for_each(|table| self.git(&mut rule, table))?;
        entry.model.iter().try_for_each(|table| self.model(&mut rule, table))?;
        Ok(rule)
    }

    fn ports(&self, list: &Spanned<Vec<i64>>) -> Result<Vec<u16>> {
        let port = |number: &i64| u16::try_from(*number).ok().filter(|port| *port != 0);
        let ports: Option<Vec<u16>> = list.get_ref().iter().map(port).collect();
        ports.filter(|ports| !ports.is_empty()).ok_or_else(|| {
            self.error(list.span(), "`ports` takes one or more numbers from 1 to 65535")
        })
    }
}

/// Whether only their order could choose between two rules.
fn disagree(a: &Rule, b: &Rule) -> bool {
    a.connect_to.zip(b.connect_to).is_some_and(|(a, b)| a != b)
        && a.host == b.host
        && a.ports.iter().any(|port| b.ports.contains(port))
}

fn network(text: &str) -> Result<IpNet, String> {
    let network = (text.parse::<IpNet>().ok())
        .or_else(|| Some(text.parse::<IpAddr>().ok()?.to_canonical().into()))
        .ok_or("is not an address, or a range such as 10.0.8.0/24")?;
    if network != network.trunc() {
        let address = network.addr();
        let range = network.trunc();
        return Err(format!("could mean the address {address} or the range {range}: write one"));
    }
    Ok(network)
}

fn target(text: &str) -> Result<SocketAddr, &'static str> {
    let target = text.parse().ok().filter(|target: &SocketAddr| target.port() != 0);
    target.ok_or("is not an address and port, such as 127.0.0.1:8000")
}
