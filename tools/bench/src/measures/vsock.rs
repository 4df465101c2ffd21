//! A VMM's vsock device, between a bare guest and the harness.

use std::io::{Read, Write};

use anyhow::{Context, Result};

use super::{Measure, Step, Value, figure, vmms};
use crate::instance::Instance;
use crate::pattern::Pattern;
use crate::runtimes::{self, Job};

pub(super) const VSOCK: Measure = Measure {
    name: "vsock",
    figures: |_| {
        vec![
            figure("vsock.out", "MiB/s", "vsock, from the guest to the host"),
            figure("vsock.in", "MiB/s", "vsock, from the host to the guest"),
        ]
    },
    skip_reason: |case| vmms(case).or_else(|| runtimes::lacks_vsock(case.name)),
    trial: |trial| {
        let steps = [
            Step::new("vsock.out", "send", trial.scaled(16), Value::Rate),
            Step::new("vsock.in", "receive", trial.scaled(16), Value::Rate),
        ];
        let steps = steps.map(|step| Step { serve: Some(serve), ..step });
        trial.take(Job::default(), &steps).map(drop)
    },
    is_slow: false,
};

/// The other end of the transfers on one connection.
fn serve(instance: &Instance) -> Result<()> {
    let mut pattern = Pattern::new();
    let mut stream = instance.accept()?;
    let mut transfers = || {
        let mut direction = [0];
        let mut mib = [0; 8];
        while stream.read(&mut direction)? > 0 {
            stream.read_exact(&mut mib)?;
            if direction == *b"s" {
                pattern.read(&stream, u64::from_le_bytes(mib))?;
                stream.write_all(b".")?;
            } else {
                pattern.write(&stream, u64::from_le_bytes(mib))?;
            }
        }
        std::io::Result::Ok(())
    };
    transfers().context("the transfer broke off")
}
