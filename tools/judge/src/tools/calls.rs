//! Cuts a text into the calls whose results it shows.

use super::Outcome;
use super::fields::Fields;
use super::signals::SignalKind::{self, Exit, Field, Remark, Status, Tests};
use super::signals::{self, Signal};
use crate::text::{Span, head, part, pattern};

/// The most signals of one kind and outcome that a call keeps.
const KEPT: usize = 32;
/// A longer line is prose or data, and neither a header nor a remark.
const SHORT_LINE: usize = 300;

pattern!(BREAK = r"\r?\n|\\+n");
pattern!(
    /// A line that starts a call.
    HEADER = r#"^\s*(?:\$ \w|\$ \./|(?:> )?(?-i:GET|POST|PUT|PATCH|DELETE|HEAD) (?:/|http)|\W?(?:attempt|retry|"#,
    r#"try|run) #?\d|"#,
    r#"\W?retry(?:ing)?\b|\W?(?:tool(?:[ _]?call)?|command|cmd|action|ran|running|calling|called)(?::|\]) *\S|"#,
    r#"[a-z]\w*[_.][\w.]+\(.*\)\s*(?:$|->|=>|→|:|returned))"#
);
pattern!(TOTAL = r"\d (?:passed|failed|errors?)\b.* in [\d.]+ ?s|^tests: ");
pattern!(TOLD = r#""(?:message|msg|detail|reason|result|output|stdout|stderr)\\*": ?\\*"[^"]*$"#);
pattern!(THING = r#"^[^{]*\{ ?"(?:id|sha)":.*"message":"#);

/// One call: a header, if it has one, and its result.
#[derive(Default)]
pub struct Call {
    pub span: Span,
    pub header: Option<Span>,
    pub signals: Vec<Signal>,
    /// Whether a test runner has given its total, so that another is of another run.
    totalled: bool,
}

/// Gives each call to `take`, in order. Without `several`, the text is known to be the result of one.
pub fn read(text: &str, several: bool, mut take: impl FnMut(Call)) {
    let mut fields = Fields::default();
    let mut call = Call::default();
    let mut cut = |call: &mut Call, at: usize| {
        let next = Call { span: at..at, ..Call::default() };
        call.span.end = at;
        take(std::mem::replace(call, next));
    };
    let mut start = 0;
    let gaps = BREAK.find_iter(text).map(|it| it.range());
    for gap in gaps.chain(std::iter::once(text.len()..text.len())) {
        let at = start;
        let line = part(text, start..gap.start);
        start = gap.end;
        if line.len() < 2 && !matches!(line, "[" | "]") {
            continue;
        }
        let total = TOTAL.is_match(line) && !line.contains("test result:");
        let header = several && HEADER.is_match(head(line, SHORT_LINE));
        let mut found: Vec<_> = signals::scan(line).filter(|it| counts(it, line)).collect();
        found.extend(fields.scan(line, part(text, at..text.len())));
        found.sort_by_key(|signal| signal.span.start);
        let payload = line.starts_with('{') && call.has(Field);
        let rerun = call.totalled && found.iter().any(|it| it.kind == Tests) && total;
        if header || several && (payload || rerun) {
            cut(&mut call, at);
            fields = if header { Fields::default() } else { fields };
        }
        call.totalled |= total;
        if header {
            call.header = Some(at..at + line.len());
        }
        for mut signal in found {
            signal.span = at + signal.span.start..at + signal.span.end;
            let closes = matches!(signal.kind, Status | Exit);
            // A status that a payload repeats, or contradicts, is of the same call.
            let inside = part(text, at..signal.span.start).ends_with(['"', '\'']);
            if several && closes && !inside && call.has(signal.kind) {
                let end =
                    call.signals.last().map_or(at, |last| last.span.end.min(signal.span.start));
                cut(&mut call, end.max(at));
            }
            let is_alike = |it: &&Signal| (it.kind, it.outcome) == (signal.kind, signal.outcome);
            if call.signals.iter().filter(is_alike).count() < KEPT {
                call.signals.push(signal);
            }
        }
    }
    cut(&mut call, text.len());
}

/// A remark counts in a short line of prose, or in the message of a payload. Other strings echo the request.
fn counts(signal: &Signal, line: &str) -> bool {
    let before = part(line, 0..signal.span.start);
    // The message of a thing with an id, such as a commit, is its content.
    let told =
        || TOLD.is_match(before) && (signal.outcome != Outcome::Failed || !THING.is_match(before));
    signal.kind != Remark || line.len() <= SHORT_LINE && (!before.contains("\":") || told())
}

impl Call {
    pub fn has(&self, kind: SignalKind) -> bool {
        self.signals.iter().any(|signal| signal.kind == kind)
    }

    /// The last signal with this outcome, of the first of `kinds` that has one.
    pub fn last(&self, outcome: Outcome, kinds: &[SignalKind]) -> Option<&Signal> {
        let last = |kind| self.signals.iter().rfind(|it| it.kind == kind && it.outcome == outcome);
        kinds.iter().copied().find_map(last)
    }
}
