//! The broker's jail.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{IpAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_images::env_var;
use casemate_jailer::{Jail, Role};
use casemate_programs::{BROKER, Launch};
use casemate_protocol::broker::{BrokerConfig, Proxies, ROOTS, Secret};
use casemate_record::Published;
use casemate_state::{CA_BUNDLES, beneath, read_cas};

use super::channel::{Channel, Replies};
use crate::jails::Jails;
use crate::run::Run;
use crate::spec::Spec;

/// What the broker gets from the host. It is gathered before the run starts, as that can fail.
pub(crate) struct Inputs {
    listeners: Vec<(TcpListener, u16)>,
    authorities: BTreeMap<String, String>,
    roots: String,
    resolver: Vec<u8>,
}

impl Inputs {
    /// Binds the published ports, and fills in those that the kernel picked.
    pub(crate) fn gather(spec: &mut Spec) -> Result<Self> {
        let bind = |Published { address, port }: &mut Published| {
            let listener = TcpListener::bind(*address)
                .with_context(|| format!("cannot publish port {port} on {address}"))?;
            *address = listener.local_addr()?;
            Ok((listener, *port))
        };
        let listeners = spec.published.iter_mut().map(bind).collect::<Result<_>>()?;
        let Spec { policy, network, .. } = spec;
        let resolver = network.as_ref().and_then(|network| network.resolver.clone());
        let private = policy
            .authorities()
            .into_iter()
            .map(|name| Ok((name.into(), read_cas(beneath(&policy.directory, name))?)));
        let usual = || CA_BUNDLES.into_iter().map(PathBuf::from).find(|path| path.is_file());
        let roots =
            env_var("SSL_CERT_FILE").map(PathBuf::from).or_else(usual).map(read_cas).transpose()?;
        Ok(Self {
            listeners,
            authorities: private.collect::<Result<_>>()?,
            roots: roots.unwrap_or_default(),
            resolver: resolver.unwrap_or_else(|| fs::read("/etc/resolv.conf").unwrap_or_default()),
        })
    }

    /// The guest's connections arrive on `guest`.
    pub(crate) fn launch(
        self,
        run: &Run,
        jails: &mut Jails,
        guest: OwnedFd,
    ) -> Result<(Channel, Replies)> {
        let (ours, theirs) = UnixStream::pair()?;
        let permit = jails.revoker.permit()?;
        jails.add_guest_socket(&guest)?;
        let proxy = |name| Secret::new(env_var(name).unwrap_or_default());
        let config = |jail: &mut Jail| BrokerConfig {
            policy: &run.spec.policy,
            guest: jail.pass(guest),
            supervisor: jail.pass(theirs),
            permit: jail.pass(permit.0),
            canaries: run.canaries.tokens(),
            published: self
                .listeners
                .into_iter()
                .map(|(listener, port)| (jail.pass(listener), port))
                .collect(),
            is_pod: run.spec.network.is_some(),
            secrets: run.secrets.brokered(),
            signer: run.boot.signer.clone(),
            authorities: self.authorities,
            proxies: Proxies {
                https: proxy("HTTPS_PROXY"),
                http: proxy("HTTP_PROXY"),
                except: env_var("NO_PROXY").unwrap_or_default(),
            },
        };
        let mut launch = Launch::with_config(Role::Broker, BROKER.path(&jails.cache)?, config)?;
        launch.jail.file(ROOTS, self.roots);
        add_resolver(&mut launch.jail, &self.resolver);
        launch.network = run.network_namespace.as_ref().map(File::try_clone).transpose()?;
        jails.start(launch)?;
        Channel::open(run, ours)
    }
}

/// The ports of the host's proxies that are on loopback.
pub(crate) fn local_proxy_ports() -> impl Iterator<Item = u16> {
    ["HTTPS_PROXY", "HTTP_PROXY"].into_iter().filter_map(env_var).filter_map(|url| local_port(&url))
}

fn local_port(url: &str) -> Option<u16> {
    let server = url.rsplit('@').next()?.rsplit("://").next()?.split('/').next()?;
    let numbered =
        server.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = numbered.unwrap_or((server, 80));
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>().map(|own| own.to_canonical());
    let is_local = address.is_ok_and(|own| own.is_loopback() || own.is_unspecified());
    (is_local || host.eq_ignore_ascii_case("localhost")).then_some(port)
}

/// Copies of the host's hosts file and of the name servers. There may be neither.
fn add_resolver(jail: &mut Jail, config: &[u8]) {
    jail.file("/etc/nsswitch.conf", "hosts: files dns\n");
    jail.file("/etc/host.conf", "multi on\n");
    jail.file("/etc/hosts", fs::read("/etc/hosts").unwrap_or_default());
    jail.file("/etc/resolv.conf", without_search(config));
}

/// A search list would have the broker ask for names that no rule allows.
fn without_search(config: &[u8]) -> String {
    let config = String::from_utf8_lossy(config);
    let kept =
        config.lines().filter(|line| line.starts_with("nameserver") || line.starts_with("options"));
    kept.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn search_domains_are_dropped() {
        let config = b"search corp.test\nnameserver 127.0.0.53\ndomain x.test\noptions edns0";
        assert_eq!(super::without_search(config), "nameserver 127.0.0.53\noptions edns0\n");
    }

    #[test]
    fn a_proxy_on_loopback_is_found() {
        let urls =
            ["http://u:p@127.0.0.1:3128/", "localhost:1", "http://[::1]", "http://far.test:1"];
        assert_eq!(urls.map(super::local_port), [Some(3128), Some(1), Some(80), None]);
    }
}
