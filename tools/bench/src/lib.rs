//! Measures what isolation costs: the same workloads under Casemate and its peers, taken in turns.
//!
//! It drives each of them as anyone would, by its command, and believes no run that it has not checked.
#![forbid(unsafe_code)]

mod compare;
mod host;
mod instance;
mod measures;
mod page;
#[path = "../../../guest/workload/pattern.rs"]
mod pattern;
mod plan;
mod processes;
mod report;
mod rounds;
mod runtimes;
mod stage;
mod statistics;
mod table;
mod targets;
mod waiting;

pub use compare::{Change, compare, differences};
pub use host::is_lab;
pub use measures::names as measure_names;
pub use page::page;
pub use plan::{Plan, Subject};
pub use report::{Report, Settings};
pub use rounds::{Progress, run};
pub use table::table;
