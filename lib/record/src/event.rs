//! What can be recorded.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Crossing, Decision, FileEvent, Kept, Oversight, Part};

/// Names a template.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lineage {
    /// The name that the user gave it.
    pub name: String,
    /// Its id, which no other has.
    pub id: String,
    /// The id of the run that it was made from.
    pub run: String,
    /// If that was a clone, the ids of the runs that it descends from, the earliest first.
    pub ancestors: Vec<String>,
}

impl Lineage {
    /// The ids of all the runs whose memory is in it, the earliest first.
    pub fn runs(&self) -> impl Iterator<Item = &String> {
        self.ancestors.iter().chain([&self.run])
    }
}

/// One entry in a run's record, before it gets its number and time.
#[derive(Debug, Serialize)]
#[serde(tag = "kind")]
pub enum Event {
    /// A sandbox is about to start. Always the first event.
    #[serde(rename = "run.start")]
    RunStart {
        /// The run's id.
        run: String,
        /// The name that the user gave it.
        name: Option<String>,
        /// The version of Casemate.
        casemate: &'static str,
        /// `kvm` or `emulated`.
        engine: &'static str,
        /// The number of vCPUs.
        cpus: u8,
        /// Memory in MiB.
        memory_mib: u32,
        /// The kernel's digest.
        kernel: String,
        /// The initramfs's digest.
        initramfs: String,
        /// The root disk's digest. A pod has none.
        image: Option<String>,
        /// The image's name, unless it is the built-in one.
        image_reference: Option<String>,
        /// The digest of the image's manifest, if it had one.
        image_manifest: Option<String>,
        /// The driver layer's digest, if there is one.
        driver: Option<String>,
        /// The size of the scratch disk in MiB.
        disk_mib: u32,
        /// Each published address on the host, with the guest's port for it.
        published: Vec<Published>,
        /// The digest of the blob that holds the effective policy.
        policy: String,
        /// The key of the collector that the policy names.
        witness: Option<String>,
        /// For a clone, where it comes from. Its kernel, initramfs and image are the template's.
        template: Option<Box<Lineage>>,
    },
    /// The guest is about to be stopped for a snapshot.
    #[serde(rename = "template.create")]
    TemplateCreate {
        /// The template's name.
        name: String,
        /// Its id, which no other has.
        id: String,
    },
    /// The snapshot has been stored or given up. The guest may have gone on since it was taken.
    #[serde(rename = "template.end")]
    TemplateEnd {
        /// The template's id.
        id: String,
        /// Whether the snapshot is whole, and is about to be given its name.
        complete: bool,
    },
    /// The supervisor has put itself, and so every jail to come, under these limits.
    #[serde(rename = "limits.set")]
    LimitsSet {
        /// The version of cgroups.
        cgroup: u8,
        /// The most memory for all of the sandbox's processes, in MiB.
        memory_mib: u32,
        /// The most CPUs' worth of time.
        cpus: u8,
        /// The most threads.
        threads: u32,
    },
    /// The host gave the sandbox no cgroup, so only the size of its VM limits it.
    #[serde(rename = "limits.missing")]
    LimitsMissing {
        /// Why.
        reason: String,
    },
    /// A jail was checked, and its program is about to run.
    #[serde(rename = "jail.start")]
    JailStart {
        /// `vmm`, `qemu`, `broker` or `files`.
        role: &'static str,
        /// Its process id on the host.
        pid: u32,
        /// When it started, in clock ticks since boot. With the id, that names one process.
        started: u64,
        /// Its user id on the host.
        uid: u32,
        /// The controls that were found in force.
        checks: Vec<JailCheck>,
        /// The kernel's version of Landlock, which decides how much that control covers.
        landlock_abi: u32,
    },
    /// The guest's init has spoken.
    #[serde(rename = "guest.ready")]
    GuestReady,
    /// The guest is about to be asked for one of an orchestrator's containers.
    #[serde(rename = "container.create")]
    ContainerCreate {
        /// Its number within the run.
        container: u32,
        /// The orchestrator's id for it.
        id: String,
        /// The directory of its bundle.
        bundle: String,
        /// The numbers of the shares that it gets, its root first.
        shares: Vec<u32>,
        /// The settings of its bundle that mean nothing in a VM.
        not_applied: Vec<String>,
    },
    /// The guest is about to be asked to change a container.
    #[serde(rename = "container.change")]
    ContainerChange {
        /// The container.
        container: u32,
        /// `pause`, `resume`, `limit`, `signal` for one to all of its processes, or `remove`.
        change: &'static str,
    },
    /// The host is about to listen for a pod at just these addresses.
    #[serde(rename = "net.listen")]
    Listen {
        /// In the pod's network namespace.
        addresses: Vec<SocketAddr>,
    },
    /// The guest is about to be asked to start a process.
    #[serde(rename = "process.start")]
    ProcessStart {
        /// Its number within the run.
        process: u32,
        /// Its container's number within the run.
        container: u32,
        /// The digest of the blob that holds the arguments, each followed by a zero byte.
        args: String,
        /// The start of the command line, for people.
        command: String,
        /// Who it is to run as. Empty is root.
        user: String,
        /// Its working directory.
        workdir: String,
        /// Whether it gets a terminal.
        terminal: bool,
    },
    /// A signal is about to be passed to a process.
    #[serde(rename = "process.signal")]
    ProcessSignal {
        /// The process.
        process: u32,
        /// The signal's number.
        signal: i32,
    },
    /// The guest is about to be asked to kill a process and all that it started.
    #[serde(rename = "process.kill")]
    ProcessKill {
        /// The process.
        process: u32,
        /// `timeout`, or `abandoned` if whoever started it has gone.
        reason: &'static str,
    },
    /// The guest says that a process has ended, or could not start.
    #[serde(rename = "process.exit")]
    ProcessExit {
        /// The process.
        process: u32,
        /// Its status as a shell would give it.
        exit_code: u8,
        /// Whether the guest's kernel killed it, or anything that it started, for lack of memory.
        out_of_memory: bool,
    },
    /// A credential's source is about to be read again, as its lifetime has passed.
    #[serde(rename = "credential.renew")]
    CredentialRenew {
        /// The credential's name.
        credential: String,
        /// `env`, `file` or `command`.
        from: &'static str,
    },
    /// That renewal has failed.
    #[serde(rename = "credential.fail")]
    CredentialFail {
        /// The credential's name.
        credential: String,
        /// Why.
        reason: String,
    },
    /// Files are about to be copied.
    #[serde(rename = "copy.start")]
    CopyStart {
        /// The copy's number within the run.
        copy: u32,
        /// `in` to the guest, or `out` of it.
        direction: &'static str,
        /// The path on the host.
        host_path: String,
        /// The path in the guest.
        guest_path: String,
        /// For a copy out, the number that its `file` events have for `share`.
        #[serde(skip_serializing_if = "Option::is_none")]
        share: Option<u32>,
        /// For a copy out, what `guest_path` becomes on the host, with links followed.
        #[serde(skip_serializing_if = "Option::is_none")]
        destination: Option<String>,
    },
    /// A copy is over.
    #[serde(rename = "copy.end")]
    CopyEnd {
        /// The copy.
        copy: u32,
        /// The files, directories and links that the host sent or wrote.
        entries: u64,
        /// The bytes in the files.
        bytes: u64,
        /// Whether all of it arrived.
        complete: bool,
    },
    /// The guest is about to be given some of the host's files.
    #[serde(rename = "share.add")]
    ShareAdd {
        /// The share's number within the run.
        share: u32,
        /// Its path on the host, with links followed.
        host_path: String,
        /// The number of the file system that holds it.
        device: u64,
        /// Its path in the guest.
        guest_path: String,
        /// Whether the guest may change it.
        writable: bool,
        /// Whether its server acts for every owner of its files, as that of a container does.
        all_owners: bool,
        /// The first of the secret files that it hides by default, by their paths in it.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        hidden: Vec<String>,
        /// The rule that allows it.
        #[serde(flatten)]
        decision: Decision,
    },
    /// The host has renamed a share, or a directory above it.
    #[serde(rename = "share.move")]
    ShareMove {
        /// The share.
        share: u32,
        /// Its path on the host now.
        host_path: String,
    },
    /// One of the host's PCI functions is this run's alone.
    #[serde(rename = "gpu.lease")]
    GpuLease {
        /// Its address on the host.
        address: String,
        /// What it is.
        model: String,
        /// Its IOMMU group.
        iommu_group: Option<u32>,
        /// Its NUMA node, if the host names one.
        numa_node: Option<u32>,
        /// The ways in which the host can reset it. With none, it is as its last tenant left it.
        reset_methods: Vec<String>,
        /// Whether its last tenant's supervisor ended without giving it back.
        abandoned: bool,
    },
    /// Whether an operator's image has been run on it since its last tenant.
    #[serde(rename = "gpu.scrub")]
    GpuScrub {
        /// The function.
        address: String,
        /// Whether one has, and exited with 0.
        scrubbed: bool,
        /// The id of that run, if it was made for this one.
        by: Option<String>,
    },
    /// It has been reset, or has not.
    #[serde(rename = "gpu.reset")]
    GpuReset {
        /// The function.
        address: String,
        /// Before or after the guest had it.
        when: Reset,
        /// What came of it.
        result: ResetResult,
        /// For a failure, the reason.
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// The run is about to let go of it.
    #[serde(rename = "gpu.release")]
    GpuRelease {
        /// The function.
        address: String,
        /// Whether it is kept from further tenants.
        quarantined: bool,
    },
    /// A part of the task, the material or the output has been kept, or left out.
    #[serde(rename = "evidence.keep")]
    Keep(Kept),
    /// Every process of the sandbox has ended. Always the last event of a sealed log.
    #[serde(rename = "run.end")]
    RunEnd {
        /// What ended it.
        outcome: Outcome,
        /// For a failure, the reason.
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// Something that the supervisor saw or did.
    #[serde(untagged)]
    Oversight(Oversight),
    /// Something that the broker saw.
    #[serde(untagged)]
    Crossing(Crossing),
    /// Something that a share's server saw.
    #[serde(untagged)]
    File {
        /// What it was.
        #[serde(flatten)]
        event: FileEvent,
        /// The share's number within the run.
        share: u32,
    },
}

impl Event {
    pub(crate) fn origin(&self) -> &'static str {
        match self {
            Self::ProcessExit { .. }
            | Self::Keep(Kept { part: Part::Process { .. } | Part::Output { .. }, .. }) => {
                "reported"
            }
            _ => "observed",
        }
    }
}

/// A port of the guest that can be reached from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Published {
    /// Where the host listens.
    pub address: SocketAddr,
    /// The guest's port.
    pub port: u16,
}

/// One control of a jail that was found in force.
#[derive(Debug, Serialize)]
pub struct JailCheck {
    /// The control.
    pub control: &'static str,
    /// Where the supervisor saw it.
    pub by: &'static str,
}

/// Which of a run's two resets of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reset {
    /// Before its guest starts.
    Before,
    /// When its guest has gone.
    After,
}

/// What came of a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ResetResult {
    /// The kernel did it, and the device answered afterwards.
    Done,
    /// The device has no reset method.
    Unavailable,
    /// It or another function of its group could not be reset.
    Failed,
}

/// What ended a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Its work was over.
    Finished,
    /// Its time ran out.
    Timeout,
    /// The user ended it.
    Interrupted,
    /// `casemate stop` ended it.
    Stopped,
    /// `casemate contain` or a canary ended it.
    Terminated,
    /// The sandbox broke.
    Failed,
}
