//! A web server on loopback. `GET /N` gives N MiB of the pattern, and `GET /0` a little of it.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use anyhow::{Context, Result};
use rustix::net::Shutdown;

use crate::pattern::{Pattern, SMALL};

/// It stops listening when it is dropped.
pub(super) struct Server {
    listener: TcpListener,
    pub(super) port: u16,
    requests: Arc<AtomicU64>,
}

impl Server {
    pub(super) fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let requests = Arc::<AtomicU64>::default();
        let theirs = listener.try_clone()?;
        let shared = (Arc::new(Pattern::new()), requests.clone());
        thread::Builder::new().spawn(move || {
            for client in theirs.incoming().map_while(Result::ok) {
                let (pattern, requests) = shared.clone();
                // A client that is not served says so itself.
                let _ = thread::Builder::new().spawn(move || serve(&client, &pattern, &requests));
            }
        })?;
        Ok(Self { listener, port, requests })
    }

    /// How many requests have come.
    pub(super) fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, Shutdown::Both);
    }
}

fn serve(mut client: &TcpStream, pattern: &Pattern, requests: &AtomicU64) -> Result<()> {
    client.set_nodelay(true)?;
    let mut reader = BufReader::new(client);
    let mut head = Vec::new();
    while reader.read_until(b'\n', &mut head)? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head)?.is_partial() {
            continue;
        }
        let mib = request.path.and_then(|path| path.strip_prefix('/')?.parse::<u32>().ok());
        let mib = u64::from(mib.context("no such path")?);
        requests.fetch_add(1, Ordering::Relaxed);
        let (length, small) =
            if mib == 0 { (SMALL as u64, pattern.small()) } else { (mib << 20, &[][..]) };
        let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n");
        client.write_all(&[answer.as_bytes(), small].concat())?;
        pattern.write(client, mib)?;
        head.clear();
    }
    Ok(())
}
