//! A policy in words, term by term.

use humantime::format_duration;
use serde::Serialize;

use crate::body::{ActionPattern, EMPTY};
use crate::quiet::Quiet;
use crate::rule::{Protocol, Rule};
use crate::share::{Access, Glob, Share};
use crate::{CanaryKind, Capture, Credential, Monitor, Policy};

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

impl Policy {
    /// All that it says, but for its ceiling.
    pub fn terms(&self) -> Vec<Term> {
        // With no `..`, here and below, a new field cannot be left out unnoticed.
        let Self {
            file,
            directory: _,
            egress,
            allowance,
            quiet,
            credentials,
            limits,
            shares,
            canaries,
            monitor,
            collector,
            capture,
            ceiling: _,
            past_credential_endpoints: _,
            index: _,
        } = self;
        let file = file.as_deref().unwrap_or("default");
        let mut all = Vec::from_iter(egress.iter().map(|rule| self.rule(rule)));
        all.extend(quiet.iter().map(|Quiet { source, host, requests }| {
            let says = requests.iter().map(|own| format!("a refusal of {own} is not shown"));
            Term::new("quiet", source, host.to_string(), says.collect())
        }));
        all.extend(credentials.iter().map(credential));
        all.extend(shares.iter().map(Share::term));
        for (key, value) in limits.named() {
            all.extend(
                value.map(|value| Term::new("limit", file, format!("{key} = {value}"), vec![])),
            );
        }
        let within = |flag| Term::new("ceiling", file, format!("may be given {flag}"), vec![]);
        all.extend(allowance.flags().map(within));
        all.extend(canaries.iter().map(|own| {
            let subject = match &own.bait {
                CanaryKind::Env(planted) => format!("the variable {}", planted.name),
                CanaryKind::File(planted) => format!("the file {}", planted.name),
                CanaryKind::Host(decoy) => {
                    format!("the host {}, which no rule can allow", decoy.name)
                }
            };
            Term::new(
                "canary",
                &own.source,
                subject,
                vec![format!("on a touch: {}", own.response.name())],
            )
        }));
        let [beat, gap] = [monitor.heartbeat, monitor.max_gap].map(format_duration);
        all.push(Term::new(
            "monitor",
            if *monitor == Monitor::default() { "default" } else { file },
            format!("a heartbeat every {beat}, and no gap over {gap}"),
            Vec::from_iter(
                monitor.durable.then(|| "each event is on disk before its effect".into()),
            ),
        ));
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

    fn rule(&self, rule: &Rule) -> Term {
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
        says.extend(credential.iter().map(|name| match self.is_bound(name) {
            true => format!("lends the credential {name}"),
            false => format!("would lend the credential {name}, which is not bound"),
        }));
        let ports = Vec::from_iter(ports.iter().map(u16::to_string)).join(", ");
        Term::new("egress", source, format!("{host}, port {ports}"), says)
    }
}

fn credential((name, own): (&String, &Credential)) -> Term {
    let Credential { source, from, guest_env, lifetime, headers: _, basic_user } = own;
    let mut says = vec![from.as_ref().map_or("not bound".into(), |from| format!("from {from}"))];
    says.extend(
        guest_env
            .iter()
            .filter(|_| from.is_some())
            .map(|own| format!("its placeholder is in ${own}")),
    );
    let headers = own.headers.as_ref().map(|names| names.join(", "));
    says.push(format!("goes in {}", headers.as_deref().unwrap_or("the authentication headers")));
    says.extend(basic_user.then(|| "may be the user of a Basic login".into()));
    says.extend(lifetime.map(|time| format!("read again after {}", format_duration(time))));
    Term::new("credential", source, name.clone(), says)
}

impl Share {
    /// All that it says.
    pub fn term(&self) -> Term {
        let Self { source, host, guest, access, hide, read_only, protect_git, limits, .. } = self;
        let is_writable = *access == Access::ReadWrite;
        let mut says = Vec::from_iter(hide.iter().map(|own| format!("hide {}", own.text())));
        says.extend(self.reveal.iter().map(|own| format!("reveal secrets in {}", own.text())));
        if is_writable {
            let lifted = self.writable.iter().map(Glob::text);
            says.extend(lifted.map(|own| format!("{own} can be changed, though the host runs it")));
            says.push(match self.undo {
                true => format!("at most {} bytes kept for undo", limits.undo),
                false => "nothing kept for undo".into(),
            });
            says.extend(read_only.iter().map(|own| format!("keep {} read-only", own.text())));
            says.push(format!(
                "git's hooks and settings {} be changed",
                if *protect_git { "cannot" } else { "can" }
            ));
            says.push(format!(
                "at most {} bytes written, and {} new files",
                limits.bytes_written, limits.files
            ));
        }
        says.push(format!("at most {} open handles", limits.open_handles));
        let access = if is_writable { "read-write" } else { "read-only" };
        Term::new("share", source, format!("{} at {guest}, {access}", host.display()), says)
    }
}
