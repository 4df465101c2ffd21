//! Runs the targets of `tests/fuzz/` under libFuzzer, one after another.

use std::env;
use std::fs;

use anyhow::{Result, ensure};

use crate::setup::cargo;
use crate::{checkout, run_checked, say};

const VERSION: &str = "0.13.2";
/// It compiles libFuzzer.
pub const TOOLS: [&str; 1] = ["g++"];

pub fn run(seconds: u32, filter: Option<&str>) -> Result<()> {
    let work = checkout().join("target/fuzz");
    let install = ["install", "--locked", "--debug", "cargo-fuzz", "--version", VERSION, "--root"];
    run_checked(cargo().args(install).arg(&work))?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([work.join("bin")].into_iter().chain(env::split_paths(&path)))?;

    let mut names = Vec::new();
    for entry in fs::read_dir(checkout().join("tests/fuzz/inputs"))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.retain(|name| name.contains(filter.unwrap_or_default()));
    names.sort();
    ensure!(!names.is_empty(), "no target has that in its name: see tests/fuzz/inputs");
    for name in names {
        say(&format!("fuzzing {name} for {seconds} s"));
        let corpus = work.join(&name);
        fs::create_dir_all(&corpus)?;
        // Sanitizers need a nightly compiler, and do not see into guest memory, which has guard pages.
        let mut fuzz = cargo();
        fuzz.args(["fuzz", "run", "--fuzz-dir", "tests/fuzz"]).args([
            "--sanitizer",
            "none",
            "--codegen-units",
            "4",
        ]);
        fuzz.args(["--features", "libfuzzer,libfuzzer-sys/link_libfuzzer", "fuzz"]);
        fuzz.env("CASEMATE_FUZZ_TARGET", &name);
        fuzz.args([corpus, checkout().join("tests/fuzz/inputs").join(&name)]).env("PATH", &path);
        fuzz.args(["--", "-timeout=10", "-max_len=2560", "-len_control=20"]);
        run_checked(fuzz.arg(format!("-max_total_time={seconds}")))?;
    }
    Ok(())
}
