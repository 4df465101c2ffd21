//! The patterns of shares and of requests, beside plain and slow ways to get the same answers.

use std::sync::LazyLock;

use casemate_policy::share::{Guard, Share};
use casemate_policy::{Policy, Request};
use percent_encoding::percent_decode;

use crate::policy;

const RULE: &str = "[[egress]]\nhost = 'a.test'\n";

/// Two lines: a pattern and a path. Each is tried as a share's and as a request's.
pub fn run(data: &[u8]) {
    let mut lines = data.splitn(2, |byte| *byte == b'\n');
    let (Some(Ok(pattern)), Some(path)) = (lines.next().map(str::from_utf8), lines.next()) else {
        return;
    };
    in_a_share(pattern, path);
    if let Ok(target) = str::from_utf8(path) {
        past_a_deny(target);
        under_one_pattern(pattern, target);
    }
}

fn in_a_share(pattern: &str, path: &[u8]) {
    let mut share = Share::from_flag("/s:/w", "fuzz".into()).unwrap();
    let Ok(glob) = pattern.parse() else { return };
    share.hide = vec![glob];
    let guard = Guard::new(&share, &[], &[]);
    let names = Vec::from_iter(path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()));
    let mut place = guard.root().clone();
    let mut was_foreseen = true;
    for name in &names {
        was_foreseen &= guard.may_hide(&place);
        place = guard.enter(&place, name);
    }
    let is_hidden = guard.hidden(&place).is_some();
    assert!(was_foreseen || !is_hidden);

    let is_plain = pattern.is_ascii() && path.is_ascii() && !pattern.contains('\\');
    if is_plain && pattern.matches('*').count() <= 4 && path.len() <= 40 {
        let is_anywhere =
            !pattern.trim_end_matches('/').contains('/') && !matches!(pattern, "/" | "." | "./");
        let parts = pattern.split('/').filter(|part| !matches!(*part, "" | "."));
        let parts = Vec::from_iter(is_anywhere.then_some("**").into_iter().chain(parts));
        assert_eq!(is_hidden, covers(&parts, &names));
    }
}

fn covers(parts: &[&str], names: &[&[u8]]) -> bool {
    match (parts, names) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=names.len()).any(|at| covers(rest, &names[at..])),
        ([part, rest @ ..], [name, others @ ..]) => {
            fits(part.as_bytes(), name) && covers(rest, others)
        }
        _ => false,
    }
}

fn fits(part: &[u8], name: &[u8]) -> bool {
    match (part, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|at| fits(rest, &name[at..])),
        ([own, rest @ ..], [byte, others @ ..]) => {
            (*own == b'?' || own.eq_ignore_ascii_case(byte)) && fits(rest, others)
        }
        _ => part.is_empty() && name.is_empty(),
    }
}

/// However often a server decodes an allowed path, it must find it within the allow and outside the deny.
fn past_a_deny(target: &str) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        policy(&format!("{RULE}allow = ['GET /a/**']\ndeny = ['* /a/b/**']")).unwrap()
    });
    if !is_allowed(&POLICY, target) {
        return;
    }
    let mut path = target.split('?').next().unwrap().as_bytes().to_vec();
    for _ in 0..5 {
        let mut names = Vec::new();
        for name in path.split(|byte| b"/\\".contains(byte)) {
            match name.split(|byte| *byte == b';').next().unwrap() {
                b"" | b"." => {}
                b".." => drop(names.pop()),
                name => names.push(name.to_ascii_lowercase()),
            }
        }
        assert!(names[0] == b"a" && names.get(1).is_none_or(|name| name != b"b"), "{names:?}");
        path = percent_decode(&path).collect();
    }
}

/// What a pattern allows, the same pattern denies.
fn under_one_pattern(pattern: &str, target: &str) {
    let parse = |key| policy(&format!("{RULE}{key} = ['GET {pattern}']"));
    if !pattern.contains('\'')
        && let Ok(allowing) = parse("allow")
        && is_allowed(&allowing, target)
    {
        assert!(!is_allowed(&parse("deny").unwrap(), target));
    }
}

fn is_allowed(policy: &Policy, target: &str) -> bool {
    let host = &"a.test".parse().unwrap();
    policy.decide_request(Request { host, port: 443, method: "GET", target, content: None }).is_ok()
}
