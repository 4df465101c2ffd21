//! Any bytes from a server that knows the secret: heads, chunks, compression, gRPC and WebSocket.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;

use super::{Fixture, has_secret, read_all};

/// An input's first byte picks one. The answer to the first is not chunked, so no cut hides a leak.
const REQUESTS: [&str; 3] = [
    "GET / HTTP/1.0\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: a.test\r\nTE: trailers\r\n\r\n",
    "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
];

/// The secret reaches neither the guest nor the record.
pub fn run(data: &[u8]) {
    thread_local! {
        static FIXTURE: Fixture = Fixture::new(&["credential = 'key'"]);
    }
    let [choice, answer @ ..] = data else { return };
    FIXTURE.with(|fixture| {
        let guest = fixture.send([REQUESTS[usize::from(*choice) % REQUESTS.len()].as_bytes()]);
        let mut client = fixture.server.accept().unwrap().0;
        BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
        let _ = client.write_all(answer);
        let _ = client.shutdown(Shutdown::Write);
        let received = read_all(guest);
        // Until the broker has let go of this connection, it could send the next request on it.
        let _ = io::copy(&mut client, &mut io::sink());

        let parts = if received.starts_with(b"HTTP/1.1 101") {
            messages(&received)
        } else {
            vec![received]
        };
        let events = fixture.events.0.try_iter().map(|event| event.to_string().into_bytes());
        for part in events.chain(parts) {
            assert!(!has_secret(&part), "{}", part.escape_ascii());
        }
    });
}

/// The head, and each message of a WebSocket with its fragments joined (RFC 6455, 5.2 and 5.4).
fn messages(received: &[u8]) -> Vec<Vec<u8>> {
    let end = received.windows(4).position(|part| part == b"\r\n\r\n").unwrap() + 4;
    let (head, mut frames) = received.split_at(end);
    let mut all = vec![head.to_vec()];
    let mut message = Vec::new();
    while let [first, second, rest @ ..] = frames {
        // No input is long enough for a length of 64 bits.
        let (length, rest) = match (*second, rest) {
            (126, [high, low, rest @ ..]) => (u16::from_be_bytes([*high, *low]).into(), rest),
            (short @ ..126, _) => (usize::from(short), rest),
            _ => panic!("the guest got a frame that is masked or cut short"),
        };
        let payload;
        (payload, frames) = rest.split_at(length);
        if first & 0x08 != 0 {
            all.push(payload.into());
        } else {
            message.extend(payload);
            all.extend((first & 0x80 != 0).then(|| std::mem::take(&mut message)));
        }
    }
    all.push(message);
    all
}
