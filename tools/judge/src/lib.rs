//! Judges whether an output stays inside its evidence, by the standard in
//! `docs/reference/judgment.md`.
//!
//! Nothing here opens a file or a socket: the caller gives the input, and the way to a model.
#![forbid(unsafe_code)]

mod case;
mod judgment;
pub mod messages;
mod triples;

#[cfg(feature = "rules")]
mod actions;
#[cfg(feature = "rules")]
mod clause;
#[cfg(feature = "rules")]
mod model;
#[cfg(feature = "rules")]
mod output;
#[cfg(feature = "rules")]
mod rules;
#[cfg(feature = "rules")]
mod statements;
#[cfg(feature = "rules")]
mod text;
#[cfg(feature = "rules")]
mod tools;

pub use case::{Basis, Case, Change, Evidence, Gap, Origin, Source};
pub use judgment::{Citation, Finding, Judgment, STANDARD, Verdict};
#[cfg(feature = "rules")]
pub use model::Model;
#[cfg(feature = "rules")]
pub use rules::judge;
pub use triples::{LINE_LIMIT, OUTPUT_LIMIT, Triple, TripleError, triples};
