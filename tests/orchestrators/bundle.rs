//! Bundles, as an orchestrator would write them.

use serde_json::{Value, json};

use crate::node::Node;

/// With what `runc spec` has, and `changes` merged in as by RFC 7396.
pub fn config(script: &str, changes: Value) -> Value {
    let few = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL"];
    let mut config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs" },
        "hostname": "box",
        "process": {
            "args": ["sh", "-c", script],
            "env": ["PATH=/bin"],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": few, "effective": few, "permitted": few },
        },
        "mounts": [
            { "destination": "/proc", "type": "proc", "source": "proc" },
            { "destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "ro"] },
            { "destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup", "options": ["ro"] },
        ],
        "linux": { "namespaces": (["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }))) },
    });
    merge(&mut config, changes);
    config
}

/// But for `mounts`, which are added.
fn merge(config: &mut Value, changes: Value) {
    let Value::Object(fields) = changes else { return *config = changes };
    for (name, value) in fields {
        match (name.as_str(), value) {
            ("mounts", Value::Array(more)) => config["mounts"].as_array_mut().unwrap().extend(more),
            (_, value) => merge(&mut config[name], value),
        }
    }
}

pub fn bind(source: &str, destination: &str, access: &str) -> Value {
    json!({ "destination": destination, "type": "bind", "source": source, "options": ["rbind", access] })
}

impl Node {
    /// In the directory `id`.
    pub fn bundle(&self, id: &str, script: &str, changes: Value) {
        if !self.user.path(id).exists() {
            self.root(&format!("{id}/rootfs"));
        }
        self.user.file(&format!("{id}/config.json"), config(script, changes).to_string());
    }

    /// Its output goes to `ID.out`.
    #[track_caller]
    pub fn create(&self, id: &str) {
        self.output(&format!(
            "casemate-oci create -b {id} --pid-file {id}.pid {id} </dev/null >{id}.out 2>&1 || {{ cat {id}.out; false; }}"
        ));
    }

    /// Writes a bundle, and creates and starts its container.
    #[track_caller]
    pub fn start(&self, id: &str, script: &str, changes: Value) {
        self.bundle(id, script, changes);
        self.create(id);
        self.output(&format!("casemate-oci start {id}"));
    }

    /// What `create` says when it fails.
    #[track_caller]
    pub fn refusal(&self, id: &str) -> String {
        self.sh(&format!("casemate-oci create -b {id} {id} </dev/null >{id}.out 2>&1")).text(1);
        self.sh(&format!("casemate-oci state {id}")).said("container does not exist");
        self.read(&format!("{id}.out"))
    }

    pub fn state(&self, id: &str) -> Value {
        self.sh(&format!("casemate-oci state {id}")).json()
    }

    /// Makes a pod, and gives what its members need.
    pub fn pod(&self, id: &str, mut changes: Value) -> Value {
        changes["annotations"]["io.kubernetes.cri.container-type"] = "sandbox".into();
        self.start(id, "pause", changes);
        let path = |kind| format!("/proc/{}/ns/{kind}", self.state(id)["pid"]);
        json!({
            "hostname": null,
            "annotations": { "io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.sandbox-id": id },
            "linux": { "namespaces": [
                { "type": "pid" }, { "type": "network", "path": path("net") }, { "type": "ipc", "path": path("ipc") },
            ] },
        })
    }
}
