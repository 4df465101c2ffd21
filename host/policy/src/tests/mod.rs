//! Tests through the public interface.

mod ceiling;
mod draft;
mod examples;
mod probe;
mod property;
mod warnings;

use std::path::{Path, PathBuf};

use casemate_policy::Policy;

pub(crate) fn parse(text: &str) -> Policy {
    Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap()
}

fn locate(directory: &Path, path: &str) -> PathBuf {
    Path::new("/").join(directory).join(path).components().collect()
}
