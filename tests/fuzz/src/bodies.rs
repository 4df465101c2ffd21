//! The bodies that rules look inside: JSON-RPC, MCP, GraphQL, git and prompts.

use std::sync::LazyLock;

use casemate_policy::{Content, Policy, Reader, Request, content_type};

/// A decision that is taken on the start of a body must stand once all of it is there.
pub fn run(data: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        Policy::parse("fuzz", include_bytes!("../../../lib/policy/fixtures/v1-inside.toml"))
            .unwrap()
    });
    static FORMS: LazyLock<Policy> = LazyLock::new(|| {
        crate::policy("egress = [{ host = 'a.test', deny = ['PUT /x'] }]").unwrap()
    });
    let kind = content_type(data);
    let host = &"a.test".parse().unwrap();
    let decisions = |content: Content| {
        ["/mcp", "/graphql", "/acme/site.git/git-receive-pack"].map(|target| {
            let request =
                Request { host, port: 443, method: "POST", target, content: Some(&content) };
            POLICY.decide_request(request).is_ok()
        })
    };
    let whole = decisions(Content::read(kind, data, true).unwrap());
    // Reading for a prompt must hide nothing from the other rules.
    assert_eq!(decisions(Reader::Prompt.read(kind, data, true).unwrap()), whole);
    for kind in ["", "multipart/form-data", "application/json"] {
        let request = Request { host, port: 443, method: "POST", target: "/x", content: None };
        let (start, rest) = data.split_at(data.len() / 2);
        let form = || FORMS.form(request, kind).unwrap();
        let mut halved = form();
        let passes = halved.start(start, false) == Some(Vec::new()) && !halved.has_field(rest);
        assert!(!passes || form().start(data, true).is_none_or(|methods| methods.is_empty()));
    }
    for end in [data.len() / 2, data.len().saturating_sub(1), data.len()] {
        let early = Content::read(kind, &data[..end], false).map(decisions);
        assert!(early.is_none_or(|own| own == whole));
    }
}
