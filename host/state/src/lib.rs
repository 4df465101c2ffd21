//! What Casemate keeps on the host: runs, keys, templates and output in the state directory, and the
//! policy files that they start from.
#![forbid(unsafe_code)]

mod authority;
mod home;
mod identity;
mod listing;
mod output;
mod policy_file;
mod taint;
mod template;
mod text;

pub use authority::new_signer;
pub use home::{CANARY_DIRECTORY, CONSOLE_FILE, Home, RunDirectory};
pub use home::{is_listening, is_name, is_running, socket_path};
pub use identity::host_identity;
pub use listing::{Listing, State, Summary, cgroup_name};
pub use output::{OutputReader, OutputWriter, Piece};
pub use policy_file::{PolicyFile, beneath, bound_by, check_links, locate, parse_share};
pub use policy_file::{read_policy, resolve_outside, writable_roots};
pub use template::{Draft, Manifest, Template, TemplateSource};
pub use text::printable;
