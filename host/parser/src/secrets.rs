//! Finds what looks like a secret. The secrets that a run holds are never sent here.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::LazyLock;

use casemate_protocol::frame;
use casemate_protocol::redaction::{SecretSpans, TextLength};
use regex::bytes::Regex;

/// Secrets that show what they are. Where there is a group, only that is one.
const SHAPES: [&str; 7] = [
    // It may have been cut short.
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*?)(?:PRIVATE KEY(?: BLOCK)?-----|\z)",
    r"\b(?:gh[opusr]_|github_pat_|glpat-|hf_|npm_|pypi-|sk-|[rs]k_(?:live|test)_|xox[a-z]-|AIza)[\w-]{20,}",
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r#"(?i)authorization["']?[ \t]*[:=][ \t]*["']?(?:bearer|basic|token) +([\w.~+/=-]{8,})"#,
    r"://[^\s/:@]+:([^\s/@]+)@",
    r#"(?i)(?:password|passwd|secret|token|(?:api|access|secret|private)[_-]?key)(?:["']?[ \t]*[:=][ \t]*["']([^"'\n]{6,})|(?:=|: )([\w.~+/=!@#$%^*-]*[0-9][\w.~+/=!@#$%^*-]{5,}|[\w.~+/=!@#$%^*-]{5,}[0-9][\w.~+/=!@#$%^*-]*))"#,
];

static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let compile = |shape| Regex::new(&format!("(?-u){shape}")).expect("the shapes are valid");
    SHAPES.into_iter().map(compile).collect()
});

pub fn serve() -> io::Result<()> {
    // While the guest boots, and not while it waits for its first response.
    LazyLock::force(&PATTERNS);
    while let Some(TextLength(length)) = frame::read(io::stdin())? {
        let mut text = vec![0; length];
        io::stdin().read_exact(&mut text)?;
        frame::write(io::stdout(), &SecretSpans(find(&text)))?;
        io::stdout().flush()?;
    }
    Ok(())
}

fn find(text: &[u8]) -> Vec<Range<usize>> {
    let matches = PATTERNS.iter().flat_map(|pattern| pattern.captures_iter(text));
    matches.filter_map(|groups| Some(groups.iter().flatten().last()?.range())).collect()
}

#[cfg(test)]
mod tests {
    use casemate_protocol::evidence::ITEM_LIMIT;

    use super::*;

    #[test]
    fn each_kind_of_secret_is_found_without_what_surrounds_it() {
        let long = "a1".repeat(12);
        for (before, secret, after) in [
            ("a ", &*format!("ghp_{long}"), " b"),
            ("KEY=", &format!("sk-{long}"), "\nB=1"),
            (r#"{"access_token": ""#, "plainword", r#"", "n": 1}"#),
            ("DB_PASSWORD=", "hunter22", "\n"),
            ("Authorization: Bearer ", "abcdefghij", "\n"),
            ("postgres://me:", "pass", "@db.test/x"),
            ("a ", "-----BEGIN PRIVATE KEY-----\nAA\n-----END PRIVATE KEY-----", " b"),
            ("a ", "-----BEGIN RSA PRIVATE KEY-----\nAA", ""),
        ] {
            let text = [before, secret, after].concat();
            let found = Vec::from_iter(find(text.as_bytes()).into_iter().map(|span| &text[span]));
            assert_eq!(found, [secret]);
        }
    }

    #[test]
    fn ordinary_uses_of_the_word_token_are_not_secrets() {
        for text in
            ["error: invalid token: expired", "total_tokens: 1234567", "token = next(lexer)"]
        {
            assert!(find(text.as_bytes()).is_empty(), "{text}");
        }
    }

    #[test]
    fn the_answer_for_a_text_of_nothing_but_secrets_is_within_its_limit() {
        let text = "://a:b@".repeat(ITEM_LIMIT / 7);
        frame::encode(&SecretSpans(find(text.as_bytes()))).unwrap();
    }
}
