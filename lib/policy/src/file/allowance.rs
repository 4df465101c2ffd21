//! The table `[ceiling]`.

use std::net::{IpAddr, Ipv4Addr};

use serde::Deserialize;
use toml::Spanned;

use super::{Parser, Result, Text};
use crate::allowance::{Allowance, Ports};

/// Each entry of one list is held against all of another.
const ENTRY_LIMIT: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [ceiling] table")]
pub(super) struct CeilingEntry {
    publish: Vec<Spanned<PortsEntry>>,
    gpus: u8,
    devices: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "give ports such as 8080 or \"0.0.0.0:8000-8099\"")]
enum PortsEntry {
    Number(u16),
    Text(String),
}

impl Parser<'_> {
    pub(super) fn allowance(&self, entry: &CeilingEntry) -> Result<Allowance> {
        let excess = entry.publish.get(ENTRY_LIMIT).map(Spanned::span);
        if let Some(span) = excess.or(entry.devices.get(ENTRY_LIMIT).map(Spanned::span)) {
            return Err(self.error(span, format!("the list may have {ENTRY_LIMIT} entries")));
        }
        let publish = entry.publish.iter().map(|own| {
            let text = match own.get_ref() {
                PortsEntry::Number(port) => port.to_string(),
                PortsEntry::Text(text) => text.clone(),
            };
            let advice = "is not ports of the host, such as 8080, 0.0.0.0:8000-8099 or *";
            self.value(&Spanned::new(own.span(), text), |text| ports(text).ok_or(advice))
        });
        Ok(Allowance {
            publish: publish.collect::<Result<_, _>>()?,
            gpus: entry.gpus.into(),
            devices: self.values(&entry.devices, device)?,
        })
    }
}

fn ports(text: &str) -> Option<Ports> {
    let (address, range) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let address: IpAddr = match address {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        _ => address.trim_matches(['[', ']']).parse().ok()?,
    };
    let range = if range == "*" { "0-65535" } else { range };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let first = first.parse().ok()?;
    let last = last.parse().ok()?;
    (first <= last).then_some(Ports { address, first, last })
}

fn device(text: &str) -> Result<String, &'static str> {
    let domain = if text.matches(':').count() == 1 { "0000:" } else { "" };
    let address = format!("{domain}{}", text.to_ascii_lowercase());
    let shape = address.replace(|c: char| c.is_ascii_hexdigit(), "0");
    (shape == "0000:00:00.0").then_some(address).ok_or("is not a PCI address such as 0000:17:00.0")
}
