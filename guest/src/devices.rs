//! Device nodes: those of a container's `/dev`, and those of a driver layer.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use casemate_protocol::bundle::Node;
use casemate_protocol::fuse::Owner;
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor};

const ROOT: Owner = Owner { uid: 0, gid: 0 };
/// What the OCI runtime specification gives every container (config-linux.md, "Default Devices").
const USUAL: [(&str, (u32, u32)); 6] = [
    ("null", (1, 3)),
    ("zero", (1, 5)),
    ("full", (1, 7)),
    ("random", (1, 8)),
    ("urandom", (1, 9)),
    ("tty", (5, 0)),
];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// In this thread's root. What is there already stays.
pub fn make(nodes: &[Node]) -> io::Result<()> {
    let unless_there = |made: io::Result<()>| match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    };
    for (name, target) in LINKS {
        unless_there(symlink(target, Path::new("/dev").join(name)))?;
    }
    let usual = USUAL.map(|(name, numbers)| character_device(name, numbers));
    nodes.iter().chain(&usual).try_for_each(|node| unless_there(make_node(node)))
}

/// One in `/dev` that every user may open.
pub fn character_device(name: &str, numbers: (u32, u32)) -> Node {
    Node { path: format!("/dev/{name}").into(), mode: libc::S_IFCHR | 0o666, numbers, owner: ROOT }
}

/// The VM's nodes beneath `directory` that lead to a PCI device, or to the driver of a GPU.
pub fn of_passthrough(directory: &Path) -> Vec<Node> {
    let mut nodes = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (path, Ok(file)) = (entry.path(), entry.metadata()) else { continue };
        let kind = file.file_type();
        let numbers = (major(file.rdev()), minor(file.rdev()));
        let class = if kind.is_block_device() { "block" } else { "char" };
        let device = fs::read_link(format!("/sys/dev/{class}/{}:{}", numbers.0, numbers.1));
        let mentions = |path: &PathBuf, text| path.to_string_lossy().contains(text);
        if kind.is_dir() {
            nodes.extend(of_passthrough(&path));
        } else if device.is_ok_and(|device| mentions(&device, "/pci"))
            || ["/dev/nvidia", "/dev/kfd"].into_iter().any(|name| mentions(&path, name))
        {
            nodes.push(Node { path, mode: file.mode(), numbers, owner: ROOT });
        }
    }
    nodes
}

pub fn make_node(Node { path, mode, numbers, owner }: &Node) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let kind = FileType::from_raw_mode(*mode);
    let device = makedev(numbers.0, numbers.1);
    rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?;
    chown(path, Some(owner.uid), Some(owner.gid))?;
    fs::set_permissions(path, fs::Permissions::from_mode(*mode))
}
