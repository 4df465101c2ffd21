//! How a device is named.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

/// A PCI function's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

impl Address {
    /// Whether both are functions of one device.
    pub fn same_slot(self, other: Self) -> bool {
        self == Self { function: self.function, ..other }
    }
}

impl FromStr for Address {
    type Err = String;

    /// As `lspci` and `nvidia-smi` print them.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |digits: &str, most| {
            let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|number| is_hex && *number <= most)
        };
        let parse = || {
            let (rest, function) = text.rsplit_once('.')?;
            let (rest, slot) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            let (domain, bus) = (number(domain, u32::MAX)?, number(bus, 0xff)?);
            Some(Self { domain, bus, slot: number(slot, 0x1f)?, function: number(function, 7)? })
        };
        parse().ok_or_else(|| "give a PCI address, such as 0000:17:00.0".into())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.slot, self.function)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What one `--gpu` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Any free GPUs.
    Count(u8),
    /// This device, GPU or not.
    Device(Address),
}

impl FromStr for Want {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(count @ 1..) => Ok(Self::Count(count)),
            _ => text.parse().map(Self::Device).map_err(|how| how + ", or a number of GPUs from 1"),
        }
    }
}
