//! `casemate gpu`.

mod check;

use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_gpus::{Address, Device, Host};
use casemate_state::Home;
use serde_json::json;

use crate::{YES, say, say_json, say_result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the host's GPUs, and why each cannot be used if it cannot
    #[command(after_help = "Examples:\n  casemate gpu ls\n  casemate gpu ls --all --json")]
    Ls {
        /// List every PCI device, GPU or not
        #[arg(short, long)]
        all: bool,
        /// Print the list as JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a device's IOMMU group from the host's drivers, for sandboxes
    #[command(after_help = "Example:\n  sudo casemate gpu bind 0000:17:00.0 --user $(id -u)")]
    Bind {
        /// The device's PCI address
        #[arg(value_name = "ADDR")]
        address: Address,
        /// Let the user with this id lease it
        #[arg(long, value_name = "UID")]
        user: Option<u32>,
    },
    /// Give it back to them
    #[command(after_help = "Example:\n  sudo casemate gpu release 0000:17:00.0")]
    Release {
        /// The device's PCI address
        #[arg(value_name = "ADDR")]
        address: Address,
    },
    /// Boot a guest with a device: exit 0 if it works, 1 if not
    Check(check::Args),
    /// Work with the guest's driver layers
    #[command(subcommand)]
    Driver(Driver),
}

#[derive(clap::Subcommand)]
pub enum Driver {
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

pub fn run(home: &Home, command: &Command) -> Result<u8> {
    let tell = |group: Vec<Address>, what: &str| {
        group.iter().try_for_each(|address| say(&format!("{address} {what}")))
    };
    match command {
        Command::Ls { all, json } => list(*all, *json)?,
        Command::Bind { address, user } => {
            tell(Host::system().bind(*address, *user)?, "can now be passed through")?
        }
        Command::Release { address } => {
            tell(Host::system().release(*address)?, "is the host's again")?
        }
        Command::Check(args) => return check::run(home, args),
        Command::Driver(Driver::Build { name, from, kernel, json }) => {
            let cache = home.cache();
            let layer =
                cache.build_driver(name, &cache.guest_kernel(kernel.as_deref())?, from.as_deref());
            let digest = layer.with_context(|| format!("cannot build the {name} driver"))?.digest;
            let text = format!("built {name}, {digest}");
            say_result(*json, &json!({ "name": name, "digest": digest }), &text)?
        }
    }
    Ok(YES)
}

fn list(all: bool, json: bool) -> Result<()> {
    let mut devices = Host::system().devices()?;
    devices.retain(|device| all || device.is_gpu);
    if json {
        return Ok(say_json(&serde_json::to_string(&devices)?)?);
    }
    if devices.is_empty() {
        return Ok(say("This host has no GPU. --all lists its other PCI devices.")?);
    }
    let width = devices.iter().map(|device| device.model.chars().count()).max().unwrap_or(0);
    let line = |[address, model, group, driver, node, reset, state]: [String; 7]| {
        say(&format!(
            "{address:12}  {model:width$}  {group:5}  {driver:10}  {node:4}  {reset:8}  {state}"
        ))
    };
    line(["ADDRESS", "MODEL", "GROUP", "DRIVER", "NODE", "RESET", "STATE"].map(String::from))?;
    Ok(devices.iter().map(row).try_for_each(line)?)
}

fn row(device: &Device) -> [String; 7] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let held = device.holder.as_ref().map(|run| format!("held by {run}"));
    [
        device.address.to_string(),
        device.model.clone(),
        or_dash(device.iommu_group.map(|group| group.to_string())),
        or_dash(device.driver.clone()),
        or_dash(device.numa_node.map(|node| node.to_string())),
        or_dash(device.reset_methods.first().cloned()),
        held.or(device.unusable.clone()).unwrap_or_else(|| "free".into()),
    ]
}
