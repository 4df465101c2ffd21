//! What a sandbox is to be.

use std::fs::File;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use casemate_images::Image;
use casemate_jailer::Limits;
use casemate_policy::Policy;
use casemate_record::Published;

use crate::{Assignment, Engine, GpuRequest, Template};

/// Room for 64 vCPUs, QEMU's workers, and a thread for each client of the control socket.
const THREAD_LIMIT: u32 = 1024;

/// What sandbox to make.
pub struct Spec {
    /// A name to find it by.
    pub name: Option<String>,
    /// What runs it.
    pub engine: Engine,
    /// Its root. The containers of a pod bring their own.
    pub image: Option<Image>,
    /// The number of vCPUs.
    pub cpus: u8,
    /// Memory in MiB.
    pub memory_mib: u32,
    /// The size of the scratch disk in MiB.
    pub disk_mib: u32,
    /// The host's devices that it gets.
    pub gpus: GpuRequest,
    /// The name of a driver layer, or `none`. By default it is that of its GPUs' vendor.
    pub driver: Option<String>,
    /// The user's own kernel.
    pub kernel: Option<PathBuf>,
    /// What it is a clone of. Its image and its sizes must be those of the template.
    pub template: Option<Arc<Template>>,
    /// What it may do.
    pub policy: Policy,
    /// What is kept with its evidence, if its policy has that kept.
    pub assignment: Assignment,
    /// The files that the policy came from, which no share lets the guest change. They are absolute.
    pub policy_files: Vec<PathBuf>,
    /// What its operator has for other sandboxes.
    pub estate: Estate,
    /// For a pod, where its broker is on the network.
    pub network: Option<Network>,
    /// The ways in. A host port of 0 is any that is free.
    pub published: Vec<Published>,
    /// How long its guest has to come up.
    pub boot_timeout: Duration,
}

/// What an operator's sandboxes must not reach of each other's.
#[derive(Default)]
pub struct Estate {
    /// Their secrets are hidden, and no link is followed where they let a guest write.
    pub policies: Vec<Policy>,
    /// A directory to hide besides Casemate's home. It is absolute.
    pub state: Option<PathBuf>,
}

/// A pod's place on the network.
#[derive(Default)]
pub struct Network {
    /// Its namespace, unless that is the supervisor's own.
    pub namespace: Option<File>,
    /// The `resolv.conf` that works there, unless that is the host's.
    pub resolver: Option<Vec<u8>>,
}

impl Spec {
    /// A small sandbox that may do nothing.
    pub fn minimal(engine: Engine, image: Image, boot_timeout: Duration) -> Self {
        Self {
            name: None,
            engine,
            image: Some(image),
            cpus: 1,
            memory_mib: 256,
            disk_mib: 64,
            gpus: GpuRequest::default(),
            driver: None,
            kernel: None,
            template: None,
            policy: Policy::default(),
            assignment: Assignment::default(),
            policy_files: Vec::new(),
            estate: Estate::default(),
            network: None,
            published: Vec::new(),
            boot_timeout,
        }
    }

    pub(crate) fn network_namespace(&self) -> Option<&File> {
        self.network.as_ref()?.namespace.as_ref()
    }

    /// Binds the published ports, and fills in those that the kernel picked.
    pub(crate) fn listen(&mut self) -> Result<Vec<(TcpListener, u16)>> {
        let bind = |Published { address, port }: &mut Published| {
            let listener = TcpListener::bind(*address)
                .with_context(|| format!("cannot publish port {port} on {address}"))?;
            *address = listener.local_addr()?;
            Ok((listener, *port))
        };
        self.published.iter_mut().map(bind).collect()
    }

    /// For all of its processes on the host. Beyond the guest's memory they need page tables,
    /// connections' buffers and the disks' cached pages, and QEMU its translated code. Devices'
    /// BARs need page tables as memory does: some kernels map all of one, in small pages, at the
    /// first touch. A clone has a bit for each sector of its disk.
    pub(crate) fn limits(&self, bar_mib: u32) -> Limits {
        let allowance = if self.engine == Engine::Kvm { 256 } else { 640 };
        let bitmap = self.template.as_ref().map_or(0, |_| self.disk_mib / 4096);
        let tables = self.memory_mib / 128 + bar_mib / 128;
        let memory_mib = self.memory_mib + tables + allowance + bitmap;
        Limits { memory_mib, cpus: self.cpus, threads: THREAD_LIMIT }
    }
}
