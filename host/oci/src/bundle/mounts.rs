//! A bundle's `mounts`: binds become shares, and the rest is the guest's own.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_control::Bind;
use casemate_protocol::bundle::{Mount, Node, Source};
use casemate_protocol::fuse::Owner;
use casemate_state::check_links;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountFlags as Flags, MountPropagationFlags as Propagation};

use super::devices::Devices;

/// The option that sets each flag, and the one that clears it.
const FLAGS: [(&str, &str, Flags); 14] = [
    ("ro", "rw", Flags::RDONLY),
    ("rro", "rrw", Flags::RDONLY),
    ("nosuid", "suid", Flags::NOSUID),
    ("nodev", "dev", Flags::NODEV),
    ("noexec", "exec", Flags::NOEXEC),
    ("rnosuid", "rsuid", Flags::NOSUID),
    ("rnodev", "rdev", Flags::NODEV),
    ("rnoexec", "rexec", Flags::NOEXEC),
    ("sync", "async", Flags::SYNCHRONOUS),
    ("noatime", "atime", Flags::NOATIME),
    ("nodiratime", "diratime", Flags::NODIRATIME),
    ("relatime", "norelatime", Flags::RELATIME),
    ("strictatime", "nostrictatime", Flags::STRICTATIME),
    ("nosymfollow", "symfollow", Flags::NOSYMFOLLOW),
];
/// Those that ask for what is so anyway, or are read elsewhere.
const OTHERS: [&str; 6] = ["bind", "rbind", "defaults", "private", "rprivate", "tmpcopyup"];
const KERNEL_FILE_SYSTEMS: [&str; 5] = ["proc", "sysfs", "tmpfs", "devpts", "mqueue"];
/// A rootless bundle binds these from the host, where it may not mount them.
const BOUND_FROM_HOST: [(&str, &str); 5] = [
    ("/proc", "proc"),
    ("/sys", "sysfs"),
    ("/dev/pts", "devpts"),
    ("/dev/mqueue", "mqueue"),
    ("/sys/fs/cgroup", "cgroup"),
];
const PTS_OPTIONS: &str = "ptmxmode=0666,mode=0620,gid=5";
const HOSTS: &str = "/etc/hosts";
const RESOLVER: &str = "/etc/resolv.conf";
const TMPFS_MAGIC: i64 = 0x0102_1994;
/// The largest file that is passed as text.
const TEXT_LIMIT: u64 = 1 << 20;

#[derive(Default)]
pub struct Mounts {
    all: Vec<Mount>,
    binds: Vec<Bind>,
    /// The source of each bind, whatever it has become.
    sources: Vec<PathBuf>,
    /// The files whose text the guest gets, each with its place in `all`.
    copies: Vec<(usize, PathBuf)>,
    /// The orchestrator's `resolv.conf`, which is for the broker.
    resolver: Option<PathBuf>,
    bundle: PathBuf,
    hostname: String,
    protect_git: bool,
}

/// The options that are understood, besides a file system's own.
pub fn mount_options() -> Vec<&'static str> {
    FLAGS.iter().flat_map(|own| [own.0, own.1]).chain(OTHERS).collect()
}

/// Where these let a guest write.
pub fn writable_binds(binds: &[Bind]) -> Vec<PathBuf> {
    binds.iter().filter(|own| own.is_writable).flat_map(|own| fs::canonicalize(&own.host)).collect()
}

/// That of the root, which matters only to mounts that the guest makes.
pub fn propagation(name: Option<&str>) -> Result<Option<u32>> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
    let (kind, depth) =
        name.strip_prefix('r').map_or((name, Propagation::empty()), |own| (own, Propagation::REC));
    let kind = match kind {
        "private" => Propagation::PRIVATE,
        "shared" => Propagation::SHARED,
        "slave" => Propagation::DOWNSTREAM,
        "unbindable" => Propagation::UNBINDABLE,
        _ => bail!("linux.rootfsPropagation {name:?} is unknown"),
    };
    Ok(Some((kind | depth).bits()))
}

impl Mounts {
    pub fn new(root: Bind, bundle: PathBuf, hostname: String, protect_git: bool) -> Self {
        Self { binds: vec![root], bundle, hostname, protect_git, ..Self::default() }
    }

    pub fn add(&mut self, mount: &oci_spec::runtime::Mount, devices: &mut Devices) -> Result<()> {
        let path = clean(mount.destination());
        self.translate(mount, &path, devices)
            .with_context(|| format!("the mount at {} cannot be honoured", path.display()))
    }

    /// With what a container cannot do without. The host's files can hold no device.
    /// `elsewhere` is where its pod and the operator's policies let a guest write.
    pub fn finish(
        mut self,
        elsewhere: Vec<PathBuf>,
    ) -> Result<(Vec<Mount>, Vec<Bind>, Option<PathBuf>)> {
        // An earlier container of this bundle could write there. The supervisor checks links too, but
        // knows of these directories only once it has served them.
        let mut roots = writable_binds(&self.binds);
        self.sources.iter().try_for_each(|source| check_links(source, &roots).map(drop))?;
        // Nor does it see the files that do not become shares.
        roots.extend(elsewhere);
        let resolver = self.resolver.as_ref().map(|own| check_links(own, &roots)).transpose()?;
        for (index, source) in &self.copies {
            let bytes = read_small(&check_links(source, &roots)?)?;
            let mount = &mut self.all[*index];
            let text = String::from_utf8_lossy(&bytes).into_owned();
            let is_hosts = mount.path == Path::new(HOSTS);
            mount.source = Source::Text(if is_hosts { hosts(&text, &self.hostname) } else { text });
        }
        let needs = [
            ("/dev", kernel("tmpfs", "mode=755")),
            ("/dev/pts", kernel("devpts", PTS_OPTIONS)),
            (RESOLVER, Source::Resolver),
        ];
        for (path, source) in needs {
            if self.all.iter().all(|own| own.path != Path::new(path)) {
                let at = if path == "/dev" { 0 } else { self.all.len() };
                self.all
                    .insert(at, Mount { source, path: path.into(), flags: Flags::NOSUID.bits() });
            }
        }
        Ok((self.all, self.binds, resolver))
    }

    fn translate(
        &mut self,
        mount: &oci_spec::runtime::Mount,
        path: &Path,
        devices: &mut Devices,
    ) -> Result<()> {
        let options = mount.options().as_deref().unwrap_or_default();
        let kind = mount.typ().as_deref().unwrap_or_default();
        let has = |name: &str| options.iter().any(|own| own == name);
        ensure!(path != Path::new("/"), "it would cover the root");
        ensure!(
            path.parent().is_none_or(|own| !own.starts_with("/proc")),
            "/proc is the guest's own"
        );
        ensure!(mount.uid_mappings().iter().flatten().count() == 0, "it has uidMappings");
        let mut flags = Flags::empty();
        let mut rest = Vec::new();
        for option in options.iter().map(String::as_str).filter(|own| !OTHERS.contains(own)) {
            match FLAGS.iter().find(|own| [own.0, own.1].contains(&option)) {
                Some((sets, _, flag)) => flags.set(*flag, *sets == option),
                None if option.trim_start_matches('r').starts_with("idmap") => {
                    bail!("it has the option {option}")
                }
                None if ["shared", "slave"].contains(&option.trim_start_matches('r')) => {
                    bail!(
                        "it has the option {option}, and no mount propagates between host and guest"
                    );
                }
                None if option.starts_with("context=") || option.ends_with("unbindable") => {}
                None => rest.push(option),
            }
        }
        let name = mount.source().clone().unwrap_or_default();
        let source = if kind == "bind" || has("bind") || has("rbind") {
            // A bind has no use for a file system's own options.
            if let Some(option) = rest.iter().find(|own| !own.contains('=')) {
                bail!("it has the option {option}");
            }
            let is_writable = !flags.contains(Flags::RDONLY);
            let Some(source) = self.bind(self.bundle.join(name), path, is_writable, devices)?
            else {
                return Ok(());
            };
            source
        } else if kind.starts_with("cgroup") {
            Source::Cgroup
        } else {
            ensure!(
                KERNEL_FILE_SYSTEMS.contains(&kind),
                "the guest mounts no {kind:?}: mount it on the host, and bind that"
            );
            let name = name.to_string_lossy().into();
            let is_copy = has("tmpcopyup");
            Source::Kernel { kind: kind.into(), name, options: rest.join(","), is_copy }
        };
        self.all.push(Mount { source, path: path.into(), flags: flags.bits() });
        Ok(())
    }

    /// `None` for a device.
    fn bind(
        &mut self,
        host: PathBuf,
        path: &Path,
        is_writable: bool,
        devices: &mut Devices,
    ) -> Result<Option<Source>> {
        if let Some((_, kind)) =
            BOUND_FROM_HOST.iter().find(|own| host == path && path == Path::new(own.0))
        {
            return Ok(Some(match *kind {
                "cgroup" => Source::Cgroup,
                kind => kernel(kind, if kind == "devpts" { PTS_OPTIONS } else { "" }),
            }));
        }
        let file =
            fs::metadata(&host).with_context(|| format!("cannot find {}", host.display()))?;
        self.sources.push(host.clone());
        if file.file_type().is_char_device() || file.file_type().is_block_device() {
            let numbers = (rustix::fs::major(file.rdev()), rustix::fs::minor(file.rdev()));
            let owner = Owner { uid: 0, gid: 0 };
            let node = Node { path: path.into(), mode: file.mode(), numbers, owner };
            return devices.add(node).map(|()| None);
        }
        ensure!(
            file.is_dir() || file.is_file(),
            "a socket or FIFO of the host does not reach a VM"
        );
        let disk = rustix::fs::statfs(&host)?;
        let is_text = file.is_file() && file.len() <= TEXT_LIMIT;
        Ok(Some(match path.to_str().context("its path is not UTF-8")? {
            "/dev" => bail!("the host's devices do not reach a VM"),
            "/dev/shm" if disk.f_type == TMPFS_MAGIC => Source::Memory(
                host.to_string_lossy().into(),
                disk.f_blocks * disk.f_bsize.unsigned_abs(),
            ),
            RESOLVER if is_text => {
                self.resolver = Some(host);
                Source::Resolver
            }
            // It is read by `finish`, once its path has been checked.
            "/etc/hostname" | HOSTS if is_text => {
                self.copies.push((self.all.len(), host));
                Source::Text(String::new())
            }
            guest => {
                // Nothing on the host works in a pod's own scratch volume, and its containers take turns there.
                let protect_git = self.protect_git
                    && !host.to_string_lossy().contains("/kubernetes.io~empty-dir/");
                self.binds.push(Bind { host, guest: guest.into(), is_writable, protect_git });
                Source::Host(self.binds.len() - 1)
            }
        }))
    }
}

fn kernel(kind: &str, options: &str) -> Source {
    Source::Kernel { kind: kind.into(), name: kind.into(), options: options.into(), is_copy: false }
}

/// `path` had no link when it was checked. A running guest may have put anything there since.
pub fn read_small(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let mut bytes = Vec::new();
        File::from(file).take(TEXT_LIMIT + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= TEXT_LIMIT, "it has grown past 1 MiB");
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The container's own name must lead to loopback, since the guest does not have the pod's address.
fn hosts(text: &str, hostname: &str) -> String {
    let line = |line: &str| match line.trim().split_once(char::is_whitespace) {
        Some((address, names))
            if !address.starts_with('#') && names.split_whitespace().any(|own| own == hostname) =>
        {
            format!("127.0.0.1 {names}\n")
        }
        _ => format!("{line}\n"),
    };
    text.lines().map(line).collect()
}

/// Absolute, and with no dots.
fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A bundle's directory, in which `volume/link` leads to `file`.
    fn bundle() -> (tempfile::TempDir, PathBuf) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().canonicalize().unwrap();
        fs::write(path.join("file"), "10.0.0.2 web").unwrap();
        fs::create_dir(path.join("volume")).unwrap();
        symlink("../file", path.join("volume/link")).unwrap();
        (directory, path)
    }

    fn bind_link(bundle: &Path, at: &str, elsewhere: Vec<PathBuf>) -> Result<Vec<Mount>> {
        let root =
            Bind { host: bundle.into(), guest: "/".into(), is_writable: false, protect_git: false };
        let mount =
            serde_json::json!({ "destination": at, "type": "bind", "source": "volume/link" });
        let mut mounts = Mounts::new(root, bundle.into(), "web".into(), true);
        mounts.add(&serde_json::from_value(mount)?, &mut Devices::default())?;
        Ok(mounts.finish(elsewhere)?.0)
    }

    #[test]
    fn a_copied_file_may_take_the_hosts_own_link() {
        let (_directory, bundle) = bundle();
        for (at, expected) in [(HOSTS, "127.0.0.1 web\n"), ("/etc/hostname", "10.0.0.2 web")] {
            let all = bind_link(&bundle, at, Vec::new()).unwrap();
            let own = all.iter().find(|own| own.path == Path::new(at)).unwrap();
            assert!(matches!(&own.source, Source::Text(text) if text == expected), "{at}");
        }
    }

    #[test]
    fn a_copied_file_takes_no_link_that_another_container_could_have_made() {
        let (_directory, bundle) = bundle();
        for at in [HOSTS, "/etc/hostname", RESOLVER] {
            let error = bind_link(&bundle, at, vec![bundle.join("volume")]).err().unwrap();
            assert!(error.to_string().contains("a link that the guest could have made"), "{at}");
        }
    }

    #[test]
    fn a_link_that_appears_after_the_check_is_not_followed() {
        let (_directory, bundle) = bundle();
        assert!(read_small(&bundle.join("volume/link")).is_err());
    }

    #[test]
    fn a_file_that_grows_after_the_check_is_refused_and_not_cut() {
        let (_directory, bundle) = bundle();
        let path = bundle.join("file");
        let file = File::create(bundle.join("file")).unwrap();
        file.set_len(TEXT_LIMIT).unwrap();
        assert_eq!(read_small(&path).unwrap().len() as u64, TEXT_LIMIT);
        file.set_len(TEXT_LIMIT + 1).unwrap();
        assert!(format!("{:#}", read_small(&path).unwrap_err()).contains("past 1 MiB"));
    }
}
