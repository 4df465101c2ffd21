//! Whether the host is using a device. Unbinding one that is in use loses data, or hangs.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::group::Group;
use crate::refusal::subject;
use crate::{Address, Host, sysfs};

const IFF_UP: u32 = 1;

impl Host {
    /// Refuses if the group's VFIO nodes are in use, or anything of the functions that are `leaving`
    /// the host.
    pub(crate) fn check_idle(
        &self,
        group: &Group,
        leaving: &[Address],
        asked: Address,
    ) -> Result<()> {
        let mut nodes = self.vfio_nodes(group);
        for &function in leaving {
            let it = subject(function, asked);
            let virtual_functions = self.function_path(function).join("sriov_numvfs");
            ensure!(
                sysfs::read(&virtual_functions).is_none_or(|count| count == "0"),
                "{it} has virtual functions. Run: echo 0 > {}",
                virtual_functions.display()
            );
            for directory in self.descendants(function) {
                if directory.ends_with("net") {
                    check_interfaces(&directory, &it)?;
                }
                let Some(name) = uevent(&directory, "DEVNAME") else { continue };
                let node = self.path("dev").join(name);
                if matches!(uevent(&directory, "DEVTYPE").as_deref(), Some("disk" | "partition")) {
                    self.check_disk(&directory, &node, &it)?;
                }
                nodes.push(node);
            }
            nodes.extend(self.compute_nodes(function));
        }
        self.check_not_open(&nodes)
    }

    /// The sysfs directories of all that a function's driver has made, each before its parent.
    pub(crate) fn descendants(&self, function: Address) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut pending = vec![self.function_path(function)];
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(entry.path());
                    let disk = entry.file_name().to_str().and_then(multipath_disk);
                    pending.extend(disk.map(|disk| self.path("sys/class/block").join(disk)));
                }
            }
            found.push(directory);
        }
        found.reverse();
        found
    }

    /// The nodes that sysfs does not put under their GPU.
    fn compute_nodes(&self, function: Address) -> Vec<PathBuf> {
        let dev = self.path("dev");
        match self.binding(function).driver.as_deref() {
            Some("amdgpu") => vec![dev.join("kfd")],
            Some("nvidia") => {
                let path = self.path(format!("proc/driver/nvidia/gpus/{function}/information"));
                let information = sysfs::read(path).unwrap_or_default();
                let minor = information.lines().find_map(|line| line.strip_prefix("Device Minor:"));
                // If the driver does not say which is this GPU's, any might be.
                let ours = |n: &str| minor.map_or(n.parse::<u32>().is_ok(), |m| m.trim() == n);
                let names = sysfs::names(&dev).into_iter();
                let names = names.filter(|name| name.strip_prefix("nvidia").is_some_and(ours));
                names.map(|name| dev.join(name)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn check_disk(&self, directory: &Path, node: &Path, it: &str) -> Result<()> {
        let number = sysfs::read(directory.join("dev"));
        let disk = node.display();
        let table = |name| sysfs::read(self.path(name)).unwrap_or_default();
        for mount in table("proc/self/mountinfo").lines() {
            if let [_, _, device, _, place, ..] = mount.split(' ').collect::<Vec<_>>()[..]
                && Some(device) == number.as_deref()
            {
                bail!("{it} has {disk}, which is mounted on {place}. Run: umount {place}");
            }
        }
        for swap in table("proc/swaps").lines().filter_map(|line| line.split(' ').next()) {
            let ours = self.path(swap.trim_start_matches('/')) == node;
            ensure!(!ours, "{it} has {disk}, which is swap space. Run: swapoff {disk}");
        }
        if let Some(holder) = sysfs::names(directory.join("holders")).first() {
            bail!("{it} has {disk}, which {holder} is built on. Stop {holder} first");
        }
        ensure!(
            !self.kernel.is_busy(node),
            "{it} has {disk}, which a file system or a program has claimed. Run: lsblk {disk}"
        );
        Ok(())
    }

    fn check_not_open(&self, nodes: &[PathBuf]) -> Result<()> {
        let nodes: Vec<_> = nodes.iter().filter_map(|node| Some((identity(node)?, node))).collect();
        let proc = self.path("proc");
        let dev = self.path("dev");
        for pid in sysfs::names(&proc).iter().filter(|name| name.parse::<u32>().is_ok()) {
            for entry in fs::read_dir(proc.join(pid).join("fd")).into_iter().flatten().flatten() {
                // Looking at any other file could hang on a dead file server.
                if fs::read_link(entry.path()).is_ok_and(|target| target.starts_with(&dev))
                    && let Some(open) = identity(&entry.path())
                    && let Some((_, node)) = nodes.iter().find(|(known, _)| *known == open)
                {
                    let name = sysfs::read(proc.join(pid).join("comm")).unwrap_or_default();
                    bail!("process {pid} ({name:?}) has {} open. Stop it first", node.display());
                }
            }
        }
        Ok(())
    }
}

fn check_interfaces(net: &Path, it: &str) -> Result<()> {
    let names = sysfs::names(net);
    // The directory exists only while it has an interface, but shows only this namespace's.
    ensure!(!names.is_empty(), "{it} has an interface in another network namespace. Move it back");
    for name in names {
        let up = sysfs::read_hex::<u32>(net.join(&name).join("flags")).unwrap_or(0) & IFF_UP != 0;
        ensure!(!up, "{it} has the interface {name}, which is up. Run: ip link set {name} down");
    }
    Ok(())
}

/// With NVMe multipath a controller has only the hidden `nvme0c1n2`. Its disk is `nvme0n2`.
fn multipath_disk(name: &str) -> Option<String> {
    let (subsystem, rest) = name.strip_prefix("nvme")?.split_once('c')?;
    Some(format!("nvme{subsystem}n{}", rest.split_once('n')?.1))
}

fn uevent(directory: &Path, key: &str) -> Option<String> {
    let text = sysfs::read(directory.join("uevent"))?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}

/// What a node is, whatever its name: a container has nodes of its own for the same devices.
#[derive(PartialEq)]
enum Identity {
    Character(u64),
    Block(u64),
    File(u64, u64),
}

fn identity(path: &Path) -> Option<Identity> {
    let metadata = fs::metadata(path).ok()?;
    Some(match metadata.file_type() {
        kind if kind.is_char_device() => Identity::Character(metadata.rdev()),
        kind if kind.is_block_device() => Identity::Block(metadata.rdev()),
        _ => Identity::File(metadata.dev(), metadata.ino()),
    })
}
