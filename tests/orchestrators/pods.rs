//! Pods, through runc's command line.

use casemate_tests::{Server, eventually};
use serde_json::json;

use crate::bundle::bind;
use crate::node::on_node;

#[test]
fn casemates_own_commands_work_on_each_container_of_a_pod() {
    on_node(|node| {
        let member = node.pod("pod", json!({}));
        for id in ["one", "two"] {
            node.start(id, &format!("echo {id} >/name; exec sleep 9999"), member.clone());
        }
        eventually(|| node.sh("casemate exec two grep two /name").code == Some(0));
        node.sh("casemate exec pod true").assert_failed("name one: one, two");
        let script = "mkdir extra; echo in >extra/in; casemate cp extra/in one:/copied
            casemate share two extra:/extra; casemate exec two sh -c 'cat /extra/in /name >/extra/out'
            casemate cp one:/copied back; cat back extra/out
            casemate exec one ls /extra 2>/dev/null || casemate exec two ls /copied 2>/dev/null || echo apart";
        node.expect(script, "in\nin\ntwo\napart");
        node.output("echo 'version = 1' >next.toml; casemate policy set pod next.toml; casemate-oci delete -f two");
        eventually(|| node.recorded("pod", "file.changed", "path").contains(&"/extra/out".into()));
        node.expect("casemate exec pod cat /name", "one");
        node.output("casemate-oci delete -f one; casemate-oci delete -f pod");
        assert_eq!(node.recorded("pod", "policy.set", "wider"), ["false"]);
    });
}

#[test]
fn a_pod_is_one_vm_in_the_pods_network_and_cgroup() {
    on_node(|node| {
        let server = Server::http("from the host\n");
        node.allow_web(&format!("127.0.0.1:{}", server.port), "ports = [8001, 8002]");
        let size = |name: &str| format!("io.kubernetes.cri.sandbox-{name}");
        let annotations = json!({ "io.casemate.policy": "web", size("memory"): "134217728", size("cpu-quota"): "150000" });
        let changes =
            json!({ "annotations": annotations, "linux": { "cgroupsPath": "/pod/pause" } });
        let mut member = node.pod("pod", changes);
        member["mounts"] = json!([bind("../volume", "/volume", "rw")]);
        let serve = "echo served >/volume/index.html; cd /volume; httpd -p 127.0.0.1:8002; httpd -p 8003; exec httpd -f -p 8001";
        node.bundle("web", serve, member.clone());
        node.output("mkdir volume");
        node.create("web");
        let namespace = |name: &str| node.output(&format!("readlink /proc/{name}"));
        assert_eq!(namespace("$(cat web.pid)/ns/net"), namespace("$(cat pod.pid)/ns/net"));
        for kind in ["net", "pid"] {
            let [ours, theirs] = ["self", "$(cat web.pid)"].map(|who| format!("{who}/ns/{kind}"));
            assert_ne!(namespace(&ours), namespace(&theirs));
        }
        let roots = "/proc/$(cat web.pid)/root/ /proc/$(cat pod.pid)/root/";
        node.expect(&format!("find {roots} -mindepth 1 -maxdepth 1"), "");
        let curl = "nsenter -n -t $(cat pod.pid) curl -s --noproxy '*'";
        let outside = |port: u16| node.sh(&format!("{curl} http://127.0.0.1:{port}/")).code;
        assert_eq!(outside(8001), Some(7));
        node.output("casemate-oci start web");
        eventually(|| outside(8001) == Some(0));
        assert_eq!([outside(8002), outside(8003)], [Some(0), Some(7)]);
        let addresses = node.recorded("pod", "net.listen", "addresses");
        assert_eq!(addresses.last().unwrap(), "[[::]:8001,127.0.0.1:8002]");

        // The policy allows the host's server, and the pod's network does not lead there.
        let script = "hostname; cat /volume/*; wget -qO- 127.0.0.1:8003; wget -qO- allowed.test";
        node.bundle("client", script, member.clone());
        for _ in 0..2 {
            let run = node.sh("casemate-oci run -b client client");
            assert_eq!(run.text(1), "box\nserved\nserved\n");
        }
        assert_eq!(server.connections(), 0);
        assert_eq!(node.recorded("client", "net.connect", "decision")[0], "allow");
        assert_eq!(node.recorded("pod", "container.create", "shares"), ["[1,0]", "[2,0]", "[3,0]"]);
        assert_eq!(node.recorded("pod", "run.start", "cpus"), ["2"]);
        assert_eq!(node.recorded("pod", "run.start", "memory_mib"), ["260"]);
        let broker = node.user.pid("broker");
        assert!(node.read(&format!("/proc/{broker}/cgroup")).contains(":/pod/"));
        eventually(|| node.recorded("pod", "share.end", "share") == ["2", "3"]);
        member["process"] = json!({ "args": ["missing"] });
        node.bundle("missing", "", member);
        assert!(node.refusal("missing").contains("executable file not found"));

        // The orchestrator still sees a container that is isolated, and can kill it.
        node.user.casemate(&["contain", "web", "isolate"]).text(0);
        assert!(outside(8001) == Some(7) && node.state("web")["status"] == "running");
        node.output("casemate-oci kill web KILL");
        eventually(|| node.state("web")["status"] == "stopped");
        eventually(|| !node.recorded("pod", "run.end", "outcome").is_empty());
        eventually(|| node.refusal("client").contains("gets no other VM"));
        node.output(
            "casemate-oci delete web; casemate-oci kill pod KILL; casemate-oci delete --force pod",
        );
        node.assert_over("client");
    });
}

#[test]
fn on_the_hosts_network_a_guest_gets_no_port_but_those_listed_and_none_that_the_broker_dials() {
    on_node(|node| {
        node.allow_web("127.0.0.1:8003", "default = 'web'\nhost_ports = [8001, 8003]");
        let script = "httpd -p 8002; httpd -p 8003; exec httpd -f -p 8001";
        node.start("web", script, json!({ "linux": { "namespaces": [{ "type": "pid" }] } }));
        let is_open = |port: u16| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
        eventually(|| is_open(8001));
        assert!(!is_open(8002) && !is_open(8003));
        node.output("kill -9 $(cat web.pid)");
        eventually(|| !is_open(8001));
        node.output("casemate-oci delete web");
        node.assert_over("web");
    });
}

#[test]
fn a_guest_lays_no_trap_for_the_next_container_and_gets_no_second_vm_by_crashing() {
    on_node(|node| {
        let secret =
            format!("{{ from = {{ file = {:?} }}, guest_env = 'K' }}", node.user.path("work/key"));
        node.user
            .file("/etc/casemate/other.toml", format!("version = 1\ncredentials.k = {secret}"));
        node.configure("policies.other = 'other.toml'");
        node.user.file("work/key", "another policy's secret");
        let mut member = node.pod("pod", json!({}));
        member["mounts"] = json!([bind("..", "/work", "rw"), bind("/run", "/host", "ro")]);
        let script = "ln -s /etc /work/sub; exec 2>&1; echo >>/work/first/config.json; cat /work/key; ls /host/casemate-oci; true";
        node.bundle("work/first", script, member.clone());
        let said = node.output("casemate-oci run -b work/first first");
        assert_eq!(said.lines().count(), 3, "{said}");
        assert!(!said.contains("secret") && !said.contains("pod"), "{said}");
        assert!(node.read("work/first/config.json").ends_with('}'));
        for (name, source, place) in
            [("copier", "../work/sub/passwd", "/etc/hosts"), ("second", "../work/sub", "/sub")]
        {
            member["mounts"] = json!([bind(source, place, "ro")]);
            node.bundle(name, "true", member.clone());
            assert!(node.refusal(name).contains("a link that the guest could have made"));
        }

        node.output(&format!("kill -9 {}", node.recorded("pod", "jail.start", "pid")[0]));
        eventually(|| node.refusal("second").contains("and so has the pod"));
        eventually(|| node.state("pod")["status"] == "stopped");
        node.output("casemate-oci delete pod");
    });
}
