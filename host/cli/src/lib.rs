//! What `casemate` shares with `casemate-bench` and `casemate-drill`.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "clap would show doc comments on arguments as their help")]

pub mod engine;
pub mod external;
pub mod logging;
pub mod output;
pub mod units;
