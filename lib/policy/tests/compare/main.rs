//! Tests of `compare` and `Policy::warnings`, through the crate's public interface.
#![cfg(test)]

mod draft;
mod examples;
mod probe;
mod property;
mod warnings;

use std::path::{Path, PathBuf};

use casemate_policy::Policy;

fn parse(text: &str) -> Policy {
    Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap()
}

fn locate(directory: &Path, path: &str) -> PathBuf {
    Path::new("/").join(directory).join(path).components().collect()
}
