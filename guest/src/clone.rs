//! What a clone changes before any of its processes goes on.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

/// From linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// Makes all that the kernel's generator gives from now on depend on `seed`.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    /// `struct rand_pool_info`: the bits of entropy, the length, and the bytes.
    #[repr(C)]
    struct Entropy(i32, i32, [u8; 32]);
    let device = File::open("/dev/urandom")?;
    let entropy = Entropy(256, 32, seed);
    let fd = device.as_raw_fd();
    // SAFETY: the first call reads only `entropy`, which is as long as it says. The second takes nothing.
    let failed = unsafe {
        libc::ioctl(fd, RNDADDENTROPY, &raw const entropy) != 0
            || libc::ioctl(fd, RNDRESEEDCRNG) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// In the container that this thread is in. Whatever else its programs put in these files stays.
pub fn rename_host(old: &str, new: &str) -> io::Result<()> {
    for path in ["/etc/hosts", "/etc/hostname"].into_iter().filter(|path| is_file(path)) {
        let text = fs::read_to_string(path)?;
        if !old.is_empty() && text.contains(old) {
            fs::write(path, text.replace(old, new))?;
        }
    }
    Ok(())
}

fn is_file(path: &str) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file())
}
