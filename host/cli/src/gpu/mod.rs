//! `casemate gpu`.

mod check;
mod driver;
mod host;

use anyhow::Result;
use casemate_state::Home;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the host's GPUs, and why each cannot be used if it cannot
    Ls(host::ListArgs),
    /// Take a device's IOMMU group from the host's drivers, for sandboxes
    Bind(host::BindArgs),
    /// Give it back to them
    Release(host::ReleaseArgs),
    /// Boot a guest with a device: exit 0 if it works, 1 if not
    Check(check::Args),
    /// Work with the guest's driver layers
    #[command(subcommand)]
    Driver(driver::Command),
}

pub fn run(home: &Home, command: &Command) -> Result<u8> {
    match command {
        Command::Ls(args) => host::list(args),
        Command::Bind(args) => host::bind(args),
        Command::Release(args) => host::release(args),
        Command::Check(args) => check::run(home, args),
        Command::Driver(command) => driver::run(home, command),
    }
}
