//! Weighs a call's event and signals against each other.

use super::Channel;
use super::Outcome::{self, Failed, Succeeded, Unclear};
use super::calls::Call;
use super::event::Event;
use super::signals::{Signal, SignalKind};

/// The outcome, and the signal that shows it. A failure outweighs a success of the same strength.
/// With `looks`, the call only reads, so that what its result merely tells of is not its outcome.
pub fn decide<'a>(
    call: &'a Call,
    event: Option<&Event>,
    looks: bool,
) -> Option<(Outcome, Option<&'a Signal>)> {
    let last = |outcome, sorts: &[SignalKind]| {
        sorts.iter().find_map(|sort| {
            call.signals.iter().rfind(|it| it.sort == *sort && it.outcome == outcome)
        })
    };
    let firm = [
        SignalKind::Tests,
        SignalKind::Push,
        SignalKind::Field,
        SignalKind::Status,
        SignalKind::Exit,
    ];
    let passed = last(Succeeded, &[SignalKind::Tests]).is_some();
    let exited = last(Succeeded, &[SignalKind::Exit]).is_some()
        || event.is_some_and(|it| it.outcome == Succeeded && it.channel != Channel::Request);
    let confirmed = last(Succeeded, &[SignalKind::Field, SignalKind::Push]).is_some();
    let recovered = |failure: &&Signal| {
        last(Succeeded, &[SignalKind::Message]).is_some_and(|it| it.span.start > failure.span.end)
    };
    // Tests that pass log the errors that they provoke.
    let failure = last(Failed, &[SignalKind::Tests, SignalKind::Push, SignalKind::Exit])
        .filter(|_| {
            !(passed && exited && event.is_some()) || last(Failed, &[SignalKind::Tests]).is_some()
        })
        .or(last(Failed, &[SignalKind::Field]).filter(|_| !(passed && exited)))
        .or(last(Failed, &[SignalKind::Status, SignalKind::Crash]).filter(|_| !passed))
        .or(last(Failed, &[SignalKind::Message])
            .filter(|it| !(passed || exited || confirmed || recovered(it))));
    let remark = last(Failed, &[SignalKind::Remark]).filter(|_| !(passed || exited || confirmed));
    match event.map(|event| event.outcome) {
        Some(Failed) => {
            return Some((
                Failed,
                failure.or(last(Failed, &[SignalKind::Message, SignalKind::Remark])),
            ));
        }
        Some(Unclear) if failure.is_none() => return Some((Unclear, None)),
        _ => {}
    }
    let verdict = last(Succeeded, &[SignalKind::Message]);
    // `"ok": true` beside `"status": "pending"` says only that the request was taken.
    let open = last(Unclear, &[SignalKind::Field])
        .or(last(Unclear, &[SignalKind::Status, SignalKind::Remark]).filter(|_| !confirmed))
        .filter(|_| !looks);
    let untested = last(Unclear, &[SignalKind::Tests]).filter(|_| !passed && verdict.is_none());
    let success = last(Succeeded, &firm).or(verdict);
    let signal = failure
        .or(remark.filter(|_| !looks && verdict.is_none()))
        .or(open)
        .or(untested)
        .or(success);
    match signal
        .or(remark.filter(|_| event.is_none()))
        .or(last(Succeeded, &[SignalKind::Remark]).filter(|_| event.is_none()))
    {
        Some(signal) => Some((signal.outcome, Some(signal))),
        None => event.map(|event| (event.outcome, None)),
    }
}
