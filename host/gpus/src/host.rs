//! The machine whose devices are passed through.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use crate::Address;
use crate::error::{Result, cannot};
use crate::store::Store;
use crate::sysfs::{Kernel, Linux};

/// A host's PCI devices, and what Casemate remembers of them.
#[derive(Clone)]
pub struct Host {
    root: PathBuf,
    pub(crate) store: Store,
    pub(crate) kernel: Arc<dyn Kernel>,
}

impl Host {
    /// This machine, with its state in `/var/lib/casemate/gpus`.
    pub fn system() -> Self {
        Self::at(Path::new("/"))
    }

    /// A machine whose `/sys`, `/dev`, `/proc` and state are under `root`.
    pub(crate) fn at(root: &Path) -> Self {
        let store = Store { path: root.join("var/lib/casemate/gpus") };
        Self { root: root.to_owned(), store, kernel: Arc::new(Linux) }
    }

    /// The CPUs of a NUMA node. A node of memory alone has none.
    pub fn node_cpus(&self, node: u32) -> Result<Vec<usize>> {
        let path = self.path(format!("sys/devices/system/node/node{node}/cpulist"));
        let read = || {
            let mut cpus = Vec::new();
            for range in fs::read_to_string(&path)?.trim().split_terminator(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let number = |text: &str| text.parse::<usize>().map_err(io::Error::other);
                cpus.extend(number(first)?..=number(last)?);
            }
            Ok(cpus)
        };
        read().map_err(cannot(format!("read NUMA node {node}'s CPUs from {}", path.display())))
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// A function's directory in sysfs.
    pub(crate) fn function_path(&self, address: Address) -> PathBuf {
        self.path(format!("sys/bus/pci/devices/{address}"))
    }
}
