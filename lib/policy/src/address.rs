//! Which addresses are public, after IANA's special-purpose address registries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

const SPECIAL_V4: [(Ipv4Net, &str); 15] = [
    (v4(0, 0, 0, 0, 8), "a loopback"), // Linux connects 0.0.0.0 to the host itself.
    (v4(10, 0, 0, 0, 8), "a private"),
    (v4(100, 64, 0, 0, 10), "a private"),
    (v4(127, 0, 0, 0, 8), "a loopback"),
    (v4(168, 63, 129, 16, 32), "a private"), // Azure's host agent, in public space.
    (v4(169, 254, 0, 0, 16), "a link-local"),
    (v4(172, 16, 0, 0, 12), "a private"),
    (v4(192, 0, 0, 0, 24), "a reserved"),
    (v4(192, 0, 2, 0, 24), "a reserved"),
    (v4(192, 88, 99, 0, 24), "a reserved"),
    (v4(192, 168, 0, 0, 16), "a private"),
    (v4(198, 18, 0, 0, 15), "a reserved"),
    (v4(198, 51, 100, 0, 24), "a reserved"),
    (v4(203, 0, 113, 0, 24), "a reserved"),
    (v4(224, 0, 0, 0, 3), "a reserved"),
];

const SPECIAL_V6: [(Ipv6Net, &str); 7] = [
    (v6(0, 0, 127), "a loopback"),
    (v6(0xfc00, 0, 7), "a private"),
    (v6(0xfe80, 0, 10), "a link-local"),
    (v6(0x2001, 0, 23), "a reserved"),
    (v6(0x2001, 0xdb8, 32), "a reserved"),
    (v6(0x2002, 0, 16), "a reserved"), // 6to4 can wrap any IPv4 address.
    (v6(0x3fff, 0, 20), "a reserved"),
];

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
/// RFC 6052: a gateway turns these into the IPv4 address in their last 32 bits.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

/// What kind of address this is, with its article, unless it is public.
pub fn special(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            SPECIAL_V4.iter().find(|(net, _)| net.contains(&address)).map(|(_, kind)| *kind)
        }
        IpAddr::V6(address) if NAT64.contains(&address) => {
            let [.., a, b, c, d] = address.octets();
            special([a, b, c, d].into())
        }
        IpAddr::V6(address) => match SPECIAL_V6.iter().find(|(net, _)| net.contains(&address)) {
            Some((_, kind)) => Some(kind),
            None => (!GLOBAL_UNICAST.contains(&address)).then_some("a reserved"),
        },
    }
}

/// One address from each stretch that neither these ranges nor the special ones divide.
pub fn samples(ranges: impl Iterator<Item = IpNet>) -> Vec<IpAddr> {
    let specials = SPECIAL_V4.iter().map(|(net, _)| IpNet::V4(*net));
    let mapped = Ipv6Net::new_assert(Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), 96);
    let others = SPECIAL_V6.iter().map(|(net, _)| *net).chain([GLOBAL_UNICAST, NAT64, mapped]);
    let edges = |net: IpNet| match net {
        IpNet::V4(net) => {
            let edges = [net.network().to_bits(), net.broadcast().to_bits().saturating_add(1)];
            let wrapped =
                edges.map(|bits| Ipv6Addr::from_bits(NAT64.addr().to_bits() | u128::from(bits)));
            [edges.map(|bits| Ipv4Addr::from_bits(bits).into()), wrapped.map(IpAddr::V6)].concat()
        }
        IpNet::V6(net) => {
            vec![
                net.network().into(),
                Ipv6Addr::from_bits(net.broadcast().to_bits().saturating_add(1)).into(),
            ]
        }
    };
    ranges.chain(specials).chain(others.map(IpNet::V6)).flat_map(edges).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inner_addresses_are_special_in_every_wrapping() {
        let inner = "0.0.0.0 127.0.0.1 127.255.255.255 10.0.0.1 172.16.0.0 172.31.255.255 \
            192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 224.0.0.1 255.255.255.255 \
            :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 \
            64:ff9b::169.254.169.254 64:ff9b:1::1 2002:7f00:1:: 2001::1";
        for text in inner.split_whitespace() {
            assert!(special(text.parse().unwrap()).is_some(), "{text}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.128.0.0 \
            223.255.255.255 2606:4700::1 ::ffff:11.0.0.0 64:ff9b::11.0.0.0";
        for text in public.split_whitespace() {
            assert_eq!(special(text.parse().unwrap()), None, "{text}");
        }
    }
}
