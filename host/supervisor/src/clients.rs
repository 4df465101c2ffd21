//! The server of the control socket. Each client has a thread that reads from it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use casemate_control::{Call, Request, Response};
use casemate_protocol::{frame, handoff};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;

use crate::inbox::Inbox;
use crate::lock;
use crate::machine::{ClientId, Input};

/// The most commands and copies at once.
const CLIENT_LIMIT: usize = 256;

/// Those that are connected, until the socket is closed.
#[derive(Clone)]
pub(crate) struct Clients(Arc<Mutex<Option<Connections>>>);

struct Connections {
    listener: Arc<UnixListener>,
    sockets: HashMap<ClientId, Arc<UnixStream>>,
    /// Those that wait for the end. They are kept here, as they may come after the loop has ended.
    waiting: HashSet<ClientId>,
    /// Those that have a command or a copy.
    working: HashSet<ClientId>,
}

impl Clients {
    /// Listens in a run's directory.
    pub(crate) fn listen(directory: &File, inbox: Inbox) -> io::Result<Self> {
        let listener = Arc::new(UnixListener::bind(casemate_state::socket_path(directory))?);
        let connections = Connections {
            listener: listener.clone(),
            sockets: HashMap::new(),
            waiting: HashSet::new(),
            working: HashSet::new(),
        };
        let clients = Self(Arc::new(Mutex::new(Some(connections))));
        let this = clients.clone();
        thread::Builder::new().spawn(move || this.accept(&listener, &inbox))?;
        Ok(clients)
    }

    /// Other responses are few, so this does not wait. A guest can cause notes, and stall the client that
    /// prints them, so one is dropped if the client is behind.
    pub(crate) fn reply(&self, client: ClientId, response: &Response) {
        let Some(socket) = self.socket(client) else { return };
        let has_room = || {
            poll(&mut [PollFd::new(&*socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
        };
        if !matches!(response, Response::Note { .. }) || has_room() {
            let _ = frame::write(&*socket, response);
        }
    }

    pub(crate) fn send_streams(&self, client: ClientId, streams: &[UnixStream]) {
        self.reply(client, &Response::Streams { count: streams.len() });
        let Some(socket) = self.socket(client) else { return };
        if streams.iter().any(|stream| handoff::send(&*socket, 0, stream).is_err()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub(crate) fn uid(&self, client: ClientId) -> Option<u32> {
        Some(socket_peercred(&*self.socket(client)?).ok()?.uid.as_raw())
    }

    /// Disconnects every client, and takes no more. Those that wait get `last`.
    pub(crate) fn close(&self, last: &Response) {
        let Some(Connections { listener, sockets, waiting, .. }) = lock(&self.0).take() else {
            return;
        };
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        for (client, socket) in sockets {
            if waiting.contains(&client) {
                let _ = frame::write(&*socket, last);
            }
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn socket(&self, client: ClientId) -> Option<Arc<UnixStream>> {
        lock(&self.0).as_ref()?.sockets.get(&client).cloned()
    }

    /// Counts a command or a copy, unless there are too many.
    fn admit(&self, client: ClientId) -> bool {
        let mut connections = lock(&self.0);
        connections
            .as_mut()
            .is_none_or(|all| all.working.len() < CLIENT_LIMIT && all.working.insert(client))
    }

    fn accept(&self, listener: &UnixListener, inbox: &Inbox) {
        for client in (0..).map(ClientId) {
            let accepted = listener.accept();
            let mut connections = lock(&self.0);
            let Some(Connections { sockets, .. }) = &mut *connections else { return };
            let Ok((socket, _)) = accepted else {
                // Out of descriptors, which time may fix.
                drop(connections);
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            // The directories above the socket keep others out too, unless someone has opened them up.
            let is_ours = socket_peercred(&socket)
                .is_ok_and(|peer| peer.uid == rustix::process::geteuid() || peer.uid.is_root());
            let socket = Arc::new(socket);
            let this = self.clone();
            let inbox = inbox.clone();
            let own = socket.clone();
            let serve = move || {
                this.serve(client, &own, &inbox);
                if let Some(all) = &mut *lock(&this.0) {
                    all.sockets.remove(&client);
                    all.waiting.remove(&client);
                    all.working.remove(&client);
                }
            };
            if is_ours && thread::Builder::new().spawn(serve).is_ok() {
                sockets.insert(client, socket);
            }
        }
    }

    fn serve(&self, client: ClientId, socket: &UnixStream, inbox: &Inbox) {
        let converse = || {
            let Some(call) = frame::read::<Call>(socket)? else { return Ok(()) };
            match call.request {
                Request::Exec { .. } | Request::Copy { .. } if !self.admit(client) => {
                    let refusal =
                        format!("a sandbox takes {CLIENT_LIMIT} commands and copies at once");
                    self.reply(client, &Response::error(refusal));
                    return Ok(());
                }
                Request::Wait {} => {
                    lock(&self.0).iter_mut().for_each(|all| all.waiting.extend([client]))
                }
                _ => drop(inbox.send(Input::Call(client, Box::new(call)))),
            }
            while let Some(update) = frame::read(socket)? {
                inbox.send(Input::Update(client, update));
            }
            io::Result::Ok(())
        };
        if let Err(error) = converse() {
            let refusal = format!(
                "its supervisor does not understand the message: {:.1000}",
                error.to_string()
            );
            self.reply(client, &Response::error(refusal));
        }
        inbox.send(Input::Disconnected(client));
    }
}
