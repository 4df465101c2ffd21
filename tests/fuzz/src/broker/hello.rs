//! Any bytes from a client under a `tcp` rule, where a TLS hello must be for the rule's host.

use std::io::Read;
use std::net::{IpAddr, Shutdown};

use super::{Fixture, read_all};

/// A lenient server finds no other host's name in the first hello that reaches it. An input's first
/// byte is the size of the pieces that the rest is sent in.
pub fn run(data: &[u8]) {
    thread_local! {
        static FIXTURE: Fixture = {
            let fixture = Fixture::new(&["protocol = 'tcp'"]);
            // A broker that refused everything would pass all other checks.
            let own = &include_bytes!("../../inputs/hello/own")[1..];
            assert_eq!(relayed(&fixture, own, 1), own);
            fixture
        };
    }
    let [size, sent @ ..] = data else { return };
    let got = FIXTURE.with(|fixture| relayed(fixture, sent, usize::from(*size) * 8 + 1));
    assert!(sent.starts_with(&got));
    let mut names = Vec::new();
    find_names(&handshake(&got), &mut names);
    for name in names {
        let is_own = ["a.test", "a.test."].iter().any(|own| name.eq_ignore_ascii_case(own));
        // An address is no name (RFC 6066, 3), though some clients send one.
        assert!(is_own || name.parse::<IpAddr>().is_ok(), "{name:?}");
    }
}

/// What the server gets.
fn relayed(fixture: &Fixture, sent: &[u8], piece: usize) -> Vec<u8> {
    let mut guest = fixture.send(sent.chunks(piece));
    let mut client = fixture.server.accept().unwrap().0;
    let mut got = Vec::new();
    let _ = client.shutdown(Shutdown::Write);
    let _ = guest.half_close();
    let _ = client.read_to_end(&mut got);
    read_all(guest);
    fixture.events.0.try_iter().for_each(drop);
    got
}

/// What the whole records of the handshake hold, with others skipped (RFC 8446, 5.1).
fn handshake(mut records: &[u8]) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(&[kind @ 20..=23, 3, _]) = records.split_off(..3)
        && let Some(content) = vector(&mut records, 2)
    {
        all.extend(if kind == 22 { content } else { &[] });
    }
    all
}

/// Each host name of a hello, as far as that can be read (RFC 8446, 4.1.2).
fn find_names(mut handshake: &[u8], names: &mut Vec<String>) -> Option<()> {
    handshake.split_off_first().filter(|kind| **kind == 1)?;
    // After its version and random bytes come its session, ciphers and compressions.
    let mut hello = vector(&mut handshake, 3)?.get(34..)?;
    [1, 2, 1].into_iter().try_for_each(|width| vector(&mut hello, width).map(drop))?;
    let mut extensions = vector(&mut hello, 2)?;
    loop {
        let kind = extensions.split_off(..2)?;
        let mut content = vector(&mut extensions, 2)?;
        let mut list = if kind == [0, 0] { vector(&mut content, 2)? } else { &[] };
        while let Some((kind, name)) = list.split_off_first().zip(vector(&mut list, 2)) {
            names.extend((*kind == 0).then(|| String::from_utf8_lossy(name).into()));
        }
    }
}

/// Takes bytes that follow their length, which has `width` bytes.
fn vector<'a>(from: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = from.split_off(..width)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    from.split_off(..length)
}
