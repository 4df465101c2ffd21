//! What is refused before any VM boots.

use casemate_tests::is_emulated;
use serde_json::json;

use crate::bundle::bind;
use crate::node::on_node;

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    on_node(|node| {
        let device = |path, major| json!({ "linux": { "devices": [{ "path": path, "type": "c", "major": major, "minor": 0 }] } });
        let resources = |own| json!({ "linux": { "resources": own } });
        let hook = |stage: &str, path| json!({ "hooks": { stage: [{ "path": path }] } });
        let slow = json!({ "path": "/bin/sleep", "args": ["sleep", "999"], "timeout": 1 });
        let joined = json!({ "type": "pid", "path": "/proc/1/ns/pid" });
        let linked = [bind("../work/hosts", "/etc/hosts", "ro"), bind("../work", "/work", "rw")];
        let policy = |name| json!({ "io.casemate.policy": name });
        let podman = [bind("config.json", "/run/.containerenv", "ro")];
        let notify = json!({ "defaultAction": "SCMP_ACT_NOTIFY" });
        node.allow_web("127.0.0.1:1", "");
        node.output("mkfifo fifo; mkdir work; ln -s /etc/passwd work/hosts");
        for (changes, expected) in [
            (device("/dev/nvidia0", 195), "casemate gpu bind"),
            (device("/dev/vfio/1", 4), "only those of VFIO"),
            (hook("prestart", "/usr/bin/nvidia-container-runtime-hook"), "casemate gpu bind"),
            (hook("startContainer", "/bin/true"), "hooks.startContainer"),
            (hook("prestart", "/bin/false"), "the hook /bin/false failed"),
            (json!({ "hooks": { "prestart": [slow] } }), "more than 1 s"),
            (resources(json!({ "blockIO": { "weight": 10 } })), "linux.resources.blockIO"),
            (resources(json!({ "unified": { "../x": "1" } })), "linux.resources.unified"),
            (json!({ "linux": { "seccomp": notify } }), "SCMP_ACT_NOTIFY"),
            (json!({ "linux": { "sysctl": { "net/../../x": "1" } } }), "linux.sysctl"),
            (json!({ "linux": { "cgroupsPath": "/a/../../b" } }), "linux.cgroupsPath"),
            (json!({ "linux": { "namespaces": [joined] } }), "another pid namespace"),
            (json!({ "process": { "apparmorProfile": "strict" } }), "process.apparmorProfile"),
            (json!({ "process": { "capabilities": { "bounding": ["CAP_FLY"] } } }), "FLY"),
            (json!({ "process": { "args": [] } }), "process.args"),
            (json!({ "process": { "terminal": true } }), "--console-socket"),
            (json!({ "mounts": [bind("/tmp", "/x", "rshared")] }), "rshared"),
            (json!({ "mounts": [bind("/tmp", "/x", "rnovel")] }), "rnovel"),
            (json!({ "mounts": [bind("../fifo", "/x", "rw")] }), "socket or FIFO"),
            (json!({ "mounts": linked }), "a link that the guest could have made"),
            (json!({ "mounts": [bind("/nowhere", "/x", "ro")] }), "cannot find /nowhere"),
            (json!({ "mounts": [{ "destination": "/x", "type": "nfs" }] }), "nfs"),
            (json!({ "ociVersion": "2.0.0" }), "ociVersion"),
            (json!({ "annotations": policy("/etc/casemate/web.toml") }), "no policy named"),
            (json!({ "annotations": policy("web"), "mounts": podman }), "the image's own"),
        ] {
            node.bundle("job", "true", changes);
            let said = node.refusal("job");
            assert!(said.contains(expected), "{expected}: {said}");
        }
        node.sh("casemate-oci --log log --log-format json create -b job ../x").text(1);
        assert_eq!(node.read("log").parse::<serde_json::Value>().unwrap()["level"], "error");
        assert!(!node.user.path("home/runs").exists());
    });
}

#[test]
fn only_the_operator_widens_a_policy_or_picks_the_emulator_and_only_the_orchestrator_fills_a_pod() {
    on_node(|node| {
        node.allow_web("127.0.0.1:1", "policies.wide = 'wide.toml'");
        node.user.file("/etc/casemate/wide.toml", "version = 1\n[[egress]]\nhost = 'other.test'");
        node.bundle("job", "true", json!({ "annotations": { "io.casemate.policy": "wide" } }));
        for said in [node.refusal("job"), node.sh("casemate-oci check").stderr] {
            assert!(said.contains("wide.toml:2: the rule goes past the ceiling"), "{said}");
        }

        let mut member = node.pod("pod", json!({}));
        member["annotations"]["io.casemate.policy"] = "web".into();
        node.bundle("job", "true", member.clone());
        assert!(node.refusal("job").contains("must be that of its pod"));
        member["annotations"].as_object_mut().unwrap().remove("io.casemate.policy");
        node.bundle("job", "true", member.clone());
        node.sh("casemate-oci --policy web run -b job job").said("must be that of its pod");
        node.bundle("job", "true", json!({ "annotations": member["annotations"] }));
        assert!(node.refusal("job").contains("must share its network namespace"));
        node.output("casemate-oci delete --force pod");

        let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/oci/oci.toml");
        let has_kvm = !is_emulated() || casemate_supervisor::Engine::Kvm.check().is_ok();
        let said = node.sh(&format!("casemate-oci --config {examples} check")).stderr;
        assert_eq!(said.contains("engine = \"emulated\""), !has_kvm, "{said}");
        node.output(&format!("CASEMATE_ENGINE=auto casemate-oci --config {examples} check"));
    });
}

#[test]
fn a_pods_policy_changes_within_the_ceiling_and_never_leads_to_the_guests_own_port() {
    on_node(|node| {
        let rule = |more| format!("version = 1\negress = [{{ host = 'a.test', {more} }}]");
        node.user.file("/etc/casemate/top.toml", rule("connect_to = '127.0.0.1:8001'"));
        node.user.file("/etc/casemate/none.toml", "version = 1");
        node.user.file("wide.toml", rule("ports = [22]"));
        node.configure(
            "ports = []\nceiling = 'top.toml'\ndefault = 'none'\npolicies.none = 'none.toml'",
        );
        node.bundle("app", "sleep 9999", node.pod("pod", json!({})));
        node.create("app");
        let set = |file| node.user.casemate(&["policy", "set", "pod", file, "--accept-wider"]);
        set("wide.toml").said("goes past the ceiling").text(2);
        set("/etc/casemate/top.toml").said("where the guest may listen").text(2);
        set("/etc/casemate/none.toml").text(0);
        node.output("casemate-oci delete --force app; casemate-oci delete --force pod");
    });
}

#[test]
fn a_policys_share_takes_no_link_that_another_policys_guest_could_have_made() {
    on_node(|node| {
        node.output("mkdir data secret; ln -s ../secret data/own");
        for (name, directory) in [("all", "data"), ("own", "data/own")] {
            let host = node.user.path(directory);
            let share = format!("host = {host:?}, guest = '/d', access = 'read-write'");
            node.user.file(
                &format!("/etc/casemate/{name}"),
                format!("version = 1\nshares = [{{ {share} }}]"),
            );
        }
        node.configure("ports = []\nceiling = 'all'\ndefault = 'own'\npolicies.own = 'own'");
        node.bundle("job", "true", json!({}));
        assert!(node.refusal("job").contains("a link that the guest could have made"));
    });
}
