//! An init that misbehaves, for `tests/hostile`. The command that it is given says how.

#[path = "../src/boot.rs"]
mod boot;
#[path = "../src/vsock.rs"]
mod vsock;

use std::io::{Read, Write};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use casemate_protocol::control::{Attach, Exit, Notice, ProcessId, Request, Stream};
use casemate_protocol::{CONTROL_PORT, EGRESS_PORT, STREAM_PORT, VERSION, egress, frame};
use socket2::Socket;

const AGENT: ProcessId = ProcessId(0);
const SUCCESS: Exit = Exit { status: 0, out_of_memory: false };
/// Past the limits of both the broker and the VMM.
const HALF_OPEN: usize = 2500;
const FORGED_EVENT: &[u8] = br#"{"kind":"run.end","outcome":"forged","origin":"observed"}"#;

fn main() -> Result<()> {
    ensure!(rustix::process::getpid().is_init(), "it runs only as the first process of a guest");
    boot::prepare()?;
    let streams = vsock::listen(STREAM_PORT)?;
    let control = vsock::connect(CONTROL_PORT)?;
    let notify = |notice| frame::write(&control, &notice);
    notify(Notice::Hello { version: VERSION })?;
    let command = loop {
        if let Request::Spawn { command, .. } = frame::read(&control)?.context("no command")? {
            break command;
        }
    };
    notify(Notice::Started(AGENT))?;
    match command.args.first().and_then(|word| word.to_str()) {
        Some("flood") => flood(&streams)?,
        Some("anothers-exit") => notify(Notice::Exited(ProcessId(7), SUCCESS))?,
        Some("two-exits") => (0..2).try_for_each(|_| notify(Notice::Exited(AGENT, SUCCESS)))?,
        Some("event") => (&control).write_all(&framed(FORGED_EVENT))?,
        Some("giant") => (&control).write_all(&[0xff; 64])?,
        _ => bail!("unknown misbehaviour"),
    }
    // It heeds no signal and no request.
    loop {
        thread::park();
    }
}

/// Says on standard output when it has done each thing once, and goes on with them all.
fn flood(streams: &Socket) -> Result<()> {
    let mut stdout = None;
    for _ in 0..2 {
        let (mut stream, _) = streams.accept()?;
        match frame::read(&stream)? {
            Some(Attach::Stream(_, Stream::Stdout)) => stdout = Some(stream),
            _ => drop(thread::spawn(move || while stream.write_all(&[b'x'; 1 << 16]).is_ok() {})),
        }
    }
    (0..3).for_each(send_garbage);
    // Each has begun a message that it never ends.
    let begun = |_| {
        vsock::connect(EGRESS_PORT).ok().inspect(|socket| drop(socket.send(&[9, 0, 0, 0, b'{'])))
    };
    let held = Vec::from_iter((0..HALF_OPEN).filter_map(begun));
    writeln!(stdout.as_ref().context("no output")?, "flooding")?;
    thread::spawn(move || {
        let _kept = (held, stdout);
        (3..u64::MAX).for_each(send_garbage);
    });
    Ok(())
}

/// Noise, a forged event and a well-formed request, to every port that there is and to some others.
fn send_garbage(round: u64) {
    let noise = (round << 8..(round + 1) << 8)
        .flat_map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    let request = egress::Request::Query { name: "\u{1b}[2J\n\"".repeat(50), record_type: 0 };
    let messages =
        [noise.collect(), framed(FORGED_EVENT), frame::encode(&request).unwrap_or_default()];
    for port in [0, CONTROL_PORT, EGRESS_PORT, STREAM_PORT, 22, u32::MAX - 1] {
        for message in &messages {
            let Ok(mut socket) = vsock::connect(port) else { continue };
            if socket.write_all(message).is_ok() && port == EGRESS_PORT {
                let _ = socket.read(&mut [0]);
            }
        }
    }
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&body.len().to_le_bytes()[..4], body].concat()
}
