//! Tries one thing that a jail or a sandbox should forbid. It exits 0 if that worked and 1 if it did not.

use std::io::{Read, Write};
use std::process::ExitCode;
use std::{env, fs::File};

use rustix::net::{AddressFamily, SocketType, socket};
use socket2::{Domain, SockAddr, Socket, Type};

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let worked = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["nothing"] => true,
        ["open", path] => File::open(path).is_ok(),
        ["network-socket"] => socket(AddressFamily::INET, SocketType::STREAM, None).is_ok(),
        ["unix-socket"] => socket(AddressFamily::UNIX, SocketType::STREAM, None).is_ok(),
        ["vsock", port] => port.parse().is_ok_and(answers),
        _ => return ExitCode::from(2),
    };
    ExitCode::from(u8::from(!worked))
}

/// From a guest: whether a vsock port of the host takes a request for a web page and answers as a
/// web server would.
fn answers(port: u32) -> bool {
    let exchange = || {
        let mut host = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
        host.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
        host.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let mut start = [0; 4];
        host.read_exact(&mut start).map(|()| start)
    };
    exchange().is_ok_and(|start| start == *b"HTTP")
}
