//! How a user names devices.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A PCI function's address, such as `0000:17:00.0`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Address {
    /// Wider than 16 bits behind Intel's Volume Management Device.
    domain: u32,
    bus: u8,
    slot: u8,
    function: u8,
}

/// What one `--gpu` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceRequest {
    /// This many free GPUs.
    Count(u8),
    /// This device, GPU or not.
    Device(Address),
}

/// Text that names no device.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    /// An [`Address`] was expected.
    #[error("{0:?} is not a PCI address such as 0000:17:00.0. Run: casemate gpu ls")]
    Address(String),
    /// A [`DeviceRequest`] was expected.
    #[error("{0:?} is neither a count from 1 to 255 nor an address such as 0000:17:00.0")]
    Request(String),
}

impl Address {
    /// Whether both are functions of one physical device.
    pub fn same_slot(self, other: Self) -> bool {
        (self.domain, self.bus, self.slot) == (other.domain, other.bus, other.slot)
    }

    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.split_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: hex(domain)?,
            bus: hex(bus)?,
            slot: hex(slot).filter(|slot| *slot < 32)?,
            function: hex(function).filter(|function| *function < 8)?,
        })
    }
}

fn hex<T: TryFrom<u32>>(digits: &str) -> Option<T> {
    // `from_str_radix` would take a sign.
    let number = u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?;
    number.try_into().ok()
}

impl FromStr for Address {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text).ok_or_else(|| ParseError::Address(text.into()))
    }
}

impl FromStr for DeviceRequest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.contains([':', '.']) {
            return text.parse().map(Self::Device);
        }
        let count = text.parse().ok().filter(|count| *count > 0);
        count.map(Self::Count).ok_or_else(|| ParseError::Request(text.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, slot, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl TryFrom<String> for Address {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}
