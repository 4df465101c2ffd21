//! Accepts the control socket's clients, and passes on what they say.

use std::fs::File;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use casemate_protocol::{frame, handoff};

use super::{Answer, Call, Remark};
use crate::pod::Ask;

/// The most clients at once.
const CLIENT_LIMIT: usize = 256;

/// From one client.
#[derive(Debug)]
pub enum Heard {
    Call(Caller, Call),
    Remark(Remark),
    Left,
}

/// The way to answer a client. Answers are few and small, so none waits. That a client has gone
/// shows as [`Heard::Left`].
#[derive(Clone, Debug)]
pub struct Caller(Arc<UnixStream>);

impl Caller {
    pub(crate) fn answer(&self, answer: &Answer) {
        let _ = frame::write(&*self.0, answer);
    }

    pub(crate) fn uid(&self) -> io::Result<u32> {
        Ok(rustix::net::sockopt::socket_peercred(&*self.0)?.uid.as_raw())
    }

    pub(crate) fn hand_over(&self, streams: &[UnixStream]) {
        self.answer(&Answer::Streams(streams.len()));
        if streams.iter().any(|stream| handoff::send(&*self.0, 0, stream).is_err()) {
            let _ = self.0.shutdown(std::net::Shutdown::Both);
        }
    }
}

/// Listens in `directory`. `deliver` gets each client's number with what it says.
pub(crate) fn listen(
    directory: &File,
    deliver: impl Fn(u32, Heard) + Send + Sync + 'static,
) -> io::Result<()> {
    let listener = UnixListener::bind(casemate_state::socket_path(directory))?;
    let deliver = Arc::new(deliver);
    thread::Builder::new().spawn(move || {
        for number in 0.. {
            let Ok((client, _)) = listener.accept() else {
                // Out of descriptors, which time may fix.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            if is_ours(&client) {
                let deliver = deliver.clone();
                let serve = move || {
                    let is_full = Arc::strong_count(&deliver) > CLIENT_LIMIT + 1;
                    converse(client.into(), is_full, |heard| deliver(number, heard));
                };
                let _ = thread::Builder::new().spawn(serve);
            }
        }
    })?;
    Ok(())
}

/// The directories above the socket keep others out too, unless someone has opened them up.
fn is_ours(client: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(client)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid() || peer.uid.is_root())
}

fn converse(client: Arc<UnixStream>, is_full: bool, deliver: impl Fn(Heard)) {
    let caller = Caller(client.clone());
    let refuse = |reason| caller.answer(&Answer::Refused(reason));
    match frame::read(&*client) {
        Ok(Some(Call::Exec(_) | Call::Copy(_) | Call::Pod(Ask::Exec(..)))) if is_full => {
            refuse(format!("a sandbox takes {CLIENT_LIMIT} commands and copies at once"));
        }
        Ok(Some(call)) => {
            deliver(Heard::Call(caller, call));
            while let Ok(Some(remark)) = frame::read(&*client) {
                deliver(Heard::Remark(remark));
            }
            deliver(Heard::Left);
        }
        Ok(None) => {}
        Err(error) => refuse(format!("its supervisor does not understand the request: {error}")),
    }
}
