//! What the VMM is to run: its one argument, as JSON. Files are inherited descriptors, by number.

use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

/// The most vCPUs in one guest.
pub const MAX_CPUS: u8 = 64;
/// The most memory in one guest, in MiB. It keeps RAM below the range that AMD reserves at 1012 GiB.
pub const MAX_MEMORY_MIB: u32 = 1000 << 10;

/// The most PCI devices in one guest, each of up to eight functions.
pub const MAX_SLOTS: usize = 31;

/// The exit code of a [`Job::Reset`] that opened its devices, and could not reset them.
pub const RESET_FAILED: u8 = 2;

/// The VMM's job.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Job {
    /// Run a guest on KVM. Its serial console is standard output.
    Kvm(Machine),
    /// Reset devices, and run no guest.
    Reset(Passthrough),
    /// Serve only the vsock device, to an emulator.
    VhostUser {
        /// A listening socket on which the emulator's connection waits.
        listener: RawFd,
        /// The device.
        vsock: Vsock,
    },
}

/// A whole virtual machine.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    /// `/dev/kvm`.
    pub kvm: RawFd,
    /// What its memory and vCPUs start as.
    pub start: Start,
    /// The stream on which a [`snapshot`](crate::snapshot) can be asked for.
    pub snapshots: Option<RawFd>,
    /// The number of vCPUs.
    pub cpus: u8,
    /// Memory in MiB.
    pub memory_mib: u32,
    /// Block devices.
    pub disks: Vec<Disk>,
    /// The vsock device.
    pub vsock: Option<Vsock>,
    /// Whether there is an entropy device.
    pub entropy: bool,
    /// Whether the guest can give the memory that it has freed back to the host.
    pub balloon: bool,
    /// The host's devices that it gets. They pin its memory, so it must have no balloon.
    pub passthrough: Option<Passthrough>,
}

/// How a machine starts.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Start {
    /// From nothing.
    Boot {
        /// An ELF or bzImage kernel.
        kernel: RawFd,
        /// The initramfs.
        initramfs: RawFd,
        /// The kernel's command line.
        cmdline: String,
    },
    /// From the snapshot of a machine with the same size and devices. Neither file is changed.
    Restore {
        /// Its [`Part::State`](crate::snapshot::Part::State).
        state: RawFd,
        /// Its [`Part::Memory`](crate::snapshot::Part::Memory).
        memory: RawFd,
    },
}

/// PCI devices of the host, which VFIO holds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Passthrough {
    /// `/dev/vfio/vfio` if there are `groups`, and otherwise `/dev/iommu`.
    pub iommu: RawFd,
    /// Each `/dev/vfio/GROUP`.
    pub groups: Vec<RawFd>,
    /// The functions of each device.
    pub slots: Vec<Vec<Function>>,
    /// Whether the devices can reach each other's BARs.
    pub peer_to_peer: bool,
}

/// One function of a PCI device.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Function {
    /// Its address on the host.
    pub address: String,
    /// The way to it.
    pub access: Access,
    /// Whether the host has a way to reset it.
    pub can_reset: bool,
}

/// The way to a PCI function.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Through the one of [`Passthrough::groups`] with this index.
    Group(usize),
    /// Its own file, for iommufd.
    Device(RawFd),
}

/// A raw disk image. It is read-only to the guest if its descriptor is.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Disk {
    /// The image.
    pub file: RawFd,
    /// An image of the same size, which has each sector until the guest writes it to `file`.
    pub base: Option<RawFd>,
    /// What the guest finds it by: at most 20 bytes.
    pub serial: String,
}

/// The host's side of the vsock device, as [`handoff`](crate::handoff) channels.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    /// Each host port that the guest may connect to, and the channel that takes the connection.
    pub listeners: Vec<(u32, RawFd)>,
    /// The channel on which connections to the guest arrive.
    pub dialer: RawFd,
}
