//! Stops the guest, sends all that it is to the supervisor, and lets it go on.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use casemate_protocol::snapshot::{Header, PIECE_LIMIT, Part};
use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use kvm_ioctls::VmFd;

use crate::arch;
use crate::memory::{self, Memory, PAGE};
use crate::process::{exit, lock};
use crate::state::Writer;
use crate::vcpu::{Bus, Vcpus};

/// It is on the devices' own thread, so none of them works while a snapshot is taken.
pub struct Snapshotter {
    pub supervisor: UnixStream,
    pub vm: Arc<VmFd>,
    pub model: arch::CpuModel,
    pub memory: &'static Memory,
    pub vcpus: Vcpus,
    pub bus: &'static Bus,
}

impl Snapshotter {
    fn take(&self) -> Result<()> {
        ensure!(self.bus.pci.is_none(), "the state of the host's devices cannot be saved");
        let stopped = self.vcpus.stop()?;
        let mut state = Writer::new();
        memory::save(self.memory, &mut state, |at, bytes| {
            self.send_sparse(Part::Memory, at, bytes)
        })?;
        arch::save(&self.vm, &self.model, stopped.vcpus(), &mut state)?;
        lock(&self.bus.ports).save(&mut state);
        for transport in &self.bus.transports {
            let transport = lock(transport);
            transport.save(&mut state);
            transport
                .contents(&mut |at, bytes| self.send_sparse(Part::Disk, at, bytes).map(drop))?;
        }
        let pieces = (0..).step_by(PIECE_LIMIT).zip(state.bytes().chunks(PIECE_LIMIT));
        pieces.into_iter().try_for_each(|(offset, bytes)| self.send(Part::State, offset, bytes))
    }

    /// Leaves out the pages that are all zeros, and says whether there were others.
    fn send_sparse(&self, part: Part, offset: u64, bytes: &[u8]) -> Result<bool> {
        let is_used: Vec<_> =
            bytes.chunks(PAGE).map(|page| *page != [0; PAGE][..page.len()]).collect();
        let mut start = 0;
        for run in is_used.chunk_by(PartialEq::eq) {
            let end = bytes.len().min(start + run.len() * PAGE);
            if run[0] {
                self.send(part, offset + start as u64, &bytes[start..end])?;
            }
            start = end;
        }
        Ok(is_used.contains(&true))
    }

    fn send(&self, part: Part, offset: u64, bytes: &[u8]) -> Result<()> {
        let header = Header { part, offset, length: bytes.len() };
        let mut to = &self.supervisor;
        to.write_all(header.encode().as_flattened())?;
        Ok(to.write_all(bytes)?)
    }
}

impl MutEventSubscriber for Snapshotter {
    fn init(&mut self, ops: &mut EventOps) {
        if let Err(error) = ops.add(Events::new(&self.supervisor, EventSet::IN)) {
            exit(Err(error).context("cannot wait for requests for snapshots"));
        }
    }

    /// If the supervisor has stopped listening, the guest goes on without snapshots.
    fn process(&mut self, events: Events, ops: &mut EventOps) {
        let served = self.supervisor.read_exact(&mut [0]).map_err(Into::into).and_then(|()| {
            let failure = self.take().err().map(|error| format!("{error:#}"));
            self.send(Part::End, 0, failure.unwrap_or_default().as_bytes())
        });
        if served.is_err() {
            let _ = ops.remove(events);
        }
    }
}
