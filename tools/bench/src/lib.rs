//! Measures what isolation costs: the same workloads under Casemate and its peers, taken in turns.
//!
//! It drives each of them as anyone would, by its command, and believes no run that it has not checked.
#![forbid(unsafe_code)]

mod compare;
mod host;
mod instance;
mod measures;
mod options;
mod page;
#[path = "../../../guest/workload/pattern.rs"]
mod pattern;
mod processes;
mod report;
mod rounds;
mod runtimes;
mod statistics;
mod table;
mod targets;
mod waiting;
mod workspace;

pub use compare::{Change, compare, differences};
pub use host::is_lab;
pub use measures::names as measure_names;
pub use options::{Installation, Options};
pub use page::page;
pub use report::{Report, Settings};
pub use rounds::{Progress, run};
pub use table::table;
