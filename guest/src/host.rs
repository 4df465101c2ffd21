//! The control connection to the supervisor.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::control::Notice;
use casemate_protocol::{CONTROL_PORT, VERSION, frame};
use socket2::Socket;

use crate::threads::lock;
use crate::vsock;

pub const DRIVERS: &str = "the kernel needs ACPI, virtio-mmio and virtio-vsock";

/// Sends notices to the host, from any thread.
#[derive(Clone)]
pub struct Host {
    socket: Arc<Mutex<Socket>>,
    has_failed: Arc<AtomicBool>,
}

impl Host {
    /// If the host has gone, the loop that reads from it ends the guest.
    pub fn notify(&self, notice: &Notice) {
        let _ = frame::write(&*lock(&self.socket), notice);
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::SeqCst)
    }

    /// No request is served after this. Init stays up until the host hangs up, since powering off
    /// could lose the reason on its way.
    pub fn fail(&self, error: impl Display) {
        self.has_failed.store(true, Ordering::SeqCst);
        self.notify(&Notice::Failed(reason(error)));
    }
}

/// An error with its sources, cut to fit in a notice however it is escaped.
pub fn reason(error: impl Display) -> String {
    format!("{error:#}").chars().take(500).collect()
}

/// Connects and says hello. Requests are read from the socket.
pub fn handshake() -> Result<(Socket, Host)> {
    let control = vsock::connect(CONTROL_PORT).context(DRIVERS)?;
    let host = Host { socket: Arc::new(control.try_clone()?.into()), has_failed: Arc::default() };
    host.notify(&Notice::Hello { version: VERSION });
    Ok((control, host))
}
