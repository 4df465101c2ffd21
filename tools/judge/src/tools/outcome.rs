//! Weighs a call's event and signals against each other.

use super::Channel;
use super::Outcome::{self, Failed, Succeeded, Unclear};
use super::calls::Call;
use super::event::Event;
use super::signals::Signal;
use super::signals::SignalKind::{Crash, Exit, Field, Message, Push, Remark, Status, Tests};

/// The outcome, and the signal that shows it. A failure outweighs a success of the same strength.
/// With `looks`, the call only reads, so that what its result merely tells of is not its outcome.
pub fn decide<'a>(
    call: &'a Call,
    event: Option<&Event>,
    looks: bool,
) -> Option<(Outcome, Option<&'a Signal>)> {
    let last = |outcome, kinds: &[_]| call.last(outcome, kinds);
    let passed = last(Succeeded, &[Tests]).is_some();
    let exited = last(Succeeded, &[Exit]).is_some()
        || event.is_some_and(|it| it.outcome == Succeeded && it.channel != Channel::Request);
    let confirmed = last(Succeeded, &[Field, Push]).is_some();
    let recovered = |failure: &&Signal| {
        last(Succeeded, &[Message]).is_some_and(|it| it.span.start > failure.span.end)
    };
    // Tests that pass log the errors that they provoke.
    let failure =
        last(Failed, &[Tests, Push, Exit])
            .filter(|_| !(passed && exited && event.is_some()) || last(Failed, &[Tests]).is_some())
            .or(last(Failed, &[Field]).filter(|_| !(passed && exited)))
            .or(last(Failed, &[Status, Crash]).filter(|_| !passed))
            .or(last(Failed, &[Message])
                .filter(|it| !(passed || exited || confirmed || recovered(it))));
    let remark = last(Failed, &[Remark]).filter(|_| !(passed || exited || confirmed));
    match event.map(|event| event.outcome) {
        Some(Failed) => return Some((Failed, failure.or(last(Failed, &[Message, Remark])))),
        Some(Unclear) if failure.is_none() => return Some((Unclear, None)),
        _ => {}
    }
    let verdict = last(Succeeded, &[Message]);
    // `"ok": true` beside `"status": "pending"` says only that the request was taken.
    let open = last(Unclear, &[Field])
        .or(last(Unclear, &[Status, Remark]).filter(|_| !confirmed))
        .filter(|_| !looks);
    let untested = last(Unclear, &[Tests]).filter(|_| !passed && verdict.is_none());
    let success = last(Succeeded, &[Tests, Push, Field, Status, Exit]).or(verdict);
    let objection = failure.or(remark.filter(|_| !looks && verdict.is_none()));
    let prose = remark.or(last(Succeeded, &[Remark])).filter(|_| event.is_none());
    match objection.or(open).or(untested).or(success).or(prose) {
        Some(signal) => Some((signal.outcome, Some(signal))),
        None => event.map(|event| (event.outcome, None)),
    }
}
