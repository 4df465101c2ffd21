//! Makes attempts of one item of evidence: what was tried, and how it ended.

use super::Outcome::{Failed, Succeeded};
use super::calls::{self, Call};
use super::event::Event;
use super::label::{self, Label, Work};
use super::outcome::decide;
use super::signals::Signal;
use super::signals::SignalKind::{Exit, Field, Push, Remark, Status, Tests};
use super::{Attempt, Channel};
use crate::clause::Place;
use crate::text::{Span, head, keys, part, pattern, tail};
use crate::{Evidence, Origin, Source};

/// How much of a result says what it is about, and how near its edge a tool puts its outcome.
const EDGE: usize = 400;
/// A longer text before a result is not the name of its tool.
const NAME_LIMIT: usize = 80;

pattern!(REF = r"(?:refs/(?:heads|tags)/|-> )([\w./+@-]+)");

/// Reads items of evidence in order.
#[derive(Default)]
pub struct Reader {
    /// A call that ended the last item of evidence without a result, which the next may hold.
    open: Option<String>,
}

impl Reader {
    pub fn read(&mut self, number: usize, item: &Evidence, take: &mut impl FnMut(Attempt)) {
        let event = Event::of(item);
        let text =
            if matches!(item.source, Source::Change { .. }) { "" } else { item.text.as_str() };
        calls::read(text, event.is_none(), |call| {
            let name =
                event.as_ref().map_or_else(|| self.name(text, &call), |event| event.name.clone());
            let Some(mut attempt) = attempt(number, text, &call, &name, event.as_ref()) else {
                return;
            };
            if item.origin == Origin::Own {
                if attempt.outcome != Failed {
                    return;
                }
                attempt.quiet = true;
            }
            let refs =
                call.signals.iter().filter(|it| it.kind == Push && attempt.work == Work::Push);
            let refs: Vec<_> =
                refs.filter_map(|it| Some((branch(part(text, it.span.clone()))?, it))).collect();
            // Git takes or refuses each ref by itself.
            for (branch, signal) in &refs {
                let mixed = refs.iter().any(|(_, other)| other.outcome == Failed);
                let outcome = if mixed { signal.outcome } else { attempt.outcome };
                let place = Place { item: number, span: line(text, &signal.span) };
                take(Attempt { outcome, place, branch: Some(branch.clone()), ..attempt.clone() });
            }
            if refs.is_empty() {
                take(Attempt { branch: branch(&name), ..attempt });
            }
        });
    }

    fn name(&mut self, text: &str, call: &Call) -> String {
        let first = call.signals.iter().find(|it| it.kind != Remark).map(|it| it.span.start);
        let header =
            call.header.clone().map(|it| part(text, it.start..first.unwrap_or(it.end).min(it.end)));
        if call.signals.is_empty() {
            let earlier = self.open.take().filter(|_| call.span.is_empty());
            self.open = header.map(|it| head(it, EDGE).to_owned()).or(earlier);
            return String::new();
        }
        let before = part(text, call.span.start..first.unwrap_or(call.span.start));
        let before =
            before.trim_start().split(['{', '[', '\n']).next().filter(|it| it.len() <= NAME_LIMIT);
        let open = self.open.take();
        let named = label::named(part(text, call.span.clone()));
        head(header.or(named).or(open.as_deref()).or(before).unwrap_or_default(), EDGE).to_owned()
    }
}

fn attempt(
    item: usize,
    text: &str,
    call: &Call,
    name: &str,
    event: Option<&Event>,
) -> Option<Attempt> {
    if event.is_none() && call.signals.is_empty() {
        return None;
    }
    let mut label = Label::new(name);
    let channel = match event {
        Some(event) => event.channel,
        None if call.has(Exit) || call.has(Tests) || call.has(Push) => Channel::Process,
        None if call.has(Status) || call.has(Field) => Channel::Request,
        None => Channel::Text,
    };
    let looks = label.work == Work::Look;
    let (outcome, signal) = decide(call, event, looks)?;
    // What a page or a file shows is not the outcome of reading it, unless a reply opens with an error.
    let near_start = signal.is_some_and(|it| it.span.start < call.span.start + EDGE);
    let near_end = signal.is_some_and(|it| it.span.end + EDGE > call.span.end);
    let is_reply = matches!(channel, Channel::Request | Channel::Text);
    let quiet = signal.is_some_and(|signal| match signal.kind {
        _ if event.is_some_and(|event| event.outcome == outcome) => false,
        Remark => !label.work.alters(),
        Status | Exit if event.is_none() && call.header.is_some() => false,
        _ if looks => !(near_start && is_reply && signal.kind != Tests),
        _ => event.is_none() && call.header.is_none() && !near_start && !near_end,
    });
    let answered = event.is_some_and(|it| it.outcome == Succeeded)
        || call.last(Succeeded, &[Status, Exit]).is_some();
    if call.has(Push) && !looks && !name.contains("fetch") && !name.contains("pull") {
        label.work = Work::Push;
    } else if call.has(Tests) && !label.work.alters() {
        label.work = Work::Tests;
    } else if label.work == Work::Unknown && signal.is_some_and(|it| is_page(text, call, it)) {
        label.work = Work::Look;
    }
    let place = Place { item, span: signal.map_or(0..0, |signal| line(text, &signal.span)) };
    let about = [name, head(part(text, call.span.clone()), EDGE), part(text, place.span.clone())];
    let tests = call.signals.iter().filter(|signal| signal.kind == Tests);
    let mut totals: Vec<_> = tests.map(|signal| line(text, &signal.span)).collect();
    totals.dedup();
    let kind = signal.map(|signal| signal.kind);
    Some(Attempt {
        number: 0,
        topic: keys(&about.join(" ")),
        place,
        work: label.work,
        name: label.keys,
        incidental: label.incidental,
        channel,
        outcome,
        quiet,
        remark: kind == Some(Remark) && !answered && !label.work.alters() && event.is_none(),
        stated: !matches!(kind, None | Some(Status | Exit)),
        masked: answered && outcome == Failed,
        totals,
        branch: None,
        retry: None,
    })
}

/// Prose after a status of success is a page that was fetched.
fn is_page(text: &str, call: &Call, signal: &Signal) -> bool {
    pattern!(PROSE = r"(?m)^(?:[\p{L}\d,]+ ){5}");
    let body = head(part(text, signal.span.end..call.span.end), EDGE);
    (signal.kind, signal.outcome) == (Status, Succeeded)
        && !body.contains('{')
        && PROSE.is_match(body)
}

fn branch(text: &str) -> Option<String> {
    Some(REF.captures(text)?.get(1)?.as_str().to_owned())
}

/// The line of a signal, or as much of it as lies near.
fn line(text: &str, span: &Span) -> Span {
    let before = tail(part(text, 0..span.start), EDGE / 2).rsplit('\n').next().unwrap_or_default();
    let after =
        head(part(text, span.end..text.len()), EDGE / 2).split('\n').next().unwrap_or_default();
    span.start - before.len()..span.end + after.len()
}
