//! The broker alone, with a real record, and the guest's side of its protocol.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use casemate_policy::Policy;
use casemate_protocol::broker::{BrokerConfig, BrokeredSecret, FromBroker, Proxies, ToBroker};
use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::{frame, handoff};
use casemate_record::{Event, Log, SigningKey};

pub struct Killed(pub Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Broker {
    process: Killed,
    channel: OwnedFd,
}

impl Broker {
    /// `authority` is the policy's `ca.pem`.
    pub fn start(policy: &str, authority: &str, secrets: Vec<BrokeredSecret>) -> Self {
        let channel = handoff::channel().unwrap();
        let recorder = UnixStream::pair().unwrap();
        let [guest, supervisor] =
            [channel.1.as_fd(), recorder.1.as_fd()].map(|fd| rustix::io::dup(fd).unwrap());
        // With no placeholder sent, no permit is looked at.
        let permit = rustix::io::dup(&guest).unwrap();
        let config = BrokerConfig {
            policy: Policy::parse("policy", policy.as_bytes()).unwrap(),
            guest: guest.as_raw_fd(),
            supervisor: supervisor.as_raw_fd(),
            permit: permit.as_raw_fd(),
            canaries: Vec::new(),
            is_pod: false,
            published: Vec::new(),
            secrets,
            authorities: [("ca.pem".into(), authority.into())].into(),
            proxies: Proxies::default(),
            signer: casemate_state::new_signer().unwrap(),
        };
        // This program is in TARGET/release/deps, and host/programs/build.rs has built that one.
        let target = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().to_owned();
        let program = target.join("programs/x86_64-unknown-linux-gnu/embedded/casemate-broker");
        let mut process = Killed(Command::new(program).stdin(Stdio::piped()).spawn().unwrap());
        serde_json::to_writer(process.0.stdin.take().unwrap(), &config).unwrap();
        std::thread::spawn(move || record(&recorder.0));
        Self { process, channel: channel.0 }
    }

    pub fn ask(&self, request: &Request) -> (Reply, Chunked) {
        let stream = handoff::open(&self.channel, casemate_protocol::EGRESS_PORT).unwrap();
        frame::write(&stream, request).unwrap();
        (
            frame::read(&stream).unwrap().unwrap(),
            Chunked { stream: BufReader::new(stream), left: 0 },
        )
    }

    pub fn connect(&self, port: u16) -> Chunked {
        self.ask(&Request::Connect { host: "localhost".into(), port }).1
    }

    /// Work done for each second of the CPU time that `work` costs the broker, which other load hardly moves.
    pub fn efficiency(&self, work: impl FnOnce() -> f64) -> f64 {
        let seconds = || {
            let stat = std::fs::read_to_string(format!("/proc/{}/schedstat", self.process.0.id()));
            stat.unwrap().split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
        };
        let before = seconds();
        work() / (seconds() - before)
    }

    pub fn resident_kib(&self) -> u64 {
        let pages =
            std::fs::read_to_string(format!("/proc/{}/statm", self.process.0.id())).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4
    }
}

/// As the supervisor does.
fn record(broker: &UnixStream) -> io::Result<()> {
    let directory = tempfile::tempdir()?;
    let log = Log::create(directory.path(), "bench", SigningKey::generate()?)?;
    let mut events = BufReader::new(broker);
    let mut count = 0;
    let mut signed = Instant::now();
    while let Some(FromBroker::Event(event)) = frame::read(&mut events)? {
        log.append(&Event::Broker(event))?;
        count += 1;
        if events.buffer().is_empty() {
            frame::write(broker, &ToBroker::<Policy>::Recorded(std::mem::take(&mut count)))?;
        }
        if signed.elapsed() > Duration::from_secs(1) {
            signed = log.checkpoint().map(|_| Instant::now())?;
        }
    }
    Ok(())
}

pub struct Chunked {
    stream: BufReader<UnixStream>,
    left: usize,
}

impl Read for Chunked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let mut prefix = [0; 4];
            self.stream.read_exact(&mut prefix)?;
            self.left = u32::from_le_bytes(prefix) as usize;
        }
        let most = buffer.len().min(self.left);
        if most == 0 {
            Ok(0)
        } else {
            self.stream.read(&mut buffer[..most]).inspect(|length| self.left -= length)
        }
    }
}

impl Write for Chunked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let prefix = u32::try_from(bytes.len()).unwrap().to_le_bytes();
        self.stream.get_mut().write_all(&[&prefix, bytes].concat()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
