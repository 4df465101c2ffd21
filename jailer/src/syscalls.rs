//! The system calls of each role.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition};
use seccompiler::{SeccompFilter, SeccompRule, TargetArch};

use crate::Role;

/// Starting, memory, threads, time, signals, and I/O on descriptors already held.
#[rustfmt::skip]
const EVERY_ROLE: &[c_long] = &[
    SYS_execveat, SYS_exit, SYS_exit_group, SYS_arch_prctl, SYS_set_tid_address, SYS_rseq,
    SYS_set_robust_list, SYS_prlimit64, SYS_uname, SYS_getrandom, SYS_getpid, SYS_gettid,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_sched_yield, SYS_sched_getaffinity,
    SYS_clock_gettime, SYS_gettimeofday, SYS_time, SYS_clock_nanosleep, SYS_restart_syscall,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_tgkill,
    SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_lseek, SYS_close, SYS_fcntl,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg,
    SYS_shutdown, SYS_poll, SYS_ppoll, SYS_eventfd2,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait,
];

const VMM: &[c_long] = &[SYS_preadv, SYS_pwritev, SYS_pread64, SYS_fdatasync, SYS_accept4];

/// The resolver reads its files, and sends both of its questions at once. The broker can
/// accept on the listeners that it is given, and can make none.
#[rustfmt::skip]
const BROKER: &[c_long] = &[
    SYS_openat, SYS_connect, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_sendmmsg,
    SYS_accept4,
];

/// The file server reaches extended attributes only through files that it can open.
#[rustfmt::skip]
const FILES: &[c_long] = &[
    SYS_openat, SYS_openat2, SYS_getdents64, SYS_readlinkat, SYS_fstatfs, SYS_pread64, SYS_pwritev2,
    SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_fdatasync, SYS_flock, SYS_fchmod, SYS_fchmodat,
    SYS_utimensat, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2,
    SYS_fgetxattr, SYS_flistxattr, SYS_fsetxattr, SYS_fremovexattr,
];

/// QEMU is linked dynamically, reads its firmware, generates code, and punches holes in memory.
#[rustfmt::skip]
const QEMU: &[c_long] = &[
    SYS_openat, SYS_access, SYS_readlink, SYS_getdents64, SYS_getcwd, SYS_fstatfs, SYS_sysinfo,
    SYS_mmap, SYS_mprotect, SYS_memfd_create, SYS_ftruncate, SYS_pread64, SYS_preadv,
    SYS_pipe2, SYS_signalfd4, SYS_getsockopt, SYS_getsockname, SYS_getpeername, SYS_clock_getres,
    SYS_pwrite64, SYS_pwritev, SYS_fallocate, SYS_dup, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
];

/// What the C library tries in the VMM and can do without. `clone3` keeps its flags in memory,
/// where a filter cannot see them; refusing it sends the library to `clone`.
const VMM_REFUSED: &[c_long] = &[SYS_clone3, SYS_openat, SYS_readlink, SYS_readlinkat];

/// The type and number of each KVM request that the VMM makes (linux/kvm.h).
#[rustfmt::skip]
const KVM_REQUESTS: &[u64] = &[
    0xae01, // CREATE_VM
    0xae03, // CHECK_EXTENSION
    0xae04, // GET_VCPU_MMAP_SIZE
    0xae05, // GET_SUPPORTED_CPUID
    0xae41, // CREATE_VCPU
    0xae46, // SET_USER_MEMORY_REGION
    0xae47, // SET_TSS_ADDR
    0xae60, // CREATE_IRQCHIP
    0xae76, // IRQFD
    0xae79, // IOEVENTFD
    0xae80, // RUN
    0xae82, // SET_REGS
    0xae83, // GET_SREGS
    0xae84, // SET_SREGS
    0xae89, // SET_MSRS
    0xae90, // SET_CPUID2
];

/// What a VMM with no devices asks besides, to save a guest and to restore one.
#[rustfmt::skip]
const SNAPSHOT_REQUESTS: &[u64] = &[
    0xae62, 0xae63, // GET_IRQCHIP, SET_IRQCHIP
    0xae7b, 0xae7c, // SET_CLOCK, GET_CLOCK
    0xae81, 0xae88, // GET_REGS, GET_MSRS
    0xae8e, 0xae8f, // GET_LAPIC, SET_LAPIC
    0xae98, 0xae99, // GET_MP_STATE, SET_MP_STATE
    0xae9f, 0xaea0, // GET_VCPU_EVENTS, SET_VCPU_EVENTS
    0xaea1, 0xaea2, // GET_DEBUGREGS; SET_DEBUGREGS and SET_TSC_KHZ
    0xaea3,         // GET_TSC_KHZ
    0xaea4, 0xaea5, // GET_XSAVE, SET_XSAVE
    0xaea6, 0xaea7, // GET_XCRS, SET_XCRS
    0xaead,         // KVMCLOCK_CTRL
];

/// What a VMM with devices asks besides: of KVM, VFIO (linux/vfio.h) and iommufd (linux/iommufd.h).
#[rustfmt::skip]
const PASSTHROUGH_REQUESTS: &[u64] = &[
    0xae6a, // SET_GSI_ROUTING
    0xaee0, // CREATE_DEVICE
    0xaee1, // SET_DEVICE_ATTR
    0x3b66, // SET_IOMMU
    0x3b67, // GROUP_GET_STATUS
    0x3b68, // GROUP_SET_CONTAINER
    0x3b6a, // GROUP_GET_DEVICE_FD
    0x3b6b, // DEVICE_GET_INFO
    0x3b6c, // DEVICE_GET_REGION_INFO
    0x3b6e, // DEVICE_SET_IRQS
    0x3b6f, // DEVICE_RESET
    0x3b70, // IOMMU_GET_INFO
    0x3b71, // IOMMU_MAP_DMA
    0x3b76, // DEVICE_BIND_IOMMUFD
    0x3b77, // DEVICE_ATTACH_IOMMUFD_PT
    0x3b81, // IOAS_ALLOC
    0x3b84, // IOAS_IOVA_RANGES
    0x3b85, // IOAS_MAP
];

/// The filters of a role, in the order in which they are installed.
///
/// Any other call kills the VMM, whose calls are all known. The others get `ENOSYS`, because
/// QEMU's libraries and the resolver try different things from one version to the next.
pub(crate) fn filters(role: Role, has_devices: bool, has_owners: bool) -> Result<Vec<BpfProgram>> {
    let mut rules = Rules::default();
    rules.any(EVERY_ROLE);
    rules.only(SYS_clone, 0, MaskedEq(bits(CLONE_THREAD)), bits(CLONE_THREAD))?;
    rules.only(SYS_prctl, 0, Eq, bits(PR_SET_NAME))?;
    rules.only(SYS_ioctl, 1, Eq, FIONBIO)?;
    if role != Role::Qemu {
        rules.only(SYS_mmap, 2, MaskedEq(bits(PROT_EXEC)), 0)?;
        rules.only(SYS_mprotect, 2, MaskedEq(bits(PROT_EXEC)), 0)?;
    }
    let refuse = SeccompAction::Errno(ENOSYS.unsigned_abs());
    match role {
        Role::Vmm => {
            rules.any(VMM);
            // Not for the broker, where one end could be aimed at the host's abstract sockets.
            rules.only(SYS_socketpair, 0, Eq, bits(AF_UNIX))?;
            rules.any(if has_devices { &[SYS_pwrite64] } else { &[] });
            let more = if has_devices { PASSTHROUGH_REQUESTS } else { SNAPSHOT_REQUESTS };
            for request in KVM_REQUESTS.iter().chain(more) {
                rules.only(SYS_ioctl, 1, MaskedEq(0xffff), *request)?;
            }
            // Of several filters the harshest answer counts, so the second must let these by.
            rules.any(VMM_REFUSED);
            let mut refused = Rules::default();
            refused.any(VMM_REFUSED);
            return Ok(vec![
                refused.compile(refuse, SeccompAction::Allow)?,
                rules.compile(SeccompAction::Allow, SeccompAction::KillProcess)?,
            ]);
        }
        Role::Qemu => rules.any(QEMU),
        Role::Parser => {}
        Role::Files => {
            rules.any(FILES);
            rules.any(if has_owners { &[SYS_fchownat] } else { &[] });
        }
        Role::Broker => {
            rules.any(BROKER);
            rules.only(SYS_ioctl, 1, Eq, FIONREAD)?;
            rules.only(SYS_socket, 0, Eq, bits(AF_INET))?;
            rules.only(SYS_socket, 0, Eq, bits(AF_INET6))?;
        }
    }
    Ok(vec![rules.compile(SeccompAction::Allow, refuse)?])
}

fn bits(constant: c_int) -> u64 {
    constant.cast_unsigned().into()
}

#[derive(Default)]
struct Rules(BTreeMap<c_long, Vec<SeccompRule>>);

impl Rules {
    fn any(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().map(|call| (*call, Vec::new())));
    }

    /// Adds one more value of an argument with which `call` matches.
    fn only(&mut self, call: c_long, argument: u8, test: SeccompCmpOp, value: u64) -> Result<()> {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        self.0.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        Ok(())
    }

    fn compile(self, matched: SeccompAction, otherwise: SeccompAction) -> Result<BpfProgram> {
        Ok(SeccompFilter::new(self.0, otherwise, matched, TargetArch::x86_64)?.try_into()?)
    }
}
