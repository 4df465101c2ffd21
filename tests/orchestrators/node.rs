//! A host for orchestrators: namespaces and cgroups of its own, no route out, and Casemate installed.

use std::os::unix::fs::{PermissionsExt, symlink};

use std::process::{Command, Stdio};
use std::{env, fs, thread};

use casemate_tests::{Finished, Running, User, cache, eventually, setting};
use serde_json::Value;

pub const IMAGE: &str = "localhost/box:1";
const INSIDE: &str = "CASEMATE_TEST_NODE";

pub struct Node {
    pub user: User,
}

pub fn is_on_node() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Runs the calling test again on a new node. All that it started ends with it.
pub fn on_node(test: impl FnOnce(&Node)) {
    if is_on_node() {
        let node = Node { user: User::new() };
        fs::set_permissions(node.user.path(""), fs::Permissions::from_mode(0o755)).unwrap();
        node.configure("");
        return test(&node);
    }
    let name = thread::current().name().unwrap().to_owned();
    let scratch = tempfile::tempdir().unwrap();
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"read -r _ && exec unshare --mount --net --uts --ipc --cgroup "$@""#]);
    command.args(["sh", "sh", "-c", include_str!("node.sh"), "node"]);
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", &name]).env(INSIDE, "1").env("TMPDIR", scratch.path());
    let mut running =
        Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let pid = running.child.id();
    let mut groups = Vec::new();
    casemate_jailer::join_cgroup(format!("node-{pid}").as_ref(), pid, &mut groups).unwrap();
    running.send_line();
    let finished = running.finish();
    for group in groups {
        let remove =
            || Command::new("find").arg(&group).args(["-depth", "-type", "d", "-delete"]).output();
        eventually(|| remove().is_ok() && !group.exists());
    }
    let report = format!("{}{}", String::from_utf8_lossy(&finished.stdout), finished.stderr);
    let report = report.replace("test result", "result");
    assert!(finished.code == Some(0) && report.contains("1 passed"), "{report}");
}

impl Drop for Node {
    /// Shows what the daemons and the containers said, after a failure.
    fn drop(&mut self) {
        if thread::panicking() {
            let said = self.sh("tail -n 25 *.log *.out /var/log/pods/*/*/*.log").stdout;
            println!("{}", String::from_utf8_lossy(&said));
        }
    }
}

impl Node {
    /// Writes the operator's settings, with `more` at their end.
    pub fn configure(&self, more: &str) {
        let engine = setting("CASEMATE_ENGINE");
        let home = self.user.path("home");
        let cache = setting("CASEMATE_CACHE");
        let usual = format!(
            "engine = {engine:?}\nhome = {home:?}\ncache = {cache:?}\nboot_timeout = '10m'"
        );
        let settings = format!("version = 1\n{usual}\nmemory = '320M'\n{more}");
        self.user.file("/etc/casemate/oci.toml", settings);
    }

    /// Has the policy `web` allow `allowed.test`, at this address.
    pub fn allow_web(&self, address: &str, more: &str) {
        let policy = include_str!("../../examples/demo.toml").replace("127.0.0.1:18080", address);
        self.user.file("/etc/casemate/web.toml", &policy);
        let ports = if more.starts_with("ports") { "" } else { "ports = 'all'" };
        self.configure(&format!(
            "{ports}\n{more}\nceiling = 'web.toml'\npolicies.web = 'web.toml'"
        ));
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.user.path(path)).unwrap_or_default()
    }

    pub fn begin(&self, script: &str) -> Running {
        let mut command = self.user.command_of("sh".as_ref(), &["-ec", script]);
        command.env_remove("CASEMATE_ENGINE").env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin");
        Running::start(&mut command)
    }

    /// In the user's directory.
    pub fn sh(&self, script: &str) -> Finished {
        self.begin(script).finish()
    }

    #[track_caller]
    pub fn output(&self, script: &str) -> String {
        self.sh(script).text(0).trim_end().into()
    }

    /// The script succeeds, and prints this.
    #[track_caller]
    pub fn expect(&self, script: &str, expected: &str) {
        assert_eq!(self.output(script), expected);
    }

    /// A root file system of busybox, with a user `app` and a directory that only that one can read.
    pub fn root(&self, name: &str) {
        let root = self.user.path(name);
        for (path, text) in [
            ("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
            ("home/app/private", "mine\n"),
            ("bin/busybox", ""),
            ("tmp/kept", "from the image\n"),
        ] {
            self.user.file(&format!("{name}/{path}"), text);
        }
        fs::copy(cache().busybox().unwrap(), root.join("bin/busybox")).unwrap();
        let applets =
            self.output(&format!("chmod 755 {name}/bin/busybox; {name}/bin/busybox --list"));
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", root.join("bin").join(applet)).unwrap();
        }
        self.output(&format!(
            "cd {name}; chown -R 1000:1000 home/app; chmod 700 home/app; chmod 1777 tmp"
        ));
    }

    /// The same as [`IMAGE`], in `image.tar`. Its command sleeps, as a pause container's does.
    pub fn image(&self) {
        self.root("image");
        self.output(&format!(
            "umoci init --layout layout; umoci new --image layout:box; tar -cf layer.tar -C image .
             umoci raw add-layer --image layout:box layer.tar
             umoci config --image layout:box --config.env PATH=/bin --config.cmd sleep --config.cmd 9999
             skopeo --insecure-policy copy --quiet oci:layout:box docker-archive:image.tar:{IMAGE}"
        ));
    }

    /// One field of each event of a kind, in the record that this id finds.
    pub fn recorded(&self, id: &str, kind: &str, field: &str) -> Vec<String> {
        let lines = self.user.casemate(&["events", id, "--json"]).text(0);
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let events = events.filter(|own| own["kind"] == kind);
        events.map(|own| own[field].to_string().replace('"', "")).collect()
    }

    /// The record is sealed, its claim is as good as this engine's can be, and no process of ours is left.
    #[track_caller]
    pub fn assert_over(&self, id: &str) {
        self.user.casemate(&["verify", id]).text(0);
        self.user.assert_claim(&[]);
        let is_ours = |process: &fs::DirEntry| {
            let name = fs::read_link(process.path().join("exe")).unwrap_or_default();
            ["casemate-", "qemu-"].iter().any(|own| {
                name.file_name().is_some_and(|name| name.to_string_lossy().contains(own))
            })
        };
        eventually(|| !fs::read_dir("/proc").unwrap().flatten().any(|own| is_ours(&own)));
        self.expect("find /sys/fs/cgroup -name 'casemate-*'", "");
    }
}
