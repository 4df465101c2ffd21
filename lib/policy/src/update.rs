//! What a run's policy may be: within its ceiling, and able to take the place of the one before.

use serde::Serialize;
use serde_json::Value;

use crate::share::Share;
use crate::{CeilingError, Comparison, Locate, Policy, Source, Witness, compare};

/// Why a live sandbox cannot be given a policy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum UpdateError {
    #[error("{file}: {table} cannot change in a live sandbox: repeat what it started with")]
    FixedTable { file: String, table: &'static str },
    #[error(
        "{place}: the credential {name} cannot be added or changed in a live sandbox, only named by other rules"
    )]
    Credential { place: String, name: String },
    #[error(transparent)]
    Ceiling(#[from] CeilingError),
}

impl Policy {
    /// Proves that it lies within `ceiling`, which then bounds all that is added or follows too.
    pub fn bound_by(&mut self, ceiling: Self, locate: Locate) -> Result<(), CeilingError> {
        if !ceiling.canaries.is_empty() || ceiling.collector.is_some() {
            return Err(CeilingError::NotOnlyBounds);
        }
        self.ceiling = Some(ceiling.into());
        self.check_ceiling(locate)
    }

    /// The operator's bound on it.
    pub fn ceiling(&self) -> Option<&Self> {
        self.ceiling.as_deref()
    }

    /// Whether a sandbox that has these shares, and no others, is within the ceiling.
    pub fn check_shares(&self, shares: Vec<Share>, locate: Locate) -> Result<(), CeilingError> {
        let Self { directory, limits, ceiling, .. } = self.clone();
        Self { directory, limits, ceiling, shares, ..Self::default() }.check_ceiling(locate)
    }

    /// The policy that a live sandbox has once `next` is set, and what only that one allows.
    ///
    /// Its rules and limits are those of `next`. The rest was fixed when the sandbox started.
    pub fn updated(
        &self,
        mut next: Self,
        locate: Locate,
    ) -> Result<(Self, Comparison), UpdateError> {
        self.check_fixed(&next, locate)?;
        self.check_credentials(&next, locate)?;
        let mut after = self.clone();
        after.index.take();
        for (name, own) in next.credentials {
            after.credentials.entry(name).or_insert(own);
        }
        if locate(&next.directory, ".") != locate(&self.directory, ".") {
            for file in next.egress.iter_mut().filter_map(|rule| rule.ca.as_mut()) {
                *file = locate(&next.directory, file).to_string_lossy().into();
            }
        }
        for rule in self.egress.iter().filter(|rule| rule.credential.is_some()) {
            let endpoint = (rule.host.clone(), rule.ports.clone());
            if !after.past_credential_endpoints.contains(&endpoint) {
                after.past_credential_endpoints.push(endpoint);
            }
        }
        after.file = next.file;
        after.egress = next.egress;
        after.limits = next.limits;
        after.quiet = next.quiet;
        after.check_ceiling(locate)?;
        let comparison = compare(&self.in_effect(), &after.in_effect(), locate);
        Ok((after, comparison))
    }

    /// Whether the host has a source for this credential.
    pub fn is_bound(&self, credential: &str) -> bool {
        self.credentials.get(credential).is_some_and(|own| own.from.is_some())
    }

    /// A credential that is not bound when a sandbox starts never will be.
    fn in_effect(&self) -> Self {
        let mut own = self.clone();
        own.index.take();
        for rule in &mut own.egress {
            rule.credential.take_if(|name| !self.is_bound(name));
        }
        own
    }

    fn check_ceiling(&self, locate: Locate) -> Result<(), CeilingError> {
        let Some(ceiling) = &self.ceiling else { return Ok(()) };
        let comparison = compare(ceiling, &self.in_effect(), locate);
        if let Some(own) = comparison.widenings.into_iter().next() {
            let what = match own.witness {
                Witness::File { .. } => "share",
                Witness::Limit { .. } | Witness::Flag { .. } => "policy",
                Witness::Command { .. } | Witness::Header { .. } => "credential",
                _ => "rule",
            };
            return Err(CeilingError::Exceeded { what, widening: own.into() });
        }
        comparison
            .undecided
            .first()
            .map_or(Ok(()), |why| Err(CeilingError::Undecided(why.to_string())))
    }

    fn check_fixed(&self, next: &Self, locate: Locate) -> Result<(), UpdateError> {
        let shares = |policy: &Self| {
            let own = policy.shares.iter().filter(|own| own.is_from_file());
            let host = |own: &Share| locate(&policy.directory, &own.host.to_string_lossy());
            let mut all = Vec::from_iter(own.map(|own| Share { host: host(own), ..own.clone() }));
            all.sort_by(|a, b| a.guest.cmp(&b.guest));
            meaning(&all)
        };
        for (table, before, after) in [
            ("[[shares]]", shares(self), shares(next)),
            ("[[canaries]]", meaning(&self.canaries), meaning(&next.canaries)),
            ("[monitor]", meaning(&[self.monitor]), meaning(&[next.monitor])),
            ("[evidence]", meaning(self.capture.as_slice()), meaning(next.capture.as_slice())),
            ("[collector]", meaning(self.collector.as_slice()), meaning(next.collector.as_slice())),
        ] {
            if before != after {
                let file = next.file().unwrap_or_default();
                return Err(UpdateError::FixedTable { file: file.into(), table });
            }
        }
        Ok(())
    }

    fn check_credentials(&self, next: &Self, locate: Locate) -> Result<(), UpdateError> {
        for (name, own) in &next.credentials {
            let held = self.credentials.get(name);
            let is_kept = match held {
                Some(held) if held.from.is_some() && held.place_beyond(own).is_some() => false,
                // A flag goes before the file, as it did at the start.
                Some(held) if held.source.starts_with("--credential") => true,
                Some(held) if held.from.is_some() => {
                    Source::is_same((self, held), (next, own), locate)
                        && (&held.guest_env, held.lifetime) == (&own.guest_env, own.lifetime)
                }
                _ => own.from.is_none(),
            };
            if !is_kept {
                return Err(UpdateError::Credential {
                    place: own.source.clone(),
                    name: name.clone(),
                });
            }
        }
        Ok(())
    }
}

/// What a table's entries say, wherever they were written.
fn meaning(entries: &[impl Serialize]) -> Vec<Option<Value>> {
    let bare = |entry| {
        let mut value = serde_json::to_value(entry).ok()?;
        value.as_object_mut()?.remove("source");
        Some(value)
    };
    entries.iter().map(bare).collect()
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::*;

    const CEILING: &str = r#"
        credentials.key = { from = { env = "KEY" }, guest_env = "KEY" }
        egress = [
            { host = "**.a.test", addresses = ["10.0.0.0/16"] },
            { host = "pay.a.test", allow = [], deny = ["* /wages/**"] },
            { host = "b.test", allow = ["GET /repos/**"], credential = "key" },
            { host = "b.test", allow = ["POST /repos/**"] },
        ]
        shares = [{ host = "/data", guest = "/data" }]"#;

    fn parse(text: &str) -> Policy {
        let mut policy = Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap();
        policy.directory = "/etc".into();
        policy
    }

    fn locate(directory: &Path, path: &str) -> PathBuf {
        directory.join(path).components().collect()
    }

    fn passes(ceiling: &str, text: &str) -> bool {
        let result = parse(text).bound_by(parse(ceiling), &locate);
        result
            .inspect_err(|why| assert!(why.to_string().contains("goes past the ceiling"), "{why}"))
            .is_ok()
    }

    #[test]
    fn a_rule_passes_only_within_the_ceilings() {
        let with = |source: &str, rule: &str| {
            let key =
                format!("credentials.k = {{ from = {{ env = '{source}' }}, guest_env = 'K' }}");
            passes(CEILING, &format!("{key}\negress = [{{ {rule} }}]"))
        };
        for rule in [
            "host = 'x.a.test', addresses = ['10.0.1.0/24']",
            "host = '*.x.a.test'",
            "host = '*.a.test', deny = ['* /wages/**']",
            "host = 'b.test', allow = ['GET /repos/x/*'], credential = 'k'",
            "host = 'b.test', allow = ['GET /repos/x', 'POST /repos/y']",
        ] {
            assert!(with("KEY", rule), "{rule}");
        }
        assert!(!with("OTHER", "host = 'b.test', allow = ['GET /repos/x'], credential = 'k'"));
        for rule in [
            "host = 'a.test'",
            "host = '**.xa.test'",
            "host = '*.a.test'",
            "host = 'pay.a.test', deny = ['GET /wages/**']",
            "host = 'x.a.test', ports = [443, 80]",
            "host = 'x.a.test', protocol = 'tcp'",
            "host = 'x.a.test', addresses = ['10.0.0.0/8']",
            "host = 'x.a.test', connect_to = '127.0.0.1:1'",
            "host = 'x.a.test', ca = 'ca.pem'",
            "host = 'x.a.test', credential = 'k'",
            "host = 'b.test'",
            "host = 'b.test', allow = ['* /repos/x']",
            "host = 'b.test', allow = ['GET /repos2/x']",
            "host = 'b.test', allow = ['POST /repos/x'], credential = 'k'",
        ] {
            assert!(!with("KEY", rule), "{rule}");
        }
        assert!(passes(
            CEILING,
            "credentials.k = {}\negress = [{ host = 'x.a.test', credential = 'k' }]"
        ));
    }

    #[test]
    fn a_policy_keeps_back_what_the_ceilings_inner_shares_do() {
        let [all, models, app] = [
            "{ host = 'd', guest = '/d', access = 'read-write' }",
            "{ host = 'd/models', guest = '/m' }",
            "{ host = 'd/app', guest = '/a', hide = ['.env'] }",
        ];
        let list = |shares: &[&str]| format!("shares = [{}]", shares.join(","));
        let with = |shares: &[&str]| passes(&list(&[all, models, app]), &list(shares));
        assert!(with(&[all, models, app]) && with(&[models]) && with(&[app]));
        assert!(!with(&[all, models]) && !with(&[all, app]));
        assert!(!with(&["{ host = 'd/app/x', guest = '/x' }"]));
        assert!(!with(&["{ host = 'd/models', guest = '/m', access = 'read-write' }"]));
    }

    #[test]
    fn so_does_a_share_and_a_limit() {
        let share = |rest| passes(CEILING, &format!("shares = [{{ guest = '/w', {rest} }}]"));
        assert!(share("host = '/data/x'"));
        assert!(!share("host = '/data2'") && !share("host = '/data', access = 'read-write'"));
        let limit = |text| passes("limits.connections = 9", text);
        assert_eq!(
            ["limits.connections = 9", "limits.connections = 10", ""].map(limit),
            [true, false, false]
        );
    }

    #[test]
    fn a_credential_goes_in_no_header_that_it_does_not_in_the_ceiling() {
        let with = |more: &str| {
            let rule = "{ host = 'b.test', allow = ['GET /repos/x'], credential = 'k' }";
            format!("egress = [{rule}]\n[credentials.k]\nfrom.env = 'KEY'\n{more}")
        };
        let within = |more| passes(CEILING, &with(more));
        let all = ["headers = 'Authorization'", "headers = ['X-Title']", "basic_user = true"];
        assert_eq!(all.map(within), [true, false, false]);
        let error =
            parse(&with("")).updated(parse(&with(all[0])), &locate).unwrap_err().to_string();
        assert!(error.contains("in a live sandbox"), "{error}");
    }

    #[test]
    fn a_ceiling_bounds_published_ports_and_devices() {
        let table =
            "ceiling = { publish = [80, '81-90', '[::]:*'], gpus = 2, devices = ['1A:00.0'] }";
        let fits = |ceiling, address: &str, gpus, device: &str| {
            let mut policy = parse("");
            policy.bound_by(parse(ceiling), &locate).unwrap();
            let devices = device.split_terminator(' ').map(String::from).collect();
            policy.check_allowance(&Vec::from_iter(address.parse()), gpus, devices).is_ok()
        };
        assert!(fits(table, "127.0.0.1:90", 2, "0000:1a:00.0") && fits(table, "[::]:0", 0, ""));
        for address in ["127.0.0.1:91", "127.0.0.1:0", "0.0.0.0:80"] {
            assert!(!fits(table, address, 0, ""), "{address}");
        }
        assert!(!fits(table, "", 3, "") && !fits(table, "", 0, "0000:1b:00.0"));
        assert!(!fits("", "127.0.0.1:80", 0, "") && !fits("", "", 1, "") && fits("", "", 0, ""));
        let within = |ports| passes(table, &format!("ceiling.publish = ['{ports}']"));
        assert_eq!(["80-90", "80-91"].map(within), [true, false]);
    }

    #[test]
    fn a_successor_has_new_rules_and_all_that_was_fixed() {
        let key = "credentials.k.guest_env = 'K'\n";
        let mut first = parse(&format!(
            "{key}egress = [{{ host = 'b.test', allow = ['GET /repos/a'], credential = 'k' }}]"
        ));
        first.bind("k=KEY").unwrap();
        first.share(Share::from_flag("/data:/d:ro", "--share".into()).unwrap()).unwrap();
        first.bound_by(parse(CEILING), &locate).unwrap();
        let (bare, change) = first.updated(parse(""), &locate).unwrap();
        assert!(change.is_no_wider() && !bare.uses("k") && bare.shares().len() == 1);
        assert!(bare.has_credential(&"b.test".parse().unwrap(), 443));

        let rule = |allow| {
            parse(&format!(
                "{key}egress = [{{ host = 'b.test', allow = ['{allow}'], credential = 'k' }}]"
            ))
        };
        let (_, change) = bare.updated(rule("GET /repos/b"), &locate).unwrap();
        assert!(change.widenings.iter().any(|own| own.credentials == ["k"]), "{change:?}");
        assert!(
            bare.updated(rule("GET /b"), &locate)
                .unwrap_err()
                .to_string()
                .contains("past the ceiling")
        );
    }

    #[test]
    fn what_was_fixed_at_the_start_cannot_change() {
        let fixed = [
            "shares = [{ host = 'a', guest = '/a' }]",
            "canaries = [{ env = 'A' }]",
            "monitor.heartbeat = '1s'",
            "credentials.k.from.env = 'A'",
            "evidence.capture = 'bodies'",
        ];
        for (text, changed) in fixed.into_iter().zip([
            ("'a'", "'b'"),
            ("'A'", "'B'"),
            ("1s", "2s"),
            ("'A'", "'B'"),
            ("bodies", "off"),
        ]) {
            assert!(parse(text).updated(parse(&format!("\n{text}")), &locate).is_ok(), "{text}");
            for (before, after) in [(text, &*text.replace(changed.0, changed.1)), ("", text)] {
                let error = parse(before).updated(parse(after), &locate).unwrap_err().to_string();
                assert!(error.contains("in a live sandbox"), "{error}");
            }
        }
        assert!(parse(fixed[0]).updated(parse(""), &locate).is_err());
    }
}
