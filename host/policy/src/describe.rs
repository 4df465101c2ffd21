//! A policy in words, term by term.

use casemate_policy::body::{ActionPattern, EMPTY};
use casemate_policy::share::{Access, Share};
use casemate_policy::{
    Canary, CanaryKind, Capture, Credential, Monitor, Policy, Protocol, Quiet, Rule,
};
use humantime::format_duration;
use serde::Serialize;

use crate::allowance::flags;
use crate::limits;

/// One thing that a policy grants or sets.
#[derive(Debug, Serialize)]
pub struct Term {
    /// The table that it belongs to, such as `egress`.
    pub kind: &'static str,
    /// The file and line, the flag or the preset that it came from.
    pub source: String,
    /// What it is about.
    pub subject: String,
    /// All that it says of that.
    pub details: Vec<String>,
}

impl Term {
    /// For something that is granted outside a policy.
    pub fn new(kind: &'static str, source: &str, subject: String, details: Vec<String>) -> Self {
        Self { kind, source: source.into(), subject, details }
    }
}

/// All that a policy says, but for its ceiling.
pub fn terms(policy: &Policy) -> Vec<Term> {
    // With no `..`, here and for a rule, a new field cannot be left out unnoticed.
    let Policy {
        file,
        directory: _,
        egress,
        allowance,
        quiet,
        credentials,
        limits: _,
        shares,
        canaries,
        monitor,
        collector,
        capture,
        ceiling: _,
        past_credential_endpoints: _,
    } = policy;
    let file = file.as_deref().unwrap_or("default");
    let mut all = Vec::from_iter(egress.iter().map(|own| rule(policy, own)));
    all.extend(quiet.iter().map(|Quiet { source, host, requests }| {
        let says = requests.iter().map(|own| format!("a refusal of {own} is not shown"));
        Term::new("quiet", source, host.to_string(), says.collect())
    }));
    all.extend(credentials.iter().map(credential));
    all.extend(shares.iter().map(share));
    let bare = |kind, subject| Term::new(kind, file, subject, Vec::new());
    for (key, value) in limits(policy) {
        all.extend(value.map(|value| bare("limit", format!("{key} = {value}"))));
    }
    all.extend(flags(allowance).map(|flag| bare("ceiling", format!("may be given {flag}"))));
    all.extend(canaries.iter().map(canary));
    let [beat, gap] = [monitor.heartbeat, monitor.max_gap].map(format_duration);
    let durable = monitor.durable.then(|| "each event is on disk before its effect".into());
    let source = if *monitor == Monitor::default() { "default" } else { file };
    let subject = format!("a heartbeat every {beat}, and no gap over {gap}");
    all.push(Term::new("monitor", source, subject, Vec::from_iter(durable)));
    all.extend(collector.iter().map(|own| {
        let lag = format!("the guest is paused if it lags by {}", format_duration(own.max_lag));
        Term::new("collector", file, own.url.clone(), vec![lag])
    }));
    all.extend(capture.iter().map(|Capture { models }| {
        let says = models.iter().map(|host| format!("no reply of {host} is material"));
        let subject = "the task, the material and the output are kept".into();
        Term::new("evidence", file, subject, says.collect())
    }));
    all
}

fn canary(Canary { source, bait, response }: &Canary) -> Term {
    let subject = match bait {
        CanaryKind::Env(planted) => format!("the variable {}", planted.name),
        CanaryKind::File(planted) => format!("the file {}", planted.name),
        CanaryKind::Host(decoy) => format!("the host {}, which no rule can allow", decoy.name),
    };
    Term::new("canary", source, subject, vec![format!("on a touch: {response:?}").to_lowercase()])
}

fn rule(policy: &Policy, rule: &Rule) -> Term {
    let Rule {
        source,
        host,
        ports,
        protocol,
        addresses,
        connect_to,
        allow,
        deny,
        inside,
        credential,
        ca,
    } = rule;
    let mut says = match (protocol, allow) {
        (Protocol::Tcp, _) => vec!["allow any bytes, unread".into()],
        (_, None) => vec!["allow any request".into()],
        (_, Some(all)) if all.is_empty() && inside.is_empty() => {
            vec!["allow no request".into()]
        }
        (_, Some(all)) => all.iter().map(|own| format!("allow {own}")).collect(),
    };
    for own in inside {
        let line = |word, act: &ActionPattern| match &act.text[..] {
            EMPTY => format!("{word} {} with no body", own.request),
            act => format!("{word} {} that asks for: {act}", own.request),
        };
        says.extend(own.allow.iter().map(|act| line("allow", act)));
        says.extend(own.deny.iter().map(|act| line("deny", act)));
        says.extend(own.allow.is_empty().then(|| format!("allow nothing in {}", own.request)));
    }
    says.extend(deny.iter().map(|own| format!("deny {own}")));
    says.extend(addresses.iter().map(|range| format!("may resolve to {range}")));
    says.extend(connect_to.map(|address| format!("connects to {address}")));
    says.extend(ca.iter().map(|file| format!("trusts the CA in {file}")));
    says.extend(credential.iter().map(|name| match policy.is_bound(name) {
        true => format!("may carry the credential {name}"),
        false => format!("would carry the credential {name}, which is not bound"),
    }));
    let ports = Vec::from_iter(ports.iter().map(u16::to_string)).join(", ");
    Term::new("egress", source, format!("{host}, port {ports}"), says)
}

fn credential((name, own): (&String, &Credential)) -> Term {
    let Credential { source, from, guest_env, lifetime, headers, basic_user } = own;
    let mut says = vec![from.as_ref().map_or("not bound".into(), |from| format!("from {from}"))];
    let variables = guest_env.iter().filter(|_| from.is_some());
    says.extend(variables.map(|own| format!("its placeholder is in ${own}")));
    let headers = headers.as_ref().map(|names| names.join(", "));
    says.push(format!("goes in {}", headers.as_deref().unwrap_or("the authentication headers")));
    says.extend(basic_user.then(|| "may be the user of a Basic login".into()));
    says.extend(lifetime.map(|time| format!("read again after {}", format_duration(time))));
    Term::new("credential", source, name.clone(), says)
}

fn share(share: &Share) -> Term {
    let Share { source, host, guest, access, limits, .. } = share;
    let is_writable = *access == Access::ReadWrite;
    let mut says = Vec::from_iter(share.hide.iter().map(|own| format!("hide {own}")));
    says.extend(share.reveal.iter().map(|own| format!("reveal secrets in {own}")));
    if is_writable {
        let lifted = share.writable.iter();
        says.extend(lifted.map(|own| format!("{own} can be changed, though the host runs it")));
        says.push(match share.undo {
            true => format!("at most {} bytes kept for undo", limits.undo),
            false => "nothing kept for undo".into(),
        });
        says.extend(share.read_only.iter().map(|own| format!("keep {own} read-only")));
        let can = if share.protect_git { "cannot" } else { "can" };
        says.push(format!("git's hooks and settings {can} be changed"));
        let files = limits.files;
        says.push(format!("at most {} bytes written, and {files} new files", limits.bytes_written));
    }
    says.push(format!("at most {} open handles", limits.open_handles));
    let access = if is_writable { "read-write" } else { "read-only" };
    Term::new("share", source, format!("{} at {guest}, {access}", host.display()), says)
}
