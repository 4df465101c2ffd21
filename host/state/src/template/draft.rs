//! A template that is being made. It lies in its run's directory until it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use casemate_images::Image;
use casemate_protocol::broker::Signer;
use casemate_protocol::snapshot::{self, Files};
use casemate_record::Lineage;
use rustix::fs::{AtFlags, CWD, FsWord, RenameFlags};

use super::manifest::{self, Manifest};
use super::{DIRECTORY, DISK, MANIFEST, MEMORY, ROOT, STATE};
use crate::authority::Delegation;
use crate::error::{Context, Error, Result};
use crate::home::{DRAFT_DIRECTORY, Home, RunDirectory};

/// From linux/magic.h.
const OVERLAYFS_SUPER_MAGIC: FsWord = 0x794c_7630;

/// The sandbox that a template is made of.
pub struct TemplateSource<'a> {
    /// Its run.
    pub run: &'a RunDirectory,
    /// Its root.
    pub image: &'a Image,
    /// What it is a clone of.
    pub parent: Option<&'a Manifest>,
    /// Its CA.
    pub signer: &'a Signer,
    /// The digests of its kernel and initramfs.
    pub digests: (String, String),
    /// Its number of vCPUs.
    pub cpus: u8,
    /// Its memory.
    pub memory_mib: u32,
    /// The size of its scratch disk.
    pub disk_mib: u32,
}

/// A template that is not whole yet.
#[derive(Clone)]
pub struct Draft {
    /// What it will be.
    pub manifest: Manifest,
    directory: PathBuf,
    target: PathBuf,
    image: PathBuf,
}

impl Draft {
    /// Fails if the name is taken.
    pub fn new(home: &Home, source: TemplateSource, name: String) -> Result<Self> {
        let TemplateSource { run, image, parent, signer, digests, cpus, memory_mib, disk_mib } =
            source;
        let target = home.template_directory(&name)?;
        if target.exists() {
            return Err(Error::Conflict(format!(
                "there is a template named {name}. Run: casemate template rm {name}"
            )));
        }
        home.private_directory(DIRECTORY)?;

        let authority = match parent {
            Some(parent) => parent.authority.clone(),
            None => Delegation::new(home, signer)?,
        };
        let ancestors =
            parent.into_iter().flat_map(|parent| parent.lineage.runs()).cloned().collect();
        let (kernel, initramfs) = digests;
        let manifest = Manifest {
            version: manifest::VERSION,
            lineage: Lineage { name, id: Home::new_id()?, run: run.id.clone(), ancestors },
            created: format!("{:.0}", jiff::Timestamp::now()),
            casemate: env!("CARGO_PKG_VERSION").into(),
            cpu: manifest::cpu(),
            cpus,
            memory_mib,
            disk_mib,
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
            directory: run.path.join(DRAFT_DIRECTORY),
            target,
            image: image.disk.path.clone(),
        })
    }

    /// The most that its files can take.
    pub fn limit_mib(&self) -> u32 {
        let Manifest { memory_mib, disk_mib, image_size, .. } = self.manifest;
        let image = u32::try_from(image_size.div_ceil(1 << 20)).unwrap_or(u32::MAX);
        (memory_mib + disk_mib).saturating_add(image)
    }

    /// Returns when the VMM has let the guest go on.
    pub fn take(&self, vmm: &UnixStream) -> Result<Files> {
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
    pub fn complete(&self, Files { state, memory, disk }: Files) -> Result<()> {
        let root = self.directory.join(ROOT);
        // A link can make an overlay renumber the file, and the VMM would seem to hold a new one.
        let may_link = rustix::fs::statfs(&self.image).map_err(io::Error::from)?.f_type
            != OVERLAYFS_SUPER_MAGIC;
        let link = || rustix::fs::linkat(CWD, &self.image, CWD, &root, AtFlags::SYMLINK_FOLLOW);
        if !may_link || link().is_err() {
            io::copy(&mut File::open(&self.image)?, &mut self.create(ROOT)?)
                .context("cannot copy the image")?;
        }
        let mut manifest = self.create(MANIFEST)?;
        manifest.write_all(&serde_json::to_vec_pretty(&self.manifest).map_err(io::Error::from)?)?;
        let all = [state, memory, disk, manifest, File::open(root)?, File::open(&self.directory)?];
        Ok(all.iter().try_for_each(File::sync_all)?)
    }

    /// Gives it its name.
    pub fn publish(&self) -> Result<()> {
        rustix::fs::renameat_with(CWD, &self.directory, CWD, &self.target, RenameFlags::NOREPLACE)
            .context(format!("cannot make {}", self.target.display()))
    }

    /// What this leaves goes when the sandbox ends.
    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.directory);
    }

    fn create(&self, name: &str) -> io::Result<File> {
        File::options().write(true).create_new(true).mode(0o400).open(self.directory.join(name))
    }
}
