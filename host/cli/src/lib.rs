//! What `casemate` shares with the other programs of this package.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "clap would show doc comments on arguments as their help")]

pub mod engine;
pub mod external;
pub mod logging;
pub mod output;
pub mod units;
