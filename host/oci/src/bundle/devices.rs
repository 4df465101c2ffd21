//! The devices of a bundle: VFIO's become passthrough, and the kernel's own are the guest's.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_protocol::bundle::Node;
use casemate_protocol::fuse::Owner;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use rustix::fs::FileType;

pub const USE_VFIO: &str = "the guest runs the GPU's driver, and takes the GPU whole. Bind it to VFIO with \
    `casemate gpu bind ADDR`, and give the container /dev/vfio/GROUP";

#[derive(Default)]
pub struct Devices {
    pub nodes: Vec<Node>,
    /// The PCI devices to pass through.
    pub addresses: BTreeSet<String>,
}

impl Devices {
    pub fn add_listed(&mut self, device: &LinuxDevice) -> Result<()> {
        let kind = match device.typ() {
            LinuxDeviceType::P => FileType::Fifo,
            LinuxDeviceType::C | LinuxDeviceType::U => FileType::CharacterDevice,
            LinuxDeviceType::B | LinuxDeviceType::A => FileType::BlockDevice,
        };
        let number = |number: i64| {
            number.try_into().context("linux.devices has a number that no device has")
        };
        self.add(Node {
            path: Path::new("/").join(device.path()),
            mode: kind.as_raw_mode() | device.file_mode().unwrap_or(0o666) & 0o777,
            numbers: (number(device.major())?, number(device.minor())?),
            owner: Owner { uid: device.uid().unwrap_or(0), gid: device.gid().unwrap_or(0) },
        })
    }

    /// Its numbers say what it is. Its path is only what the container was to call it.
    pub fn add(&mut self, node: Node) -> Result<()> {
        let kind = FileType::from_raw_mode(node.mode);
        let (major, minor) = node.numbers;
        let path = node.path.display();
        let is_character = kind == FileType::CharacterDevice;
        // Memory devices, /dev/tty and /dev/ptmx, tun and FUSE (Documentation/admin-guide/devices.txt).
        let is_the_kernels =
            matches!(node.numbers, (1, 3 | 5 | 7..=9 | 11) | (5, 0 | 2) | (10, 200 | 229));
        if kind == FileType::Fifo || (is_character && is_the_kernels) {
            self.nodes.push(node);
            return Ok(());
        }
        if node.path.to_string_lossy().starts_with("/dev/nvidia") {
            bail!("the device {path} cannot be honoured: {USE_VFIO}");
        }
        let real = fs::canonicalize(format!("/sys/dev/char/{major}:{minor}"))
            .ok()
            .filter(|_| is_character);
        let names = Vec::from_iter(
            real.iter().flat_map(|real| real.iter().rev().flat_map(|name| name.to_str())),
        );
        let members = match names[..] {
            // The VMM gets these with any device.
            ["vfio" | "iommu", "misc", ..] => return Ok(()),
            [_, "vfio-dev", address, ..] => vec![address.into()],
            [group, "vfio", ..] => bound_members(group),
            _ => bail!(
                "the device {path} cannot be honoured: only those of VFIO reach a VM. \
                For a privileged pod, set privileged_without_host_devices"
            ),
        };
        ensure!(!members.is_empty(), "no device of {path} is bound to VFIO. Run: casemate gpu ls");
        // One is enough, since a lease is for the whole group.
        self.addresses.extend(members.into_iter().min());
        Ok(())
    }
}

fn bound_members(group: &str) -> Vec<String> {
    let entries = fs::read_dir(PathBuf::from_iter(["/sys/kernel/iommu_groups", group, "devices"]));
    let is_bound = |entry: &fs::DirEntry| {
        fs::read_link(entry.path().join("driver"))
            .is_ok_and(|own| own.to_string_lossy().contains("vfio"))
    };
    let bound = entries.into_iter().flatten().flatten().filter(is_bound);
    bound.flat_map(|own| own.file_name().into_string()).collect()
}
