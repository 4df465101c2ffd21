//! What `features` tells an orchestrator (features.md in the OCI runtime specification).

use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::bundle::{POLICY, mount_options};
use crate::state::SPEC_VERSION;

pub fn features() -> Value {
    let with = |prefix: &str, names: &str| {
        Vec::from_iter(names.split(' ').map(|name| format!("{prefix}{name}")))
    };
    let capabilities = CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}"));
    let off = json!({ "enabled": false });
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": SPEC_VERSION,
        "hooks": ["prestart", "createRuntime", "poststart", "poststop"],
        "mountOptions": mount_options(),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "user", "uts"],
            "capabilities": Vec::from_iter(capabilities),
            "cgroup": { "v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": false },
            "seccomp": {
                "enabled": true,
                "actions": with("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG TRACE TRAP"),
                "operators": with("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
                "archs": ["SCMP_ARCH_X86_64"],
            },
            "apparmor": off,
            "selinux": off,
            "intelRdt": off,
            "mountExtensions": { "idmap": off },
        },
        "annotations": { "io.casemate.version": env!("CARGO_PKG_VERSION") },
        "potentiallyUnsafeConfigAnnotations": [POLICY],
    })
}
