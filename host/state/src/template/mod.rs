//! Templates as they are stored: a directory for each, which never changes once it has its name.

mod draft;
mod manifest;

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use casemate_images::{Artifact, Image};
use casemate_protocol::broker::Signer;
use casemate_protocol::snapshot::Files;
use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Error, Result};
use crate::home::{Home, is_name, require_name};
pub use draft::{Draft, TemplateSource};
pub use manifest::Manifest;

const DIRECTORY: &str = "templates";
const MANIFEST: &str = "template.json";
const STATE: &str = "state";
const MEMORY: &str = "memory";
const DISK: &str = "disk";
const ROOT: &str = "root";
/// An image's configuration is the largest part.
const MANIFEST_LIMIT: u64 = 16 << 20;

/// A template that can run here. It stays usable even if it is removed.
pub struct Template {
    /// What it is.
    pub manifest: Manifest,
    /// What the VMM restores.
    pub files: Files,
    root: File,
}

impl Template {
    /// The CA of one more clone.
    pub fn signer(&self, home: &Home) -> Result<Signer> {
        self.manifest.authority.signer(home)
    }

    /// The image that it was made from. Its disk is there for as long as this template is.
    pub fn image(&self) -> Image {
        let Manifest { image, image_reference, image_manifest, config, .. } = self.manifest.clone();
        let path = format!("/proc/self/fd/{}", self.root.as_raw_fd()).into();
        Image::unstored(Artifact { path, digest: image }, image_reference, image_manifest, config)
    }
}

impl Home {
    /// Opens a template, if it can run on this host.
    pub fn template(&self, name: &str) -> Result<Template> {
        let directory = self.open_template(name)?;
        let open = || {
            let manifest = read_manifest(&directory)?;
            manifest.check_cpu()?;
            let part = |name, size: Option<u64>| {
                let file = open_in(&directory, name)?;
                let found = file.metadata()?.len();
                if size.is_some_and(|size| size != found) {
                    return Err(Error::Invalid(format!("its {name} file has the wrong size")));
                }
                Ok(file)
            };
            let bytes = |mib: u32| Some(u64::from(mib) << 20);
            let files = Files {
                state: part(STATE, None)?,
                memory: part(MEMORY, bytes(manifest.memory_mib))?,
                disk: part(DISK, bytes(manifest.disk_mib))?,
            };
            Ok::<_, Error>(Template {
                root: part(ROOT, Some(manifest.image_size))?,
                manifest,
                files,
            })
        };
        open().context(format!("cannot use the template {name}"))
    }

    /// Each template by name: what it is, or why that cannot be read, and the bytes that it takes.
    pub fn templates(&self) -> Result<Vec<(String, Result<Manifest>, u64)>> {
        let mut names = self.entries(DIRECTORY)?;
        names.retain(|name| is_name(name));
        names.sort();
        let describe = |name: String| {
            let files = fs::read_dir(self.state.join(DIRECTORY).join(&name)).into_iter().flatten();
            let size =
                files.flatten().flat_map(|file| file.metadata()).map(|own| own.blocks() * 512);
            let manifest =
                self.open_template(&name).and_then(|directory| read_manifest(&directory));
            (name, manifest, size.sum())
        };
        Ok(names.into_iter().map(describe).collect())
    }

    /// Its clones go on running.
    pub fn remove_template(&self, name: &str) -> Result<()> {
        self.open_template(name)?;
        // Its name goes first and at once. What an interrupted removal left goes with it.
        let bin = self.private_directory(&format!("{DIRECTORY}/.removed"))?;
        let turn = File::open(&bin)?;
        turn.lock()?;
        let remove = || {
            fs::rename(self.template_directory(name)?, bin.join(Home::new_id()?))?;
            fs::read_dir(&bin)?
                .try_for_each(|entry| Ok::<_, Error>(fs::remove_dir_all(entry?.path())?))
        };
        remove().context(format!("cannot remove the template {name}"))
    }

    fn template_directory(&self, name: &str) -> Result<PathBuf> {
        require_name(name, "template").map(|()| self.state.join(DIRECTORY).join(name))
    }

    fn open_template(&self, name: &str) -> Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        match rustix::fs::open(self.template_directory(name)?, flags, Mode::empty()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotFound(format!(
                "there is no template named {name}. Run: casemate template ls"
            ))),
            found => Ok(found.context(format!("cannot open the template {name}"))?.into()),
        }
    }
}

fn open_in(directory: &File, name: &str) -> Result<File> {
    let file = rustix::fs::openat(directory, name, OFlags::CLOEXEC, Mode::empty());
    Ok(file.context(format!("cannot open its {name} file"))?.into())
}

fn read_manifest(directory: &File) -> Result<Manifest> {
    let mut bytes = Vec::new();
    open_in(directory, MANIFEST)?.take(MANIFEST_LIMIT).read_to_end(&mut bytes)?;
    Manifest::parse(&bytes)
}
