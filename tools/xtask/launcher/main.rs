//! What `cargo xtask` runs first.
//!
//! Cargo chooses features by the packages that are named, and `cargo run` takes only one. Built by
//! itself, xtask would get other features than `casemate`, and what they share would be built twice.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const BUILD: &str = "build --release --locked --package casemate --package xtask --bin xtask";

fn main() -> io::Result<ExitCode> {
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    if !command(cargo).args(BUILD.split(' ')).status()?.success() {
        return Ok(ExitCode::from(125));
    }
    Err(command(env::current_exe()?.with_file_name("xtask")).args(env::args_os().skip(1)).exec())
}

/// Without Cargo's description of this package, which would make build scripts that read it run again.
fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}
