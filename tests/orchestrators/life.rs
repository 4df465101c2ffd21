//! One container, through runc's command line.

use casemate_tests::{eventually, setting};
use serde_json::{Value, json};

use crate::bundle::bind;
use crate::node::on_node;

fn hook(name: &str) -> Value {
    json!([{ "path": "/bin/sh", "args": ["sh", "-c", "echo $WHO $(cat) >>../hooks"], "env": [format!("WHO={name}")] }])
}

#[test]
fn a_container_goes_through_each_state_with_its_hooks() {
    on_node(|node| {
        let hooks = json!({ "createRuntime": hook("create"), "poststart": hook("start"), "poststop": hook("stop") });
        let script = "trap 'echo got $$' USR1; trap 'exit 7' TERM; echo up; while :; do sleep 1 & wait; done";
        let changes = json!({ "hooks": hooks, "linux": { "cgroupsPath": "/jobs/job" } });
        node.bundle("job", script, changes);
        node.create("job");
        let state = node.state("job");
        let pid = node.read("job.pid");
        assert!(state["status"] == "created" && state["pid"] == pid.parse::<u64>().unwrap());
        assert_eq!(node.read("job.out"), "");
        node.sh("casemate-oci create -b job job").said("already exists");
        for pid in node.recorded("job", "jail.start", "pid") {
            assert!(node.read(&format!("/proc/{pid}/cgroup")).contains(":/jobs/"));
        }

        node.output("casemate-oci start job");
        eventually(|| node.read("job.out") == "up\n");
        node.sh("casemate-oci start job").text(1);
        node.sh("casemate-oci delete job").text(1);
        node.expect("casemate-oci ps --format json job", &format!("[{pid}]"));
        node.expect("casemate-oci list -q", "job");
        let exec = "echo in | casemate-oci exec -u 1000:1000 -e A=b --cwd /home/app job sh -c 'cat - private; echo $A; exit 3'";
        assert_eq!(node.sh(exec).text(3), "in\nmine\nb\n");
        node.sh("casemate-oci exec job missing").said("No such file");

        node.output("casemate-oci pause job; casemate-oci kill job USR1");
        assert_eq!(node.state("job")["status"], "paused");
        let stats = node.sh("casemate-oci events --stats job").json();
        assert!(stats["data"]["pids"]["current"].as_u64() > Some(0));
        assert_eq!(node.read("job.out"), "up\n");
        node.output("casemate-oci resume job");
        eventually(|| node.read("job.out") == "up\ngot 1\n");
        node.output(r#"echo '{"pids":{"limit":77}}' | casemate-oci update --resources=- job"#);
        node.expect("casemate-oci exec job cat /sys/fs/cgroup/pids.max", "77");

        // An orchestrator signals and kills the process that it was given.
        node.output("casemate-oci exec -d --pid-file exec.pid job sleep 4321 </dev/null >/dev/null 2>&1; kill -9 $(cat exec.pid)");
        eventually(|| !node.output("casemate-oci exec job ps").contains("4321"));
        node.output(&format!("kill {pid}"));
        eventually(|| node.state("job")["status"] == "stopped");
        node.sh("casemate-oci kill job").said("container not running");
        node.output("casemate-oci delete job; casemate-oci delete --force job");
        assert_eq!(node.recorded("job", "process.exit", "exit_code").last().unwrap(), "7");
        let seen = |line: &str| {
            let (who, state) = line.split_once(' ').unwrap();
            format!("{who} {}", state.parse::<Value>().unwrap()["status"].as_str().unwrap())
        };
        let hooks = Vec::from_iter(node.read("hooks").lines().map(seen));
        assert_eq!(hooks, ["create creating", "start running", "stop stopped"]);
        node.assert_over("job");
        node.expect("find /sys/fs/cgroup -name job", "");
    });
}

#[test]
fn the_process_and_its_mounts_are_as_the_bundle_says() {
    on_node(|node| {
        let script = "id; hostname; umask; ulimit -n; echo $$ $(cat /proc/self/oom_score_adj); pwd
            grep -E '^(CapEff|CapBnd|NoNewPrivs)' /proc/self/status | tr -d '\t'
            cat /sys/fs/cgroup/memory.max /proc/sys/net/core/somaxconn /tmp/kept /proc/version /one
            touch /tmp/new /data/new && echo wrote
            for path in /new /ro/new /proc/sys/kernel/hostname; do (echo >$path) 2>&1 | sed 's/.*: //'; done
            mkdir /data/directory 2>&1 | sed 's/.*: //'
            head -c 150m /dev/zero | tail -c 150m";
        let net = ["CAP_NET_RAW"];
        let sets = json!({ "bounding": ["CAP_NET_RAW", "CAP_KILL"], "effective": net, "permitted": net, "inheritable": net, "ambient": net });
        let changes = json!({
            "root": { "readonly": true },
            "process": {
                "user": { "uid": 1000, "gid": 1000, "additionalGids": [44], "umask": 0o027 },
                "cwd": "/made", "capabilities": sets, "noNewPrivileges": true, "oomScoreAdj": 500,
                "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": 99, "hard": 100 }],
            },
            "mounts": [
                bind("../data", "/data", "rw"), bind("../ro", "/ro", "ro"), bind("../one", "/one", "ro"),
                { "destination": "/tmp", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup"] },
            ],
            "linux": {
                "resources": { "memory": { "limit": 64 << 20 } },
                "sysctl": { "net.core.somaxconn": "123" },
                "maskedPaths": ["/proc/version"], "readonlyPaths": ["/proc/sys"],
                "seccomp": { "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
                    { "names": ["mkdir", "mkdirat", "no_such_call"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28 },
                ] },
            },
        });
        node.bundle("job", script, changes);
        node.output("mkdir -m 777 data ro; echo single >one; find job/rootfs | sort >before");
        let finished = node.sh("casemate-oci run -b job job");
        let expected = "uid=1000(app) gid=1000 groups=44\nbox\n0027\n99\n1 500\n/made\n\
            CapEff:0000000000002000\nCapBnd:0000000000002020\nNoNewPrivs:1\n67108864\n123\nfrom the image\nsingle\nwrote\n\
            Read-only file system\nRead-only file system\nRead-only file system\nNo space left on device\n";
        assert_eq!(finished.said("lack of memory").text(137), expected);
        node.expect("stat -c '%u:%g %a' data/new", "1000:1000 640");
        node.expect("find job/rootfs | sort | diff before -", "");
        // The host would refuse too, were the guest to mount them anew.
        let writable = node.recorded("job", "share.add", "writable");
        assert_eq!(writable, ["false", "false", "false", "true"]);
        node.assert_over("job");
    });
}

#[test]
fn owners_are_real_and_a_set_id_bit_never_reaches_the_host() {
    on_node(|node| {
        let script = "cp /bin/busybox /tool; chown 7:8 /tool; chmod 6755 /tool; mkdir /shared; chgrp 9 /shared; chmod 2775 /shared
            ln -s x /shared/link; stat -c '%u:%g %a' /tool /shared /shared/link /home/app; cat /home/app/private
            chown 70000 /tool 2>&1 | sed 's/.*: //'; test -s /etc/casemate/ca.pem";
        let map = json!([{ "containerID": 0, "hostID": 500_000, "size": 65536 }]);
        let mapped = json!({ "linux": { "uidMappings": map, "gidMappings": map } });
        node.bundle("job", script, mapped.clone());
        node.output(
            "chown -hR 500000:500000 job/rootfs; chown -R 501000:501000 job/rootfs/home/app",
        );
        let seen = node.output("casemate-oci run -b job job");
        assert_eq!(seen, "7:8 6755\n0:9 2775\n0:9 777\n1000:1000 700\nmine\nInvalid argument");
        node.expect("stat -c '%u:%g %a' job/rootfs/tool", "500007:500008 755");
        node.expect("find job/rootfs/etc -size +0 -type f", "job/rootfs/etc/passwd");
        assert!(node.recorded("job", "file.owner", "owner").contains(&"7:8".into()));
        node.assert_over("job");

        // It starts from files that belong to nobody whom it knows, too.
        node.bundle("other", "test -s /etc/casemate/ca.pem", mapped);
        node.output("cd other; mkdir rootfs/proc rootfs/dev rootfs/sys; casemate-oci run other");
    });
}

#[test]
fn a_sandbox_that_breaks_gives_125_and_says_why_and_its_supervisor_logs_each_step() {
    on_node(|node| {
        node.bundle("job", "echo up; sleep 9999", json!({}));
        let mut running =
            node.begin("casemate-oci --debug --log log --log-format json run -b job job");
        running.expect_line("up");
        node.output(&format!("kill -9 {}", node.recorded("job", "jail.start", "pid")[0]));
        running.finish().said("the vmm was ended by").never_said("starting the record").text(125);
        // containerd reads nothing of a file that has any line which is not JSON.
        let is_logged = |level: &str, text: &str| {
            let entries =
                Vec::from_iter(node.read("log").lines().map(|line| line.parse::<Value>().unwrap()));
            entries.iter().any(|own| own["level"] == level && own["msg"].to_string().contains(text))
        };
        assert!(is_logged("debug", "starting the record"));
        eventually(|| is_logged("error", "the vmm was ended by"));
        node.user.assert_claim(&["unknown engine"]);
    });
}

#[test]
fn an_ordinary_user_runs_it_with_slurms_commands() {
    on_node(|node| {
        let map = json!([{ "containerID": 0, "hostID": 1234, "size": 1 }]);
        let namespaces = json!([{ "type": "user" }, { "type": "pid" }, { "type": "network" }]);
        let changes = json!({ "linux": { "uidMappings": map, "gidMappings": map, "namespaces": namespaces, "cgroupsPath": "/job" } });
        let script = "trap 'exit 9' TERM; touch /made; stat -c %u /made; sleep 9999 & wait";
        node.bundle("job", script, changes);
        let cache = node.user.own_cache(&["kernels"]);
        let settings = node.read("/etc/casemate/oci.toml");
        let settings = settings.replace(&setting("CASEMATE_CACHE"), cache.to_str().unwrap());
        node.user.file("/etc/casemate/oci.toml", settings);
        node.output(
            "mkdir -p home /run/user/1234; chown -hR 1234:1234 job home cache /run/user/1234",
        );
        let command = |name: &str| {
            let example = include_str!("../../examples/oci/slurm-oci.conf");
            let line = example.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            let line = line.trim_matches(['=', '"']).replace("%U", "1234").replace("%b", "job");
            let line = line.replace("%n.%u.%j.%s.%t", "n1.ann.5.0.0");
            format!("setpriv --reuid 1234 --regid 1234 --clear-groups {line}")
        };
        let mut running = node.begin(&command("RunTimeRun"));
        running.expect_line("0");
        assert!(node.output(&command("RunTimeQuery")).contains(r#""status": "running""#));
        node.output(&command("RunTimeKill"));
        running.finish().text(9);
        node.output(&command("RunTimeDelete"));
        node.expect("stat -c %u job/rootfs/made", "1234");
        node.assert_over("n1.ann.5.0.0");
    });
}

#[test]
fn a_hook_and_a_ca_bundle_stay_as_the_host_has_them() {
    on_node(|node| {
        node.user.file("work/hooks/stop.sh", "true");
        let hook = json!({
            "path": "/bin/sh", "args": ["sh", "../work/hooks/stop.sh"], "env": ["PATH=../work/bin:/bin"],
        });
        let script = r#"for file in hooks/stop.sh hooks/json.py bin other; do touch /work/$file && echo $file; done 2>&-
            grep -c BEGIN /etc/ssl/cert.pem"#;
        let changes =
            json!({ "hooks": { "poststop": [hook] }, "mounts": [bind("../work", "/work", "rw")] });
        node.bundle("job", script, changes);
        node.user.file("job/rootfs/etc/ssl/cert.pem", "the image's\n");
        node.expect("casemate-oci run -b job job", "other\n1");
        assert_eq!(node.read("job/rootfs/etc/ssl/cert.pem"), "the image's\n");
    });
}

#[test]
fn a_pod_that_is_stopped_by_force_keeps_what_was_written_through_a_mapping() {
    on_node(|node| {
        node.user.file("file", "----");
        node.user.file("mapped.py", include_str!("../end_to_end/mapped.py"));
        let mounts = [
            bind("../file", "/file", "rw"),
            bind("../mapped.py", "/mapped.py", "ro"),
            bind("/usr", "/usr", "ro"),
        ];
        node.bundle("job", "exec /usr/bin/python3 -I -S /mapped.py", json!({ "mounts": mounts }));
        node.output("ln -s usr/lib usr/lib64 job/rootfs");
        node.create("job");
        node.output("casemate-oci start job");
        eventually(|| !node.read("job.out").is_empty());
        assert_eq!(node.read("job.out"), "written\n");
        node.user.casemate(&["stop", "--time", "0s", "job"]).text(0);
        assert_eq!(node.read("file"), "mmmm");
        node.assert_over("job");
    });
}
