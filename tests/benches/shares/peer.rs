//! QEMU and virtiofsd, with the emulated engine's machine, kernel and image. `peer-init.sh` is the
//! guest's side of this.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use casemate_images::{Cache, Flavor, Image, Initramfs, Kernel};
use casemate_supervisor::Engine;
use rustix::process::{Resource, getrlimit};

use crate::{CPUS, MEMORY_MIB, Result, SCRIPT, TIMEOUT, as_root, output};

/// QEMU's own, and the separate one that took its place in QEMU 8.
const VIRTIOFSD: [&str; 2] = ["/usr/lib/qemu/virtiofsd", "/usr/libexec/virtiofsd"];
const DRIVERS: &[&str] = &["virtio_mmio", "virtio_blk", "virtio_rng", "erofs", "virtiofs"];
/// The queue is as long as virtiofs's guide has it. The default of 128 would cap a request's size.
const DEVICES: &str = "-device virtio-blk-device,drive=root -device virtio-rng-device \
    -chardev socket,id=share,path=socket \
    -device vhost-user-fs-device,chardev=share,tag=share,queue-size=1024";

pub struct Peer {
    kernel: Kernel,
    busybox: Vec<u8>,
    image: Image,
}

impl Peer {
    pub fn new(cache: &Path, image: &str) -> Result<Self> {
        let cache = Cache::new(&std::path::absolute(cache)?, |text| eprintln!("shares: {text}"));
        let missing = || format!("there is no image {image}. Run: cargo xtask bench shares");
        Ok(Self {
            image: cache.image(&image.parse()?)?.ok_or_else(missing)?,
            kernel: cache.distribution_kernel(Flavor::Cloud)?,
            busybox: fs::read(cache.busybox()?)?,
        })
    }

    /// Runs the script, and returns what came on the console.
    pub fn run(&self, directory: &Path, arguments: &[String]) -> Result<String> {
        let scratch = tempfile::tempdir()?;
        let file = |name| scratch.path().join(name);
        let mut initramfs = Initramfs::new(&self.kernel, DRIVERS)?;
        initramfs.file("busybox", &self.busybox)?;
        initramfs.file("init", include_bytes!("peer-init.sh"))?;
        initramfs.file("guest.sh", SCRIPT.as_bytes())?;
        initramfs.file("arguments", arguments.join("\n").as_bytes())?;
        fs::write(file("initramfs"), initramfs.finish()?)?;

        let _virtiofsd = Virtiofsd::start(directory, file("socket"), File::create(file("log"))?)?;
        let disk = self.image.disk.path.to_string_lossy().replace(',', ",,");
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", TIMEOUT, "qemu-system-x86_64"]).current_dir(&scratch);
        qemu.args(Engine::emulated_machine(CPUS, MEMORY_MIB)).args(DEVICES.split_whitespace());
        qemu.arg("-drive");
        qemu.arg(format!(
            "if=none,id=root,format=raw,readonly=on,file.locking=off,file.filename={disk}"
        ));
        qemu.arg("-kernel").arg(&self.kernel.image.path).args(["-initrd", "initramfs"]);
        output(&mut qemu).map_err(|error| {
            let log = fs::read_to_string(file("log")).unwrap_or_default();
            format!("QEMU under {error}\nvirtiofsd's log:\n{log}").into()
        })
    }
}

/// It has its default settings, among them `cache=auto`, and must be root.
struct Virtiofsd {
    process: Child,
    socket: PathBuf,
}

impl Virtiofsd {
    fn start(directory: &Path, socket: PathBuf, log: File) -> Result<Self> {
        let program = VIRTIOFSD.into_iter().find(|program| Path::new(program).exists());
        let program = program.ok_or("there is no virtiofsd. Run: cargo xtask bench shares")?;
        let mut command = as_root();
        command.args([program, "--fd=0", "-o", &format!("source={}", directory.display())]);
        // It would ask for a million descriptors, and end where it cannot have them.
        let limit = getrlimit(Resource::Nofile).maximum;
        command.args(limit.map(|limit| format!("--rlimit-nofile={limit}")));
        // A listener of our own is ready at once, and QEMU need not be root to reach it.
        command.stdin(OwnedFd::from(UnixListener::bind(&socket)?)).stderr(log);
        Ok(Self { process: command.spawn()?, socket })
    }
}

impl Drop for Virtiofsd {
    /// It ends when its one client hangs up. If QEMU never connected, this is that client.
    fn drop(&mut self) {
        drop(UnixStream::connect(&self.socket));
        let _ = self.process.wait();
    }
}
