//! What runs a guest. Everything else is the same on both engines.

mod emulated;
mod kvm;
mod qemu;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Result, ensure};
use casemate_images::{Artifact, Cache, Image};
use casemate_jailer::{Jail, Role};
use casemate_protocol::broker::Signer;
use casemate_protocol::machine;
use casemate_state::{Home, RunDirectory, Template, new_signer};
use serde::{Deserialize, Serialize};

use crate::gpus::Gpus;
use crate::jails::Launch;
use crate::programs;
use crate::spec::Spec;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    pub(crate) image: Option<Image>,
    pub(crate) driver: Option<Artifact>,
    /// The CA that its guest trusts.
    pub(crate) signer: Signer,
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
pub(crate) struct Descriptors {
    pub(crate) console: OwnedFd,
    pub(crate) listeners: Vec<(u32, OwnedFd)>,
    pub(crate) dialer: OwnedFd,
    pub(crate) scratch: File,
    pub(crate) snapshots: OwnedFd,
}

impl Boot {
    /// Gets the guest's files, which may take a download.
    pub(crate) fn prepare(
        home: &Home,
        spec: &Spec,
        image: Option<Image>,
        template: Option<Arc<Template>>,
    ) -> Result<Self> {
        let Spec { cpus, memory_mib, .. } = *spec;
        if let Some(template) = template {
            let signer = template.signer(home)?;
            let origin = Origin::Template(template);
            return Ok(Self { cpus, memory_mib, origin, image, driver: None, signer });
        }
        let cache = home.cache();
        let kernel = cache.guest_kernel(spec.kernel())?;
        let driver = spec.driver.as_deref().filter(|name| *name != "none");
        let driver = driver.map(|name| cache.driver(name, &kernel)).transpose()?;
        let initramfs = cache.initramfs(&kernel, programs::INIT.id, programs::INIT.bytes)?;
        let origin = Origin::Kernel { kernel: kernel.image, initramfs };
        Ok(Self { cpus, memory_mib, origin, image, driver, signer: new_signer()? })
    }

    /// What it is a clone of.
    pub(crate) fn template(&self) -> Option<&Template> {
        if let Origin::Template(template) = &self.origin { Some(template) } else { None }
    }

    /// Its read-only disks, each with its serial number.
    fn layers(&self) -> impl Iterator<Item = (&'static str, &Artifact)> {
        let all = [
            (ROOT_DISK, self.image.as_ref().map(|image| &image.disk)),
            (DRIVER_DISK, self.driver.as_ref()),
        ];
        all.into_iter().filter_map(|(serial, layer)| Some((serial, layer?)))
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

    pub(crate) fn require_snapshots(self) -> Result<()> {
        ensure!(self == Self::Kvm, "templates need the kvm engine. Run: casemate doctor");
        Ok(())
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
        descriptors: Descriptors,
        gpus: &Gpus,
        run: &RunDirectory,
    ) -> Result<Vec<Launch>> {
        match self {
            Self::Kvm => kvm::launch(cache, boot, descriptors, gpus).map(|vmm| vec![vmm]),
            Self::Emulated => emulated::launches(cache, boot, descriptors, run).map(Vec::from),
        }
    }
}

fn pass_vsock(jail: &mut Jail, listeners: Vec<(u32, OwnedFd)>, dialer: OwnedFd) -> machine::Vsock {
    let listeners =
        listeners.into_iter().map(|(port, channel)| (port, jail.pass(channel))).collect();
    machine::Vsock { listeners, dialer: jail.pass(dialer) }
}
