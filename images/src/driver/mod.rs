//! Driver layers: a disk with a device's modules, firmware, libraries and programs, for one kernel.
//!
//! The disk has `modules`, named so that they sort in the order in which they load, and then
//! `firmware`, `lib`, `bin` and `nodes` as docs/guides/gpus.md describes them.

mod apt;
mod nvidia;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cache::{self, Artifact, Cache};
use crate::kernel::Kernel;
use crate::root::Root;

/// What a directory may give as it is.
const PARTS: [&str; 4] = ["firmware", "lib", "bin", "nodes"];
const DISK: &str = "layer.erofs";

impl Cache {
    /// The layer of this name for a kernel.
    pub fn driver(&self, name: &str, kernel: &Kernel) -> Result<Artifact> {
        let disk = self.path("drivers", &entry_name(name, kernel)?).join(DISK);
        if !disk.exists() {
            let fix = format!("Run: casemate gpu driver build {name}");
            ensure!(
                self.stale_drivers(kernel).contains(name),
                "there is no {name} driver for this guest kernel. {fix}"
            );
            bail!("the {name} driver was built for another guest kernel. {fix}");
        }
        tracing::debug!(name, ?disk, "chose a driver layer");
        Artifact::open(disk)
    }

    /// Has a new cache use the layers of another.
    pub fn link_drivers(&self, other: &Self) -> Result<()> {
        let directory = |cache: &Self| cache.path("drivers", "").components().collect::<PathBuf>();
        fs::create_dir_all(directory(self).parent().context("it has no directory")?)?;
        Ok(symlink(std::path::absolute(directory(other))?, directory(self))?)
    }

    /// The names of the layers that were built for other kernels and not for this one.
    pub fn stale_drivers(&self, kernel: &Kernel) -> BTreeSet<String> {
        let entries = fs::read_dir(self.path("drivers", "")).into_iter().flatten().flatten();
        let names = entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.rsplit_once('-')?.0.to_owned()));
        let is_lacking = |name: &String| {
            entry_name(name, kernel).is_ok_and(|entry| !self.path("drivers", &entry).exists())
        };
        names.filter(is_lacking).collect()
    }

    /// Builds it, in place of an earlier one. Without a directory to take it `from`, it must be NVIDIA's.
    pub fn build_driver(
        &self,
        name: &str,
        kernel: &Kernel,
        from: Option<&Path>,
    ) -> Result<Artifact> {
        let entry = entry_name(name, kernel)?;
        let work = self.scratch("drivers")?;
        let given = work.path().join("given");
        let layer = work.path().join("layer");
        let given = match from {
            Some(directory) if !nvidia::is_installer(directory) => directory.into(),
            _ => {
                ensure!(
                    from.is_some() || name == "nvidia",
                    "only nvidia comes from packages: pass --from DIR"
                );
                nvidia::build(self, kernel, from, work.path(), &given).map(|()| given)?
            }
        };
        fs::create_dir_all(layer.join("modules"))?;
        for (index, (name, bytes)) in
            kernel.modules_with(&given.join("modules"))?.iter().enumerate()
        {
            fs::write(layer.join(format!("modules/{index:03}-{name}.ko")), bytes)?;
        }
        for part in PARTS.iter().filter(|part| given.join(part).exists()) {
            copy(&given.join(part).canonicalize()?, &layer.join(part))?;
        }
        make_world_readable(&layer)?;
        let mut root = Root::new(work.path())?;
        root.copy(&layer, &|_| ())?;
        let digest = root.write(&work.path().join(DISK), &|_| ())?;

        let _ = fs::remove_dir_all(self.path("drivers", &entry));
        let directory = self.entry("drivers", &entry, |directory| {
            fs::rename(work.path().join(DISK), directory.join(DISK))?;
            cache::write_file(
                &directory.join(DISK).with_extension("sha256"),
                digest.hex().as_bytes(),
                0o644,
            )
        })?;
        Artifact::open(directory.join(DISK))
    }
}

fn entry_name(name: &str, kernel: &Kernel) -> Result<String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(
        is_plain && (1..64).contains(&name.len()) && name != "none",
        "{name:?} cannot name a driver: use letters, digits, - and _"
    );
    Ok(format!("{name}-{}", cache::key(&kernel.image.digest)))
}

/// A link to a neighbour stays one. Any other is followed, as it would lead nowhere in the guest.
fn copy(from: &Path, to: &Path) -> Result<()> {
    if let Some(target) =
        fs::read_link(from).ok().filter(|target| target.file_name() == Some(target.as_os_str()))
    {
        return Ok(symlink(target, to)?);
    }
    let file = fs::metadata(from).with_context(|| format!("cannot read {}", from.display()))?;
    if !file.is_dir() {
        ensure!(file.is_file(), "{} is not a file", from.display());
        return fs::copy(from, to)
            .map(drop)
            .with_context(|| format!("cannot copy {}", from.display()));
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}

/// Any user of the guest may use all of it.
fn make_world_readable(path: &Path) -> Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if !kind.is_symlink() {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    if kind.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| make_world_readable(&entry?.path()))?;
    }
    Ok(())
}
