//! The broker's jail.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use casemate_images::Cache;
use casemate_jailer::{Jail, Role};
use rustix::fs::MemfdFlags;

use crate::jails::{Launch, null};
use crate::programs;

/// `policy` is JSON, `guest` the channel from the VMM, and `recorder` the stream to the record.
pub(crate) fn launch(
    cache: &Cache,
    policy: &[u8],
    guest: OwnedFd,
    recorder: UnixStream,
    published: Vec<(TcpListener, u16)>,
) -> Result<Launch> {
    let mut input = File::from(rustix::fs::memfd_create("policy", MemfdFlags::CLOEXEC)?);
    input.write_all(policy)?;
    input.rewind()?;
    let mut launch =
        Launch::new(Role::Broker, programs::BROKER.path(cache)?, input.into(), null()?)?;
    let descriptors = [launch.jail.pass(guest), launch.jail.pass(recorder)];
    launch.jail.args(descriptors.map(|number| number.to_string()));
    for (listener, port) in published {
        let listener = launch.jail.pass(listener);
        launch.jail.args([listener.to_string(), port.to_string()]);
    }
    add_resolver(&mut launch.jail);
    Ok(launch)
}

/// Copies of the host's hosts file and name servers. A host may have neither.
fn add_resolver(jail: &mut Jail) {
    jail.file("/etc/nsswitch.conf", "hosts: files dns\n");
    jail.file("/etc/host.conf", "multi on\n");
    jail.file("/etc/hosts", fs::read("/etc/hosts").unwrap_or_default());
    jail.file(
        "/etc/resolv.conf",
        without_search(&fs::read("/etc/resolv.conf").unwrap_or_default()),
    );
}

/// A search list would have the broker ask for names that no rule allows.
fn without_search(config: &[u8]) -> String {
    let config = String::from_utf8_lossy(config);
    let kept =
        config.lines().filter(|line| line.starts_with("nameserver") || line.starts_with("options"));
    kept.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn search_domains_are_dropped() {
        let config = b"search corp.test\nnameserver 127.0.0.53\ndomain x.test\noptions edns0";
        assert_eq!(super::without_search(config), "nameserver 127.0.0.53\noptions edns0\n");
    }
}
