//! A template that is being made. It lies in its run's directory until it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use casemate_protocol::snapshot::{self, Files};
use casemate_record::Lineage;
use rustix::fs::{AtFlags, CWD, FsWord, RenameFlags};

use super::manifest::{self, Manifest};
use super::{DIRECTORY, DISK, MANIFEST, MEMORY, ROOT, STATE};
use crate::authority::Delegation;
use crate::{Engine, Home, Sandbox};

/// In the run's directory.
pub(crate) const DRAFT: &str = "template";
/// From linux/magic.h.
const OVERLAYFS_SUPER_MAGIC: FsWord = 0x794c_7630;

#[derive(Clone)]
pub(crate) struct Draft {
    pub(crate) manifest: Manifest,
    directory: PathBuf,
    target: PathBuf,
    image: PathBuf,
}

impl Draft {
    /// Fails if the sandbox can have no template, or the name is taken.
    pub(crate) fn new(home: &Home, sandbox: &Sandbox, name: String) -> Result<Self> {
        let Sandbox { spec, boot, directory: run, .. } = sandbox;
        ensure!(spec.engine == Engine::Kvm, "templates need the kvm engine. Run: casemate doctor");
        ensure!(
            sandbox.gpus.is_empty() && boot.driver.is_none(),
            "a sandbox with a GPU or its driver can have no template, since a GPU's state cannot be saved"
        );
        ensure!(
            !sandbox.shares.has_served(),
            "a sandbox with shares or canary files can have no template. Bring files in with `casemate cp`, and give the shares to the clones"
        );
        ensure!(
            sandbox.contained.is_none(),
            "a sandbox that has been contained can have no template"
        );
        let target = home.template_directory(&name)?;
        ensure!(
            !target.exists(),
            "there is a template named {name}. Run: casemate template rm {name}"
        );
        home.private_directory(DIRECTORY)?;

        let image = spec.image.as_ref().context("it has no image")?;
        let parent = spec.template.as_ref().map(|template| &template.manifest);
        let authority = match parent {
            Some(parent) => parent.authority.clone(),
            None => Delegation::new(home, &sandbox.signer)?,
        };
        let ancestors =
            parent.into_iter().flat_map(|parent| parent.lineage.runs()).cloned().collect();
        let (kernel, initramfs) = boot.origin.digests();
        let manifest = Manifest {
            version: manifest::VERSION,
            lineage: Lineage { name, id: Home::new_id()?, run: run.id.clone(), ancestors },
            created: format!("{:.0}", jiff::Timestamp::now()),
            casemate: env!("CARGO_PKG_VERSION").into(),
            cpu: manifest::cpu(),
            cpus: spec.cpus,
            memory_mib: spec.memory_mib,
            disk_mib: spec.disk_mib,
            image_reference: image.reference.clone(),
            kernel,
            initramfs,
            image: image.disk.digest.clone(),
            image_manifest: image.digest.clone(),
            image_size: image.disk.path.metadata().context("cannot find its image")?.len(),
            config: image.config.clone(),
            authority,
        };
        Ok(Self {
            manifest,
            directory: run.path.join(DRAFT),
            target,
            image: image.disk.path.clone(),
        })
    }

    /// The most that its files can take.
    pub(crate) fn limit_mib(&self) -> u32 {
        let Manifest { memory_mib, disk_mib, image_size, .. } = self.manifest;
        let image = u32::try_from(image_size.div_ceil(1 << 20)).unwrap_or(u32::MAX);
        (memory_mib + disk_mib).saturating_add(image)
    }

    /// Returns when the VMM has let the guest go on.
    pub(crate) fn take(&self, vmm: &UnixStream) -> Result<Files> {
        fs::DirBuilder::new().mode(0o700).create(&self.directory)?;
        let sized = |name, mib: u32| {
            let file = self.create(name)?;
            file.set_len(u64::from(mib) << 20).map(|()| file)
        };
        let files = Files {
            state: sized(STATE, 0)?,
            memory: sized(MEMORY, self.manifest.memory_mib)?,
            disk: sized(DISK, self.manifest.disk_mib)?,
        };
        snapshot::take(vmm, &files).context("cannot save the guest")?;
        Ok(files)
    }

    /// Adds the rest, and waits until it is all on the disk.
    pub(crate) fn complete(&self, Files { state, memory, disk }: Files) -> Result<()> {
        let root = self.directory.join(ROOT);
        // A link can make an overlay renumber the file, and the VMM would seem to hold a new one.
        let may_link = rustix::fs::statfs(&self.image)?.f_type != OVERLAYFS_SUPER_MAGIC;
        let link = || rustix::fs::linkat(CWD, &self.image, CWD, &root, AtFlags::SYMLINK_FOLLOW);
        if !may_link || link().is_err() {
            io::copy(&mut File::open(&self.image)?, &mut self.create(ROOT)?)
                .context("cannot copy the image")?;
        }
        let mut manifest = self.create(MANIFEST)?;
        manifest.write_all(&serde_json::to_vec_pretty(&self.manifest)?)?;
        let all = [state, memory, disk, manifest, File::open(root)?, File::open(&self.directory)?];
        Ok(all.iter().try_for_each(File::sync_all)?)
    }

    pub(crate) fn publish(&self) -> Result<()> {
        rustix::fs::renameat_with(CWD, &self.directory, CWD, &self.target, RenameFlags::NOREPLACE)
            .with_context(|| format!("cannot make {}", self.target.display()))
    }

    /// What this leaves goes when the sandbox ends.
    pub(crate) fn discard(&self) {
        let _ = fs::remove_dir_all(&self.directory);
    }

    fn create(&self, name: &str) -> io::Result<File> {
        File::options().write(true).create_new(true).mode(0o400).open(self.directory.join(name))
    }
}
