//! `template.json`.

use std::arch::x86_64::__cpuid;

use casemate_images::ImageConfig;
use casemate_record::Lineage;
use serde::{Deserialize, Serialize};

use crate::authority::Delegation;
use crate::error::{Context, Error, Result};

/// It covers the other files too: the VMM's state, and the protocol of the init in the memory.
pub(super) const VERSION: u32 = 1;
const _: () = assert!(
    casemate_protocol::VERSION == 1 && casemate_protocol::snapshot::VERSION == 1,
    "stored templates hold version 1 of both, and need a way to go on working"
);

/// What a template is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub(super) version: u32,
    /// Its name, its id and its source.
    #[serde(flatten)]
    pub lineage: Lineage,
    /// When it was made, in RFC 3339.
    pub created: String,
    /// The version of Casemate that made it.
    pub casemate: String,
    /// The model of the host's CPU.
    pub cpu: String,
    /// The number of vCPUs.
    pub cpus: u8,
    /// Memory in MiB.
    pub memory_mib: u32,
    /// The size of the scratch disk in MiB.
    pub disk_mib: u32,
    /// The name of its image, unless that is the built-in one.
    pub image_reference: Option<String>,
    /// The digest of its kernel.
    pub kernel: String,
    /// That of its initramfs.
    pub initramfs: String,
    pub(super) image: String,
    pub(super) image_manifest: Option<String>,
    pub(super) image_size: u64,
    pub(super) config: ImageConfig,
    pub(super) authority: Delegation,
}

impl Manifest {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        const DAMAGED: &str = "its template.json is damaged";
        let Head { version } = serde_json::from_slice(bytes).context(DAMAGED)?;
        if version != VERSION {
            return Err(Error::Invalid(format!(
                "it has format version {version}, and this Casemate reads version {VERSION}: use the Casemate that made it, or make it again"
            )));
        }
        serde_json::from_slice(bytes).context(DAMAGED)
    }

    /// The VMM goes on to compare the features that KVM gives.
    pub(super) fn check_cpu(&self) -> Result<()> {
        let theirs = &self.cpu;
        let ours = cpu();
        if *theirs != ours {
            return Err(Error::Invalid(format!(
                "it was made on the CPU {theirs:?}, and this is {ours:?}: make it again here"
            )));
        }
        Ok(())
    }
}

/// The vendor, and the signature that holds the family, model and stepping.
pub(super) fn cpu() -> String {
    let first = __cpuid(0);
    let vendor = [first.ebx, first.edx, first.ecx].map(u32::to_le_bytes);
    format!("{} {:#x}", String::from_utf8_lossy(vendor.as_flattened()), __cpuid(1).eax)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use serde_json::Value;

    use super::*;
    use crate::Home;

    const FIXTURE: &str = include_str!("../../fixtures/template-v1.json");

    #[test]
    fn version_1_is_read_whole() {
        let manifest = Manifest::parse(FIXTURE.as_bytes()).unwrap();
        assert_eq!(serde_json::to_value(manifest).unwrap(), FIXTURE.parse::<Value>().unwrap());
    }

    #[test]
    fn a_directory_of_version_1_opens_only_with_files_of_its_sizes() {
        let state = tempfile::tempdir().unwrap();
        let directory = state.path().join("templates/t");
        fs::create_dir_all(&directory).unwrap();
        let manifest = FIXTURE.replace("AuthenticAMD 0x60fb1", &cpu());
        fs::write(directory.join("template.json"), manifest).unwrap();
        let make = |name: &str, size: u64| {
            File::create(directory.join(name)).unwrap().set_len(size).unwrap()
        };
        for (name, size) in
            [("state", 0), ("memory", 128 << 20), ("disk", 8 << 30), ("root", 1_425_408)]
        {
            make(name, size);
        }
        let home = Home::new(state.path().into(), "".into(), |_| ());
        assert_eq!(
            home.template("t").unwrap().image().reference.unwrap(),
            "docker.io/library/w:latest"
        );
        make("memory", 1);
        let error = home.template("t").err().unwrap();
        assert!(format!("{error:#}").contains("its memory file has the wrong size"));
    }

    #[test]
    fn another_version_or_cpu_is_refused_by_name() {
        let error = Manifest::parse(br#"{"version": 2}"#).err().unwrap();
        assert!(error.to_string().contains("format version 2"));
        let mut manifest = Manifest::parse(FIXTURE.as_bytes()).unwrap();
        manifest.cpu = cpu();
        manifest.check_cpu().unwrap();
        manifest.cpu = "Other 0x1".into();
        assert!(manifest.check_cpu().unwrap_err().to_string().contains("Other 0x1"));
    }
}
