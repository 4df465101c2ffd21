//! The host's PCI devices: which there are, moving them to VFIO and back, and who holds each.
//!
//! All of it goes by sysfs and by small files of state. Only the VMM speaks VFIO.
#![forbid(unsafe_code)]

mod address;
mod bind;
mod device;
mod lease;
mod state;
#[cfg(test)]
mod tests;
mod usage;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub use address::{Address, Want};
pub use device::Device;
pub use lease::{Access, History, Lease, Terms};

const VFIO: &str = "vfio-pci";

/// A machine's devices.
pub struct Host {
    root: PathBuf,
    /// Writes a file of sysfs. Tests stand in for the kernel here.
    tell: fn(&Path, &str) -> io::Result<()>,
}

impl Host {
    /// This machine.
    pub fn system() -> Self {
        Self { root: "/".into(), tell: |path, text| fs::write(path, text) }
    }

    /// The CPUs of a NUMA node. It has none if the host does not know it.
    pub fn node_cpus(&self, node: u32) -> Vec<usize> {
        let list = text(&self.root.join(format!("sys/devices/system/node/node{node}/cpulist")));
        let range = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        list.split(',').filter_map(range).flatten().collect()
    }

    fn sysfs(&self, address: Address) -> PathBuf {
        self.root.join(format!("sys/bus/pci/devices/{address}"))
    }
}

/// Empty if the file is missing.
fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The names in a folder, sorted. None if it is missing.
fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
    names.sort();
    names
}

/// The last name in a link's target.
fn linked(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.into())
}
