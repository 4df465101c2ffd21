//! The flags `--allow` and `--credential`, which add to a policy file.

use std::num::NonZeroU16;

use super::{ParseError, Result, credentials, preset};
use crate::rule::{DEFAULT_PORT, Protocol, Rule};
use crate::{HostError, HostPattern, Policy, Source};

impl Policy {
    /// Adds what an `--allow` flag does: `HOST[:PORT][/tcp]` or `preset:NAME[+FEATURE...]`.
    pub fn allow(&mut self, target: &str) -> Result<()> {
        let is_preset =
            !target.contains('.') && preset(target.split('+').next().unwrap_or(target)).is_ok();
        let added = match target.strip_prefix("preset:") {
            Some(name) => self.include(name),
            None if is_preset => Err(format!(
                "for the preset, write preset:{target}. For a host of that name, write {target}:443"
            )),
            None => rule(target).map(|rule| self.egress.push(rule)),
        };
        added.map_err(|message| ParseError { place: format!("--allow {target}"), message })
    }

    /// Does what a `--credential NAME[=VARIABLE]` flag does: takes a credential from a variable of
    /// the host, by default the first that the guest finds it in.
    pub fn bind(&mut self, flag: &str) -> Result<()> {
        let (name, variable) = flag.split_once('=').map_or((flag, None), |(a, b)| (a, Some(b)));
        let error = |message: String| ParseError { place: "--credential".into(), message };
        let unknown = || error("no policy or preset that is in use has that credential".into());
        let own = self.credentials.get_mut(name).ok_or_else(unknown)?;
        let variable = variable.or(own.guest_env.first().map(String::as_str)).unwrap_or_default();
        let variable = credentials::variable(variable).map_err(|why| error(format!("it {why}")))?;
        own.from = Some(Source::Env(variable));
        own.source = format!("--credential {flag}");
        Ok(())
    }
}

fn rule(flag: &str) -> Result<Rule, String> {
    let (target, protocol) =
        flag.strip_suffix("/tcp").map_or((flag, Protocol::Http), |rest| (rest, Protocol::Tcp));
    let (host, port) = match (target.parse::<HostPattern>(), target.rsplit_once(':')) {
        (Err(HostError::Port), Some((host, port))) => {
            let port = port.parse::<NonZeroU16>();
            (host.parse(), port.map_err(|_| "a port is a number from 1 to 65535")?.get())
        }
        (host, _) => (host, DEFAULT_PORT),
    };
    Ok(Rule {
        source: format!("--allow {flag}"),
        host: host.map_err(|error| format!("not a host: {error}"))?,
        ports: vec![port],
        protocol,
        addresses: Vec::new(),
        connect_to: None,
        allow: None,
        deny: Vec::new(),
        inside: Vec::new(),
        credential: None,
        ca: None,
    })
}
