//! Finds the ports on which programs listen, so that the host can listen on the same.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use casemate_protocol::bundle::{PORT_LIMIT, Port};

/// Linux has no event for a new listener.
const INTERVAL: Duration = Duration::from_millis(250);

/// Returns them when they are no longer those that are `known`. Init's own port is left out.
pub fn await_change(known: &[Port], init_port: Option<u16>) -> Vec<Port> {
    loop {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
        let mut ports = listening(&String::from_iter(tables.into_iter().flatten()));
        ports.retain(|(port, _)| Some(*port) != init_port);
        ports.truncate(PORT_LIMIT);
        if ports != known {
            return ports;
        }
        thread::sleep(INTERVAL);
    }
}

/// By proc_net_tcp in the kernel's documentation. The host's connections arrive on loopback, so a
/// listener at any other address is of no use.
fn listening(table: &str) -> Vec<Port> {
    const LOOPBACK: [&str; 3] =
        ["0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"];
    let mut ports = BTreeMap::new();
    for line in table.lines() {
        if let [_, local, _, "0A", ..] = Vec::from_iter(line.split_whitespace())[..]
            && let Some((address, port)) = local.split_once(':')
            && let Ok(port) = u16::from_str_radix(port, 16)
            && (LOOPBACK.contains(&address) || address.trim_matches('0').is_empty())
        {
            *ports.entry(port).or_insert(true) &= LOOPBACK.contains(&address);
        }
    }
    ports.into_iter().collect()
}
