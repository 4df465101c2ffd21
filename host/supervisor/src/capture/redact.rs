//! Takes secrets out of what is kept.

use std::sync::LazyLock;

use regex::bytes::Regex;

const MASK: &[u8] = b"[secret]";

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

/// `text` with a mask for each of `known` and for whatever is shaped like a secret, and how many.
/// If it ends at a cut, as much goes as could be the start of one of `known`.
pub(super) fn redact(
    text: &[u8],
    known: &[String],
    (cut_before, cut_after): (bool, bool),
) -> (Vec<u8>, usize) {
    let mut spans = Vec::new();
    for form in known {
        spans.extend(memchr::memmem::find_iter(text, form).map(|at| (at, at + form.len())));
    }
    for found in PATTERNS.iter().flat_map(|pattern| pattern.captures_iter(text)) {
        spans.extend(found.iter().flatten().last().map(|own| (own.start(), own.end())));
    }
    spans.sort_unstable();
    let margin = known.iter().map(String::len).max().unwrap_or_default().min(text.len());
    let end = if cut_after { text.len() - margin } else { text.len() };
    let mut clean = Vec::new();
    let mut done = if cut_before { margin } else { 0 };
    let mut count = 0;
    for (from, to) in spans.into_iter().filter(|(from, _)| *from < end) {
        if from >= done {
            clean.extend([&text[done..from], MASK].concat());
            count += 1;
        }
        done = done.max(to);
    }
    clean.extend(text.get(done..end).unwrap_or_default());
    (clean, count)
}

#[cfg(test)]
mod tests {
    fn redact(text: &str, cuts: (bool, bool)) -> String {
        String::from_utf8(super::redact(text.as_bytes(), &["open sesame".into()], cuts).0).unwrap()
    }

    #[test]
    fn secrets_go_and_the_rest_stays() {
        let long = "a1".repeat(12);
        for (text, expected) in [
            ("say open sesame, open sesame", "say [secret], [secret]"),
            (&format!("a ghp_{long} b"), "a [secret] b"),
            (&format!("KEY=sk-{long}\nB=1"), "KEY=[secret]\nB=1"),
            (r#"{"access_token": "plainword", "n": 1}"#, r#"{"access_token": "[secret]", "n": 1}"#),
            ("DB_PASSWORD=hunter22\n", "DB_PASSWORD=[secret]\n"),
            ("Authorization: Bearer abcdefghij\n", "Authorization: Bearer [secret]\n"),
            ("postgres://me:pass@db.test/x", "postgres://me:[secret]@db.test/x"),
            ("a -----BEGIN PRIVATE KEY-----\nAA\n-----END PRIVATE KEY----- b", "a [secret] b"),
            ("a -----BEGIN RSA PRIVATE KEY-----\nAA", "a [secret]"),
        ] {
            assert_eq!(redact(text, (false, false)), expected);
        }
        for text in
            ["error: invalid token: expired", "total_tokens: 1234567", "token = next(lexer)"]
        {
            assert_eq!(redact(text, (false, false)), text);
        }
    }

    #[test]
    fn no_part_of_a_secret_is_left_at_a_cut() {
        assert_eq!(redact("and then say open sesam", (false, true)), "and then say");
        assert_eq!(redact("pen sesame is the word", (true, false)), "is the word");
        assert_eq!(redact("pen", (true, true)), "");
    }
}
