//! Checks a request's head, and rewrites what concerns only one hop (RFC 9110, 7.6.1).

use std::time::Duration;

use casemate_policy::{Denial, Host, Policy, Request};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Version};
use tokio::sync::watch;

use super::framing::HeadScanner;
use super::policy_request::PolicyRequest;
use crate::refusal::Refusal;

/// The most bytes and fields in the head of a request or a response.
pub const HEAD_LIMIT: u32 = 256 << 10;
pub const FIELD_LIMIT: usize = 256;
/// The longest path and query.
pub const TARGET_LIMIT: usize = 16 << 10;
pub const METHOD_LIMIT: usize = 64;
const OVERRIDE_LIMIT: usize = 8;
/// Frameworks take the method from these, and the path from those.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];
const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "te",
    "transfer-encoding",
    "upgrade",
];
/// How long an answer has to start once the client has closed. It may only have half-closed.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// One connection from the guest.
pub struct GuestConnection {
    pub host: Host,
    pub port: u16,
    pub has_tls: bool,
    /// What every request on it gets, if the connection itself is refused.
    pub refusal: Option<Refusal>,
    pub head_scanner: HeadScanner,
    /// Closes when the guest has sent all that it will.
    pub guest_sending: watch::Receiver<()>,
}

impl GuestConnection {
    pub async fn abandoned(&self) {
        let _ = self.guest_sending.clone().changed().await;
        tokio::time::sleep(HALF_CLOSE_TIMEOUT).await;
    }

    /// With the port unless it is the scheme's own.
    fn authority(&self) -> String {
        let full = self.host.with_port(self.port);
        full.strip_suffix(if self.has_tls { ":443" } else { ":80" }).unwrap_or(&full).into()
    }

    /// Where a request on this connection goes, whatever else it says.
    pub fn url(&self, request: &Parts) -> String {
        let target = target(request);
        let slash = if target.starts_with('/') { "" } else { "/" };
        let scheme = if self.has_tls { "https" } else { "http" };
        format!("{scheme}://{}{slash}{target}", self.authority())
    }

    /// Refuses what no policy could allow.
    pub fn policy_request(&self, request: &Parts) -> Result<PolicyRequest, Refusal> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        self.check_form(request).map_err(|reason| Refusal::new("malformed", reason))?;
        let hosts = request.headers.get_all(header::HOST).into_iter().map(HeaderValue::as_bytes);
        for named in hosts.chain(request.uri.authority().map(|own| own.as_str().as_bytes())) {
            if !self.is_named_by(named) {
                let named = String::from_utf8_lossy(&named[..named.len().min(256)]);
                let reason =
                    format!("a request to {} is for {named}", self.host.with_port(self.port));
                return Err(Refusal::new("mismatch", reason));
            }
        }
        // CGI, and frameworks that follow it, take `_` in a name for `-`.
        let among = |names: &'static [&str]| {
            let is_among =
                move |name: &&HeaderName| names.contains(&&*name.as_str().replace('_', "-"));
            request.headers.keys().filter(is_among)
        };
        let overrides =
            among(&METHOD_OVERRIDES).flat_map(|name| tokens(&request.headers, name.as_str()));
        let overrides: Vec<String> = overrides
            .map(|own| own.to_ascii_uppercase().chars().take(METHOD_LIMIT).collect())
            .take(OVERRIDE_LIMIT + 1)
            .collect();
        if overrides.len() > OVERRIDE_LIMIT {
            return Err(Refusal::new("malformed", "the request's headers name too many methods"));
        }
        Ok(PolicyRequest {
            host: self.host.clone(),
            port: self.port,
            has_tls: self.has_tls,
            method: request.method.as_str().into(),
            overrides,
            target: target(request).into(),
            overrides_path: among(&PATH_OVERRIDES).next().is_some(),
            content: None,
        })
    }

    /// Adds what the policy says of a request that is refused.
    pub fn annotate(&self, mut refusal: Refusal, policy: &Policy, head: &Parts) -> Refusal {
        let target = target(head);
        let request =
            |method| Request { host: &self.host, port: self.port, method, target, content: None };
        let decide = |method| policy.decide_request(request(method));
        refusal.has_fallback = is_websocket(&head.headers)
            && decide("GET").is_err_and(|denial| denial.to_string() == refusal.reason)
            && matches!(decide("POST"), Ok(_) | Err(Denial::Unread(..)));
        refusal.quiet_if(policy.is_quiet(request(head.method.as_str())))
    }

    fn check_form(&self, request: &Parts) -> Result<(), &'static str> {
        let Parts { method, headers, version, .. } = request;
        let codings: Vec<_> = tokens(headers, "transfer-encoding").collect();
        let hosts = headers.get_all(header::HOST).iter().count();
        Err(if method.as_str().eq_ignore_ascii_case(Method::CONNECT.as_str()) {
            "a CONNECT would hide what it carries. No proxy is needed here"
        } else if !request.uri.path_and_query().is_some_and(|own| own.path().starts_with('/')) {
            "the request has no path"
        } else if target(request).len() > TARGET_LIMIT || method.as_str().len() > METHOD_LIMIT {
            "the request's path and query are longer than 16 KiB, or its method than 64 bytes"
        } else if hosts > 1 || (hosts == 0 && *version == Version::HTTP_11) {
            "the request does not have exactly one Host"
        } else if !codings.is_empty()
            && (codings != ["chunked"] || self.head_scanner.had_content_length())
        {
            "the length of the request's body is ambiguous"
        } else {
            return Ok(());
        })
    }

    fn is_named_by(&self, authority: &[u8]) -> bool {
        Authority::try_from(authority).is_ok_and(|named| {
            let port = named.as_str().strip_prefix(named.host());
            named.host().parse::<Host>().is_ok_and(|host| host == self.host)
                && port.is_some_and(|port| port.is_empty() || port == format!(":{}", self.port))
        })
    }

    /// Makes an allowed request ours to send. The server gets the host in its one spelling, and the
    /// path exactly as it came.
    pub fn forward(
        &self,
        request: &mut Parts,
        is_websocket: bool,
        has_body: bool,
    ) -> Result<(), hyper::http::Error> {
        request.uri = self.url(request).parse()?;
        let headers = &mut request.headers;
        let wants_trailers = tokens(headers, "te").any(|token| token == "trailers");
        let is_chunked = has_body && !headers.contains_key(header::CONTENT_LENGTH);
        let host = [self.host.with_port(self.port), self.host.to_string()];
        let host = host
            .into_iter()
            .find(|own| headers.get(header::HOST).is_some_and(|given| given == own));
        strip_hop_by_hop(headers, is_websocket);
        headers.remove(header::EXPECT);
        if wants_trailers {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if is_chunked {
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if std::mem::replace(&mut request.version, Version::HTTP_11) != Version::HTTP_2 {
            headers.insert(header::HOST, host.unwrap_or_else(|| self.authority()).try_into()?);
            return Ok(());
        }
        headers.remove(header::HOST);
        // HTTP/2 splits this field, and the server may speak only HTTP/1.1 (RFC 9113, 8.2.3).
        let cookies: Vec<_> =
            headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if cookies.len() > 1 {
            headers.insert(header::COOKIE, cookies.join(&b"; "[..]).try_into()?);
        }
        Ok(())
    }
}

fn target(request: &Parts) -> &str {
    request.uri.path_and_query().map_or("", |target| target.as_str())
}

/// Whether a request asks for a WebSocket, or a response grants one. No other upgrade is passed on.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, "upgrade").eq(["websocket"])
        && tokens(headers, "connection").any(|token| token == "upgrade")
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap, is_websocket: bool) {
    let named: Vec<_> =
        tokens(headers, "connection").filter(|name| name != "content-length").collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP).flat_map(HeaderName::try_from) {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// The members of a field that is a list, in lower case.
pub fn tokens<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = String> + use<'a> {
    let values = headers.get_all(name).into_iter();
    let members = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    members.map(|member| String::from_utf8_lossy(member.trim_ascii()).to_ascii_lowercase())
}
