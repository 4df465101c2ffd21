//! The jails, seen from inside by a probe and from outside while they run.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

use casemate_jailer::{Identity, Jail, Role};
use casemate_tests::{
    Run, Running, Server, User, busybox, has_dedicated_users, is_emulated, kernel_entry, setting,
    words,
};
use serde_json::Value;

const NOBODY: u32 = 65534;

fn assert_probes_failed(health: &Value, user: &str) {
    let checks = health["checks"].as_array().unwrap();
    for role in ["vmm", "qemu", "files", "parser", "broker"] {
        let check = checks.iter().find(|check| check["name"] == format!("jail.{role}")).unwrap();
        let network = if role == "broker" { "" } else { ", a network socket" };
        let refused = format!("a host file, a Unix socket{network}");
        assert_eq!(check["ok"], true, "{check}");
        assert_eq!(check["detail"], format!("{user}; a probe cannot open {refused}"));
    }
}

fn files_under(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
    entries
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![name(&path)] })
        .collect()
}

#[test]
fn a_probe_in_each_jail_opens_no_host_file_and_no_socket() {
    let user = if has_dedicated_users() { "a user of its own" } else { "rootless" };
    assert_probes_failed(&User::new().casemate(&["doctor", "--json"]).json(), user);
}

#[test]
fn running_jails_hold_only_what_they_need_and_share_no_user_with_a_neighbour() {
    let users = [User::new(), User::new()];
    let mut sandboxes = users.each_ref().map(|user| user.start(&["-i"], "echo up; read done"));
    sandboxes.iter_mut().for_each(|sandbox| sandbox.expect_line("up"));

    for (role, pid) in users[0].jails() {
        let process = Path::new("/proc").join(pid.to_string());
        for thread in fs::read_dir(process.join("task")).unwrap() {
            // QEMU's workers come and go.
            let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else {
                continue;
            };
            for line in ["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
                assert!(status.contains(line), "the {role} lacks {line}");
            }
        }
        let mut files = files_under(&process.join("root"));
        files.retain(|name| role != "qemu" || !(name.contains(".so") || name.ends_with(".bin")));
        files.sort();
        let expected: &[&str] = match role.as_str() {
            "vmm" => &[],
            "qemu" => &["initramfs", "kernel", "root.erofs"],
            _ => &["host.conf", "hosts", "nsswitch.conf", "resolv.conf", "roots.pem"],
        };
        assert_eq!(files, expected);
        for descriptor in fs::read_dir(process.join("fd")).unwrap() {
            let descriptor = descriptor.unwrap().path();
            let target = fs::read_link(&descriptor).unwrap_or_default();
            let is_disk =
                descriptor.metadata().is_ok_and(|file| (file.nlink(), file.len()) == (0, 8 << 30));
            let is_scratch_disk = is_disk && role == if is_emulated() { "qemu" } else { "vmm" };
            let is_in_home = target.starts_with(users[0].path("home"));
            assert!(is_scratch_disk || !is_in_home, "the {role} holds {target:?}");
        }
        let network = |process: &Path| fs::read_link(process.join("ns/net")).unwrap();
        assert_eq!(network(&process) == network("/proc/self".as_ref()), role == "broker");
    }

    let uids = users
        .each_ref()
        .map(|user| fs::metadata(format!("/proc/{}", user.jails()[0].1)).unwrap().uid());
    let own = rustix::process::geteuid().as_raw();
    if has_dedicated_users() {
        assert!(uids[0] != uids[1] && !uids.contains(&own), "{uids:?}");
    } else {
        assert_eq!(uids, [own, own]);
    }
    assert_eq!(users[0].events("jail.start")[0]["checks"].as_array().unwrap().len(), 8);
    for mut sandbox in sandboxes {
        sandbox.send_line();
        sandbox.finish().text(0);
    }
}

#[test]
fn an_ordinary_user_runs_a_sandbox_in_the_same_jails() {
    let user = User::with_cache(&[kernel_entry()]);
    let server = Server::http("hello\n");
    user.file("p.toml", server.policy());
    let program = user.path("casemate");
    busybox(&["cp", &setting("CASEMATE_TEST_PROGRAM"), program.to_str().unwrap()]);
    if has_dedicated_users() {
        fs::set_permissions(user.path(""), fs::Permissions::from_mode(0o755)).unwrap();
        busybox(&["chown", "-R", &NOBODY.to_string(), user.path("").to_str().unwrap()]);
    }
    let casemate = |args: &[&str]| {
        let mut command = user.command_of(&program, args);
        if has_dedicated_users() {
            let kvm_group =
                fs::metadata("/dev/kvm").map(|device| device.gid()).ok().filter(|gid| *gid != 0);
            command.uid(NOBODY).gid(kvm_group.unwrap_or(NOBODY));
        }
        command.run()
    };
    let run = "run --policy p.toml --share .:/w wget -qO /w/page http://allowed.test/";
    casemate(&words(run)).text(0);
    assert_eq!(user.read("page"), "hello\n");
    let owner = |name| user.path(name).metadata().unwrap().uid();
    assert_eq!(owner("page"), owner(""));
    user.assert_ended("finished");
    if has_dedicated_users() {
        // No cgroup is delegated to that user, and the record says so.
        assert!(user.events("limits.missing")[0]["reason"].is_string());
    }
    assert_probes_failed(&casemate(&["doctor", "--json"]).json(), "rootless");
}

#[test]
fn a_link_that_takes_a_shares_place_while_its_jail_is_built_is_not_served() {
    let user = User::new();
    let identity = Identity::acquire().unwrap();
    let [share, victim] = ["share", "victim"].map(|name| user.path(name));
    [&share, &victim].iter().for_each(|directory| fs::create_dir(directory).unwrap());
    let opened = fs::File::open(&share).unwrap();
    let build = || {
        let stdio = [(); 3].map(|()| fs::File::open("/dev/null").unwrap().into());
        let mut jail = Jail::new(Role::Files, "/bin/true".into(), stdio);
        jail.share(share.clone(), opened.try_clone().unwrap().into(), true);
        jail.build(&identity).map(drop).map_err(|error| format!("{error:?}"))
    };
    build().unwrap();
    fs::rename(&share, user.path("aside")).and_then(|()| symlink(&victim, &share)).unwrap();
    assert!(build().unwrap_err().contains("its share was replaced"));
    assert_eq!(fs::read_dir(victim).unwrap().count(), 0);
}

#[test]
fn no_group_of_roots_reaches_a_jail_and_no_file_gets_a_directories_group_as_set_id() {
    let user = User::new();
    let is_root = has_dedicated_users();
    let share = user.path("w");
    fs::create_dir(&share).unwrap();
    // Only root can have a group that it is able to drop.
    let groups = if is_root { "--groups=4242" } else { "--nnp" };
    chown(&share, None, is_root.then_some(4242)).unwrap();
    fs::set_permissions(&share, fs::Permissions::from_mode(0o2777)).unwrap();
    let script = "touch /w/f; chmod 2755 /w/f 2>/dev/null || echo refused; read done";
    let program = setting("CASEMATE_TEST_PROGRAM");
    let args = [groups, &program, "run", "-i", "--share", "w:/w", "--", "sh", "-c", script];
    let mut sandbox = Running::start(&mut user.command_of("/usr/bin/setpriv".as_ref(), &args));
    sandbox.expect_line("refused");
    for (role, pid) in user.jails() {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let groups = status.lines().find_map(|line| line.strip_prefix("Groups:")).unwrap();
        assert!(!is_root || groups.trim().is_empty(), "the {role} has {groups}");
    }
    assert_eq!(share.join("f").metadata().unwrap().mode() & 0o6000, 0);
    sandbox.send_line();
    sandbox.finish().text(0);
}
