//! Leaves a new process with just the rights that its bundle gives it.

use std::fs::File;
use std::io;

use casemate_protocol::bundle::Rights;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::launch::become_user;
use crate::user::User;

/// `proc` is the VM's own, since the container may have none.
pub fn apply(rights: &Rights, user: &User, filters: &[Vec<u64>], proc: &File) -> io::Result<()> {
    if let Some(score) = rights.oom_score {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(proc, "self/oom_score_adj", flags, Mode::empty())?;
        rustix::io::write(file, score.to_string().as_bytes())?;
    }
    for &(resource, rlim_cur, rlim_max) in &rights.rlimits {
        // SAFETY: the call only reads the limit.
        check(unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) })?;
    }
    rustix::process::umask(Mode::from_raw_mode(rights.umask));
    // Without `no_new_privs`, only an administrator may install a filter.
    if !rights.no_new_privs {
        install(filters)?;
    }
    change_user(rights, user)?;
    if rights.no_new_privs {
        thread::set_no_new_privs(true)?;
        install(filters)?;
    }
    Ok(())
}

fn change_user(rights: &Rights, user: &User) -> io::Result<()> {
    let known = thread::capabilities(None)?.permitted;
    let [bounding, effective, permitted, inheritable, ambient] =
        rights.capabilities.map(|bits| CapabilitySet::from_bits_retain(bits) & known);
    (known - bounding).iter().try_for_each(thread::remove_capability_from_bounding_set)?;
    thread::set_keep_capabilities(true)?;
    become_user(&User { groups: rights.groups.clone(), ..user.clone() })?;
    thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    // runc's own template asks for ambient ones that are not inheritable, which no kernel grants.
    let raise = |capability| thread::configure_capability_in_ambient_set(capability, true);
    Ok((ambient & inheritable & permitted).iter().try_for_each(raise)?)
}

fn install(filters: &[Vec<u64>]) -> io::Result<()> {
    filters.iter().try_for_each(|filter| {
        let len = filter.len().try_into().map_err(io::Error::other)?;
        let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the call only reads `program` and its `len` instructions, of 8 bytes each.
        check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })
    })
}

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
