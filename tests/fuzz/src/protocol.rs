//! What the guest, the jails and clients send to the supervisor and the broker, and a copy out of the guest.

use std::fs;
use std::os::unix::fs::symlink;

use casemate_control::{Call, Update};
use casemate_protocol::broker::FromBroker;
use casemate_protocol::frame::{self, Message};
use casemate_protocol::tree::{self, Destination, Totals, Trust};
use casemate_protocol::{control::Notice, egress, evidence, fuse};
use casemate_record::{BrokerEvent, FileEvent};

use crate::{Survey, survey};

/// Each finished entry counts as 4 KiB.
const COPY_LIMIT: u64 = 16 << 10;

/// The first byte picks the reader. Each line is then a frame, or bare bytes if it starts with `=`.
pub fn protocol(data: &[u8]) {
    let Some((reader, lines)) = data.split_first() else { return };
    let framed = |line: &[u8]| match line.strip_prefix(b"=") {
        Some(bare) => bare.to_vec(),
        None => [&u32::try_from(line.len()).unwrap().to_le_bytes(), line].concat(),
    };
    let stream = Vec::from_iter(lines.split(|byte| *byte == b'\n').flat_map(framed));
    match reader {
        b'n' => messages::<Notice>(&stream),
        b'e' => messages::<egress::Request>(&stream),
        b'o' => messages::<fuse::Owner>(&stream),
        b'c' => messages::<BrokerEvent>(&stream),
        b'a' => messages::<Call>(&stream),
        b'u' => messages::<Update>(&stream),
        b'b' => messages::<FromBroker<BrokerEvent>>(&stream),
        b'f' => messages::<FileEvent>(&stream),
        _ => copy(&stream),
    }
}

/// What is accepted must be the same when it has been written and read again.
fn messages<M: Message>(mut stream: &[u8]) {
    while let Ok(Some(sent)) = evidence::read::<M>(&mut stream) {
        let evidence::Sent::Event(message) = sent else { continue };
        let Ok(bytes) = frame::encode(&message) else { continue };
        let again: M = frame::read(&bytes[..]).unwrap().unwrap();
        assert_eq!(frame::encode(&again).unwrap(), bytes);
    }
}

/// A copy must stay in its directory and its size, even past links to the outside, and set no set-id bit.
fn copy(stream: &[u8]) {
    let top = tempfile::tempdir().unwrap();
    let inside = top.path().join("in");
    let outside = top.path().join("o");
    [&inside, &outside].iter().for_each(|directory| fs::create_dir(directory).unwrap());
    fs::write(outside.join("f"), "outside").unwrap();
    fs::hard_link(outside.join("f"), inside.join("h")).unwrap();
    symlink("../o", inside.join("d")).unwrap();
    symlink("../o/f", inside.join("l")).unwrap();
    let before = survey(top.path());
    let files = |all: &Survey| all.values().filter(|own| own.0 & 0o040_000 == 0).count() as u64;
    let count = files(&before);
    let to = Destination { path: &inside, name: None, trust: Trust::Guest(COPY_LIMIT) };
    let _ = tree::receive(stream, &to, &mut tree::Open, &mut Totals::default());

    let after = survey(top.path());
    let [before, outside] = [&before, &after]
        .map(|all| Vec::from_iter(all.iter().filter(|(path, _)| !path.starts_with("in"))));
    assert_eq!(before, outside);
    assert!(after.values().all(|(mode, _)| mode & 0o6000 == 0));
    assert!(files(&after) <= count + COPY_LIMIT / 4096 + 1);
}
