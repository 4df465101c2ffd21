//! Before a forced stop, gives the guest a bounded time to write out what it has mapped from shares.

use std::time::{Duration, Instant};

use anyhow::Result;
use casemate_protocol::control::{Notice, Request};

use super::{Happening, Sandbox};
use crate::contain::OPERATOR;
use crate::control::{Answer, Call, Heard};
use crate::signals::Wish;

/// A hostile guest gains this long with its shares, and no time on the network.
const LIMIT: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Cuts the network, makes `requests`, which kill the guest's processes, and waits until `is_done`
    /// has heard that their pages are on the host. A sandbox that is contained gets no such time.
    pub(crate) fn flush_shares(
        &mut self,
        requests: Vec<Request>,
        mut is_done: impl FnMut(&Notice) -> bool,
    ) -> Result<()> {
        if !self.has_writable_share.get() || self.contained.is_some() || self.jails.is_frozen() {
            return Ok(());
        }
        let deadline = Instant::now() + LIMIT;
        self.jails.cut_network();
        requests.into_iter().try_for_each(|request| self.send(request))?;
        while self.contained.is_none() {
            match self.next(Some(deadline))? {
                Some(Happening::Guest(notice)) if is_done(&notice) => break,
                Some(Happening::Alarm(action, by)) => self.contain(action, by)?,
                Some(Happening::Client(_, Heard::Call(caller, Call::Contain(action)))) => {
                    self.contain(action, OPERATOR.into())?;
                    caller.answer(&Answer::Contained);
                }
                Some(Happening::Signal(Wish::End(_))) | None => {
                    self.tell("the guest was ended before it had written all of its mapped pages to its shares".into());
                    break;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
