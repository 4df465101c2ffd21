//! The parts of a URL that a policy decides by. The target stays as it was written.

use anyhow::{Context, Result, bail, ensure};
use casemate_policy::{Content, Host, Request};

pub(super) struct Url {
    pub(super) host: Host,
    pub(super) port: u16,
    /// For `tcp://` there is none.
    pub(super) target: Option<String>,
}

impl Url {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let usual = match scheme.to_ascii_lowercase().as_str() {
            "https" | "wss" => Some(443),
            "http" | "ws" => Some(80),
            "tcp" => None,
            _ => bail!("a URL starts with https://, http:// or tcp://"),
        };
        let rest = rest.split('#').next().unwrap_or_default();
        let (server, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        ensure!(!server.contains('@'), "leave the user's name out of the URL");
        let (host, port) = match server.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)),
            None => (server, usual),
        };
        let port = port.context("the URL needs a port from 1 to 65535")?;
        let bare = host.strip_prefix('[').and_then(|own| own.strip_suffix(']')).unwrap_or(host);
        let host = bare.parse().with_context(|| format!("cannot use the host {host:.300?}"))?;
        let slash = if target.starts_with('/') { "" } else { "/" };
        Ok(Self { host, port, target: usual.map(|_| format!("{slash}{target}")) })
    }

    pub(super) fn request<'a>(
        &'a self,
        method: &'a str,
        content: Option<&'a Content>,
    ) -> Option<Request<'a>> {
        let target = self.target.as_deref()?;
        Some(Request { host: &self.host, port: self.port, method, target, content })
    }
}

#[cfg(test)]
mod tests {
    use super::Url;

    #[test]
    fn a_url_is_split_and_its_target_is_kept() {
        let parts = |text| {
            let Url { host, port, target } = Url::parse(text).ok()?;
            Some(format!("{host} {port} {}", target.unwrap_or_default()))
        };
        assert_eq!(parts("HTTPS://A.test?x=/../%2e#top").unwrap(), "a.test 443 /?x=/../%2e");
        assert_eq!(parts("http://[::1]/a:b").unwrap(), "::1 80 /a:b");
        assert_eq!(parts("tcp://[::1]:22").unwrap(), "::1 22 ");
        for bad in ["a.test", "tcp://a.test", "https://u@a.test", "http://a.test:0", "http://"] {
            assert_eq!(parts(bad), None, "{bad}");
        }
    }
}
