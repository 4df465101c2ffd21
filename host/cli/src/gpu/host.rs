//! `casemate gpu ls`, `bind` and `release`.

use anyhow::Result;
use casemate_gpus::{Address, Device, Host};

use crate::{YES, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  casemate gpu ls\n  casemate gpu ls --all --json")]
pub struct ListArgs {
    /// List every PCI device, GPU or not
    #[arg(short, long)]
    all: bool,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo casemate gpu bind 0000:17:00.0 --user $(id -u)")]
pub struct BindArgs {
    /// The device's PCI address
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Let the user with this id lease it
    #[arg(long, value_name = "UID")]
    user: Option<u32>,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo casemate gpu release 0000:17:00.0")]
pub struct ReleaseArgs {
    /// The device's PCI address
    #[arg(value_name = "ADDR")]
    address: Address,
}

pub fn list(args: &ListArgs) -> Result<u8> {
    let mut devices = Host::system().devices()?;
    devices.retain(|device| args.all || device.is_gpu);
    if args.json {
        say_json(&serde_json::to_string(&devices)?)?;
        return Ok(YES);
    }
    if devices.is_empty() {
        say("This host has no GPU. --all lists its other PCI devices.")?;
        return Ok(YES);
    }
    let width = devices.iter().map(|device| device.model.chars().count()).max().unwrap_or(0);
    let line = |[address, model, group, driver, node, reset, state]: [String; 7]| {
        say(&format!(
            "{address:12}  {model:width$}  {group:5}  {driver:10}  {node:4}  {reset:8}  {state}"
        ))
    };
    line(["ADDRESS", "MODEL", "GROUP", "DRIVER", "NODE", "RESET", "STATE"].map(String::from))?;
    devices.iter().map(row).try_for_each(line)?;
    Ok(YES)
}

pub fn bind(args: &BindArgs) -> Result<u8> {
    tell(&Host::system().bind(args.address, args.user)?, "can now be passed through")
}

pub fn release(args: &ReleaseArgs) -> Result<u8> {
    tell(&Host::system().release(args.address)?, "is the host's again")
}

fn tell(group: &[Address], what: &str) -> Result<u8> {
    group.iter().try_for_each(|address| say(&format!("{address} {what}")))?;
    Ok(YES)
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
