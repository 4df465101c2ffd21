//! The process of the host that an orchestrator takes for one of the guest's.

use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use anyhow::{Result, bail};
use casemate_protocol::control::Command;
use casemate_protocol::frame;
use signal_hook::consts::SIGWINCH;

use super::client::{Step, ending, hear};
use super::{Answer, Client};
use crate::pod::Ask;
use crate::signals::{Wish, relayed_signals};
use crate::{Container, Ending};

/// It passes this process's streams and signals to one in a pod. If it ends first, so does that one.
pub struct StandIn {
    client: Client,
    /// The answer that has come already.
    answer: Option<Answer>,
    is_container: bool,
    steps: Sender<Step>,
    inbox: Receiver<Step>,
}

impl StandIn {
    /// Returns when the guest has built the container.
    pub fn create(client: Client, container: Container) -> Result<Self> {
        let this = Self::new(client, true)?;
        this.client.ask(Ask::Create(container.into())).map(|_| this)
    }

    /// Returns when the command runs in the container with this id.
    pub fn exec(client: Client, id: &str, command: Command) -> Result<Self> {
        let this = Self::new(client, false)?;
        match this.client.ask(Ask::Exec(id.into(), command.into()))? {
            Answer::Ended(Ending::NotStarted(_, reason)) => bail!(reason),
            answer => Ok(Self { answer: Some(answer), ..this }),
        }
    }

    /// Returns when the process has ended, and for a container, when that is in the record.
    pub fn attend(self) -> Result<Ending> {
        let Self { client, answer, is_container, steps, inbox } = self;
        let ending = match answer.map_or_else(|| hear(&client.socket), Ok)? {
            Answer::Streams(count) => {
                // The terminal may have changed while the guest was booting.
                steps.send(Step::Wished(Wish::Resize)).ok();
                client.attend(client.streams(count)?, true, (steps, &inbox), |_| ())?
            }
            other => ending(other)?,
        };
        if is_container {
            match frame::read(&client.socket) {
                Ok(Some(Answer::Recorded)) => {}
                Ok(Some(Answer::Refused(reason))) => bail!(reason),
                _ => bail!("the sandbox's supervisor has gone, and its record is not sealed"),
            }
        }
        Ok(ending)
    }

    fn new(client: Client, is_container: bool) -> io::Result<Self> {
        let (steps, inbox) = mpsc::channel();
        let mut signals = relayed_signals()?;
        let wish = |signal| match signal {
            SIGWINCH => Wish::Resize,
            _ => Wish::Pass { signal, group: false },
        };
        let sender = steps.clone();
        let pass =
            move || signals.forever().try_for_each(|own| sender.send(Step::Wished(wish(own))).ok());
        thread::Builder::new().spawn(pass)?;
        Ok(Self { client, answer: None, is_container, steps, inbox })
    }
}
