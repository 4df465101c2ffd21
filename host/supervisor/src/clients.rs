//! The server of the control socket. Each client has a thread that reads from it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use casemate_control::{Call, Request, Response};
use casemate_protocol::{frame, handoff};
use rustix::net::sockopt::socket_peercred;

use crate::inbox::Inbox;
use crate::lock;
use crate::machine::{ClientId, Input};

/// The most clients at once.
const CLIENT_LIMIT: usize = 256;

/// Those that are connected, until the socket is closed.
#[derive(Clone)]
pub(crate) struct Clients(Arc<Mutex<Option<Connections>>>);

struct Connections {
    listener: Arc<UnixListener>,
    sockets: HashMap<ClientId, Arc<UnixStream>>,
}

impl Clients {
    /// Listens in a run's directory.
    pub(crate) fn listen(directory: &File, inbox: Inbox) -> io::Result<Self> {
        let listener = Arc::new(UnixListener::bind(casemate_state::socket_path(directory))?);
        let connections = Connections { listener: listener.clone(), sockets: HashMap::new() };
        let clients = Self(Arc::new(Mutex::new(Some(connections))));
        let this = clients.clone();
        thread::Builder::new().spawn(move || this.accept(&listener, &inbox))?;
        Ok(clients)
    }

    /// Responses are few and small, so this does not wait.
    pub(crate) fn reply(&self, client: ClientId, response: &Response) {
        self.socket(client).inspect(|socket| drop(frame::write(&**socket, response)));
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

    /// Disconnects every client, and takes no more.
    pub(crate) fn close(&self) {
        let Some(Connections { listener, sockets }) = lock(&self.0).take() else { return };
        let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        sockets.values().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    fn socket(&self, client: ClientId) -> Option<Arc<UnixStream>> {
        lock(&self.0).as_ref()?.sockets.get(&client).cloned()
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
            let is_full = sockets.len() > CLIENT_LIMIT;
            let this = self.clone();
            let inbox = inbox.clone();
            let own = socket.clone();
            let serve = move || {
                this.serve(client, &own, is_full, &inbox);
                lock(&this.0).as_mut().map(|all| all.sockets.remove(&client));
            };
            if is_ours && thread::Builder::new().spawn(serve).is_ok() {
                sockets.insert(client, socket);
            }
        }
    }

    fn serve(&self, client: ClientId, socket: &UnixStream, is_full: bool, inbox: &Inbox) {
        let refusal = match frame::read(socket) {
            Ok(Some(Call { request: Request::Exec { .. } | Request::Copy { .. }, .. }))
                if is_full =>
            {
                format!("a sandbox takes {CLIENT_LIMIT} commands and copies at once")
            }
            Ok(Some(call)) => {
                inbox.send(Input::Call(client, Box::new(call)));
                while let Ok(Some(update)) = frame::read(socket) {
                    inbox.send(Input::Update(client, update));
                }
                inbox.send(Input::Disconnected(client));
                return;
            }
            Ok(None) => return,
            Err(error) => format!("its supervisor does not understand the request: {error:.1000}"),
        };
        self.reply(client, &Response::error(refusal));
    }
}
