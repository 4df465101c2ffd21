//! What Casemate keeps on the host: runs, keys, templates and output in the state directory, and the
//! policy files, CAs and secrets that they start from.
#![forbid(unsafe_code)]

mod authority;
mod error;
mod home;
mod identity;
mod listing;
mod output;
mod policy_file;
mod secret;
mod taint;
mod template;
mod text;

pub use authority::new_signer;
pub use error::Error;
pub use home::{CANARY_DIRECTORY, CONSOLE_FILE, Home, RunDirectory};
pub use home::{is_listening, is_name, is_running, random_hex, socket_path};
pub use identity::host_identity;
pub use listing::{Listing, State, Summary, cgroup_name};
pub use output::{OutputReader, OutputWriter, Piece};
pub use policy_file::{CA_BUNDLES, read_cas, read_policy, resolve_outside, writable_roots};
pub use policy_file::{PolicyFile, beneath, bound_by, check_links, locate, parse_share};
pub use secret::{SecretReader, named_files};
pub use template::{Draft, Manifest, Template, TemplateSource};
pub use text::printable;
