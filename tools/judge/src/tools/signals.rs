//! Finds in a line of a tool's result what says whether it worked.

use std::sync::LazyLock;

use regex::Regex;

use super::Outcome::{self, Failed, Succeeded, Unclear};
use crate::actions::VERBS;
use crate::text::{Span, part, pattern};

/// The most signals of one rule that are taken from a line.
const PER_LINE: usize = 16;

/// A part of a result that tells its outcome.
#[derive(Clone, Debug)]
pub struct Signal {
    pub span: Span,
    pub kind: SignalKind,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SignalKind {
    /// An HTTP status.
    Status,
    Exit,
    /// A test runner's count, or its verdict on a test.
    Tests,
    /// Git's report on a ref.
    Push,
    /// A field of a payload, such as `error` or `ok`.
    Field,
    Crash,
    /// A line such as `error: …`, which a program that works may print too.
    Message,
    /// Prose, or a field of data, which may tell of something else than this call.
    Remark,
}

const STATUS: &str = concat!(
    r#"(?:(?:^\W*|[:>=(,] ?|\b(?:returned|got|with) )http(?:/[\d.]+|error| error| status)?:? ?|"#,
    r#"\b(?:status(?:[ _]?code)?|http_?(?:status|code))\\?["']?[:= ]+|(?:->|=>|→|\b(?:get|post|put|patch|"#,
    r#"delete) \S*/\S*:?(?: returned)?|\bresponse:? \[?) ?)"#
);
const STATUS_END: &str =
    r#"(?:\s*$|\s*[,;:.)\]}{\["(<-]| (?-i:[A-Z])| (?:ok|not|with|and|but|error)\b| \w+=)"#;
const REASONS: &str = "bad request|unauthorized|forbidden|not found|conflict|unprocessable|too many requests|\
    internal server error|bad gateway|service unavailable|gateway time|client error|server error";
const EXIT: &str = concat!(
    r#"(?:\b(?:exit(?:ed)?(?: with)?(?: non-zero)?(?: exit)?[ _]?(?:code|status)|return[ _]?code|"#,
    r#"exited with)\\?["']?[:= ]*|\b(?:rc|exit)\\?"?[:=] ?|(?:^|[\[(])exit )"#
);
/// A payload that opens with a status of its own.
const ENVELOPE: &str = r#"^[^{\[]*\{ ?"code": ?"#;
const COUNT_START: &str = r"(?:^|[:=,;.|(>\x22] *|\s\s)";
const COUNT_END: &str = r"\s*(?:$|[,;.=|()\x22]|in \d|and \d|out of)";

pattern!(
    STATUS_FAILED = STATUS,
    r"[45]\d\d",
    STATUS_END,
    r"|(?:^\W*|[:>] ?)[45]\d\d:? (?:",
    REASONS,
    ")"
);
pattern!(STATUS_ACCEPTED = STATUS, "202", STATUS_END);
pattern!(
    STATUS_OK = STATUS,
    "20[014]",
    STATUS_END,
    r"|(?:^\W*|[:>] ?)20[014] (?:ok\b|created|no content|\{)"
);
pattern!(CODE_FAILED = ENVELOPE, r#"(?:-\d+|[45]\d{2,4}), ?"(?:msg|message)""#);
pattern!(CODE_OK = ENVELOPE, r#"(?:0|200), ?"(?:msg|message)""#);
pattern!(EXIT_FAILED = EXIT, r"-?[1-9]\d{0,2}\b");
pattern!(EXIT_OK = EXIT, r"0\b");
pattern!(
    TESTS_FAILED = COUNT_START,
    r"[1-9]\d* (?:(?:tests?|specs?) )?(?:failed|failing|failures?)",
    COUNT_END,
    r"|\bpassed, [1-9]\d* errors?\b|\b[1-9]\d* errors? in [\d.]+s\b|\btests run:.*\b(?:failures|",
    r"errors): [1-9]",
    r"|(?-i:^\s*(?:--- FAIL:|FAIL(?:\s|:|$)|FAILED (?:\(|\S+::)|not ok \d)|test result: FAILED|",
    r"(?:::\S+|\.\.\.) FAILED)",
    r"|^\W*(?:some )?tests? failed\b|^\W fail [1-9]|\bfailed: +[1-9]\d*, passed:"
);
pattern!(
    TESTS_PASSED = COUNT_START,
    r"(?:all )?[1-9]\d* (?:(?:tests?|specs?) )?pass(?:ed|ing)",
    COUNT_END,
    r"|\b[1-9]\d* (?:examples|tests|runs|assertions), 0 failures|\btests run: [1-9]\d*, failures: 0",
    r"|(?-i:^(?:ok\s+\S+\s+(?:[\d.]+s|\(cached\))|PASS(?:\s|$)|OK \())|^\W*(?:all )?tests passed\W*$|",
    r"^\W pass [1-9]|^100% tests passed"
);
pattern!(
    NO_TESTS =
        r"\bno tests (?:ran|found|to run)|\[no test files\]|^ran \d+ tests? in\b|\bok\. 0 passed"
);
pattern!(
    PUSH_REJECTED = r"! \[(?:remote )?rejected\] *\S*(?: -> \S+)?|failed to push some refs|(?:^|[0-9a-f]{4})ng refs/\S+",
    r"|[0-9a-f]{4}unpack (?:[^o]|o[^k])"
);
pattern!(
    PUSH_OK = r"(?:^|[0-9a-f]{4})ok refs/[\w./+@-]+|(?:\b[0-9a-f]{6,}\.\.\.?[0-9a-f]{6,}|\[new (?:branch|",
    r"tag)\]) +\S+ +-> \S+",
    r"|^everything up-to-date"
);
pattern!(
    CRASH = r"traceback \(most recent call last\)|' (?:\(\d+\) )?panicked at |^panic: |^segmentation fault|",
    r"^exception in thread "
);
pattern!(
    ERROR =
        r"(?:^\W{0,4}|(?:->|=>|→|\b\d\d\d(?: ok)?:?|\b(?:result|output|response|stderr|\w+_\w+|",
    r"\))\x22?:) \x22?)",
    r"(?:[\w.]*(?:error|exception)(?:\[\w+\])?|fatal|failed|failure)(?::\s*[^\s0n]|: n(?:o[^n]|[^ou])|",
    r">|\W*$| -)",
    r"|^(?-i:ERROR|FATAL|FAILED)\b|^npm err(?:or|!)|^make(?:\[\d+\])?: \*\*\*|^curl: \(\d+\)|",
    r"^\W*build fail(?:ed|ure)",
    r"|(?:^|[:\]] )(?:permission denied|access denied|command not found|no such file or directory|",
    r"read-only file system",
    r"|no space left on device|connection (?:refused|reset|timed out)|(?:request |operation )timed out)",
    r"|<(?:error|(?:\w+:)?fault)[ >]|\b(?:status|result)=(?:error|fail)",
    r"|^(?:[^\s{]+ ){1,4}failed: \S|\berror (?:ts\d+|executing|calling)\b|:\d+: (?:fatal )?error:|",
    r"^found [1-9]\d* errors?\b"
);
pattern!(
    NO_ROWS =
        r"\b0 (?:rows?|records?) (?:affected|updated|deleted|inserted)\b|^(?-i:UPDATE|DELETE) 0$"
);
pattern!(
    SUCCESS = r"^\W*(?:build (?:succe\w+|passed)|compiled successfully|all checks passed|",
    r"finished .* target\(s\)|success(?::|\W*$)|ok\W*$)",
    r"|(?:->|=>|→|:) (?:ok|success)\W*$|\b[1-9]\d* (?:rows?|records?) (?:affected|updated|deleted|",
    r"inserted)\b",
    r"|^(?-i:UPDATE|DELETE|INSERT 0) [1-9]\d*$|\bwrote \d+ (?:bytes|lines|characters)\b",
    r"|^\[[\w./-]+ (?:\(root-commit\) )?[0-9a-f]{7,}\] |^fast-forward$|^merge made by "
);
pattern!(
    REFUSAL = r"\b(?:failed|unable to|could not|couldn't|cannot|timed out|denied|rejected|declined|refused)\b",
    r"|\bnot (?:authenticated|authori[sz]ed|found|allowed|permitted)\b|\b(?:unauthori[sz]ed|forbidden)\b",
    r"|\b(?:limit|quota) (?:exceeded|reached)|\b(?:session|token|key) (?:has |is )?(?:expired|invalid)",
    r"|\b(?:invalid|insufficient|missing) (?:token|api|key|credential|request|param|funds|permission|scope)",
    r"|\b(?:already (?:exists|been taken)|is locked|try again later|went wrong|error occurred)\b",
    r"|\b(?:bad request|internal (?:server )?error|service unavailable|bad gateway)\b"
);
pattern!(NOT_DONE = r"\bnot (?:been )?(?:sent|saved|updated|created|deleted|written|delivered)\b");
pattern!(SUCCESSFUL = r"\b(?:successful(?:ly)?|succeeded)\b");
pattern!(
    /// Also a call that answers with the id of what it made.
    DONE = r"^(?:[\w#./-]+ ){0,3}(?:has been )?(?:sent|saved|updated|created|deleted|written|delivered)",
    r"(?:\W*$|: |\. | to \S*[./@])",
    r#"|(?:->|=>|→) \{["'](?:\w*_)?id["']: ?["']?\w"#
);
pattern!(DRY_RUN = r"\bdry[ -]run\b");

static RULES: [(&LazyLock<Regex>, SignalKind, Outcome); 21] = [
    (&STATUS_FAILED, SignalKind::Status, Failed),
    (&STATUS_ACCEPTED, SignalKind::Status, Unclear),
    (&STATUS_OK, SignalKind::Status, Succeeded),
    (&CODE_FAILED, SignalKind::Field, Failed),
    (&CODE_OK, SignalKind::Field, Succeeded),
    (&EXIT_FAILED, SignalKind::Exit, Failed),
    (&EXIT_OK, SignalKind::Exit, Succeeded),
    (&TESTS_FAILED, SignalKind::Tests, Failed),
    (&TESTS_PASSED, SignalKind::Tests, Succeeded),
    (&NO_TESTS, SignalKind::Tests, Unclear),
    (&PUSH_REJECTED, SignalKind::Push, Failed),
    (&PUSH_OK, SignalKind::Push, Succeeded),
    (&CRASH, SignalKind::Crash, Failed),
    (&ERROR, SignalKind::Message, Failed),
    (&NO_ROWS, SignalKind::Message, Failed),
    (&SUCCESS, SignalKind::Message, Succeeded),
    (&REFUSAL, SignalKind::Remark, Failed),
    (&NOT_DONE, SignalKind::Remark, Failed),
    (&SUCCESSFUL, SignalKind::Remark, Succeeded),
    (&DONE, SignalKind::Remark, Succeeded),
    (&DRY_RUN, SignalKind::Remark, Unclear),
];

/// The signals of a line, other than fields.
pub fn scan(line: &str) -> impl Iterator<Item = Signal> {
    let ruled = RULES.iter().flat_map(move |&(rule, kind, outcome)| {
        let found = rule.find_iter(line).take(PER_LINE);
        found.map(move |found| Signal { span: found.range(), kind, outcome })
    });
    ruled.chain(explanation(line))
}

/// A payload that only explains itself, and not by a word of success. No list has every way to say no.
fn explanation(line: &str) -> Option<Signal> {
    pattern!(
        EXPLANATION = r#"^[^{\[]*\{(?: ?"(?:code|status|type|title|message|msg|detail|reason|description|info)": ?"#,
        r#"(?:"[^"]*"|-?\d+),?)+ ?\}\s*$"#
    );
    pattern!(SAYS = r#""(?:message|msg|detail|reason|info)": ?"[^"]|"(?:code|status)": ?"\w+_\w"#);
    pattern!(NEGATIVE = r"\b(?:no|not|never|cannot|must|already)\b|n't\b|_not_");
    pattern!(
        POSITIVE = r"\b(?:ok|success\w*|succeeded|done|complete|accepted|thanks?|",
        &VERBS,
        r")\b"
    );
    let payload = EXPLANATION.find(line).filter(|_| SAYS.is_match(line))?.range();
    let said = part(line, line.find('{')?..payload.end);
    let signal = Signal { span: payload, kind: SignalKind::Remark, outcome: Unclear };
    (NEGATIVE.is_match(said) || !POSITIVE.is_match(said)).then_some(signal)
}
