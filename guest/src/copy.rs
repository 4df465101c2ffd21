//! The guest's side of `casemate cp`. It needs no program in the image.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use casemate_protocol::tree::{self, Destination, Totals, Trust};
use socket2::Socket;

use crate::container::Container;
use crate::user::User;

pub fn copy_in(
    container: io::Result<Arc<Container>>,
    host: &Socket,
    path: &Path,
    name: Option<&OsStr>,
    user: &str,
) {
    let receive = || {
        let user = User::find(user)?;
        let to = Destination { path, name, trust: Trust::Host(user.uid, user.gid) };
        tree::receive(host, &to, &mut tree::Open, &mut Totals::default())
    };
    let _ = tree::acknowledge(host, &container.and_then(|container| container.enter(receive)));
}

/// The host learns of a failure from the stream.
pub fn copy_out(container: io::Result<Arc<Container>>, host: &Socket, path: &Path) {
    let send = || tree::send(path, host, &mut Totals::default());
    let _ = container.and_then(|container| container.enter(send));
}
