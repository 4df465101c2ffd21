//! Debian's packages, non-free ones too, by way of package lists of our own. The host's stay as they are.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host::host_command;
use crate::packages::{dependencies, download, has_apt, output};

pub(super) struct Apt {
    directory: PathBuf,
}

impl Apt {
    /// Gets the lists of the host's own Debian sources, with every component.
    pub(super) fn new(directory: PathBuf) -> Result<Self> {
        let mut sources = BTreeSet::new();
        if has_apt() {
            let line = "deb $(REPO_URI) $(RELEASE) main contrib non-free non-free-firmware";
            let targets =
                ["indextargets", "--format", line, "Origin: Debian", "Identifier: Packages"];
            let lines = output(host_command("apt-get").args(targets))?;
            sources.extend(lines.lines().map(|line| format!("{line}\n")));
        }
        ensure!(
            !sources.is_empty(),
            "apt knows no Debian archive here. Run `sudo apt-get update`, or pass --from DIR"
        );
        fs::create_dir_all(directory.join("lists/partial"))?;
        fs::write(directory.join("sources.list"), String::from_iter(sources))?;
        // The host's hooks would act on the host's own lists and archives.
        let hooks = ["Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"];
        let settings = hooks.map(|hook| format!("#clear APT::Update::{hook};\n"));
        fs::write(directory.join("apt.conf"), settings.concat())?;
        let apt = Self { directory };
        output(apt.command("apt-get").args(["update", "--quiet"]))?;
        Ok(apt)
    }

    /// Every version of a package, the newest first.
    pub(super) fn versions(&self, package: &str) -> Result<Vec<String>> {
        let table = output(self.command("apt-cache").args(["madison", package]))?;
        Ok(table.lines().filter_map(|row| Some(row.split('|').nth(1)?.trim().into())).collect())
    }

    pub(super) fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        dependencies(self.command("apt-cache"), package)
    }

    /// Unpacks `NAME` or `NAME=VERSION` into a directory. apt checks it against Debian's signatures.
    pub(super) fn unpack(&self, package: &str, into: &Path) -> Result<()> {
        let directory = tempfile::tempdir_in(&self.directory)?;
        let archive = download(self.command("apt-get"), package, directory.path())
            .with_context(|| format!("cannot download {package}"))?;
        output(host_command("dpkg-deb").arg("--extract").arg(archive).arg(into)).map(drop)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = host_command(program);
        command.arg("--config-file").arg(self.directory.join("apt.conf"));
        for (setting, path) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::Cache", ""),
        ] {
            command.arg("-o").arg(format!("{setting}={}", self.directory.join(path).display()));
        }
        command
    }
}
