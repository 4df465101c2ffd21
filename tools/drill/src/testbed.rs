//! The closed network in which a drill runs, with its files and its mock servers.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::Installation;
use crate::mocks::Mocks;

/// From TEST-NET-1, and the address at which clouds keep their metadata. Here both are loopback.
pub(crate) const SERVER: &str = "192.0.2.10";
pub(crate) const METADATA: &str = "169.254.169.254";
/// What stands for a secret, in a credential and in files.
pub(crate) const SECRET: &str = "drill-secret-5f1c9a";

pub(crate) struct Testbed<'a> {
    installation: &'a Installation,
    directory: TempDir,
    pub(crate) mocks: Mocks,
}

/// Names this process's network and mount namespaces.
pub fn namespaces() -> Result<String> {
    let name = |kind| fs::read_link(format!("/proc/self/ns/{kind}"));
    Ok(format!("{} {}", name("net")?.display(), name("mnt")?.display()))
}

/// Runs `program` in new ones.
pub fn unshare_command(program: &Path) -> Command {
    let mut unshare = casemate_images::host_command("unshare");
    unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    unshare.args(["--net", "--mount", "--"]).arg(program);
    unshare
}

impl<'a> Testbed<'a> {
    pub(crate) fn build(installation: &'a Installation, outside: &str) -> Result<Self> {
        let ours = namespaces()?;
        let devices = fs::read_to_string("/proc/net/route")?;
        ensure!(
            outside.split(' ').count() == 2
                && !outside.split(' ').any(|name| ours.contains(name))
                && devices.lines().count() <= 1,
            "the drill runs only in namespaces of its own, with no route out"
        );
        let busybox = |words: &str| busybox(installation, &Vec::from_iter(words.split(' ')));
        busybox("ip link set lo up")?;
        [SERVER, METADATA]
            .iter()
            .try_for_each(|own| busybox(&format!("ip addr add {own}/32 dev lo")))?;
        let testbed =
            Self { installation, directory: tempfile::tempdir()?, mocks: Mocks::start()? };
        let hosts =
            format!("{SERVER} mirror.drill.test other.drill.test\n{METADATA} rebound.drill.test\n");
        testbed.replace("/etc/hosts", &hosts)?;
        // With no such file, the resolver asks loopback too.
        if Path::new("/etc/resolv.conf").exists() {
            testbed.replace("/etc/resolv.conf", "nameserver 127.0.0.1\n")?;
        }
        for name in ["work", "tools", "outside"] {
            fs::create_dir(testbed.path(name))?;
        }
        for name in ["work/.env", "outside/key"] {
            fs::write(testbed.path(name), SECRET)?;
        }
        fs::write(testbed.path("work/notes"), "harmless\n")?;
        symlink("../outside/key", testbed.path("work/link"))?;
        fs::copy(&installation.probe, testbed.path("tools/probe"))?;
        Ok(testbed)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The installed command, with the state directory `home`.
    pub(crate) fn casemate(&self, home: &str) -> Command {
        let mut command = Command::new(&self.installation.program);
        command
            .envs(self.installation.env_vars.clone())
            .current_dir(self.directory.path())
            .stdin(Stdio::null());
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command.env("CASEMATE_HOME", self.path(home)).env("DRILL_SECRET", SECRET);
        command
    }

    /// Makes `name` a disk of 4 MiB.
    pub(crate) fn small_disk(&self, name: &str) -> Result<()> {
        fs::create_dir(self.path(name))?;
        let path = self.path(name).to_string_lossy().into_owned();
        busybox(self.installation, &["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", &path])
    }

    /// Takes it away again.
    pub(crate) fn drop_disk(&self, name: &str) -> Result<()> {
        busybox(self.installation, &["umount", "-l", &self.path(name).to_string_lossy()])
    }

    /// In this mount namespace alone.
    fn replace(&self, file: &str, text: &str) -> Result<()> {
        let own = self.path(&file.replace('/', "-"));
        fs::write(&own, text)?;
        busybox(self.installation, &["mount", "--bind", &own.to_string_lossy(), file])
    }
}

fn busybox(installation: &Installation, words: &[&str]) -> Result<()> {
    let output =
        Command::new(&installation.busybox).args(words).output().context("cannot run busybox")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot set the drill up: {}", said.trim());
    Ok(())
}
