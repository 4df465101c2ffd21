//! The settings of a bundle that a VM cannot honour.

use anyhow::{Result, bail};
use serde_json::Value;

const HOOK: &str = "it would be a program of the host that runs inside the container";
const NO_SUCH: &str = "the guest has no such control";
const REFUSED: [(&str, &str); 25] = [
    ("hooks.createContainer", HOOK),
    ("hooks.startContainer", HOOK),
    ("vm", "the operator's settings decide what the VM is"),
    ("windows", "only Linux is run"),
    ("solaris", "only Linux is run"),
    ("zos", "only Linux is run"),
    ("process.scheduler", NO_SUCH),
    ("process.ioPriority", NO_SUCH),
    ("process.execCPUAffinity", NO_SUCH),
    ("linux.netDevices", "the guest has no network card"),
    ("linux.intelRdt", NO_SUCH),
    ("linux.memoryPolicy", NO_SUCH),
    ("linux.personality", NO_SUCH),
    ("linux.timeOffsets", NO_SUCH),
    ("linux.seccomp.listenerPath", "no socket of the host is reached from the guest"),
    ("linux.resources.blockIO", "the guest's files are on no block device"),
    ("linux.resources.network", "the guest has no network card"),
    ("linux.resources.rdma", NO_SUCH),
    ("linux.resources.memory.kernel", NO_SUCH),
    ("linux.resources.memory.kernelTCP", NO_SUCH),
    ("linux.resources.memory.disableOOMKiller", NO_SUCH),
    ("linux.resources.cpu.realtimeRuntime", NO_SUCH),
    ("linux.resources.cpu.realtimePeriod", NO_SUCH),
    (CPUSET[0], "they are the host's, and the guest has its own. Limit its CPU time instead"),
    (CPUSET[1], "they are the host's, and the guest has its own"),
];
/// A kubelet with a CPU manager gives these to every container, asked or not.
const CPUSET: [&str; 2] = ["linux.resources.cpu.cpus", "linux.resources.cpu.mems"];
/// Orchestrators set these by themselves, to keep a container from the host's kernel, which the guest
/// does not share.
const IGNORED: [&str; 4] = [
    "process.apparmorProfile",
    "process.selinuxLabel",
    "linux.mountLabel",
    "linux.resources.devices",
];
/// How the names of their own AppArmor profiles start. Any other was chosen for a reason.
const STOCK_PROFILES: [&str; 6] = [
    "unconfined",
    "docker-default",
    "containers-default",
    "cri-containerd",
    "crio-default",
    "nerdctl-default",
];

/// Refuses those that are set. Gives the names of the settings that are set, and can be left out.
pub fn check(config: &Value, is_in_pod: bool) -> Result<Vec<String>> {
    let find = |name: &str| name.split('.').fold(config, |value, part| &value[part]);
    let excused = || IGNORED.iter().chain(CPUSET.iter().filter(|_| is_in_pod));
    for (name, why) in REFUSED {
        if is_set(find(name)) && !excused().any(|own| *own == name) {
            bail!("{name} cannot be honoured: {why}");
        }
    }
    let pages = find("linux.resources.hugepageLimits").as_array().into_iter().flatten();
    if pages.into_iter().any(|own| is_set(&own["limit"])) {
        bail!("linux.resources.hugepageLimits cannot be honoured: the guest has no huge pages");
    }
    let profile = find(IGNORED[0]).as_str().unwrap_or_default();
    if !profile.is_empty() && !STOCK_PROFILES.iter().any(|start| profile.starts_with(start)) {
        bail!(
            "{} {profile:?} cannot be honoured: the guest has none of the host's profiles",
            IGNORED[0]
        );
    }
    if find("hooks").to_string().contains("/nvidia-container-") {
        bail!("NVIDIA's container hook cannot be honoured: {}", super::devices::USE_VFIO);
    }
    Ok(excused().filter(|name| is_set(find(name))).map(|name| (*name).into()).collect())
}

/// Orchestrators write zero, -1 or nothing for what they leave alone.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_u64().is_some_and(|number| number > 0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}
