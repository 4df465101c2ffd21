//! The flags that choose an engine, and how long it has to boot.

use std::time::Duration;

use anyhow::{Context, Result};
use casemate_supervisor::Engine;
use clap::ValueEnum;

use crate::output::note;
use crate::units;

#[derive(clap::Args)]
pub struct Boot {
    /// Give up on a guest that takes longer to come up
    #[arg(long, env = "CASEMATE_BOOT_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = units::duration)]
    pub boot_timeout: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Choice {
    /// kvm where it works, and otherwise emulated
    Auto,
    /// Casemate's VMM, on hardware virtualisation
    Kvm,
    /// QEMU's software emulation: slower, and without hardware isolation
    Emulated,
}

pub fn choose(choice: Choice) -> Result<Engine> {
    let engine = match choice {
        Choice::Kvm => Engine::Kvm,
        Choice::Emulated => Engine::Emulated,
        Choice::Auto if Engine::Kvm.check().is_ok() => Engine::Kvm,
        Choice::Auto => {
            Engine::Emulated.check().context("there is no hardware KVM here, nor the emulator")?;
            note("no hardware KVM here, so the guest is emulated (`casemate doctor` says why)");
            Engine::Emulated
        }
    };
    // Before a pull that may take long.
    engine.check().with_context(|| format!("cannot use the {} engine", engine.name()))?;
    Ok(engine)
}
