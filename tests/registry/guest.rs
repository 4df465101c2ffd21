//! Reads a disk with the guest's own kernel, under an overlay, and with nothing else of Casemate's.

use std::fs;
use std::path::Path;
use std::process::Command;

use casemate_images::Initramfs;
use casemate_tests::{cache, distribution_kernel};

use crate::user::{Running, must, scratch};

const INIT: &str = r#"#!/busybox sh
set -e
/busybox mkdir /bin /image /changes /work /merged
/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done
mount -t erofs -o ro /dev/vda /image
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/image,upperdir=/changes/upper,workdir=/changes/work overlay /merged
gnu_tar() { /ld-linux-x86-64.so.2 --library-path / /tar "$@"; }
cd /merged
. /script >/dev/vdb
sync
echo "the script is done"
poweroff -f
"#;

/// Runs `script` at the top of the disk's tree, where `gnu_tar` is the host's tar. Gives its
/// output, with zeros after it.
pub fn run(disk: &Path, script: &str) -> Vec<u8> {
    let directory = scratch();
    let kernel = distribution_kernel();
    let mut initramfs =
        Initramfs::new(&kernel, &["virtio_pci", "virtio_blk", "erofs", "overlay"]).unwrap();
    let listed =
        must(Command::new("sh").args(["-c", r#"command -v tar; ldd "$(command -v tar)""#]));
    let listed = String::from_utf8(listed).unwrap();
    let busybox = cache().busybox().unwrap();
    let programs = listed.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new);
    for path in programs.chain([&*busybox]) {
        initramfs
            .file(path.file_name().unwrap().to_str().unwrap(), &fs::read(path).unwrap())
            .unwrap();
    }
    initramfs.file("init", INIT.as_bytes()).unwrap();
    initramfs.file("script", script.as_bytes()).unwrap();
    fs::write(directory.path().join("initramfs"), initramfs.finish().unwrap()).unwrap();
    fs::File::create(directory.path().join("output")).unwrap().set_len(32 << 20).unwrap();
    std::os::unix::fs::symlink(disk, directory.path().join("disk")).unwrap();

    let mut qemu = Command::new("qemu-system-x86_64");
    let flags = "-nodefaults -no-user-config -display none -no-reboot -M q35 -cpu max -m 512 -serial stdio \
                 -initrd initramfs -drive if=virtio,format=raw,readonly=on,file=disk \
                 -drive if=virtio,format=raw,file=output";
    qemu.args(flags.split_whitespace()).arg("-kernel").arg(&kernel.original);
    // Feature 141 is CMPXCHG16B, with which a kernel under QEMU 7.2 panics now and then.
    let cmdline = "console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests clearcpuid=141";
    qemu.args(["-append", cmdline]);
    let console = Running::start(qemu.current_dir(&directory)).text();
    assert!(console.contains("the script is done"), "{console}");
    fs::read(directory.path().join("output")).unwrap()
}
