//! What the agents suite works with: an image that has Claude Code and Codex, and husky for the host.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::Result;

use crate::setup::Casemate;
use crate::{run_checked, say, test_image};

pub const TOOLS: [&str; 5] = ["git", "mmdebstrap", "npm", "openssl", "python3"];
/// Change this with anything below.
const VERSION: &str = "1";
const PACKAGES: &str = "ca-certificates,git,nodejs";
const AGENTS: [&str; 2] = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4"];
const HUSKY: &str = "husky@9.1.7";

/// Gives a directory that has husky in `node_modules`, and the image's name in `image`.
pub fn prepare(casemate: &Casemate) -> Result<PathBuf> {
    test_image::import_once(casemate, &image(), |root| {
        say("building the agents' image with npm and mmdebstrap, once");
        let scratch = tempfile::tempdir()?;
        let local = scratch.path().join("local");
        run_checked(npm_install(&local).arg("--global").args(AGENTS))?;
        // Its install script puts the program for this platform in place.
        let claude = local.join("lib/node_modules/@anthropic-ai/claude-code");
        run_checked(Command::new("node").arg("install.cjs").current_dir(claude))?;
        let copy = format!("--customize-hook=copy-in '{}' /usr", local.display());
        test_image::bootstrap(PACKAGES, &[copy], root)
    })?;
    test_image::once(casemate, &format!("agents-{VERSION}"), |directory| {
        run_checked(npm_install(directory).arg(HUSKY))?;
        Ok(fs::write(directory.join("image"), image())?)
    })
}

fn image() -> String {
    format!("casemate-test/agents:{VERSION}")
}

fn npm_install(prefix: &Path) -> Command {
    let mut npm = Command::new("npm");
    npm.args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"]).arg(prefix);
    npm.stdout(io::stderr());
    npm
}
