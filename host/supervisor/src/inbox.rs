//! The way into the event loop, from any thread.

use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};

use crate::machine::Input;

/// The most inputs that wait for the loop. Past it the guest waits.
const LIMIT: usize = 64;

#[derive(Clone)]
pub(crate) struct Inbox(SyncSender<Input>);

impl Inbox {
    pub(crate) fn new() -> (Self, Receiver<Input>) {
        let (sender, receiver) = mpsc::sync_channel(LIMIT);
        (Self(sender), receiver)
    }

    /// False once the loop has ended.
    pub(crate) fn send(&self, input: Input) -> bool {
        self.0.send(input).is_ok()
    }

    /// Drops the input if the loop is behind, and gives it back if that has ended.
    pub(crate) fn offer(&self, input: Input) -> Option<Input> {
        if let Err(TrySendError::Disconnected(input)) = self.0.try_send(input) {
            Some(input)
        } else {
            None
        }
    }
}
