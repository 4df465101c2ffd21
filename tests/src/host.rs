//! The host that the tests run on, and what `cargo xtask` has set up there.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use casemate_images::{Cache, Flavor, Kernel, SmallKernel};

/// A variable that the suite cannot do without.
pub fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test`"))
}

/// Whether guests run on the emulated engine.
pub fn is_emulated() -> bool {
    setting("CASEMATE_ENGINE") == "emulated"
}

/// Whether the tests run as root, if only of a user namespace.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether each jail gets a user of its own, which takes the real root.
pub fn has_dedicated_users() -> bool {
    is_root() && fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295")
}

/// The cache that all tests share.
pub fn cache() -> Cache {
    Cache::new(setting("CASEMATE_CACHE").as_ref(), |_| ())
}

/// The distribution's kernel for virtual machines, from that cache.
pub fn distribution_kernel() -> Kernel {
    cache().distribution_kernel(Flavor::Cloud).unwrap()
}

/// The cache's entry for the kernel that guests boot.
pub fn kernel_entry() -> &'static str {
    match cache().small_kernel().unwrap() {
        SmallKernel::Ready(_) => "kernels/small",
        _ => "kernels/cloud",
    }
}

/// The directories of a run's cgroups.
pub fn cgroups(id: &str) -> Vec<PathBuf> {
    let mut find = Command::new("find");
    let found = find.args(["/sys/fs/cgroup", "-name", &format!("casemate-{id}")]).output().unwrap();
    String::from_utf8(found.stdout).unwrap().lines().map(PathBuf::from).collect()
}

/// Runs the calling test again, in new mount and network namespaces with only loopback: there
/// is no route out, whatever goes wrong.
pub fn isolated(test: impl FnOnce()) {
    const INSIDE: &str = "CASEMATE_TEST_ISOLATED";
    if env::var_os(INSIDE).is_some() {
        busybox(&["ip", "link", "set", "lo", "up"]);
        return test();
    }
    let mut unshare = Command::new("unshare");
    unshare.args((!is_root()).then_some("--map-root-user")).args(["--mount", "--net"]);
    unshare.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
    let output = unshare.arg("--nocapture").env(INSIDE, "1").output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    // What it printed is this test's own output, which must not seem to hold a second result.
    print!("{}", report.replace("test result", "result"));
    assert!(output.status.success() && report.contains("1 passed"), "it failed in its namespaces");
}

/// Runs a command of busybox on the host, which must succeed.
pub fn busybox(args: &[&str]) {
    assert!(Command::new(cache().busybox().unwrap()).args(args).status().unwrap().success());
}
