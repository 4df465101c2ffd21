//! What runs a guest. Everything else is the same on both engines.

mod emulated;
mod kvm;
mod qemu;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use casemate_images::{Artifact, Cache};
use casemate_jailer::{Jail, Role};
use casemate_protocol::machine;

use crate::Template;
use crate::gpus::Gpus;
use crate::jails::Launch;
use casemate_state::RunDirectory;

/// The serial number of the image's disk.
pub(crate) const ROOT_DISK: &str = "root";
/// That of the disk that takes what the guest writes.
pub(crate) const SCRATCH_DISK: &str = "scratch";
/// That of the driver layer.
pub(crate) const DRIVER_DISK: &str = "driver";

/// The command line of a guest's kernel.
///
/// A panic or a reboot ends the VM at once. The rest skips probes for what is not there, the
/// clearing of kernel memory, which has one tenant, the patching of each lock for a lone CPU, and
/// the thousands of files in /sys/kernel/slab, whose initcall has had two names.
pub const CMDLINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off 8250.nr_uarts=1 \
    swiotlb=noforce no_timer_check init_on_alloc=0 noreplace-smp \
    initcall_blacklist=slab_sysfs_init,slab_late_init \
    cryptomgr.notests tsc=reliable rcupdate.rcu_expedited=1";

/// What runs a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Our VMM, on hardware virtualisation.
    Kvm,
    /// QEMU's software emulation, with our vsock device.
    Emulated,
}

/// The machine that an engine is to boot.
pub(crate) struct Boot {
    pub(crate) cpus: u8,
    pub(crate) memory_mib: u32,
    pub(crate) origin: Origin,
    pub(crate) root: Option<Artifact>,
    pub(crate) driver: Option<Artifact>,
}

/// What its memory starts as.
pub(crate) enum Origin {
    Kernel { kernel: Artifact, initramfs: Artifact },
    Template(Arc<Template>),
}

impl Origin {
    /// Those of the kernel and the initramfs.
    pub(crate) fn digests(&self) -> (String, String) {
        match self {
            Self::Kernel { kernel, initramfs } => (kernel.digest.clone(), initramfs.digest.clone()),
            Self::Template(own) => (own.manifest.kernel.clone(), own.manifest.initramfs.clone()),
        }
    }
}

/// What only the engine holds: its ends of what joins it to the supervisor and the broker, and the
/// scratch disk.
pub(crate) struct Wiring {
    pub(crate) console: OwnedFd,
    pub(crate) listeners: Vec<(u32, OwnedFd)>,
    pub(crate) dialer: OwnedFd,
    pub(crate) scratch: File,
    pub(crate) snapshots: OwnedFd,
}

impl Boot {
    /// Its read-only disks, each with its serial number.
    fn layers(&self) -> impl Iterator<Item = (&'static str, &Artifact)> {
        let all = [(ROOT_DISK, &self.root), (DRIVER_DISK, &self.driver)];
        all.into_iter().filter_map(|(serial, layer)| Some((serial, layer.as_ref()?)))
    }
}

impl From<Engine> for casemate_record::Engine {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::Kvm => Self::Kvm,
            Engine::Emulated => Self::Emulated,
        }
    }
}

impl Engine {
    /// Its name on the command line and in the record.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Emulated => "emulated",
        }
    }

    /// Whether this host has what it needs. The error says how to fix that.
    pub fn check(self) -> Result<()> {
        match self {
            Self::Kvm => kvm::open().map(drop),
            Self::Emulated => qemu::program().map(drop),
        }
    }

    /// QEMU's arguments for the emulated engine's machine and kernel command line, without its
    /// devices and files. A benchmark gives its peer the same.
    pub fn emulated_machine(cpus: u8, memory_mib: u32) -> Vec<String> {
        emulated::machine(cpus, memory_mib)
    }

    /// The jail in which the guest runs.
    pub(crate) fn role(self) -> Role {
        match self {
            Self::Kvm => Role::Vmm,
            Self::Emulated => Role::Qemu,
        }
    }

    pub(crate) fn launches(
        self,
        cache: &Cache,
        boot: &Boot,
        wiring: Wiring,
        gpus: &Gpus,
        run: &RunDirectory,
    ) -> Result<Vec<Launch>> {
        match self {
            Self::Kvm => kvm::launch(cache, boot, wiring, gpus).map(|vmm| vec![vmm]),
            Self::Emulated => emulated::launches(cache, boot, wiring, run).map(Vec::from),
        }
    }
}

fn pass_vsock(jail: &mut Jail, listeners: Vec<(u32, OwnedFd)>, dialer: OwnedFd) -> machine::Vsock {
    let listeners =
        listeners.into_iter().map(|(port, channel)| (port, jail.pass(channel))).collect();
    machine::Vsock { listeners, dialer: jail.pass(dialer) }
}
