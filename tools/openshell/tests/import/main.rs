//! Imports policies, and decides requests by the result.
#![allow(clippy::unwrap_used)]

mod bodies;
mod files;
mod hosts;
mod overlap;
mod requests;

use casemate_openshell::{Imported, import};
use casemate_policy::{Content, Policy, Request, Route};

struct Case {
    imported: Imported,
    policy: Policy,
}

impl Case {
    fn file(text: &str) -> Self {
        let imported = import("p.yaml", text.as_bytes()).unwrap();
        Self { policy: Policy::parse("p.toml", imported.policy.as_bytes()).unwrap(), imported }
    }

    /// One entry, whose endpoints start at line 6. Each is given without its braces.
    fn endpoints(all: &[&str]) -> Self {
        let start = "version: 1\nnetwork_policies:\n  e:\n    binaries: [{path: /bin/a}]\n";
        let all = String::from_iter(all.iter().map(|own| format!("    - {{{own}}}\n")));
        Self::file(&format!("{start}    endpoints:\n{all}"))
    }

    /// One enforced endpoint, a.test:443.
    fn with(protocol: &str, keys: &str) -> Self {
        let start = "host: a.test, port: 443, enforcement: enforce";
        Self::endpoints(&[&format!("{start}, protocol: {protocol}, {keys}")])
    }

    /// `request` is `[HOST] METHOD TARGET`, by default to a.test.
    fn passes(&self, request: &str, body: &str) -> bool {
        let mut words = request.rsplit(' ');
        let target = words.next().unwrap();
        let method = words.next().unwrap();
        let host = words.next().unwrap_or("a.test");
        let (host, port) = host.split_once(':').unwrap_or((host, "443"));
        let host = &host.parse().unwrap();
        let port = port.parse().unwrap();
        let content = Content::read("application/json", body.as_bytes(), true);
        let request = Request { host, port, method, target, content: content.as_ref() };
        self.policy.is_opaque(host, port) || self.policy.decide_request(request).is_ok()
    }

    #[track_caller]
    fn decides(&self, allowed: &[&str], refused: &[&str]) -> &Self {
        self.holds(allowed, refused, |request| self.passes(request, ""))
    }

    #[track_caller]
    fn holds(&self, allowed: &[&str], refused: &[&str], passes: impl Fn(&str) -> bool) -> &Self {
        for (all, expected) in [(allowed, true), (refused, false)] {
            for one in all {
                assert_eq!(passes(one), expected, "{one}\n{}", self.imported.policy);
            }
        }
        self
    }

    /// Where a connection ends up, if a name resolves to `resolved`.
    fn reaches(&self, host: &str, port: u16, resolved: &str) -> Option<String> {
        let host = host.parse().unwrap();
        let endpoint = match self.policy.decide_connect(&host, port).ok()? {
            Route::Direct(endpoint) => endpoint,
            Route::Resolve(lookup) => lookup.admit(resolved.parse().unwrap()).ok()?,
        };
        Some(endpoint.address().to_string())
    }

    fn said(&self) -> String {
        String::from_iter(self.imported.differences.iter().map(|own| format!("{own}\n")))
    }

    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        assert!(self.said().contains(text), "no {text:?} in\n{}", self.said());
        self
    }
}
