//! Steps against the harness's web server, whose answers are known in advance.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};

use anyhow::{Context, Result, ensure};

use crate::pattern::{Pattern, SMALL};
use crate::{Outcome, timed};

struct Server<'a> {
    name: &'a str,
    address: SocketAddr,
    pattern: Pattern,
}

type Connection = BufReader<TcpStream>;

/// One small request on each of `count` connections.
pub fn connects(name: &str, count: u64) -> Outcome {
    let server = Server::find(name)?;
    timed(|| (0..count).map(|_| server.small(&mut server.connect()?)).sum())
}

/// Small requests on one connection, after one that is not timed.
pub fn requests(name: &str, count: u64) -> Outcome {
    let server = Server::find(name)?;
    let mut connection = server.connect()?;
    server.small(&mut connection)?;
    timed(|| (0..count).map(|_| server.small(&mut connection)).sum())
}

pub fn download(name: &str, mib: u64) -> Outcome {
    let mut server = Server::find(name)?;
    let mut connection = server.connect()?;
    timed(|| {
        server.get(&mut connection, mib)?;
        Ok(server.pattern.read(connection, mib).map(|()| mib)?)
    })
}

impl<'a> Server<'a> {
    fn find(name: &'a str) -> Result<Self> {
        let address = name.to_socket_addrs()?.find(SocketAddr::is_ipv4);
        Ok(Self { name, address: address.context("it has no address")?, pattern: Pattern::new() })
    }

    fn connect(&self) -> Result<Connection> {
        let stream = TcpStream::connect(self.address)?;
        stream.set_nodelay(true)?;
        Ok(BufReader::new(stream))
    }

    fn small(&self, connection: &mut Connection) -> Result<u64> {
        let mut body = [0; SMALL];
        self.get(connection, 0)?;
        connection.read_exact(&mut body)?;
        Ok((body == self.pattern.small()).into())
    }

    /// Asks for a body of `mib`, or for a small one, and reads up to its start.
    fn get(&self, connection: &mut Connection, mib: u64) -> Result<()> {
        let request = format!("GET /{mib} HTTP/1.1\r\nHost: {}\r\n\r\n", self.name);
        connection.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while connection.read_line(&mut head)? > "\r\n".len() {}
        ensure!(head.starts_with("HTTP/1.1 200 "), "the answer was {head:?}");
        Ok(())
    }
}
