//! Who has a device. All locks are `flock`s, which the kernel drops however a process ends.
//!
//! The only way to test such a lock is to take it, and a listing that did so could make a lease
//! fail. So a holder also locks a fresh file with its name in it, and listings test that one.

use std::fs::{File, Permissions, TryLockError};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD, OFlags};
use rustix::io::Errno;

use crate::Address;
use crate::directory::{PRIVATE_MODE, contents};
use crate::group::Group;
use crate::refusal::Refusal;
use crate::store::{Store, printable};

const HOLDER: &str = "holder";
/// How long to wait for the directory's lock before going on without it.
const DIRECTORY_LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// A locked file.
pub struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child is between fork and exec.
        let _ = self.0.unlock();
    }
}

/// The sole right to a device.
pub struct Lock {
    pub address: Address,
    name: Option<Locked>,
    file: Locked,
}

impl Store {
    /// Serialises the taking of devices' locks, or two could each take half and both fail.
    /// Exclusion does not rest on it: any user can lock the directory, so the wait is bounded.
    pub fn lock_directory(&self) -> Option<Locked> {
        let directory = self.make().ok()?.0;
        let deadline = Instant::now() + DIRECTORY_LOCK_TIMEOUT;
        loop {
            match directory.try_lock() {
                Ok(()) => return Some(Locked(directory)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(_) => return None,
            }
        }
    }

    /// Locks by address, because groups' numbers can change with each boot.
    pub fn lock(&self, group: &Group) -> Result<Vec<Lock>, Refusal> {
        let lock = |address| match self.try_lock(address) {
            Ok(Some(file)) => Ok(Lock { address, name: None, file }),
            Ok(None) => Err(Refusal::Held(self.holder(address))),
            Err(error) => Err(Refusal::Failed(error)),
        };
        group.addresses().map(lock).collect()
    }

    fn try_lock(&self, address: Address) -> Result<Option<Locked>> {
        let failed = || format!("cannot lock {}/{address}.lock", self.path.display());
        let store = self.make()?;
        store.make_child(&address.to_string()).with_context(failed)?;
        let file = store.file(&format!("{address}.lock"), OFlags::CREATE).with_context(failed)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Locked(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(failed),
        }
    }

    /// Whether this user may write the device's lock, or make it.
    pub fn may_lock(&self, address: Address) -> bool {
        let lock = self.path.join(format!("{address}.lock"));
        let mut answers = lock
            .ancestors()
            .map(|path| rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).err());
        answers.find(|error| *error != Some(Errno::NOENT)) != Some(Some(Errno::ACCESS))
    }

    /// Tells listings who has the lock, for as long as it is held.
    pub fn publish_holder(&self, lock: &mut Lock, holder: &str) -> Result<()> {
        let announced = self.device_directory(lock.address).and_then(|directory| {
            let staged = directory.stage(HOLDER, holder.as_bytes())?;
            staged.try_lock()?;
            directory.publish(HOLDER, &staged)?;
            Ok(Locked(staged))
        });
        let failed = || format!("cannot write {}/{}/{HOLDER}", self.path.display(), lock.address);
        lock.name = Some(announced.with_context(failed)?);
        Ok(())
    }

    pub fn holder(&self, address: Address) -> Option<String> {
        let file = self.device_directory(address).ok()?.file(HOLDER, OFlags::RDONLY).ok()?;
        let held = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        let name = contents(&file).ok().filter(|_| held)?;
        Some(printable(&String::from_utf8_lossy(&name)))
    }

    /// Makes `uid` the one user, besides root, who can lease the device.
    pub fn chown(&self, lock: &Lock, uid: u32) -> Result<()> {
        let address = lock.address;
        let file = &lock.file.0;
        self.device_directory(address)
            .and_then(|directory| directory.chown(uid))
            .and_then(|()| fchown(file, Some(uid), None))
            .and_then(|()| file.set_permissions(Permissions::from_mode(PRIVATE_MODE)))
            .with_context(|| format!("cannot give {}/{address} to {uid}", self.path.display()))?;
        // The last user could still write to a file that they made.
        self.save(address, &self.state(address))
    }
}
