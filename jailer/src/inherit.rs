//! A process's own descriptors: the inside of [`Jail::pass`](crate::Jail::pass).

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

/// Takes ownership of a descriptor that this process was started with. It works once for each.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    static TAKING: Mutex<()> = Mutex::new(());
    let _taking = TAKING.lock();
    // SAFETY: these calls only read and set a flag, and fail if the number is not open.
    let unowned = unsafe {
        number > libc::STDERR_FILENO
            && libc::fcntl(number, libc::F_GETFD) == 0
            && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    if !unowned {
        return Err(io::Error::other(format!("descriptor {number} was not passed in")));
    }
    // SAFETY: it is open and lacked close-on-exec, which everything opened or taken in this
    // process has. So it was inherited, and nothing owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Closes each that has not been taken, so that whoever passed it is not kept waiting.
pub fn close_inherited() -> io::Result<()> {
    let open = std::fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<_> = open.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    open.into_iter().for_each(|number| drop(inherited(number)));
    Ok(())
}

/// Makes room for a sandbox's descriptors. Once a process has threads, each growth of its table
/// waits out a grace period.
pub fn reserve_descriptors() {
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 255);
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, IntoRawFd};

    use super::*;

    #[test]
    fn only_an_unowned_descriptor_is_taken_and_only_once() {
        let owned = std::fs::File::open("/dev/null").unwrap();
        assert!(inherited(owned.as_raw_fd()).is_err());
        let loose = rustix::io::dup(&owned).unwrap().into_raw_fd();
        let _taken = inherited(loose).unwrap();
        assert!(inherited(loose).is_err());
    }
}
