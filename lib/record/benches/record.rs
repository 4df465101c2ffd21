//! Times the record: a million events appended, verified and assessed, beside the least that the
//! same job could cost. Run: cargo bench --package casemate-record

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::time::{Duration, Instant};

use casemate_record::{BrokerEvent, Decision, Event, Log, SigningKey, Status, assess, verify};
use sha2::{Digest, Sha256};

const EVENTS: u32 = 1_000_000;

fn main() -> io::Result<()> {
    let directory = tempfile::tempdir()?;
    let key = SigningKey::generate()?;
    let directory = directory.path();
    let public = key.public().clone();
    let log = Log::create(directory, "0123456789abcdef", key)?;
    let appended = time(|| {
        let mut signed = Instant::now();
        for number in 1..EVENTS {
            log.append(&request(number))?;
            // As the supervisor does.
            if number % 1024 == 0 && signed.elapsed() >= Duration::from_secs(1) {
                log.checkpoint()?;
                signed = Instant::now();
            }
        }
        log.seal(&request(0)).map(drop)
    })?;
    let size = fs::metadata(directory.join("events.jsonl"))?.len();
    let line = vec![b'x'; usize::try_from(size / u64::from(EVENTS)).map_err(io::Error::other)?];
    let written = time(|| {
        let mut file = File::create(directory.join("plain"))?;
        (0..EVENTS).try_for_each(|_| file.write_all(&line)).and_then(|()| file.sync_data())
    })?;
    show("append", appended, "one write for each", written);

    let start = Instant::now();
    let record = verify(directory, Some(&public), true, None).map_err(io::Error::other)?;
    let verified = start.elapsed();
    assert_eq!((record.status, record.events), (Status::Whole, EVENTS.into()));
    let hashed = time(|| {
        let mut lines = BufReader::new(File::open(directory.join("events.jsonl"))?).split(b'\n');
        lines.try_for_each(|line| line.map(|line| _ = std::hint::black_box(Sha256::digest(line))))
    })?;
    show("verify", verified, "one hash for each", hashed);
    show("claim", time(|| assess(directory, &record).map(drop))?, "one hash for each", hashed);

    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    println!("{} MiB of events, and at most {} of memory", size >> 20, peak.trim());
    Ok(())
}

fn request(number: u32) -> Event {
    Event::Broker(BrokerEvent::HttpRequest {
        request: number.into(),
        method: "GET".into(),
        acts: Vec::new(),
        url: format!("https://api.example.com/repos/acme/widgets/issues/{number}"),
        credentials: vec!["github".into()],
        decision: Decision::Allow { rule: "policy.toml:12".into() },
    })
}

fn time(work: impl FnOnce() -> io::Result<()>) -> io::Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn show(job: &str, ours: Duration, floor: &str, theirs: Duration) {
    let rate = f64::from(EVENTS) / ours.as_secs_f64();
    let ratio = ours.div_duration_f64(theirs);
    println!("{job:6} {rate:9.0} events a second, {ratio:.1} times as long as {floor}");
}
