//! A container's cgroup.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use casemate_protocol::bundle::Usage;
use casemate_protocol::control::ContainerId;

use crate::cgroup::{MOUNT, ROOT, count};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const FREEZE_LIMIT: Duration = Duration::from_secs(10);

/// Dropping it kills its processes, and waits for their end.
pub struct ContainerCgroup(PathBuf);

impl ContainerCgroup {
    pub fn create(id: ContainerId) -> Result<Self> {
        // If the kernel lacks one, the limit that needs it is refused.
        for parent in [MOUNT, ROOT] {
            for controller in ["+cpu", "+pids"] {
                let _ = fs::write(format!("{parent}/cgroup.subtree_control"), controller);
            }
        }
        let directory = PathBuf::from(format!("{ROOT}/container-{}", id.0));
        fs::create_dir(&directory).context("cannot make a cgroup")?;
        Ok(Self(directory))
    }

    pub fn directory(&self) -> &Path {
        &self.0
    }

    pub fn limit(&self, limits: &[(String, String)]) -> Result<()> {
        limits.iter().try_for_each(|(name, value)| {
            let path = self.0.join(name);
            ensure!(path.exists(), "the guest's kernel has no cgroup setting {name}");
            fs::write(path, value).with_context(|| format!("cannot set {name} to {value}"))
        })
    }

    pub fn freeze(&self, frozen: bool) -> Result<()> {
        fs::write(self.0.join("cgroup.freeze"), u8::from(frozen).to_string())?;
        let start = Instant::now();
        while self.has_event("frozen") != frozen {
            if start.elapsed() > FREEZE_LIMIT {
                fs::write(self.0.join("cgroup.freeze"), "0")?;
                anyhow::bail!("its processes did not freeze");
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        for pid in fs::read_to_string(self.0.join("cgroup.procs"))?.lines().flat_map(str::parse) {
            // SAFETY: it takes no pointer. It fails only if the process has just ended.
            unsafe { libc::kill(pid, signal) };
        }
        Ok(())
    }

    pub fn usage(&self) -> Usage {
        let number = |name| fs::read_to_string(self.0.join(name)).ok()?.trim().parse().ok();
        Usage {
            cpu_microseconds: count(self.0.join("cpu.stat"), "usage_usec"),
            memory_bytes: number("memory.current").unwrap_or(0),
            threads: number("pids.current").unwrap_or(0),
            kills: count(self.0.join("memory.events"), "oom_kill"),
        }
    }

    fn has_event(&self, state: &str) -> bool {
        count(self.0.join("cgroup.events"), state) == 1
    }
}

impl Drop for ContainerCgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        while self.has_event("populated") {
            thread::sleep(POLL_INTERVAL);
        }
        let _ = fs::remove_dir(&self.0);
    }
}
