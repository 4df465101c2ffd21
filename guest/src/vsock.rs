//! Sockets to and from the host.

use std::io;
use std::os::fd::AsRawFd;

use casemate_protocol::HOST_CID;
use linux_raw_sys::vm_sockets::SO_VM_SOCKETS_CONNECT_TIMEOUT;
use socket2::{Domain, SockAddr, Socket, Type};

pub fn connect(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    // The default of two seconds is too short for a busy host.
    let timeout = libc::timeval { tv_sec: 60, tv_usec: 0 };
    let size = size_of_val(&timeout).try_into().map_err(io::Error::other)?;
    let option = SO_VM_SOCKETS_CONNECT_TIMEOUT.cast_signed();
    let fd = socket.as_raw_fd();
    let value = (&raw const timeout).cast();
    // SAFETY: the call reads only `size` bytes of `timeout`.
    if unsafe { libc::setsockopt(fd, libc::AF_VSOCK, option, value, size) } != 0 {
        return Err(io::Error::last_os_error());
    }
    socket.connect(&SockAddr::vsock(HOST_CID, port))?;
    Ok(socket)
}

pub fn listen(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port))?;
    socket.listen(1024)?;
    Ok(socket)
}
