//! Notices a request that has both `Content-Length` and `Transfer-Encoding`.
//!
//! hyper refuses all other ambiguous framing. This it accepts, as RFC 9112, 6.1 allows: it drops the
//! length without a trace, and has no option to do otherwise. It frames each request anew, so no
//! server can be misled. This is only so that such a request is refused, and it may miss one that is
//! pipelined.

use std::sync::{Arc, Mutex};

use crate::mutex::lock;

const FIELD: &[u8] = b"content-length:";

/// Watches the head that a connection is sending.
#[derive(Clone, Default)]
pub struct HeadScanner(Arc<Mutex<Scan>>);

#[derive(Default)]
struct Scan {
    /// The start of the current line.
    line: Vec<u8>,
    has_content_length: bool,
    is_whole: bool,
}

impl HeadScanner {
    pub fn had_content_length(&self) -> bool {
        lock(&self.0).has_content_length
    }

    /// The next bytes will be those of another head.
    pub fn reset(&self) {
        *lock(&self.0) = Scan::default();
    }

    pub fn feed(&self, bytes: &[u8]) {
        let scan = &mut *lock(&self.0);
        for byte in bytes {
            if scan.is_whole {
                return;
            }
            if *byte == b'\n' {
                scan.has_content_length |= scan.line.eq_ignore_ascii_case(FIELD);
                scan.is_whole = scan.line.trim_ascii().is_empty();
                scan.line.clear();
            } else if scan.line.len() < FIELD.len() {
                scan.line.push(*byte);
            }
        }
    }
}
