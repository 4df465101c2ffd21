//! Serves the supervisor's requests.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use casemate_protocol::control::{ContainerId, Notice, Request};
use casemate_protocol::{CONTROL_PORT, STREAM_PORT, VERSION, frame};
use rustix::time::ClockId;
use socket2::Socket;

use crate::container::Container;
use crate::net::Network;
use crate::process::Processes;
use crate::{background, lock, relay, vsock};

/// The way to tell the host something, from any thread.
#[derive(Clone)]
pub struct Host(Arc<Mutex<Socket>>);

impl Host {
    /// If the host has gone, the loop that reads from it ends the guest.
    pub fn tell(&self, notice: &Notice) {
        let _ = frame::write(&*lock(&self.0), notice);
    }
}

/// Text cut to fit in a notice, however it is escaped.
pub fn brief(text: &str) -> String {
    text.chars().take(500).collect()
}

/// Returns when the host hangs up.
pub fn serve() -> Result<()> {
    const DRIVERS: &str = "the kernel needs ACPI, virtio-mmio and virtio-vsock";
    let streams = vsock::listen(STREAM_PORT).context(DRIVERS)?;
    let control = vsock::connect(CONTROL_PORT).context(DRIVERS)?;
    let host = Host(Arc::new(Mutex::new(control.try_clone()?)));
    host.tell(&Notice::Hello { version: VERSION });

    let processes = Processes::new(host.clone());
    let attach = processes.clone();
    background(move || {
        loop {
            let (socket, processes) = (relay::accept(&streams), attach.clone());
            background(move || processes.attach(&socket));
        }
    });
    let mut guest =
        Guest { containers: HashMap::new(), processes, host: host.clone(), network: None };
    while let Some(request) = frame::read(&control)? {
        if let Err(error) = guest.handle(request) {
            host.tell(&Notice::Failed(brief(&format!("{error:#}"))));
        }
    }
    Ok(())
}

struct Guest {
    containers: HashMap<ContainerId, Container>,
    processes: Processes,
    host: Host,
    network: Option<Arc<Network>>,
}

impl Guest {
    fn handle(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Configure { hostname, now } => {
                configure(&hostname, now)?;
                self.network = Some(Network::capture()?);
            }
            Request::CreateContainer { container, disk } => {
                self.containers.insert(container, Container::create(&disk)?);
            }
            Request::Flush => {
                let (network, host) = (self.network.clone(), self.host.clone());
                background(move || {
                    network.inspect(|network| network.flush());
                    host.tell(&Notice::Flushed);
                });
            }
            Request::RemoveContainer(container) => drop(self.containers.remove(&container)),
            Request::Spawn { process, container, command } => {
                self.processes.spawn(process, self.containers.get(&container), &command);
            }
            Request::Signal { process, signal, group } => {
                self.processes.signal(process, signal, group)
            }
        }
        Ok(())
    }
}

fn configure(hostname: &str, now: SystemTime) -> Result<()> {
    rustix::time::clock_settime(ClockId::Realtime, now.duration_since(UNIX_EPOCH)?.try_into()?)?;
    Ok(rustix::system::sethostname(hostname.as_bytes())?)
}
