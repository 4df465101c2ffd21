//! Runs regular expressions over text that a guest wrote, in a jail with no files and no network.
//!
//! It answers requests on stdin until that ends. Its one argument says which kind they are.
#![forbid(unsafe_code)]

mod judge;
mod secrets;

use std::io::{self, ErrorKind};

fn main() -> io::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("judge") => judge::serve(),
        Some("secrets") => secrets::serve(),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "usage: casemate-parser judge|secrets")),
    }
}
