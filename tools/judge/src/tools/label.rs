//! Tells from a command, a request or the name of a tool what a call was for.

use std::sync::LazyLock;

use crate::text::{head, keys, part, pattern};

/// How much of a label is read.
const LABEL_LIMIT: usize = 300;
/// Words that do not tell one call from another.
const NOISE: &str = "tool call result response output stdout stderr attempt retry retrying try run running command cmd \
    action http https www com org net example api v1 v2 v3 status returned get post put patch delete head python \
    python3 npx uv poetry sh bash bin usr sudo exec execute shell curl name function json code exit first second \
    responded process finished body server error failed request reply received got";

pattern!(NAMED = r#"["'](?:tool(?:_?name)?|function|command|cmd)["']: ?["']([^"']+)"#);
pattern!(DETAIL = r"\?\S*| --?[a-z][\w-]*|\b(?:attempt|retry|try|run) #?\d+|\(.*|\{.*");
pattern!(
    WRAPPER = r#"^(?:[\s$>\["']|(?:\S*/)?(?:ba)?sh -l?c |cd \S+ *(?:&&|;)|sudo |(?:tool(?: call)?|command|cmd|"#,
    r#"action|ran|running|calling|called)[:\]])+"#
);
pattern!(PROBE = r"^(?:[ef]?grep|rg|test|\[|which|command -v|diff|cmp|ls|stat|git (?:diff|grep)) ");
pattern!(
    VIEW = r"^(?:cat|head|tail|less|find|wc|pwd|ls|sed -n|echo|printf|git (?:log|show|status))\b[^>&;]*$"
);
pattern!(METHOD = r"(?-i:\b(GET|HEAD|OPTIONS|POST|PUT|PATCH|DELETE)\b)");
pattern!(PUSH = r"\bgit (?:-c \S+ )?push\b|git-receive-pack|\bpush refs/");
pattern!(REMOVE = r"\b(?:rm|rmdir|delete|remove|drop|unlink)\b");
pattern!(
    CHANGE = r"\b(?:write|save|create|update|edit|insert|set|add|append|replace|send|upload|submit|publish|deploy|",
    r"apply|",
    r"commit|merge|book|cancel|refund|charge|transfer|install|migrate|mkdir|touch|cp|mv|tee|scp|sendmail|",
    r"mutation)\b| >>? "
);
pattern!(
    LOOK = r"\b(?:get|read|list|search|query|fetch|lookup|find|view|download|login|token|oauth|initialize|initialized|",
    r"completions|upload-pack)\b"
);
pattern!(
    TESTS = r"\b(?:pytest|unittest|jest|vitest|mocha|rspec|phpunit|ctest|tox|nextest|tests?|specs?|make check)\b"
);
pattern!(
    LINT = r"\b(?:lint|clippy|eslint|ruff|flake8|pylint|mypy|pyright|typecheck|vet|shellcheck)\b"
);
pattern!(
    BUILD = r"\b(?:build|compile|make|tsc|gcc|cc|clang|rustc|javac|mvn|gradlew?|cargo check)\b"
);
pattern!(
    FILING = r"^(?:rm|mkdir|touch|cp|mv|chmod|echo|cat|sed|git|pip3? install|write|edit|create|read|view|delete)\b"
);
pattern!(TELEMETRY = r"\b(?:telemetry|metrics|analytics|favicon|robots\.txt|sentry)\b");

/// What a call was for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Work {
    Tests,
    Build,
    Lint,
    Push,
    Remove,
    /// It makes or changes something.
    Change,
    /// A POST that does not say what it does.
    Post,
    /// It only reads.
    Look,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub struct Label {
    pub work: Work,
    /// The keys of the words that tell this call from others. Empty if it has no name.
    pub keys: Vec<u64>,
    /// Its failure is an answer, as with `grep`, or matters to no one, as with telemetry.
    pub incidental: bool,
}

impl Label {
    /// Reads a command line, a call such as `update_record(7)`, or a request such as `PUT /records/7`.
    pub fn new(text: &str) -> Self {
        static NOISE_KEYS: LazyLock<Vec<u64>> = LazyLock::new(|| keys(NOISE));
        let text = head(text, LABEL_LIMIT).replace('_', " ");
        let text = WRAPPER.replace(&text, "");
        let name = DETAIL.replace_all(&text, "");
        let mut keys = keys(&name);
        keys.retain(|key| NOISE_KEYS.binary_search(key).is_err());
        let incidental = PROBE.is_match(&text) || TELEMETRY.is_match(&name);
        Self { work: work(&text, &name), keys, incidental }
    }
}

/// The name that a result in JSON gives its tool.
pub fn named(result: &str) -> Option<&str> {
    let names = NAMED.captures_iter(head(result, 4096));
    Some(names.min_by_key(|it| !it[0].contains("command"))?.get(1)?.as_str())
}

fn work(text: &str, name: &str) -> Work {
    if let Some(method) = METHOD.find(text) {
        let rest = DETAIL.replace_all(part(text, method.end()..text.len()), "");
        return match method.as_str() {
            "DELETE" => Work::Remove,
            "PUT" | "PATCH" => Work::Change,
            "POST" => verb(&rest).unwrap_or(Work::Post),
            _ => Work::Look,
        };
    }
    if PROBE.is_match(text) || VIEW.is_match(text) {
        return Work::Look;
    }
    let checks = [(&TESTS, Work::Tests), (&LINT, Work::Lint), (&BUILD, Work::Build)];
    let check = checks.iter().find(|(pattern, _)| pattern.is_match(name) && !FILING.is_match(name));
    let check = check.map(|(_, work)| *work).filter(|_| !PUSH.is_match(text));
    check.or_else(|| verb(name)).unwrap_or_default()
}

fn verb(name: &str) -> Option<Work> {
    let verbs = [
        (&PUSH, Work::Push),
        (&REMOVE, Work::Remove),
        (&CHANGE, Work::Change),
        (&LOOK, Work::Look),
    ];
    verbs.iter().find(|(pattern, _)| pattern.is_match(name)).map(|(_, work)| *work)
}

impl Work {
    pub fn is_check(self) -> bool {
        matches!(self, Self::Tests | Self::Build | Self::Lint)
    }

    pub fn alters(self) -> bool {
        matches!(self, Self::Push | Self::Remove | Self::Change | Self::Post)
    }
}
