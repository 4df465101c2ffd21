//! How a registry is reached: its address, the proxies, and the CAs that are trusted.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use reqwest::{NoProxy, Proxy, Response, Url};

use super::failure::Failure;
use crate::environment::certificate_directories;
use crate::name::DOCKER_HUB;
use crate::{env_var, oci};

const USER_AGENT: &str = concat!("casemate/", env!("CARGO_PKG_VERSION"));
/// How long a registry may be silent, unless `CASEMATE_PULL_TIMEOUT` gives other seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// As in Go, these never go through a proxy, where they would mean another machine.
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

pub(super) struct Transport {
    pub(super) host: String,
    /// For tokens and manifests.
    pub(super) http: reqwest::Client,
    authorities: Vec<Vec<u8>>,
    timeout: Duration,
    proxies: Proxies,
}

struct Proxies {
    https: Option<String>,
    http: Option<String>,
    except: String,
}

impl Transport {
    pub(super) fn new(registry: &str) -> Result<Self> {
        // This fails only if there is a provider already.
        #[allow(deprecated, reason = "ring has no post-quantum keys, but builds far sooner")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // oci-client makes a client like this one, and panics if it cannot.
        reqwest::Client::builder().build().map_err(|error| Failure::cause(&error)).context(
            "cannot set up TLS: install the package ca-certificates, or check SSL_CERT_FILE",
        )?;
        let timeout = env_var("CASEMATE_PULL_TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT), |text| {
            let seconds = text.parse::<u16>().ok().filter(|seconds| *seconds > 0);
            let seconds = seconds.context("CASEMATE_PULL_TIMEOUT must be a number of seconds");
            seconds.map(|seconds| Duration::from_secs(seconds.into()))
        })?;
        let proxies = Proxies {
            https: env_var("HTTPS_PROXY").or_else(|| env_var("ALL_PROXY")),
            http: env_var("HTTP_PROXY").or_else(|| env_var("ALL_PROXY")),
            except: format!("{LOOPBACK},{}", env_var("NO_PROXY").unwrap_or_default()),
        };
        // A proxy's URL may hold a password.
        tracing::debug!(registry, has_proxy = proxies.https.is_some(), "connecting");
        let mut http = reqwest::Client::builder().user_agent(USER_AGENT);
        http = http.connect_timeout(timeout).read_timeout(timeout);
        let chosen =
            [proxies.https.as_ref().map(Proxy::https), proxies.http.as_ref().map(Proxy::http)];
        for proxy in chosen.into_iter().flatten() {
            // The error would show the URL, and any password in it.
            let proxy = proxy.ok().context("HTTPS_PROXY and HTTP_PROXY must be URLs")?;
            http = http.proxy(proxy.no_proxy(NoProxy::from_string(&proxies.except)));
        }
        let mut authorities = Vec::new();
        for path in authority_files(registry) {
            let cannot_use = || format!("cannot use {} as a CA", path.display());
            let pem = fs::read(&path).with_context(cannot_use)?;
            let bundle =
                reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
            http = http
                .tls_certs_merge(bundle.context("it is not in PEM form").with_context(cannot_use)?);
            tracing::debug!(?path, "trusting a CA for the registry");
            authorities.push(pem);
        }
        let http =
            http.build().map_err(|error| Failure::cause(&error)).context("cannot set up TLS")?;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry }.into();
        Ok(Self { host, http, authorities, timeout, proxies })
    }

    /// A client with the same settings as [`Self::http`].
    pub(super) fn oci_client(
        &self,
        protocol: ClientProtocol,
    ) -> Result<oci_client::Client, Failure> {
        let pem =
            |data: &Vec<u8>| Certificate { encoding: CertificateEncoding::Pem, data: data.clone() };
        let config = ClientConfig {
            protocol,
            extra_root_certificates: self.authorities.iter().map(pem).collect(),
            connect_timeout: Some(self.timeout),
            read_timeout: Some(self.timeout),
            user_agent: USER_AGENT,
            https_proxy: self.proxies.https.clone(),
            http_proxy: self.proxies.http.clone(),
            no_proxy: Some(self.proxies.except.clone()),
            ..ClientConfig::default()
        };
        Ok(config.try_into()?)
    }
}

/// The body of a manifest or of a token server's answer.
pub(super) async fn document(mut response: Response) -> Result<Vec<u8>, Failure> {
    if !response.status().is_success() {
        return Err(Failure::status(response.status()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        let fits = oci::check_document_size(body.len() as u64);
        fits.context("the registry's answer is too long").map_err(Failure::Permanent)?;
    }
    Ok(body)
}

/// Whether plain HTTP will do, since it stays on this machine.
pub(super) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// The `*.crt` files that Docker and Podman would trust for this registry.
fn authority_files(registry: &str) -> Vec<PathBuf> {
    let directories = certificate_directories().map(|directory| directory.join(registry));
    let files = directories.flat_map(fs::read_dir).flatten().flatten().map(|file| file.path());
    files.filter(|path| path.extension().is_some_and(|ending| ending == "crt")).collect()
}
