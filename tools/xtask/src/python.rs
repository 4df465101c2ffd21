//! The Python environment of the tests: OCSF's schema, and what the Python package is checked with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::setup::{Casemate, PYTHON};
use crate::{checkout, run_checked, say};

const SCHEMA: [&str; 2] = ["ocsf-json-schema==1.2.0", "jsonschema==4.26.0"];
const REQUIREMENTS: &str = "sdk/python/requirements-dev.txt";

/// Gives its interpreter. It is made again when the packages change, and has this checkout's own.
pub fn prepare() -> Result<PathBuf> {
    let directory = checkout().join("target/python");
    let python = directory.join("bin/python");
    let done = directory.join("done");
    let install = || {
        let mut pip = Command::new(&python);
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
            .current_dir(checkout());
        pip
    };
    let wanted = SCHEMA.join("\n") + &fs::read_to_string(checkout().join(REQUIREMENTS))?;
    if fs::read_to_string(&done).ok().as_ref() != Some(&wanted) {
        say("installing Python packages, once");
        run_checked(Command::new(PYTHON).args(["-m", "venv", "--clear"]).arg(&directory))?;
        run_checked(install().args(["--no-compile", "--requirement", REQUIREMENTS]).args(SCHEMA))?;
        fs::write(done, wanted)?;
    }
    run_checked(install().args(["--no-deps", "--no-build-isolation", "./sdk/python"]))?;
    Ok(python)
}

/// The package's tests, with Inspect's own checks, on the emulated engine.
pub fn test(casemate: &Casemate, python: &Path, image: &str, filter: Option<&str>) -> Result<()> {
    /// pytest's exit code when a filter matches nothing.
    const NONE_MATCHED: i32 = 5;
    say("sdk/python, on the emulated engine");
    let mut pytest = Command::new(python);
    pytest.args(["-B", "-m", "pytest", "--quiet", "sdk/python"]).current_dir(checkout());
    pytest.args(filter.iter().flat_map(|own| ["-k", own.trim_matches(':')]));
    pytest.env("CASEMATE_TEST_PROGRAM", &casemate.program).env("CASEMATE_TEST_IMAGE", image);
    pytest.env("CASEMATE_CACHE", &casemate.cache_directory).env("CASEMATE_ENGINE", "emulated");
    let status = pytest.status().context("cannot run pytest")?;
    let is_empty = filter.is_some() && status.code() == Some(NONE_MATCHED);
    ensure!(status.success() || is_empty, "pytest failed with {status}");
    Ok(())
}
