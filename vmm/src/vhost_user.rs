//! Serves the vsock device to an emulator, over vhost-user.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use casemate_jailer::inherited;
use casemate_protocol::machine;
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::QueueT;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic};
use vmm_sys_util::epoll::EventSet;

use crate::memory::Memory;
use crate::process::exit;
use crate::virtio::{self, Device, Ring, Vsock};

/// Receive and transmit. The emulator keeps the event queue to itself.
const QUEUES: usize = 2;
/// The daemon takes the numbers up to `QUEUES` for its own events.
const HOST_EVENT: u64 = QUEUES as u64 + 1;

/// Returns when the emulator has gone.
pub fn serve(listener: RawFd, vsock: &machine::Vsock) -> Result<()> {
    let mut listener = Listener::from(UnixListener::from(inherited(listener)?));
    let device = Vsock::inherit(vsock)?;
    let host_events = device.host_events().context("vsock has no events")?;
    let memory = GuestMemoryAtomic::new(Memory::new());
    let backend = Arc::new(Mutex::new(Backend { device, memory: memory.clone() }));
    let failed = |error| anyhow!("vhost-user failed: {error}");

    let mut daemon = VhostUserDaemon::new("vhost-user".into(), backend, memory).map_err(failed)?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(
            host_events,
            EventSet::IN | EventSet::EDGE_TRIGGERED,
            HOST_EVENT,
        )?;
    }
    daemon.start(&mut listener).map_err(failed)?;
    drop(listener);
    // Dropping the daemon would wait for its worker, which has no end.
    exit(match daemon.wait() {
        Err(vhost_user_backend::Error::HandleRequest(vhost::vhost_user::Error::Disconnected)) => {
            Ok(())
        }
        result => result.map_err(failed),
    })
}

struct Backend {
    device: Vsock,
    memory: GuestMemoryAtomic<Memory>,
}

impl VhostUserBackendMut for Backend {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        // QEMU's virtio-mmio offers the driver this many, whatever the device.
        1024
    }

    fn features(&self) -> u64 {
        virtio::offered_features(&self.device) | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    /// The daemon sets it on the queues, which is all that it takes.
    fn set_event_idx(&mut self, _: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        self.device.config().into_iter().skip(offset as usize).take(size as usize).collect()
    }

    fn update_memory(&mut self, memory: GuestMemoryAtomic<Memory>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn stop_vring(&mut self, _: u32) -> io::Result<()> {
        self.device.reset();
        Ok(())
    }

    fn handle_event(
        &mut self,
        _: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _: usize,
    ) -> io::Result<()> {
        // It is the only device here, so its next turn can follow at once.
        while self.turn(vrings)? {}
        Ok(())
    }
}

impl Backend {
    /// Says whether the device needs another.
    fn turn(&mut self, vrings: &[VringMutex]) -> io::Result<bool> {
        let memory = self.memory.memory();
        let mut vrings: Vec<_> = vrings.iter().map(VringT::get_mut).collect();
        if !vrings.iter().all(|vring| vring.is_enabled() && vring.get_queue().is_valid(&*memory)) {
            return Ok(false);
        }
        let mut rings: Vec<_> =
            vrings.iter_mut().map(|vring| Ring::new(vring.get_queue_mut(), &memory)).collect();
        let interrupts = (self.device.work(&mut rings)).and_then(|()| {
            rings.iter_mut().map(Ring::needs_interrupt).collect::<Result<Vec<_>, _>>()
        });
        // vhost-user has no way to ask the driver for a reset, and an error here would only end
        // the daemon's worker and leave the guest hanging.
        let Ok(interrupts) = interrupts else {
            exit(Err(anyhow!("the guest broke the rules of its vsock queues")));
        };
        let is_over_budget = rings.iter().any(Ring::is_over_budget);
        for (vring, _) in vrings.iter().zip(interrupts).filter(|(_, needed)| *needed) {
            vring.signal_used_queue()?;
        }
        Ok(is_over_budget)
    }
}
