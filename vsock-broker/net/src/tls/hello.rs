//! Compares the name in a TLS hello with the host that was connected to.

use std::io;

use casemate_policy::Host;
use rustls::server::Acceptor;

use crate::refusal::Refusal;

/// Far more than any client sends, in however many records.
const HELLO_LIMIT: usize = 128 << 10;

/// Why a hello with this server name cannot go to `host`. A hello may name none.
pub fn mismatch(host: &Host, name: Option<&str>) -> Option<Refusal> {
    let other = name.filter(|name| name.parse().as_ref() != Ok(host))?;
    Some(Refusal::new("mismatch", format!("a connection to {host} asked TLS for {other}")))
}

/// A [`StartCheck`](crate::relay::StartCheck) for an opaque connection. What starts as TLS must be a hello
/// for `host`, and anything else passes.
pub fn check_start(
    host: &Host,
    refuse: impl Fn(&Refusal),
) -> impl FnMut(&[u8]) -> io::Result<bool> {
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    move |start| {
        match start {
            [20..=23] | [22, _] | [22, _, _] | [22, _, _, _] | [22, _, _, _, _] => {
                return Ok(false);
            }
            // Servers skip empty records and warnings before a hello, and take odd version numbers.
            [20..=23, 3, ..] | [22, 0..16, _, 0, 0, ..] | [22, 0..16, _, _, _, 1, ..] => {}
            _ => return Ok(true),
        }
        let unreadable =
            || Refusal::new("malformed", format!("a TLS hello to {host} cannot be read"));
        let refusal = loop {
            if fed == start.len() {
                return Ok(false);
            }
            match acceptor.read_tls(&mut &start[fed..]) {
                Ok(count @ 1..) if fed < HELLO_LIMIT => fed += count,
                _ => break Some(unreadable()),
            }
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(_)) if has_one_name_at_most(start) != Some(true) => {
                    break Some(unreadable());
                }
                Ok(Some(hello)) => break mismatch(host, hello.client_hello().server_name()),
                Err(_) => break Some(unreadable()),
            }
        };
        refusal.inspect(&refuse).map_or(Ok(true), |refusal| Err(io::Error::other(refusal.reason)))
    }
}

/// Whether a hello's list of server names ends with its first entry (RFC 6066, 3). rustls reads no
/// further than an entry of an unknown kind, and a server may find another host after it.
fn has_one_name_at_most(mut records: &[u8]) -> Option<bool> {
    let mut handshake = Vec::new();
    while let Some((head, content)) = field(&mut records, 3, 2) {
        handshake.extend(if head.starts_with(&[22]) { content } else { &[] });
    }
    let mut hello = field(&mut &handshake[..], 1, 3)?.1;
    // Its version and random bytes with its session, its ciphers, its compressions (RFC 8446, 4.1.2).
    for (fixed, width) in [(34, 1), (0, 2), (0, 1)] {
        field(&mut hello, fixed, width)?;
    }
    let mut extensions = field(&mut hello, 0, 2)?.1;
    let mut extensions = std::iter::from_fn(|| field(&mut extensions, 2, 2));
    let Some((_, mut names)) = extensions.find(|(kind, _)| *kind == [0, 0]) else {
        return Some(true);
    };
    let mut list = field(&mut names, 0, 2)?.1;
    field(&mut list, 1, 2).map(|_| list.is_empty())
}

/// Takes `fixed` bytes, and then as many as a length of `width` bytes says.
fn field<'a>(from: &mut &'a [u8], fixed: usize, width: usize) -> Option<(&'a [u8], &'a [u8])> {
    let head = from.split_off(..fixed)?;
    let length = from.split_off(..width)?;
    let length = length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    Some((head, from.split_off(..length)?))
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crate::tls::provider());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let mut config =
            config.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        config.max_fragment_size = Some(64);
        let mut client = ClientConnection::new(config.into(), name.try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.write_tls(&mut bytes).unwrap() > 0 {}
        bytes
    }

    /// Sends it byte by byte.
    fn passes(bytes: &[u8]) -> bool {
        let host = "a.test".parse().unwrap();
        let mut check_start = check_start(&host, |_| ());
        let mut verdicts = (1..=bytes.len()).map(|length| check_start(&bytes[..length]).ok());
        verdicts.find(|verdict| *verdict != Some(false)).unwrap().is_some()
    }

    #[test]
    fn a_hello_for_another_host_is_refused_whatever_comes_before_it() {
        for fine in
            [&hello("A.test")[..], &hello("192.0.2.1"), b"SSH-2.0", b"\x16\x01\0\x01\x85\xa6"]
        {
            assert!(passes(fine));
        }
        let mut odd_version = hello("b.test");
        odd_version[1] = 0;
        let after = |record: &[u8]| [record, &hello("b.test")].concat();
        for other in [
            hello("b.test"),
            odd_version,
            after(b"\x15\x03\x01\0\x02\x01\x5a"),
            after(b"\x16\x03\x01\0\0"),
        ] {
            assert!(!passes(&other));
        }
    }
}
