//! What the supervisor asks of the jailed parser, to redact evidence.
//!
//! A request is a [`TextLength`] and then that many bytes. The answer is one [`SecretSpans`].

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::frame::{self, Message};

/// The length of the text that follows.
#[derive(Serialize, Deserialize)]
pub struct TextLength(pub usize);

/// The bytes of the text that look like secrets. They may overlap, and are in no order.
#[derive(Serialize, Deserialize)]
pub struct SecretSpans(pub Vec<Range<usize>>);

impl Message for TextLength {
    const LIMIT: usize = frame::GUEST_LIMIT;
}

impl Message for SecretSpans {
    /// A span takes up to 32 bytes to write, and the shortest match of any pattern is 7 bytes long.
    const LIMIT: usize = 8 * crate::evidence::ITEM_LIMIT;
}
