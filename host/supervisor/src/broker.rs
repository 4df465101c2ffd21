//! The broker's jail.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::string::FromUtf8Error;

use anyhow::{Context, Result};
use casemate_images::{Cache, env_var};
use casemate_jailer::{Jail, Role};
use casemate_policy::Policy;
use casemate_protocol::broker::{BrokerConfig, BrokeredSecret, Proxies, ROOTS, Secret, Signer};
use casemate_protocol::permit::Permit;

use crate::jails::Launch;
use crate::{Spec, programs};
use casemate_state::beneath;

/// Where distributions keep the CAs that they trust.
pub(crate) const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The largest file of CAs.
const BUNDLE_LIMIT: u64 = 4 << 20;

/// What the broker gets from the host. It is gathered before the run starts, as that can fail.
#[derive(Default)]
pub(crate) struct Supplies {
    listeners: Vec<(TcpListener, u16)>,
    authorities: BTreeMap<String, String>,
    roots: String,
    resolver: Vec<u8>,
}

/// The broker's ends of what joins it to the VMM and the supervisor, and its CA.
pub(crate) struct Wiring {
    pub(crate) guest: OwnedFd,
    pub(crate) recorder: UnixStream,
    pub(crate) renewals: UnixStream,
    pub(crate) attestations: UnixStream,
    pub(crate) amendments: UnixStream,
    pub(crate) permit: Permit,
    pub(crate) listeners: Option<OwnedFd>,
    pub(crate) signer: Signer,
}

impl Supplies {
    pub(crate) fn gather(spec: &Spec, listeners: Vec<(TcpListener, u16)>) -> Result<Self> {
        let Spec { policy, network, .. } = spec;
        let resolver = network.as_ref().and_then(|network| network.resolver.clone());
        let private = policy
            .authorities()
            .into_iter()
            .map(|name| Ok((name.into(), read_cas(beneath(&policy.directory, name))?)));
        let usual = || BUNDLES.into_iter().map(PathBuf::from).find(|path| path.is_file());
        let roots =
            env_var("SSL_CERT_FILE").map(PathBuf::from).or_else(usual).map(read_cas).transpose()?;
        Ok(Self {
            listeners,
            authorities: private.collect::<Result<_>>()?,
            roots: roots.unwrap_or_default(),
            resolver: resolver.unwrap_or_else(|| fs::read("/etc/resolv.conf").unwrap_or_default()),
        })
    }

    pub(crate) fn launch(
        self,
        cache: &Cache,
        policy: &Policy,
        (loans, canaries): (Vec<BrokeredSecret>, Vec<String>),
        wiring: Wiring,
    ) -> Result<Launch> {
        let proxy = |name| Secret::new(env_var(name).unwrap_or_default());
        let brief = |jail: &mut Jail| BrokerConfig {
            policy,
            guest: jail.pass(wiring.guest),
            recorder: jail.pass(wiring.recorder),
            renewals: jail.pass(wiring.renewals),
            attestations: jail.pass(wiring.attestations),
            amendments: jail.pass(wiring.amendments),
            permit: jail.pass(wiring.permit.0),
            canaries,
            published: self
                .listeners
                .into_iter()
                .map(|(listener, port)| (jail.pass(listener), port))
                .collect(),
            listeners: wiring.listeners.map(|channel| jail.pass(channel)),
            loans,
            signer: wiring.signer,
            authorities: self.authorities,
            proxies: Proxies {
                https: proxy("HTTPS_PROXY"),
                http: proxy("HTTP_PROXY"),
                except: env_var("NO_PROXY").unwrap_or_default(),
            },
        };
        let mut launch = Launch::briefed(Role::Broker, programs::BROKER.path(cache)?, brief)?;
        launch.jail.file(ROOTS, self.roots);
        add_resolver(&mut launch.jail, &self.resolver);
        Ok(launch)
    }
}

pub(crate) fn read_cas(path: PathBuf) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(BUNDLE_LIMIT).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the CAs in {}", path.display()))?;
    // The lossy conversion alone is slow enough to show in a start.
    let fix = |error: FromUtf8Error| String::from_utf8_lossy(error.as_bytes()).into();
    let text = String::from_utf8(bytes).unwrap_or_else(fix);
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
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
