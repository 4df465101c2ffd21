//! The tables `[[canaries]]`, `[monitor]`, `[collector]` and `[evidence]`.

use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::credentials::variable;
use super::{Parser, Result, Text, hosts};
use crate::canary::{Canary, CanaryKind, Decoy, Planted, Response, TOKEN};
use crate::{Capture, Collector, Monitor, Policy, credential, share};

/// The most canaries in one policy. Each file takes a process on the host.
const CANARY_LIMIT: usize = 16;
const TEXT_LIMIT: usize = 16 << 10;
/// The supervisor looks and signs once a second, so nothing shorter could be kept to.
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(24 * 3600);
const USUAL_LAG: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[canaries]] table")]
pub(super) struct CanaryEntry {
    env: Option<Text>,
    file: Option<Text>,
    host: Option<Text>,
    text: Option<Text>,
    #[serde(default)]
    response: Response,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [monitor] table")]
pub(super) struct MonitorEntry {
    heartbeat: Option<Text>,
    max_gap: Option<Text>,
    #[serde(default)]
    durable: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [collector] table")]
pub(super) struct CollectorEntry {
    url: Text,
    key: String,
    token: credential::Source,
    ca: Option<String>,
    max_lag: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [evidence] table")]
pub(super) struct EvidenceEntry {
    capture: Kept,
    models: Vec<Text>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kept {
    #[default]
    Off,
    Bodies,
}

impl Parser<'_> {
    pub(super) fn capture(&self, entry: &EvidenceEntry) -> Result<Option<Capture>> {
        let models = self.values(&entry.models, hosts)?;
        Ok((entry.capture == Kept::Bodies).then_some(Capture { models }))
    }

    pub(super) fn canary(&self, spanned: &Spanned<CanaryEntry>, policy: &Policy) -> Result<Canary> {
        let entry = spanned.get_ref();
        let refuse = |message: &str| Err(self.error(spanned.span(), message));
        if policy.canaries.len() == CANARY_LIMIT {
            return refuse(&format!("a policy has at most {CANARY_LIMIT} canaries"));
        }
        let text = entry.text.as_ref().map_or(TOKEN, |text| text.get_ref());
        if !text.contains(TOKEN) || text.len() > TEXT_LIMIT || text.contains('\0') {
            return refuse("`text` must hold {token}, no zero byte, and at most 16 KiB");
        }
        let planted = |name| Planted { name, text: text.into() };
        let decoy = |name: &str| hosts(name).map(|pattern| Decoy { name: name.into(), pattern });
        let bait = match (&entry.env, &entry.file, &entry.host) {
            (Some(name), None, None) => CanaryKind::Env(planted(self.value(name, variable)?)),
            (None, Some(path), None) => {
                CanaryKind::File(planted(self.value(path, share::guest_path)?))
            }
            (None, None, Some(_)) if entry.text.is_some() => return refuse("a host has no `text`"),
            (None, None, Some(host)) => CanaryKind::Host(self.value(host, decoy)?),
            _ => return refuse("a canary has exactly one of `env`, `file` and `host`"),
        };
        let is_taken = |other: &Canary| match (&other.bait, &bait) {
            (CanaryKind::Env(a), CanaryKind::Env(b))
            | (CanaryKind::File(a), CanaryKind::File(b)) => a.name == b.name,
            _ => false,
        };
        if let Some(other) = policy.canaries.iter().find(|other| is_taken(other)) {
            return refuse(&format!("its place is taken by {}", other.source));
        }
        Ok(Canary { source: self.place(spanned.span()), bait, response: entry.response })
    }

    pub(super) fn monitor(&self, entry: &MonitorEntry) -> Result<Monitor> {
        let usual = Monitor::default();
        let heartbeat = self.time(entry.heartbeat.as_ref(), usual.heartbeat)?;
        let max_gap = self.time(entry.max_gap.as_ref(), usual.max_gap.max(3 * heartbeat))?;
        match &entry.max_gap {
            Some(text) if max_gap < 3 * heartbeat => {
                Err(self.error(text.span(), "`max_gap` must be three heartbeats or more"))
            }
            _ => Ok(Monitor { heartbeat, max_gap, durable: entry.durable }),
        }
    }

    pub(super) fn collector(&self, entry: CollectorEntry) -> Result<Collector> {
        let CollectorEntry { url, key, token, ca, max_lag } = entry;
        let text = url.get_ref().trim_end_matches('/');
        // It is not repeated in the error, as it may hold a password.
        if !text.starts_with("https://") || text.contains(['@', '?', '#', ' ']) {
            let message = "`url` must start with https://, and have no login or query";
            return Err(self.error(url.span(), message));
        }
        let max_lag = self.time(max_lag.as_ref(), USUAL_LAG)?;
        Ok(Collector { url: text.into(), key, token, ca, max_lag })
    }

    fn time(&self, text: Option<&Text>, usual: Duration) -> Result<Duration> {
        let parse = |text: &str| {
            let time = humantime::parse_duration(text).ok();
            time.filter(|time| (SHORTEST..=LONGEST).contains(time))
                .ok_or("is not a time from \"1s\" to \"24h\"")
        };
        text.map_or(Ok(usual), |text| self.value(text, parse))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::parse;

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let collector = "[collector]\nkey = 'k'\ntoken.env = 'T'\nurl =";
        for (text, expected) in [
            ("[[canaries]]", "p:2: a canary has exactly one"),
            ("[[canaries]]\nenv = 'A'\nhost = 'a.test'", "p:2: a canary has exactly one"),
            ("[[canaries]]\nenv = 'A'\ntext = 'fixed'", "p:2: `text` must hold {token}"),
            ("[[canaries]]\nfile = 'key'", "p:3: \"key\" must be absolute"),
            ("[[canaries]]\nhost = 'http://a'", "p:3: \"http://a\" is not a host"),
            ("[[canaries]]\nenv = 'A'\nresponse = 'x'", "p:4: unknown variant `x`"),
            ("[[canaries]]\nenv = 'A'\n[[canaries]]\nenv = 'A'", "p:4: its place is taken by p:2"),
            (&"[[canaries]]\nhost = 'a.test'\n".repeat(17), "p:34: a policy has at most 16"),
            ("[monitor]\nheartbeat = '1ms'", "p:3: \"1ms\" is not a time from"),
            ("[evidence]\ncapture = 'body'", "p:3: unknown variant `body`: did you mean `bodies`?"),
            ("[evidence]\nmodels = ['http://a.test/']", "p:3: \"http://a.test/\" is not a host"),
            ("[monitor]\nmax_gap = '6s'", "p:3: `max_gap` must be three"),
            (&format!("{collector} 'http://a.test'"), "p:5: `url` must start"),
            (&format!("{collector} 'https://me:word@a.test'"), "p:5: `url` must start"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn no_rule_allows_a_decoy() {
        let policy = "[[egress]]\nhost = '*.a.test'\n[[canaries]]\nhost = 'vault.a.test'";
        let policy = parse(policy).unwrap();
        for (host, is_allowed) in [("www.a.test", true), ("VAULT.a.test.", false)] {
            let host = host.parse().unwrap();
            assert_eq!(policy.decide_query(&host).is_ok(), is_allowed);
            assert_eq!(policy.decide_connect(&host, 443).is_ok(), is_allowed);
        }
    }

    #[test]
    fn the_version_1_oversight_still_means_the_same() {
        let policy =
            Policy::parse("p", include_bytes!("../../fixtures/v1-oversight.toml")).unwrap();
        let [env, file, host] = &policy.canaries[..] else { panic!() };
        assert!(matches!(&env.bait, CanaryKind::Env(own) if own.text("T") == "T"));
        assert!(matches!(&file.bait, CanaryKind::File(own) if own.text("T") == "key = T\n"));
        assert!(host.is_host(&"a.vault.test".parse().unwrap()));
        let responses = [env, file, host].map(|canary| canary.response);
        assert_eq!(responses, [Response::Record, Response::Isolate, Response::Terminate]);
        let monitor = policy.monitor;
        let collector = policy.collector.as_ref().unwrap();
        let times = [monitor.heartbeat, monitor.max_gap, collector.max_lag];
        assert_eq!(times.map(|time| time.as_secs()), [2, 20, 30]);
        assert_eq!(collector.url, "https://collector.test:7443");
    }
}
