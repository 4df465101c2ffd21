//! Builds a container's tree of mounts.
//!
//! The thread that does it has the container's root as its own, and the VM's as its working directory.
//! So an absolute path, and any link in it, stays in the container, and a relative one is the VM's.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use casemate_protocol::bundle::{Bundle, Mount, Source};
use casemate_protocol::control::Command;
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use crate::container::{copy_attributes, switch_root};
use crate::net::RESOLVER;
use crate::shares::make_mount_point;
use crate::{boot, devices, driver, trust_store};

/// Paths are the VM's.
pub struct Root<'a> {
    pub bundle: &'a Bundle,
    pub places: Vec<PathBuf>,
    /// The keys of the shared tmpfs mounts.
    pub tmpfs_keys: Vec<String>,
    /// On the scratch disk.
    pub directory: PathBuf,
    pub cgroup: &'a Path,
    pub ca_pem: String,
    /// The driver layer's disk.
    pub driver: Option<&'a String>,
}

/// Mounts each shared tmpfs that the bundle is the first to use, and returns the keys of all.
pub fn mount_shared_tmpfs(bundle: &Bundle, keys: &mut Vec<String>) -> Result<Vec<String>> {
    for mount in &bundle.mounts {
        if let Source::Memory(key, size) = &mount.source
            && !keys.contains(key)
        {
            boot::mount("tmpfs", &tmpfs_path(keys.len()), &format!("size={size}"))?;
            keys.push(key.clone());
        }
    }
    Ok(keys.clone())
}

impl Root<'_> {
    /// On a thread that has the container's namespaces to itself.
    pub fn build(&self) -> Result<()> {
        let Bundle { command, hostname, domainname, .. } = self.bundle;
        rustix::system::sethostname(hostname.as_bytes()).context("cannot set the host name")?;
        domainname.iter().try_for_each(|name| rustix::system::setdomainname(name.as_bytes()))?;
        for (name, value) in &self.bundle.sysctls {
            fs::write(format!("/proc/sys/{name}"), value)
                .with_context(|| format!("cannot set the sysctl {name} in the guest"))?;
        }
        let mut nodes = self.bundle.nodes.clone();
        if self.bundle.has_devices {
            nodes.extend(devices::of_passthrough("/dev".as_ref()));
        }
        self.enter().context("cannot mount the root")?;
        self.install_trust().context("cannot install the run's CA")?;
        if let Some(device) = self.driver {
            let device = vm_path(device.as_ref()).to_string_lossy();
            driver::install(&device).context("cannot install the driver layer")?;
        }
        for (index, mount) in self.bundle.mounts.iter().enumerate() {
            self.mount(index, mount)
                .with_context(|| format!("cannot mount {}", mount.path.display()))?;
        }
        devices::make(&nodes).context("cannot make its devices")?;
        fs::create_dir_all(&command.workdir).context("cannot make its working directory")?;
        if self.bundle.is_read_only {
            mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        if let Some(flags) = self.bundle.propagation {
            mount::mount_change("/", MountPropagationFlags::from_bits_retain(flags))?;
        }
        find_program(command)
    }

    fn enter(&self) -> io::Result<()> {
        let files = self.places.first().ok_or(ErrorKind::NotFound)?;
        let top = self.directory.join("root");
        let vm = File::open("/")?;
        rustix::process::fchdir(&vm)?;
        fs::create_dir_all(&top)?;
        if self.bundle.is_read_only {
            // The host would refuse the mount points.
            self.overlay("root", files, &top)?;
        } else {
            bind(files, &top, MountFlags::NODEV)?;
        }
        switch_root(&top)?;
        Ok(rustix::process::fchdir(&vm)?)
    }

    /// The CA is the run's, so it is kept out of the host's files, which outlast that.
    fn install_trust(&self) -> io::Result<()> {
        let [usual @ .., rare] = trust_store::DIRECTORIES.map(Path::new);
        let directories = usual.into_iter().chain(rare.is_dir().then_some(rare));
        for (index, directory) in directories.enumerate().filter(|_| !self.bundle.is_read_only) {
            // With id mappings, the files may not be its root's to change.
            let directory = match make_mount_point(directory, true) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => "/etc".as_ref(),
                made => made.map(|()| directory)?,
            };
            if rustix::fs::statfs(directory)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
                self.overlay(&format!("trust-{index}"), directory, directory)?;
            }
        }
        trust_store::install(&self.ca_pem)
    }

    /// Shows `lower` at `target`, with the changes on the scratch disk.
    fn overlay(&self, name: &str, lower: &Path, target: &Path) -> io::Result<()> {
        let path_of = |part| vm_path(&self.directory).join(format!("{name}-{part}"));
        let [lower_mount, changes, work] = ["lower", "changes", "work"].map(path_of);
        [&lower_mount, &changes, &work].into_iter().try_for_each(fs::create_dir)?;
        // By a path of our own, since `lower` could hold a comma.
        mount::mount_bind(lower, &lower_mount)?;
        copy_attributes(&fs::metadata(lower)?, &changes)?;
        let [lower_mount, changes, work] =
            [&lower_mount, &changes, &work].map(|path| path.display());
        let options = format!("lowerdir={lower_mount},upperdir={changes},workdir={work},volatile");
        let options = CString::new(options)?;
        Ok(mount::mount("overlay", target, "overlay", MountFlags::empty(), &*options)?)
    }

    fn mount(&self, index: usize, entry @ Mount { source, path, flags }: &Mount) -> io::Result<()> {
        let flags = MountFlags::from_bits_retain(*flags);
        let text = |text: &str| {
            let file = self.directory.join(format!("text-{index}"));
            fs::write(vm_path(&file), text).map(|()| file)
        };
        let source = match source {
            Source::Kernel { .. } => return mount_kernel(entry),
            Source::Cgroup => self.cgroup.into(),
            Source::Host(index) => self.places.get(*index).ok_or(ErrorKind::NotFound)?.clone(),
            Source::Text(contents) => text(contents)?,
            Source::Resolver => text(&format!("nameserver {RESOLVER}\n"))?,
            Source::Memory(key, _) => {
                let number = self.tmpfs_keys.iter().position(|known| known == key);
                tmpfs_path(number.ok_or(ErrorKind::NotFound)?).into()
            }
        };
        make_mount_point(path, fs::metadata(vm_path(&source))?.is_dir())?;
        bind(vm_path(&source), path, flags | MountFlags::NODEV)
    }
}

/// What only the first process can do. `/proc` shows the process ids of whoever mounts it, so its own
/// covers the one that was mounted in the bundle's order.
pub fn finish(bundle: &Bundle) -> io::Result<()> {
    let is_proc =
        |entry: &&Mount| matches!(&entry.source, Source::Kernel { kind, .. } if kind == "proc");
    bundle.mounts.iter().filter(is_proc).try_for_each(mount_kernel)?;
    for path in bundle.read_only.iter().filter(|path| path.exists()) {
        // `statvfs` and `mount` use the same bits for these.
        let flags = rustix::fs::statvfs(path)?.f_flag.bits();
        let flags = MountFlags::from_bits_retain(flags.try_into().unwrap_or(0));
        let kept = flags & (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
        bind(path, path, kept | MountFlags::RDONLY)?;
    }
    for path in bundle.masked.iter().filter(|path| path.exists()) {
        match path.is_dir() {
            true => mount::mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None),
            false => mount::mount_bind("/dev/null", path),
        }?;
    }
    Ok(())
}

fn mount_kernel(Mount { source, path, flags }: &Mount) -> io::Result<()> {
    let Source::Kernel { kind, name, options, is_copy } = source else { return Ok(()) };
    let covered = fs::metadata(path).ok().filter(|_| kind == "tmpfs");
    make_mount_point(path, true)?;
    let original = is_copy.then(|| File::open(path)).transpose()?;
    let flags = MountFlags::from_bits_retain(*flags);
    let writable = if kind == "tmpfs" { flags - MountFlags::RDONLY } else { flags };
    mount::mount(name, path, kind, writable, &*CString::new(options.as_str())?)?;
    if let Some(covered) = covered.filter(|_| !options.contains("mode=")) {
        fs::set_permissions(path, covered.permissions())?;
    }
    if let Some(original) = original {
        let vm = File::open(".")?;
        rustix::process::fchdir(original)?;
        copy_contents(".".as_ref(), path)?;
        rustix::process::fchdir(vm)?;
    }
    if writable != flags {
        mount::mount_remount(path, flags, "")?;
    }
    Ok(())
}

fn copy_contents(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let file = entry.metadata()?;
        let source = entry.path();
        let copy = to.join(entry.file_name());
        if file.is_symlink() {
            symlink(fs::read_link(source)?, &copy)?;
            lchown(copy, Some(file.uid()), Some(file.gid()))?;
        } else if file.is_dir() {
            fs::create_dir(&copy).and_then(|()| copy_contents(&source, &copy))?;
            copy_attributes(&file, &copy)?;
        } else if file.is_file() {
            fs::copy(source, &copy).and_then(|_| copy_attributes(&file, &copy))?;
        }
    }
    Ok(())
}

/// Orchestrators tell the two failures apart by these words, and expect them before the start.
fn find_program(command: &Command) -> Result<()> {
    let program = Path::new(command.args.first().context("there is no command")?);
    let search =
        command.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, value)| value.clone());
    let directories = match program.components().count() {
        1 => std::env::split_paths(&search.unwrap_or_default()).collect(),
        _ => vec![PathBuf::new()],
    };
    let at = |directory: &PathBuf| {
        Path::new(&command.workdir).join(directory).join(program).metadata().ok()
    };
    let mut found = directories.iter().filter_map(at).peekable();
    if found.peek().is_none() {
        bail!("{program:?}: executable file not found in $PATH");
    }
    if !found.any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0) {
        bail!("{program:?}: permission denied");
    }
    Ok(())
}

fn bind(source: &Path, target: &Path, flags: MountFlags) -> io::Result<()> {
    mount::mount_bind_recursive(source, target)?;
    Ok(mount::mount_remount(target, flags | MountFlags::BIND, "")?)
}

fn tmpfs_path(number: usize) -> String {
    format!("/memory/{number}")
}

/// One of the VM's paths, as this thread reaches it.
fn vm_path(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}
