//! Any runtime with runc's command line.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use rustix::process::{getegid, geteuid};
use serde_json::{Value, json};

use super::{Job, Runtime};
use crate::instance::{self, Instance, Launch, Stop};
use crate::workspace::{SHARE, Workspace};

pub(super) struct Oci {
    pub(super) program: PathBuf,
    pub(super) is_gvisor: bool,
}

impl Runtime for Oci {
    fn launch(&self, workspace: &Workspace, job: &Job) -> Result<Launch> {
        let directory = workspace.new_directory()?;
        let name = instance::name(&directory);
        let config = config(workspace, job, &directory)?;
        fs::write(directory.path().join("config.json"), config.to_string())?;
        let mut run = self.command(workspace, job);
        let mut delete = self.command(workspace, job);
        run.args(["run", "--bundle"]).arg(directory.path()).arg(&name);
        delete.args(["delete", "--force", &name]);
        Ok(Launch { stop: Stop::Command(delete.into()), ..Launch::new(run, directory) })
    }

    fn exec(&self, workspace: &Workspace, beside: &Instance) -> Result<Launch> {
        let job = Job::of(["exit"]);
        let mut command = self.command(workspace, &job);
        command.args(["exec", &beside.name()]).args(job.command());
        Ok(Launch::new(command, workspace.new_directory()?))
    }
}

impl Oci {
    fn command(&self, workspace: &Workspace, job: &Job) -> Command {
        let mut command = Command::new(&self.program);
        let state = workspace.path().join("oci").join(self.program.file_name().unwrap_or_default());
        command.arg("--root").arg(state);
        if self.is_gvisor {
            command.arg(if job.server.is_some() { "--network=host" } else { "--network=none" });
            command.args((!geteuid().is_root()).then_some("--rootless"));
        }
        command
    }
}

/// Namespaces and nothing else: a seccomp filter or a limit could only slow a peer.
fn config(workspace: &Workspace, job: &Job, directory: &tempfile::TempDir) -> Result<Value> {
    let bind = |source: PathBuf, to: &str| {
        let options = ["rbind", "rw"];
        json!({ "destination": to, "type": "bind", "source": source, "options": options })
    };
    let mut mounts = vec![
        json!({ "destination": "/proc", "type": "proc", "source": "proc" }),
        json!({ "destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"] }),
    ];
    if job.share {
        mounts.push(bind(workspace.root.join(SHARE), &format!("/{SHARE}")));
    }
    if job.script.is_some() {
        fs::create_dir(directory.path().join("work"))?;
        mounts.push(bind(directory.path().join("work"), "/var/tmp"));
    }
    let mut namespaces = vec!["pid", "ipc", "uts", "mount"];
    namespaces.extend(job.server.is_none().then_some("network"));
    let mut linux = json!({});
    if !geteuid().is_root() {
        namespaces.push("user");
        let map = |id: u32| json!([{ "containerID": 0, "hostID": id, "size": 1 }]);
        linux["uidMappings"] = map(geteuid().as_raw());
        linux["gidMappings"] = map(getegid().as_raw());
    }
    linux["namespaces"] = namespaces.iter().map(|kind| json!({ "type": kind })).collect();
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": { "path": job.root(workspace)?, "readonly": job.script.is_some() },
        "process": {
            "args": job.command(),
            "cwd": "/",
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "user": { "uid": 0, "gid": 0 },
        },
        "mounts": mounts,
        "linux": linux,
    }))
}
