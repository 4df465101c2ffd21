//! The `[ceiling]` table, as the flags of `run` that it allows.

use std::net::SocketAddr;

use casemate_policy::{Allowance, Ports};

pub(crate) fn flags(allowance: &Allowance) -> impl Iterator<Item = String> {
    let ports = allowance.publish.iter().map(|Ports { address, first, last }| {
        let rest = (last > first).then(|| format!("-{last}"));
        format!("--publish {}{}", SocketAddr::new(*address, *first), rest.unwrap_or_default())
    });
    let count = (allowance.gpus > 0).then(|| allowance.gpus.to_string());
    let gpus = count.into_iter().chain(allowance.devices.iter().cloned());
    ports.chain(gpus.map(|own| format!("--gpu {own}")))
}

/// A flag that `asked` allows, and `bound` does not.
pub(crate) fn flag_beyond(asked: &Allowance, bound: &Allowance) -> Option<String> {
    let excess = Allowance {
        publish: asked.publish.iter().filter_map(|own| port_beyond(own, &bound.publish)).collect(),
        gpus: if asked.gpus > bound.gpus { asked.gpus } else { 0 },
        devices: asked.devices.iter().filter(|own| !bound.devices.contains(own)).cloned().collect(),
    };
    flags(&excess).next()
}

/// The first of `ports` that `bounds` do not have.
fn port_beyond(ports: &Ports, bounds: &[Ports]) -> Option<Ports> {
    let mut port = ports.first;
    let has =
        |own: &Ports, port| own.address == ports.address && (own.first..=own.last).contains(&port);
    while let Some(bound) = bounds.iter().find(|own| has(own, port)) {
        port = bound.last.checked_add(1).filter(|next| *next <= ports.last)?;
    }
    Some(Ports { first: port, last: port, ..*ports })
}
