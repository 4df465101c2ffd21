//! Joins this process's streams and signals to those of a process in the guest.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use casemate_protocol::frame;

use crate::api::{Request, Response, Update};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::process::{ExitStatus, ProcessSpec};
use crate::signals::{self, SignalAction};
use crate::stream;
use crate::terminal::{Raw, terminal_size};

/// A connection that holds a process. Dropping it kills the process.
pub struct Attachment {
    client: Client,
    sender: Sender<Event>,
    events: Receiver<Event>,
    /// Whether a thread has taken over reading the responses.
    has_reader: bool,
}

enum Event {
    Response(Result<Response>),
    Signal(SignalAction),
    /// One of the output streams has ended.
    Drained,
    Failed(Error),
}

impl Client {
    /// Runs a process on this one's streams and signals.
    pub fn exec(self, process: ProcessSpec) -> Result<ExitStatus> {
        let has_stdin = process.stdin;
        let is_raw = has_stdin && process.terminal.is_some();
        let started = self.call(Request::Exec { process: process.into() })?;
        let mut attachment = Attachment::new(self);
        signals::watch(&[], attachment.signal_handler())?;
        attachment.relay(started, has_stdin, is_raw)
    }

    /// Starts the sandbox's own process on this one's streams, and waits until the sandbox has ended.
    pub fn run(self, process: &ProcessSpec) -> Result<ExitStatus> {
        let started = self.call(Request::Start { attach: true })?;
        let mut attachment = Attachment::new(self);
        attachment.relay(started, process.stdin, process.stdin && process.terminal.is_some())?;
        attachment.wait_removed()
    }
}

impl Attachment {
    /// For a client that has asked for a container or a process.
    pub fn new(client: Client) -> Self {
        let (sender, events) = mpsc::channel();
        Self { client, sender, events, has_reader: false }
    }

    /// What passes a signal on. It gives false once the attachment is gone.
    pub fn signal_handler(&self) -> impl Fn(SignalAction) -> bool + Send + use<> {
        let sender = self.sender.clone();
        move |action| sender.send(Event::Signal(action)).is_ok()
    }

    /// Relays the streams that the response `started` announces, until the process has ended. With
    /// `is_raw`, our terminal is in raw mode meanwhile.
    pub fn relay(
        &mut self,
        started: Response,
        has_stdin: bool,
        is_raw: bool,
    ) -> Result<ExitStatus> {
        let Response::Streams { count } = started else { return exit_status(started) };
        let mut streams = self.client.streams(count)?.into_iter();
        let raw = is_raw.then(Raw::enter).transpose();
        let _raw = raw.map_err(Error::io("cannot take over the terminal"))?;
        // It may have changed while the guest was booting.
        self.send(&Update::Resize(terminal_size()));
        if let Some(stdin) = has_stdin.then(|| streams.next()).flatten() {
            let hang_up = self.signal_handler();
            self.spawn(move || {
                let copied = stream::copy_input(&stdin, hang_up);
                copied.map_err(Error::io("cannot read stdin")).err().map(Event::Failed)
            })?;
        }
        let mut outputs = streams.len();
        streams.next().map(|from| self.copy_output(from, io::stdout())).transpose()?;
        streams.next().map(|from| self.copy_output(from, io::stderr())).transpose()?;
        loop {
            match self.next()? {
                Event::Response(response) => return exit_status(response?),
                Event::Failed(error) => {
                    let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
                    self.send(&Update::Failed {
                        reason: format!("{error}{}", cause.unwrap_or_default()),
                    });
                    return Err(error);
                }
                Event::Drained if outputs > 1 => outputs -= 1,
                Event::Drained => self.send(&Update::Drained),
                Event::Signal(SignalAction::Forward { signal, group }) => {
                    self.send(&Update::Signal { signal, group });
                }
                Event::Signal(SignalAction::Resize(size)) => self.send(&Update::Resize(size)),
                Event::Signal(SignalAction::Suspend) => {}
                Event::Signal(SignalAction::Abort(signal)) => {
                    self.send(&Update::Interrupted { signal });
                    return Ok(ExitStatus::Interrupted { signal });
                }
            }
        }
    }

    /// Waits until the container is gone, and the record says so.
    pub fn wait_removed(mut self) -> Result<ExitStatus> {
        loop {
            if let Event::Response(response) = self.next()?
                && let Response::Removed { status } = response?
            {
                return Ok(status);
            }
        }
    }

    fn next(&mut self) -> Result<Event> {
        if !std::mem::replace(&mut self.has_reader, true) {
            let client = self.client.try_clone()?;
            let sender = self.sender.clone();
            thread::Builder::new().spawn(move || {
                loop {
                    let response = client.response();
                    let is_last = response.is_err();
                    if sender.send(Event::Response(response)).is_err() || is_last {
                        break;
                    }
                }
            })?;
        }
        self.events.recv().or(Err(Error::Ended))
    }

    /// If the supervisor has gone, the next response says so.
    fn send(&self, update: &Update) {
        let _ = frame::write(&self.client.socket, update);
    }

    fn copy_output(&self, from: UnixStream, to: impl AsFd + Send + 'static) -> Result<()> {
        let hang_up = self.signal_handler();
        self.spawn(move || {
            let copied = stream::copy_output(from, to, hang_up);
            let copied = copied.map_err(Error::io("cannot write the command's output"));
            Some(copied.map_or_else(Event::Failed, |()| Event::Drained))
        })
    }

    fn spawn(&self, work: impl FnOnce() -> Option<Event> + Send + 'static) -> Result<()> {
        let sender = self.sender.clone();
        thread::Builder::new().spawn(move || work().map(|event| sender.send(event).is_ok()))?;
        Ok(())
    }
}

impl Drop for Attachment {
    /// The thread that reads has a descriptor of its own.
    fn drop(&mut self) {
        let _ = self.client.socket.shutdown(std::net::Shutdown::Both);
    }
}

fn exit_status(response: Response) -> Result<ExitStatus> {
    let Response::Exited { status } = response else { return Err(Error::Unexpected) };
    Ok(status)
}
