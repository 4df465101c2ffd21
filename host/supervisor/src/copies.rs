//! The supervisor's part in `cp`: the record, the guest's stream, and the rules of a copy out.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use casemate_control::{CopyOut, CopyRules, CopySpec, Response};
use casemate_protocol::control::{Attach, Command, ContainerId};
use casemate_protocol::tree::Totals;
use casemate_record::{CopyDirection, Event};

use crate::machine::ClientId;
use crate::run::Run;
use crate::shares::{Shares, server_channels, taint, text};
use crate::vm::Vm;

#[derive(Default)]
pub(crate) struct Copies {
    /// Each with its number in the record, and its stream.
    active: HashMap<ClientId, (u32, UnixStream)>,
    count: u32,
}

impl Copies {
    /// `base` gives the working directory and the user. If it was the record that failed, the next
    /// checkpoint ends the sandbox.
    #[expect(clippy::too_many_arguments)]
    pub(crate) fn begin(
        &mut self,
        run: &Run,
        vm: &Vm,
        shares: &mut Shares,
        client: ClientId,
        container: ContainerId,
        base: Command,
        CopySpec { out, host_path, guest_path, name }: CopySpec,
    ) -> Result<()> {
        let path = Path::new(&base.workdir).join(guest_path.0);
        ensure!(
            path.as_os_str().len().max(host_path.len()) <= 4096,
            "a path is longer than 4096 bytes"
        );
        let admitted = out.as_ref().map(|out| admit(run, shares, out, &path)).transpose()?;
        self.count += 1;
        run.record(&Event::CopyStart {
            copy: self.count,
            direction: if out.is_some() { CopyDirection::Out } else { CopyDirection::In },
            host_path,
            guest_path: admitted
                .as_ref()
                .map_or_else(|| path.to_string_lossy().into(), |own| text(&own.1.guest_path)),
            share: admitted.as_ref().map(|own| own.0),
            destination: out.as_ref().map(|out| text(&out.destination.0)),
        })?;
        let path = path.into_os_string();
        let stream = vm.attach(&match out {
            Some(_) => Attach::CopyOut { container, path },
            None => {
                Attach::CopyIn { container, path, name: name.map(|name| name.0), user: base.user }
            }
        })?;
        let mut streams = vec![stream.try_clone()?];
        if let Some((_, rules, more)) = admitted {
            run.clients.reply(client, &Response::CopyRules(rules.into()));
            streams.extend(more);
        }
        run.clients.send_streams(client, &streams);
        self.active.insert(client, (self.count, stream));
        Ok(())
    }

    pub(crate) fn end(
        &mut self,
        run: &Run,
        client: ClientId,
        totals: Totals,
        complete: bool,
    ) -> Result<()> {
        let Some((copy, stream)) = self.active.remove(&client) else { return Ok(()) };
        let _ = stream.shutdown(Shutdown::Both);
        run.record(&Event::CopyEnd {
            copy,
            entries: totals.entries,
            bytes: totals.bytes,
            complete,
        })?;
        run.clients.reply(client, &Response::Done);
        Ok(())
    }

    pub(crate) fn end_all(&mut self, run: &Run) -> Result<()> {
        let clients = Vec::from_iter(self.active.keys().copied());
        clients.into_iter().try_for_each(|client| self.end(run, client, Totals::default(), false))
    }
}

/// Gives a copy out its number among the shares, and what its client needs to act as a share's server.
fn admit(
    run: &Run,
    shares: &mut Shares,
    out: &CopyOut,
    path: &Path,
) -> Result<(u32, CopyRules, Vec<UnixStream>)> {
    let guest_path = path.components().collect::<PathBuf>().to_string_lossy().into_owned();
    let share = out.share(&guest_path);
    let number = shares.next_number();
    taint(run, &share)?;
    let (recorder, backup, journal) = server_channels(run, number, &share, None)?;
    let journal = journal.map(|own| UnixStream::from(OwnedFd::from(own)));
    let rules = CopyRules { guard: shares.guard(&share), guest_path };
    Ok((number, rules, [recorder, backup].into_iter().chain(journal).collect()))
}
