//! A plain process of the host.

use std::process::Command;

use anyhow::Result;

use super::{Job, Runtime};
use crate::instance::{Instance, Launch};
use crate::stage::{Stage, WORKLOAD};

pub(super) struct Native;

impl Runtime for Native {
    fn launch(&self, stage: &Stage, job: &Job) -> Result<Launch> {
        let mut command = Command::new(stage.root.join(WORKLOAD));
        command.args(&job.steps).current_dir(&stage.root);
        Ok(Launch::new(command, stage.new_directory()?))
    }

    fn exec(&self, stage: &Stage, _: &Instance) -> Result<Launch> {
        self.launch(stage, &Job::of(["exit"]))
    }
}
