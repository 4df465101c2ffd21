//! The life of a sandbox, as a state machine that does no I/O.
//!
//! [`Machine::step`] takes an [`Input`], and gives the [`Effect`]s that the event loop carries out. A
//! sandbox holds containers, and a container holds processes.

mod calls;
mod container;
mod containers;
mod outbox;
mod processes;
mod sandbox;
mod snapshot;
mod step;
#[cfg(test)]
mod tests;
mod types;

pub use processes::MAIN;
pub use sandbox::{Config, Machine, last_response};
pub use types::{ClientId, Effect, Failure, Input, NewPolicy, ServedShare};
