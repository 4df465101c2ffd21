//! A container: a mount namespace and a process id namespace, kept alive by a holder.
//!
//! The holder is this program again, as process 1 of the container. Commands are therefore
//! ordinary processes, which signals reach, and their orphans are reaped.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::boot::mount;
use crate::net::RESOLVER;

/// The argument that makes this program a holder.
pub const HOLDER: &str = "hold";
const READY: &str = "ready";

pub struct Container {
    holder: Option<Child>,
    pid_namespace: File,
    mount_namespace: File,
}

impl Container {
    pub fn create(disk: &str) -> Result<Self> {
        let mut command = Command::new("/init");
        command.args([HOLDER, &device(disk)?]).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut holder = on_own_thread(|| {
            unshare(UnshareFlags::NEWPID)?;
            command.spawn()
        })
        .context("cannot make a process id namespace")?;
        let mut report = String::new();
        holder.stdout.take().context("no pipe")?.read_to_string(&mut report)?;
        ensure!(report == READY, "cannot make a container: {report}");
        let namespace = |name| File::open(format!("/proc/{}/ns/{name}", holder.id()));
        let (pid_namespace, mount_namespace) = (namespace("pid")?, namespace("mnt")?);
        Ok(Self { holder: Some(holder), pid_namespace, mount_namespace })
    }

    /// Starts `command` inside, in a session of its own and in `workdir`.
    pub fn spawn(&self, mut command: Command, workdir: &std::path::Path) -> io::Result<Child> {
        // SAFETY: `setsid` is one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        on_own_thread(|| {
            unshare(UnshareFlags::FS)?;
            move_into_link_name_space(
                self.mount_namespace.as_fd(),
                Some(LinkNameSpaceType::Mount),
            )?;
            move_into_link_name_space(
                self.pid_namespace.as_fd(),
                Some(LinkNameSpaceType::ProcessID),
            )?;
            fs::create_dir_all(workdir).map_err(|error| {
                io::Error::other(format!("cannot make {}: {error}", workdir.display()))
            })?;
            command.current_dir(workdir).spawn()
        })
    }
}

impl Drop for Container {
    /// The kernel kills a namespace's processes when its first one dies.
    fn drop(&mut self) {
        if let Some(mut holder) = self.holder.take() {
            let _ = holder.kill();
            crate::background(move || drop(holder.wait()));
        }
    }
}

/// Namespaces belong to threads, so one that is thrown away can enter them and leave no trace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other("a thread panicked"))?
    })
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    debug_assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table is unsafe, and no caller does.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Engines number their disks differently, so a disk is found by its serial number.
fn device(serial: &str) -> Result<String> {
    let mut disks = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let disk = disks
        .find(|disk| fs::read_to_string(disk.path().join("serial")).is_ok_and(|own| own == serial))
        .with_context(|| format!("there is no disk {serial:?}: the kernel needs virtio-blk"))?;
    Ok(format!("/dev/{}", disk.file_name().display()))
}

/// The holder's life: it reports on standard output, closes that, and waits to be killed.
pub fn hold(device: &str) -> ExitCode {
    if let Err(error) = build_root(device) {
        print!("{error:#}");
        return ExitCode::FAILURE;
    }
    let _ = rustix::io::write(io::stdout(), READY.as_bytes());
    // SAFETY: ignoring SIGCHLD installs no handler; it has the kernel reap orphans. Nothing uses
    // standard output after this.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::close(libc::STDOUT_FILENO);
    }
    loop {
        thread::park();
    }
}

fn build_root(device: &str) -> Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    mount("tmpfs", "/layers", "")?;
    for folder in ["/layers/image", "/layers/changes", "/layers/work"] {
        fs::create_dir(folder)?;
    }
    rustix::mount::mount(device, "/layers/image", "erofs", MountFlags::RDONLY, None)
        .context("cannot mount the image, which needs EROFS in the kernel")?;
    let layers = "lowerdir=/layers/image,upperdir=/layers/changes,workdir=/layers/work";
    mount("overlay", "/layers/root", layers)?;
    // An initramfs cannot be pivoted away from, only covered.
    rustix::process::chdir("/layers/root")?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;

    mount("proc", "/proc", "")?;
    mount("sysfs", "/sys", "")?;
    mount("devtmpfs", "/dev", "")?;
    mount("devpts", "/dev/pts", "ptmxmode=0666")?;
    mount("tmpfs", "/dev/shm", "")?;
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    fs::create_dir_all("/etc")?;
    for (path, text) in [
        ("/etc/resolv.conf", format!("nameserver {RESOLVER}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost {name}\n::1 localhost\n")),
        ("/etc/hostname", format!("{name}\n")),
    ] {
        // The image's may be a link to nowhere.
        let _ = fs::remove_file(path);
        fs::write(path, text).with_context(|| format!("cannot write {path}"))?;
    }
    Ok(())
}
