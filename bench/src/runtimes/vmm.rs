//! Casemate's VMM by itself, outside any jail, as Firecracker is run.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::process::Command;

use anyhow::{Context, Result};
use casemate_protocol::handoff;
use casemate_protocol::machine::{self, Disk, Machine, Vsock};

use super::{Job, Runtime};
use crate::instance::{Door, Launch};
use crate::pattern::PORT;
use crate::stage::Stage;

pub(super) struct Vmm;

impl Runtime for Vmm {
    fn launch(&self, stage: &Stage, job: &Job) -> Result<Launch> {
        let mut launch = Launch::new(Command::new(&stage.vmm), stage.new_folder()?);
        let (listener, dialer) = (handoff::channel()?, handoff::channel()?);
        let kvm = File::options().read(true).write(true).open("/dev/kvm");
        let machine = Machine {
            kvm: pass(&mut launch, kvm.context("cannot open /dev/kvm")?),
            kernel: pass(&mut launch, File::open(&stage.kernel)?),
            initramfs: pass(&mut launch, File::open(&stage.initramfs)?),
            cmdline: job.cmdline(&stage.cmdline()),
            cpus: stage.plan.settings.cpus,
            memory_mib: stage.plan.settings.memory_mib,
            disks: vec![Disk {
                file: pass(&mut launch, File::open(&stage.disk)?),
                serial: "disk".into(),
            }],
            vsock: Some(Vsock {
                listeners: vec![(PORT, pass(&mut launch, listener.1))],
                dialer: pass(&mut launch, dialer.1),
            }),
            entropy: true,
            balloon: false,
            passthrough: None,
        };
        launch.command.arg(serde_json::to_string(&machine::Job::Kvm(machine))?);
        launch.door = Some(Door::Handoff(listener.0));
        launch.channels.push(dialer.0.into());
        Ok(launch)
    }
}

fn pass(launch: &mut Launch, file: impl Into<OwnedFd>) -> RawFd {
    let file = file.into();
    let number = file.as_raw_fd();
    launch.inherited.push(file);
    number
}
