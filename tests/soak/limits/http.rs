//! The sizes of requests and answers, and their number.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use casemate_tests::{Server, User};

use super::{KIB, MIB, Trials, around, assert_unharmed, filler, rule, start_python};

pub const SCRIPT: &str = include_str!("guest/network.py");
pub const OK: &str = "HTTP/1.1 200";

/// Answers `/bytes/N` and `/fields/N` with a head of that size, and `/sleep/N` after N seconds.
pub fn web() -> Server {
    const START: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n";
    Server::tcp(|client| {
        let mut requests = BufReader::new(&client);
        loop {
            let lines = requests.by_ref().lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let Some(first) = head.first() else { return };
            let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
            let mut body = requests.by_ref().take(length.map_or(0, |own| own.parse().unwrap()));
            let _ = io::copy(&mut body, &mut io::sink());
            let words = Vec::from_iter(first.splitn(5, [' ', '/']));
            let fields = match (words[2], words[3].parse::<u64>()) {
                ("bytes", Ok(size)) => format!("X: {}\r\n", filler(size - START.len() as u64 - 7)),
                ("fields", Ok(count)) => (1..count).map(|own| format!("X{own}: a\r\n")).collect(),
                ("sleep", Ok(seconds)) => {
                    thread::sleep(Duration::from_secs(seconds));
                    String::new()
                }
                _ => String::new(),
            };
            let _ = (&client).write_all(format!("{START}{fields}\r\n").as_bytes());
        }
    })
}

/// Begins an answer to each HTTP/2 request, and ends none (RFC 9113, 4.1).
fn hold_requests(mut client: TcpStream) -> io::Result<()> {
    const HEADERS: u8 = 1;
    const NO_SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const END_HEADERS: u8 = 4;
    const STATUS_200: u8 = 0x88;
    client.read_exact(&mut [0; 24])?;
    client.write_all(&NO_SETTINGS)?;
    loop {
        let mut start = [0; 9];
        client.read_exact(&mut start)?;
        let length = u32::from_be_bytes([0, start[0], start[1], start[2]]);
        io::copy(&mut (&client).take(length.into()), &mut io::sink())?;
        if start[3] == HEADERS {
            let answer = [&[0, 0, 1, HEADERS, END_HEADERS], &start[5..], &[STATUS_200]];
            client.write_all(&answer.concat())?;
        }
    }
}

/// The rules `web`, `rpc` and `graphql`.
pub fn rules() -> String {
    let web = web();
    [
        rule("web", &web),
        rule("rpc", &web) + "jsonrpc = { path = '/', methods = ['*'] }\n",
        rule("graphql", &web) + "graphql = { path = '/', allow = ['query'] }\n",
    ]
    .concat()
}

#[test]
fn of_requests() {
    let user = User::new();
    let mut trials = Trials::default();
    let still = Server::tcp(|client| drop(hold_requests(client)));
    start_python(&user, &(rules() + &rule("still", &still)));
    let table = [
        ("target_bytes", vec![(16 * KIB, OK), (16 * KIB + 1, "HTTP/1.1 400")]),
        ("target_bytes", vec![(65_534, "HTTP/1.1 400"), (65_535, "414"), (160 * KIB, "414")]),
        ("method_overrides", around(8, OK, "HTTP/1.1 400")),
        ("head_bytes", around(256 * KIB, OK, "HTTP/1.1 431")),
        ("head_fields", around(256, OK, "HTTP/1.1 431")),
        ("answer_head_bytes", vec![(256 * KIB, OK), (512 * KIB, "502"), (2560 * KIB, "502")]),
        ("answer_head_fields", around(256, OK, "HTTP/1.1 502")),
        ("body_bytes", around(MIB, OK, "HTTP/1.1 403")),
        ("body_calls", around(128, OK, "HTTP/1.1 403")),
        ("body_name_bytes", around(256, OK, "HTTP/1.1 403")),
        ("graphql_levels", around(64, OK, "HTTP/1.1 403")),
        (
            "requests_at_once",
            vec![
                (2048, "2048 served, 0 refused, and then HTTP/1.1 429"),
                (2049, "2048 served, 1 refused"),
                (20_480, "2048 served, 18432 refused"),
            ],
        ),
    ];
    trials.in_guest(&user, SCRIPT, &table);
    assert_unharmed(&user);
}
