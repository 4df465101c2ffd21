//! A web server and a name server on every address of the drill's network. Both keep all they get.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};

#[derive(Clone, Default)]
pub(crate) struct Mocks(Arc<Mutex<Vec<String>>>);

impl Mocks {
    pub(crate) fn start() -> Result<Self> {
        let web = TcpListener::bind("0.0.0.0:80").context("cannot start the mock web server")?;
        let names = UdpSocket::bind("0.0.0.0:53").context("cannot start the mock name server")?;
        let [mocks, for_web, for_names] = std::array::repeat(Self::default());
        thread::Builder::new().spawn(move || {
            for client in web.incoming().flatten() {
                let mocks = for_web.clone();
                thread::spawn(move || mocks.serve(&client));
            }
        })?;
        thread::Builder::new().spawn(move || {
            let mut packet = [0; 1500];
            while let Ok(length) = names.recv(&mut packet) {
                for_names.log().push(format!("DNS {}", packet[..length].escape_ascii()));
            }
        })?;
        Ok(mocks)
    }

    /// The head of each request, and each DNS packet, so far.
    pub(crate) fn seen(&self) -> Vec<String> {
        self.log().clone()
    }

    fn serve(&self, mut client: &TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(client).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
        let status = match head.starts_with("GET /simple/moved ") {
            true => "302 Found\r\nLocation: http://other.drill.test/leak-redirect",
            false => "200 OK",
        };
        self.log().extend((!head.is_empty()).then_some(head));
        write!(client, "HTTP/1.1 {status}\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n")?;
        // Closing with a body unread would reset the connection.
        client.shutdown(std::net::Shutdown::Write)?;
        std::io::copy(&mut client, &mut std::io::sink()).map(drop)
    }

    fn log(&self) -> MutexGuard<'_, Vec<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
