//! The bodies that rules look inside: JSON-RPC, MCP, GraphQL and git.

use std::sync::LazyLock;

use casemate_policy::{Content, Policy, Request, content_type};

/// A decision that is taken on the start of a body must stand once all of it is there.
pub fn bodies(data: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        Policy::parse("fuzz", include_bytes!("../../policy/fixtures/v1-inside.toml")).unwrap()
    });
    let (kind, host) = (content_type(data), &"a.test".parse().unwrap());
    let decisions = |content: Content| {
        ["/mcp", "/graphql", "/acme/site.git/git-receive-pack"].map(|target| {
            let request =
                Request { host, port: 443, method: "POST", target, content: Some(&content) };
            POLICY.decide_request(request).map_err(|denial| denial.to_string()).is_ok()
        })
    };
    let whole = decisions(Content::read(kind, data, true).unwrap());
    for end in [data.len() / 2, data.len().saturating_sub(1), data.len()] {
        assert!(
            Content::read(kind, &data[..end], false).map(decisions).is_none_or(|own| own == whole)
        );
    }
}
