//! `casemate gpu driver`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_state::Home;
use serde_json::json;

use crate::{YES, say, say_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a layer of modules, firmware and libraries for the guest's kernel
    #[command(after_help = "\
Examples:
  casemate gpu driver build
  casemate gpu driver build --from ./NVIDIA-Linux-x86_64-570.86.15
  casemate gpu driver build amdgpu --from ./amdgpu-layer")]
    Build {
        /// Its name, for `run --gpu-driver`
        #[arg(default_value = "nvidia")]
        name: String,
        /// NVIDIA's extracted installer, or a directory with modules, firmware, lib and bin [default:
        /// Debian's packages]
        #[arg(long, value_name = "DIR")]
        from: Option<PathBuf>,
        /// Build for this kernel, not the small one or the distribution's
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
        /// Print its name and digest as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(home: &Home, Command::Build { name, from, kernel, json }: &Command) -> Result<u8> {
    let cache = home.cache();
    let layer = cache.build_driver(name, &cache.guest_kernel(kernel.as_deref())?, from.as_deref());
    let digest = layer.with_context(|| format!("cannot build the {name} driver"))?.digest;
    if *json {
        say_json(&json!({ "name": name, "digest": digest }).to_string())?;
    } else {
        say(&format!("built {name}, {digest}"))?;
    }
    Ok(YES)
}
