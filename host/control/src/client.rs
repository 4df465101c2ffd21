//! A connection to a sandbox's supervisor.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use casemate_protocol::{frame, handoff};
use casemate_record::Containment;
use casemate_state::{is_running, socket_path};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::api::{Call, Request, Response, Version};
use crate::error::{Error, Result};
use crate::process::{ExitStatus, Seconds};

/// How long a supervisor has to finish, past the command's time to stop, before it is killed.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(30);

/// A connection to a running sandbox. It is good for one request.
pub struct Client {
    directory: PathBuf,
    /// The connection.
    pub socket: UnixStream,
    /// The container that the request is about. By default, the only one.
    pub container: Option<String>,
    /// Gets each line that the supervisor has for the user.
    pub note: fn(&str),
}

impl Client {
    /// Connects to the sandbox whose run has this directory, unless it has ended.
    pub fn connect(directory: &Path) -> Result<Option<Self>> {
        let handle = File::open(directory)?;
        let socket = loop {
            match UnixStream::connect(socket_path(&handle)) {
                Ok(socket) => break socket,
                Err(_) if !is_running(directory) => return Ok(None),
                // Its supervisor has only just started, or is about to exit.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused
                    ) =>
                {
                    thread::sleep(Duration::from_millis(10));
                }
                Err(error) => {
                    return Err(Error::io("cannot reach the sandbox's supervisor")(error));
                }
            }
        };
        Ok(Some(Self { directory: directory.into(), socket, container: None, note: |_| () }))
    }

    /// Sends the request, and gives the first response.
    pub fn call(&self, request: Request) -> Result<Response> {
        self.send(request)?;
        self.response()
    }

    /// The same, for a request that is answered with [`Response::Done`].
    pub fn perform(&self, request: Request) -> Result<()> {
        match self.call(request)? {
            Response::Done => Ok(()),
            Response::Exited { status: ExitStatus::NotStarted { reason, .. } } => {
                Err(Error::Refused(reason))
            }
            Response::Exited { .. } => Err(Error::Ended),
            _ => Err(Error::Unexpected),
        }
    }

    /// The next response that is no note.
    pub fn response(&self) -> Result<Response> {
        loop {
            match frame::read(&self.socket) {
                Ok(Some(Response::Note { text })) => (self.note)(&text),
                Ok(Some(Response::Error { message })) => return Err(Error::Refused(message)),
                Ok(Some(response)) => return Ok(response),
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Err(Error::Unexpected);
                }
                Ok(None) | Err(_) => return Err(Error::Ended),
            }
        }
    }

    /// The descriptors that follow [`Response::Streams`].
    pub fn streams(&self, count: usize) -> Result<Vec<UnixStream>> {
        (0..count).map(|_| Ok(handoff::accept(&self.socket)?.ok_or(Error::Ended)?.1)).collect()
    }

    /// Returns when the supervisor, and so the sandbox, has ended.
    pub fn stop(self, grace: Duration) -> Result<()> {
        self.end(Request::Stop { grace: Seconds(grace) }, grace)
    }

    /// Ends a pod's VM, unless it has a container.
    pub fn stop_if_empty(self) -> Result<()> {
        self.perform(Request::StopIfEmpty {})?;
        self.expect_end(2 * SHUTDOWN_LIMIT, "the pod's VM has not ended")
    }

    /// Returns when the supervisor says that it is done, or to terminate, when that has ended.
    pub fn contain(self, action: Containment) -> Result<()> {
        if action == Containment::Terminate {
            return self.end(Request::Contain { action }, Duration::ZERO);
        }
        self.socket.set_read_timeout(Some(SHUTDOWN_LIMIT))?;
        self.perform(Request::Contain { action }).or_else(|_| {
            let silent = "its supervisor does not answer: `terminate` needs no answer";
            self.expect_end(Duration::from_secs(1), silent)
        })
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        let socket = self.socket.try_clone()?;
        Ok(Self { directory: self.directory.clone(), socket, container: None, note: self.note })
    }

    fn send(&self, request: Request) -> Result<()> {
        let call = Call { version: Version, container: self.container.clone(), request };
        frame::write(&self.socket, &call).map_err(|error| match error.kind() {
            ErrorKind::BrokenPipe => Error::Ended,
            _ => Error::io("cannot send the request")(error),
        })
    }

    /// Ends the sandbox whatever state its supervisor is in, and whichever version of the API it speaks.
    fn end(self, request: Request, grace: Duration) -> Result<()> {
        let peer = rustix::net::sockopt::socket_peercred(&self.socket);
        let supervisor = peer.and_then(|peer| pidfd_open(peer.pid, PidfdFlags::empty()));
        let signal =
            |signal| pidfd_send_signal(supervisor.as_ref().map_err(|errno| *errno)?, signal);
        let start = Instant::now();
        let limit = grace.saturating_add(SHUTDOWN_LIMIT);
        self.socket.set_read_timeout(Some(limit))?;
        if let Err(Error::Refused(_) | Error::Unexpected) = self.call(request) {
            // The first is passed on to the command, and the second ends the sandbox.
            for wait in [grace.max(Duration::from_millis(100)), Duration::ZERO] {
                let _ = signal(Signal::TERM);
                self.ends_within(wait);
            }
        }
        if self.ends_within(limit.saturating_sub(start.elapsed())) {
            return Ok(());
        }
        tracing::debug!("the supervisor has not ended in time, and is killed");
        let failure = Error::io("its supervisor neither answers nor can be killed");
        signal(Signal::KILL).map_err(|errno| failure(errno.into()))?;
        self.expect_end(SHUTDOWN_LIMIT, "its supervisor has been killed, and has not ended")
    }

    fn expect_end(&self, limit: Duration, otherwise: &'static str) -> Result<()> {
        self.ends_within(limit).then_some(()).ok_or(Error::Unresponsive(otherwise))
    }

    fn ends_within(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while is_running(&self.directory) && start.elapsed() < limit {
            thread::sleep(Duration::from_millis(5));
        }
        !is_running(&self.directory)
    }
}
