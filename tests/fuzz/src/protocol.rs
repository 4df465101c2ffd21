//! What the guest and the jails send to the supervisor and the broker, and a copy out of the guest.

use std::fs;
use std::os::unix::fs::symlink;

use casemate_protocol::broker::FromBroker;
use casemate_protocol::frame::Message;
use casemate_protocol::tree::{self, Destination, Totals, Trust};
use casemate_protocol::{control::Notice, egress, evidence, fuse};
use casemate_record::{BrokerEvent, FileEvent};

use crate::{Snapshot, frames, round_trip, snapshot};

/// Each finished entry counts as 4 KiB.
const COPY_LIMIT: u64 = 16 << 10;

/// The first byte picks the reader. The rest is [`frames`].
pub fn run(data: &[u8]) {
    let Some((reader, lines)) = data.split_first() else { return };
    let stream = frames(lines);
    match reader {
        b'n' => messages::<Notice>(&stream),
        b'e' => messages::<egress::Request>(&stream),
        b'o' => messages::<fuse::Owner>(&stream),
        b'c' => messages::<BrokerEvent>(&stream),
        b'b' => messages::<FromBroker<BrokerEvent>>(&stream),
        b'f' => messages::<FileEvent>(&stream),
        _ => copy(&stream),
    }
}

fn messages<M: Message>(mut stream: &[u8]) {
    while let Ok(Some(sent)) = evidence::read::<M>(&mut stream) {
        if let evidence::Sent::Event(message) = sent {
            round_trip(&message);
        }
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
    let before = snapshot(top.path());
    let files = |all: &Snapshot| all.values().filter(|own| own.0 & 0o040_000 == 0).count() as u64;
    let count = files(&before);
    let to = Destination { path: &inside, name: None, trust: Trust::Guest(COPY_LIMIT) };
    let _ = tree::receive(stream, &to, &mut tree::Open, &mut Totals::default());

    let after = snapshot(top.path());
    let [before, outside] = [&before, &after]
        .map(|all| Vec::from_iter(all.iter().filter(|(path, _)| !path.starts_with("in"))));
    assert_eq!(before, outside);
    assert!(after.values().all(|(mode, _)| mode & 0o6000 == 0));
    assert!(files(&after) <= count + COPY_LIMIT / 4096 + 1);
}
