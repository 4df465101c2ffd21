//! Holds a policy against an operator's ceiling, rule by rule.
//!
//! It errs towards refusing: a rule that only several of the ceiling's would cover between them does
//! not pass.

use std::path::{Component, Path, PathBuf};

use crate::rule::{Protocol, Rule};
use crate::share::{Access, Glob, Share};
use crate::{Policy, Source};

/// A policy, with the folder in which its relative paths start.
type Placed<'a> = (&'a Policy, &'a Path);

impl Policy {
    /// Says what it allows that `ceiling` does not, if anything.
    pub fn check_within(&self, folder: &Path, ceiling: Placed) -> Result<(), String> {
        let (own, top) = ((self, folder), ceiling.0);
        if !top.canaries.is_empty() || top.collector.is_some() {
            return Err("a ceiling only bounds: put canaries and a collector in each policy".into());
        }
        for rule in &self.egress {
            let beyond =
                |what: String| format!("{}: the rule goes past the ceiling: {what}", rule.source);
            for port in &rule.ports {
                let bounds = top.egress.iter().filter(|bound| bound.ports.contains(port));
                let bounds = Vec::from_iter(bounds.filter(|bound| bound.host.overlaps(&rule.host)));
                if !bounds.iter().any(|bound| covers((bound, ceiling), (rule, own))) {
                    return Err(beyond(format!("no one rule there allows as much on port {port}")));
                }
                let mut denials = bounds.iter().flat_map(|bound| &bound.deny);
                if let Some(denial) =
                    denials.find(|it| !rule.deny.iter().any(|own| own.contains(it)))
                {
                    return Err(beyond(format!("add \"{denial}\" to its `deny`")));
                }
            }
        }
        for share in &self.shares {
            check_share(share, own, ceiling)
                .map_err(|why| format!("{}: the share goes past the ceiling{why}", share.source))?;
        }
        let limits = |policy: &Self| {
            let crate::Limits { connections, requests_per_second, bytes_out } = policy.limits;
            [connections.map(u64::from), requests_per_second.map(u64::from), bytes_out]
        };
        let names = ["connections", "requests_per_second", "bytes_out"];
        for (name, (own, bound)) in names.iter().zip(limits(self).into_iter().zip(limits(top))) {
            if let Some(bound) = bound.filter(|bound| own.is_none_or(|own| own > *bound)) {
                return Err(format!("the ceiling needs `limits.{name}` to be at most {bound}"));
            }
        }
        Ok(())
    }
}

fn covers((bound, ceiling): (&Rule, Placed), (rule, own): (&Rule, Placed)) -> bool {
    let requests = match (&bound.allow, &rule.allow) {
        (None, _) => true,
        (Some(all), Some(own)) => own.iter().all(|own| all.iter().any(|it| it.contains(own))),
        (Some(_), None) => false,
    };
    let authority = |rule: &Rule, folder: &Path| rule.ca.as_ref().map(|file| folder.join(file));
    requests
        && bound.host.contains(&rule.host)
        && (rule.protocol == Protocol::Http || bound.protocol == Protocol::Tcp)
        && bound.connect_to == rule.connect_to
        && rule.addresses.iter().all(|own| bound.addresses.iter().any(|net| net.contains(own)))
        && (rule.ca.is_none() || authority(rule, own.1) == authority(bound, ceiling.1))
        && secret(rule, own).is_none_or(|used| Some(used) == secret(bound, ceiling))
}

/// Where a rule's credential comes from. Only a variable means the same in any folder.
fn secret<'a>(rule: &Rule, (policy, folder): Placed<'a>) -> Option<(&'a Source, Option<&'a Path>)> {
    let source = policy.credentials.get(rule.credential.as_ref()?)?.from.as_ref()?;
    let is_anywhere = match source {
        Source::Env(_) => true,
        Source::File(path) => path.starts_with('/'),
        Source::Command(_) => false,
    };
    Some((source, (!is_anywhere).then_some(folder)))
}

/// The innermost of the ceiling's shares decides, and what the others keep back must be kept back too.
fn check_share(share: &Share, (own, folder): Placed, (top, base): Placed) -> Result<(), String> {
    let path = place(share, folder);
    let around = || top.shares.iter().filter(|bound| path.starts_with(place(bound, base)));
    let depth = |bound: &Share| place(bound, base).components().count();
    let mut innermost = around().filter(|bound| Some(depth(bound)) == around().map(depth).max());
    let climbs = |bound: &Share| {
        path.components().skip(depth(bound)).any(|part| part == Component::ParentDir)
    };
    if !innermost.any(|bound| !climbs(bound) && holds(bound, share)) {
        return Err(String::new());
    }
    let is_writable = share.access == Access::ReadWrite;
    for bound in &top.shares {
        let theirs = place(bound, base);
        let is_within = theirs.starts_with(&path) && theirs != path;
        let has_patterns = !bound.hide.is_empty() || (is_writable && !bound.read_only.is_empty());
        let keeps_back = (has_patterns && (is_within || path.starts_with(&theirs)))
            || (is_within && is_writable && bound.access == Access::ReadOnly);
        let has_all = |wanted: &[Glob], own: &[Glob]| {
            wanted.iter().all(|it| own.iter().any(|own| own.text() == it.text()))
        };
        // Patterns are relative to their share.
        let repeats = |own: &Share| {
            place(own, folder) == theirs
                && has_all(&bound.hide, &own.hide)
                && has_all(&bound.read_only, &own.read_only)
        };
        if keeps_back && !own.shares.iter().any(repeats) {
            return Err(format!(": it must repeat {}, with its patterns", bound.source));
        }
    }
    Ok(())
}

fn place(share: &Share, folder: &Path) -> PathBuf {
    if share.host.starts_with("~") { share.host.clone() } else { folder.join(&share.host) }
}

fn holds(bound: &Share, share: &Share) -> bool {
    (share.access == Access::ReadOnly || bound.access == Access::ReadWrite)
        && (share.protect_git || !bound.protect_git)
        && share.limits.bytes_written <= bound.limits.bytes_written
        && share.limits.files <= bound.limits.files
        && share.limits.open_handles <= bound.limits.open_handles
}

#[cfg(test)]
mod tests {
    use super::*;

    const CEILING: &str = r#"
        credentials.key = { from = { env = "KEY" }, guest_env = "KEY" }
        egress = [
            { host = "**.a.test", addresses = ["10.0.0.0/16"] },
            { host = "pay.a.test", allow = [], deny = ["* /wages/**"] },
            { host = "b.test", allow = ["GET /repos/**"], credential = "key" },
        ]
        shares = [{ host = "/data", guest = "/data" }]"#;

    fn passes(ceiling: &str, text: &str) -> bool {
        let parse = |text| Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap();
        parse(text).check_within("/etc".as_ref(), (&parse(ceiling), "/etc".as_ref())).is_ok()
    }

    #[test]
    fn a_rule_passes_only_within_one_of_the_ceilings() {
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
        ] {
            assert!(!with("KEY", rule), "{rule}");
        }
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
        let one = |host| list(&[&format!("{{ host = '{host}', guest = '/x' }}")]);
        assert!(!passes(&one("."), &one("~/x")));
    }

    #[test]
    fn so_does_a_share_and_a_limit() {
        let share = |rest| passes(CEILING, &format!("shares = [{{ guest = '/w', {rest} }}]"));
        assert!(share("host = '/data/x'"));
        for rest in
            ["host = '/data2'", "host = '/data/../etc'", "host = '/data', access = 'read-write'"]
        {
            assert!(!share(rest), "{rest}");
        }
        let limit = |text| passes("limits.connections = 9", text);
        assert_eq!(
            ["limits.connections = 9", "limits.connections = 10", ""].map(limit),
            [true, false, false]
        );
    }
}
