//! The steps of making a template. One is made at a time.

use std::time::Duration;

use anyhow::anyhow;
use casemate_protocol::control::Request;

use super::outbox::{Awaited, Outbox};
use super::types::{ClientId, Effect, Failure};

/// How long the guest's processes have to stop.
const FREEZE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Snapshot {
    /// Who wants it, and how many signals the guest had been sent before.
    active: Option<(ClientId, u64)>,
    /// The number of the last request to freeze.
    freezes: u32,
}

impl Snapshot {
    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    pub fn begin(&mut self, out: &mut Outbox, client: ClientId, name: String, signals: u64) {
        self.active = Some((client, signals));
        self.freezes += 1;
        out.expect_within(Awaited::Freeze, FREEZE_LIMIT);
        out.push(Effect::BeginTemplate(name, self.freezes));
    }

    /// An answer that comes after its deadline is passed over.
    pub fn on_frozen(&self, out: &mut Outbox, number: u32) -> Result<(), Failure> {
        if number == self.freezes && out.received(Awaited::Freeze) {
            out.push(Effect::SaveTemplate);
        }
        (1..=self.freezes).contains(&number).then_some(()).ok_or(Failure::OutOfTurn)
    }

    pub fn on_timeout(&mut self, out: &mut Outbox) {
        out.send(Request::Thaw);
        self.end(out, Err(anyhow!("the guest did not stop within {FREEZE_LIMIT:?}")));
    }

    /// A signal that came meanwhile would be waiting in every clone.
    pub fn on_saved(&mut self, out: &mut Outbox, saved: anyhow::Result<()>, signals: u64) {
        let is_clean = self.active.is_some_and(|own| own.1 == signals);
        let clean =
            is_clean.then_some(()).ok_or_else(|| anyhow!("a process was signalled meanwhile"));
        self.end(out, saved.and(clean));
    }

    pub fn end(&mut self, out: &mut Outbox, result: anyhow::Result<()>) {
        out.received(Awaited::Freeze);
        out.effects
            .extend(self.active.take().map(|(client, _)| Effect::EndTemplate(client, result)));
    }
}
