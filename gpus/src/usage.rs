//! Whether the host is using a device.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rustix::fs::OFlags;

use crate::{Device, Host, names, text};

/// How far beneath a device its disks, interfaces and nodes are looked for.
const DEPTH: u32 = 8;

impl Host {
    pub(crate) fn refuse_if_used(&self, device: &Device) -> Result<()> {
        let (address, folder) = (device.address, self.sysfs(device.address));
        let has_frame_buffer = !names(&folder.join("graphics")).is_empty();
        if !device.is_bound()
            && (text(&folder.join("boot_vga")) == "1"
                || has_frame_buffer && self.has_graphical_console())
        {
            bail!("{address} drives the console");
        }
        let mut nodes = self.shared_nodes(device);
        for part in parts(&folder, DEPTH) {
            let event = text(&part.join("uevent"));
            let field = |name: &str| event.lines().find_map(|line| line.strip_prefix(name));
            let is_up = u32::from_str_radix(text(&part.join("flags")).trim_start_matches("0x"), 16)
                .is_ok_and(|flags| flags & 1 == 1);
            if let Some(interface) = field("INTERFACE=").filter(|_| is_up) {
                bail!("{address} is in use: its interface {interface} is up");
            }
            let own_name = part.file_name().unwrap_or_default().to_string_lossy();
            let is_disk = field("DEVTYPE=") == Some("disk");
            let Some(name) = field("DEVNAME=").or(is_disk.then_some(&own_name)).map(whole_disk)
            else {
                continue;
            };
            if is_disk && self.is_claimed(&name) {
                bail!(
                    "{address} is in use: its disk {name} is mounted, is swap, or is part of another"
                );
            }
            nodes.push(Path::new("/dev").join(name));
        }
        for process in
            names(&self.root.join("proc")).iter().filter(|name| name.parse::<u32>().is_ok())
        {
            let folder = self.root.join("proc").join(process);
            let open = names(&folder.join("fd"))
                .into_iter()
                .flat_map(|fd| fs::read_link(folder.join("fd").join(fd)));
            if let Some(node) = open.into_iter().find(|file| nodes.contains(file)) {
                let name = text(&folder.join("comm"));
                bail!(
                    "{address} is in use: process {process} ({name}) has {} open",
                    node.display()
                );
            }
        }
        Ok(())
    }

    /// The nodes that lead to it, and are not beneath it in sysfs.
    fn shared_nodes(&self, device: &Device) -> Vec<PathBuf> {
        let nvidia = text(
            &self.root.join(format!("proc/driver/nvidia/gpus/{}/information", device.address)),
        );
        let minor = nvidia.lines().find_map(|line| line.strip_prefix("Device Minor:"));
        let nodes = [
            minor.map(|minor| format!("/dev/nvidia{}", minor.trim())),
            (device.driver.as_deref() == Some("amdgpu")).then(|| "/dev/kfd".into()),
            device.iommu_group.map(|number| format!("/dev/vfio/{number}")),
        ];
        nodes.into_iter().flatten().map(PathBuf::from).collect()
    }

    fn has_graphical_console(&self) -> bool {
        let folder = self.root.join("sys/class/vtconsole");
        let is_active = |name: &String| {
            text(&folder.join(name).join("name")).contains("frame buffer")
                && text(&folder.join(name).join("bind")) == "1"
        };
        names(&folder).iter().any(is_active)
    }

    /// Linux refuses an exclusive open of a disk of which any part is in such use.
    fn is_claimed(&self, disk: &str) -> bool {
        let path = self.root.join("dev").join(disk);
        let opened =
            File::options().read(true).custom_flags(OFlags::EXCL.bits().cast_signed()).open(path);
        opened.is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy)
    }
}

/// A path to a multipath NVMe disk, `nvme0c1n2`, has no node, and stands for `nvme0n2`.
fn whole_disk(name: &str) -> String {
    let path = || {
        let (subsystem, rest) = name.strip_prefix("nvme")?.split_once('c')?;
        Some(format!("nvme{subsystem}n{}", rest.split_once('n')?.1))
    };
    path().unwrap_or_else(|| name.into())
}

/// The folders beneath one, through no link.
fn parts(folder: &Path, depth: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders =
        entries.filter(|entry| depth > 0 && entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders
        .flat_map(|entry| parts(&entry.path(), depth - 1).into_iter().chain([entry.path()]))
        .collect()
}
