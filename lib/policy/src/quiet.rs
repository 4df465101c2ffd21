//! Refusals that are expected, such as those of an agent's telemetry. They are recorded like any
//! other, and not shown on the terminal.

use serde::{Deserialize, Serialize};

use crate::host::HostPattern;
use crate::pattern::{Readings, RequestPattern};
use crate::query::Parameters;
use crate::rule::DEFAULT_PORT;
use crate::wildcard::Strictness;
use crate::{Host, Policy, Request};

/// The rule that the record names for an expected refusal.
pub const QUIET: &str = "quiet";

/// Requests to port 443 of a host. It allows and denies nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "its fields are as in a rule")]
pub struct Quiet {
    pub source: String,
    pub host: HostPattern,
    pub requests: Vec<RequestPattern>,
}

impl Policy {
    /// Whether the refusal of a lookup, or of a connection to `port`, is expected. Any other
    /// request on that connection is still shown.
    pub fn is_quiet_host(&self, host: &Host, port: Option<u16>) -> bool {
        self.quiet_requests(host, port.unwrap_or(DEFAULT_PORT)).next().is_some()
    }

    /// Whether the refusal of this request is expected.
    pub fn is_quiet(&self, Request { host, port, method, target, .. }: Request) -> bool {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let Ok(path) = Readings::of(path) else { return false };
        let query = Parameters::of(query);
        self.quiet_requests(host, port)
            .any(|own| own.matches(method, &path, query.as_ref(), Strictness::Strict))
    }

    fn quiet_requests(&self, host: &Host, port: u16) -> impl Iterator<Item = &RequestPattern> {
        let applies = move |own: &&Quiet| port == DEFAULT_PORT && own.host.matches(host);
        self.quiet.iter().filter(applies).flat_map(|own| &own.requests)
    }
}
