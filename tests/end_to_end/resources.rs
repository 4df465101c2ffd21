//! Disk, memory, processor time and the clock.

use std::fs;

use casemate_tests::{User, cgroups, eventually, is_emulated, now};

#[test]
fn writes_go_to_a_disk_of_the_given_size_and_not_to_memory() {
    let script = "dd if=/dev/zero of=/big bs=1M 2>&1 | grep -o 'No space.*'; echo $(( $(stat -c %s /big) >> 20 ))
        rm /big; mv /root /moved && echo works";
    let text = User::new().sh(&["--memory", "128M", "--disk", "160M"], script).text(0);
    let [full, mib, after] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    assert_eq!((full, after), ("No space left on device", "works"));
    assert!((140..160).contains(&mib.parse().unwrap()), "{mib}");
}

#[test]
fn a_kill_for_lack_of_memory_is_reported_as_such_and_no_other_kill_is() {
    let user = User::with_sandbox(&["--memory", "128M"]);
    // Small steps, on which a kernel left to itself thrashes for minutes.
    let leak = "exec awk 'BEGIN { s = 1; while (i++ < 18) s = s s; while (1) kept[++n] = s n }'";
    user.exec(&[], leak).said("ran out of memory").text(137);
    let killed = user.exec(&[], "kill -9 $$");
    assert_eq!((killed.text(137), killed.stderr), (String::new(), String::new()));
    let reports: Vec<_> =
        user.events("process.exit").iter().map(|exit| exit["out_of_memory"] == true).collect();
    assert_eq!(reports, [true, false]);
}

#[test]
fn memory_that_the_guest_frees_goes_back_to_the_host() {
    let user = User::with_sandbox(&["--memory", "512M"]);
    let pid = user.pid(if is_emulated() { "qemu" } else { "vmm" });
    let resident_mib = || {
        let pages = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() / 256
    };
    user.exec(&[], "dd if=/dev/zero of=/dev/shm/held bs=1M count=200").text(0);
    let full = resident_mib();
    user.exec(&[], "rm /dev/shm/held").text(0);
    eventually(|| resident_mib() < full - 150);
}

#[test]
fn all_of_a_sandboxs_processes_are_in_one_cgroup() {
    let user = User::with_sandbox(&["--cpus", "2", "--memory", "256M"]);
    let id = user.summary()["id"].as_str().unwrap().to_owned();
    let limits = user.events("limits").remove(0);
    let groups = cgroups(&id);
    let fix = "run the tests as root, or under: systemd-run --user --scope";
    assert!(limits["kind"] == "limits.set" && !groups.is_empty(), "{limits}: {fix}");
    let mut pids: Vec<_> =
        user.jails().iter().map(|jail| jail.1).chain([user.supervisor()]).collect();
    pids.sort();
    for group in &groups {
        let members = fs::read_to_string(group.join("cgroup.procs")).unwrap();
        let mut members: Vec<i32> = members.lines().map(|pid| pid.parse().unwrap()).collect();
        members.sort();
        assert_eq!(members, pids);
    }
    let value = |names: [&str; 2]| {
        let files = groups.iter().flat_map(|group| names.map(|name| group.join(name)));
        let text = files.flat_map(fs::read_to_string).next().unwrap();
        text.split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    let memory = value(["memory.max", "memory.limit_in_bytes"]) >> 20;
    assert!(limits["memory_mib"] == memory && (256..1024).contains(&memory), "{memory}");
    assert_eq!(value(["cpu.max", "cpu.cfs_quota_us"]), 200_000);
    user.casemate(&["stop", "box"]).text(0);
    assert!(cgroups(&id).is_empty());
}

#[test]
fn a_clock_that_has_fallen_behind_is_set_right() {
    let user = User::with_sandbox(&[]);
    let before = now();
    let script =
        "date -s 2001-01-01 >/dev/null; while [ $(date +%Y) = 2001 ]; do sleep 0.2; done; date +%s";
    let clock = user.exec(&[], script).text(0).trim().parse().unwrap();
    assert!((before - 1..=now() + 1).contains(&clock), "{clock}");
}
