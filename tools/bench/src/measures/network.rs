//! The way to a server on the host's loopback: through the broker, or else straight.

use std::time::Instant;

use anyhow::{Context, Result, bail};

use super::server::Server;
use super::{Measure, Step, Trial, US, Value, casemate, figure, lifecycle, sandboxes};
use crate::instance::Instance;
use crate::runtimes::{self, GUEST_HOST, HTTP_PORT, Job, Kind, TCP_PORT};

pub(super) const BROKER: Measure = Measure {
    name: "broker",
    figures: |_| {
        vec![
            figure("broker.connect", "µs", "A connection, and one request for 1 KiB"),
            figure("broker.request", "µs", "One more request for 1 KiB"),
            figure("broker.http", "MiB/s", "A download, read as HTTP"),
            figure("broker.tcp", "MiB/s", "A download, relayed as bytes"),
        ]
    },
    skip_reason: sandboxes,
    trial: broker,
    is_slow: false,
};

pub(super) const RECORD: Measure = Measure {
    name: "record",
    figures: |_| {
        vec![
            figure("record.without", "µs", "A request that is relayed with no event"),
            figure("record.with", "µs", "The same, read, decided and recorded"),
            figure("record.bytes", "B", "What that request adds to the record"),
            figure("record.verify", "ms", "Verifying that run's record"),
        ]
    },
    skip_reason: casemate,
    trial: record,
    is_slow: false,
};

fn broker(trial: &mut Trial) -> Result<()> {
    let server = Server::start()?;
    let http = place(trial, &server, HTTP_PORT);
    let tcp = place(trial, &server, TCP_PORT);
    let connects = trial.scaled(25);
    let requests = trial.scaled(100);
    let steps = [
        Step::new("broker.connect", "connects", connects, US).at(&http),
        Step::new("broker.request", "requests", requests, US).at(&http),
        Step::new("broker.http", "download", trial.scaled(16), Value::Rate).at(&http),
        Step::new("broker.tcp", "download", trial.scaled(16), Value::Rate).at(&tcp),
    ];
    take(trial, &server, &steps, connects + (requests + 1) + 2).map(drop)
}

fn record(trial: &mut Trial) -> Result<()> {
    let server = Server::start()?;
    let count = trial.scaled(200);
    let steps = [("record.without", TCP_PORT), ("record.with", HTTP_PORT)].map(|(figure, port)| {
        Step::new(figure, "requests", count, US).at(place(trial, &server, port))
    });
    // Each step makes one request more than it times.
    let made = count + 1;
    let mut instance = take(trial, &server, &steps, 2 * made)?;
    instance.stop();

    let events = lifecycle::events(trial, &instance)?;
    let http = events.iter().filter(|event| !event["request"].is_null());
    let lengths = Vec::from_iter(http.map(|event| event.to_string().len() + 1));
    if lengths.len() as u64 != 2 * made {
        trial.samples.clear();
        bail!("{made} requests left {} events, and not two each", lengths.len());
    }
    trial.add_sample("record.bytes", lengths.iter().sum::<usize>() as f64 / made as f64);

    let start = Instant::now();
    runtimes::casemate_output(trial.workspace, &["verify", &instance.name()])
        .context("the record is not whole")?;
    trial.add_sample("record.verify", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

/// The samples count only if the server saw every request.
fn take<'a>(
    trial: &mut Trial<'a>,
    server: &Server,
    steps: &[Step],
    requests: u64,
) -> Result<Instance<'a>> {
    let instance = trial.take(Job { server: Some(server.port), ..Job::default() }, steps)?;
    let seen = server.requests();
    if seen != requests {
        trial.samples.clear();
        bail!("the server got {seen} of {requests} requests");
    }
    Ok(instance)
}

fn place(trial: &Trial, server: &Server, guest_port: u16) -> String {
    match trial.kind {
        Kind::Casemate => format!("{GUEST_HOST}:{guest_port}"),
        _ => format!("127.0.0.1:{}", server.port),
    }
}
