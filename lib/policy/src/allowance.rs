//! What a ceiling lets a sandbox be given besides its policy: published ports, and devices.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Policy, Widening};

/// A `[ceiling]` table, or what flags ask for. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allowance {
    pub(crate) publish: Vec<Ports>,
    pub(crate) gpus: usize,
    /// PCI addresses, with their domains and in lower case.
    pub(crate) devices: Vec<String>,
}

/// Ports at one address of the host. Port 0 is any that is free.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub(crate) address: IpAddr,
    pub(crate) first: u16,
    pub(crate) last: u16,
}

/// Why something cannot be held within a ceiling.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum CeilingError {
    #[error("a ceiling only bounds: put canaries and a collector in each policy")]
    NotOnlyBounds,
    #[error("{}: the {} goes past the ceiling: it allows {}. In the ceiling, {}", .widening.rule, .what, .widening, .widening.before)]
    Exceeded { what: &'static str, widening: Box<Widening> },
    #[error("cannot prove that the policy is within the ceiling: {0}")]
    Undecided(String),
    #[error(
        "{flag} goes past the ceiling: [ceiling] in {file} does not allow it under `publish`, `gpus` or `devices`"
    )]
    Flag { flag: String, file: String },
}

impl Policy {
    /// Whether its ceiling, if it has one, lets it have these published ports, this many free GPUs
    /// and the devices at these PCI addresses.
    pub fn check_allowance(
        &self,
        published: &[SocketAddr],
        gpus: usize,
        devices: Vec<String>,
    ) -> Result<(), CeilingError> {
        let ports =
            |own: &SocketAddr| Ports { address: own.ip(), first: own.port(), last: own.port() };
        let asked = Allowance { publish: published.iter().map(ports).collect(), gpus, devices };
        let Some(ceiling) = self.ceiling() else { return Ok(()) };
        asked.beyond(&ceiling.allowance).map_or(Ok(()), |flag| {
            Err(CeilingError::Flag { flag, file: ceiling.file().unwrap_or_default().into() })
        })
    }
}

impl Allowance {
    pub(crate) fn is_nothing(&self) -> bool {
        *self == Self::default()
    }

    /// A flag that this allows, and `bound` does not.
    pub(crate) fn beyond(&self, bound: &Self) -> Option<String> {
        let ports = self.publish.iter().find_map(|own| own.beyond(&bound.publish));
        let device = self.devices.iter().find(|own| !bound.devices.contains(own));
        let excess = Self {
            publish: Vec::from_iter(ports),
            gpus: if self.gpus > bound.gpus { self.gpus } else { 0 },
            devices: Vec::from_iter(device.cloned()),
        };
        excess.flags().next()
    }

    pub(crate) fn flags(&self) -> impl Iterator<Item = String> {
        let ports = self.publish.iter().map(|Ports { address, first, last }| {
            let rest = (last > first).then(|| format!("-{last}"));
            format!("--publish {}{}", SocketAddr::new(*address, *first), rest.unwrap_or_default())
        });
        let count = (self.gpus > 0).then(|| self.gpus.to_string());
        let gpus = count.into_iter().chain(self.devices.iter().cloned());
        ports.chain(gpus.map(|own| format!("--gpu {own}")))
    }
}

impl Ports {
    /// The first of them that `bounds` do not have.
    fn beyond(self, bounds: &[Self]) -> Option<Self> {
        let mut port = self.first;
        let has = |own: &Self, port| {
            own.address == self.address && (own.first..=own.last).contains(&port)
        };
        while let Some(bound) = bounds.iter().find(|own| has(own, port)) {
            port = bound.last.checked_add(1).filter(|next| *next <= self.last)?;
        }
        Some(Self { first: port, last: port, ..self })
    }
}
