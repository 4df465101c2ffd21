//! The addresses that stand for names.

use std::collections::HashMap;
use std::net::Ipv4Addr;

/// 198.18.0.0/15 is set aside for benchmarks (RFC 2544), so no real server has one of these.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const COUNT: u32 = (1 << 17) - 2;

/// When the addresses run out, the oldest is given away.
#[derive(Default)]
pub struct Names {
    by_name: HashMap<String, Ipv4Addr>,
    by_address: HashMap<Ipv4Addr, String>,
    next: u32,
}

impl Names {
    pub fn address(&mut self, name: &str) -> Ipv4Addr {
        let name = name.to_ascii_lowercase();
        if let Some(address) = self.by_name.get(&name) {
            return *address;
        }
        let address = Ipv4Addr::from_bits(FIRST + self.next);
        self.next = (self.next + 1) % COUNT;
        if let Some(oldest) = self.by_address.insert(address, name.clone()) {
            self.by_name.remove(&oldest);
        }
        self.by_name.insert(name, address);
        address
    }

    pub fn name(&self, address: Ipv4Addr) -> Option<&str> {
        self.by_address.get(&address).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_address_until_all_are_used() {
        let mut names = Names::default();
        let first = names.address("A.test");
        assert_eq!((names.address("a.TEST"), names.name(first)), (first, Some("a.test")));
        (0..COUNT).for_each(|n| _ = names.address(&format!("{n}.test")));
        assert_ne!(names.name(first), Some("a.test"));
        assert_eq!(names.by_name.len(), COUNT as usize);
    }
}
