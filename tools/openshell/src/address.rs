//! `allowed_ips`, and the addresses that OpenShell never connects to.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::yaml::Node;

/// Unspecified, loopback and link-local. A Casemate policy that named them would reach them.
const REFUSED_V4: [Ipv4Net; 3] = [
    Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
];
/// The same, and the two ranges that can wrap them: IPv4-mapped and NAT64.
const REFUSED_V6: [Ipv6Net; 4] = [
    Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 127),
    Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10),
    Ipv6Net::new_assert(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), 96),
    Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96),
];

/// An endpoint's `allowed_ips`. None if they cannot be read.
pub(crate) fn ranges(endpoint: &Node) -> Option<BTreeSet<IpNet>> {
    let Some(list) = endpoint.get("allowed_ips") else { return Some(BTreeSet::new()) };
    let range = |text: &str| match text.parse::<IpAddr>() {
        Ok(ip) => Some(ip.to_canonical().into()),
        Err(_) => text.parse::<IpNet>().ok().map(|range| range.trunc()),
    };
    list.texts()?.into_iter().map(range).collect()
}

/// Whether any address in it is.
pub(crate) fn is_refused(range: IpNet) -> bool {
    let mut refused = REFUSED_V4.map(IpNet::V4).into_iter().chain(REFUSED_V6.map(IpNet::V6));
    refused.any(|own| own.contains(&range) || range.contains(&own))
}

/// The address, if they hold just one.
pub(crate) fn single(ranges: &BTreeSet<IpNet>) -> Option<IpAddr> {
    let range = ranges.first().filter(|_| ranges.len() == 1)?;
    (range.prefix_len() == range.max_prefix_len()).then(|| range.addr())
}
