//! Cloud Hypervisor, with no API and no seccomp.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{Job, Runtime, VSOCK, with_door};
use crate::instance::Launch;
use crate::stage::Stage;

pub(super) struct CloudHypervisor(pub(super) PathBuf);

impl Runtime for CloudHypervisor {
    fn launch(&self, stage: &Stage, job: &Job) -> Result<Launch> {
        let settings = &stage.plan.settings;
        let mut command = Command::new(&self.0);
        command.arg("--kernel").arg(&stage.kernel).arg("--initramfs").arg(&stage.initramfs);
        // Its devices are all on PCI.
        command.arg("--cmdline").arg(job.cmdline(&stage.subject.cmdline.replace(" pci=off", "")));
        command.arg("--cpus").arg(format!("boot={}", settings.cpus));
        command.arg("--memory").arg(format!("size={}M,thp=on", settings.memory_mib));
        command
            .arg("--disk")
            .arg(format!("path={},readonly=on,image_type=raw", stage.disk.display()));
        command.arg("--vsock").arg(format!("cid=3,socket={VSOCK}"));
        command.args(["--serial", "tty", "--console", "off", "--seccomp", "false"]);
        with_door(Launch::new(command, stage.new_directory()?))
    }
}
