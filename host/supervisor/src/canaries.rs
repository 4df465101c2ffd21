//! Lays a policy's canaries, and knows what a touch calls for.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use casemate_policy::{Canary, CanaryKind, Policy, Response};
use casemate_protocol::control::Command;
use casemate_record::{
    Action, BrokerEvent, CanaryLocation, CanaryResponse, CanaryType, Containment, Event, FileEvent,
};
use casemate_state::{CANARY_DIRECTORY, random_hex};

use crate::recorder::Recorder;
use crate::shares::Shares;

/// Each with its token for this run. A decoy host has none.
#[derive(Clone)]
pub(crate) struct Canaries(Vec<(Canary, Option<String>)>);

impl Canaries {
    pub(crate) fn new(policy: &Policy) -> Result<Self> {
        let mut all = Vec::new();
        for canary in &policy.canaries {
            let taken = match &canary.bait {
                // Mounting it there would leave a file on the host.
                CanaryKind::File(file) => (policy.shares.iter())
                    .find(|share| Path::new(&file.name).starts_with(&share.guest))
                    .map(|share| format!("the share {}", share.guest)),
                CanaryKind::Env(env) => (policy.credentials.iter())
                    .find(|(_, own)| own.from.is_some() && own.guest_env.contains(&env.name))
                    .map(|(name, _)| format!("the credential {name}")),
                CanaryKind::Host(_) => None,
            };
            if let Some(other) = taken {
                bail!("{}: the canary's place belongs to {other}: choose another", canary.source);
            }
            let has_token = !matches!(canary.bait, CanaryKind::Host(_));
            all.push((canary.clone(), has_token.then_some(random_hex(16)?)));
        }
        Ok(Self(all))
    }

    /// As the broker takes them.
    pub(crate) fn tokens(&self) -> Vec<String> {
        self.0.iter().map(|(_, token)| token.clone().unwrap_or_default()).collect()
    }

    /// Gives a command the variables.
    pub(crate) fn add_to(&self, command: &mut Command) {
        for (canary, token) in &self.0 {
            if let (CanaryKind::Env(env), Some(token)) = (&canary.bait, token) {
                command.env.push((env.name.clone().into(), env.text(token).into()));
            }
        }
    }

    /// Records them all. Each file becomes a share, so that the host sees it opened.
    pub(crate) fn plant(&self, recorder: &Recorder, run: &Path, shares: &mut Shares) -> Result<()> {
        for (number, (canary, token)) in self.0.iter().enumerate() {
            let (kind, name) = match &canary.bait {
                CanaryKind::Env(env) => (CanaryType::Env, &env.name),
                CanaryKind::File(file) => (CanaryType::File, &file.name),
                CanaryKind::Host(decoy) => (CanaryType::Host, &decoy.name),
            };
            recorder.record(&Event::CanaryPlant {
                canary: number,
                kind,
                name: name.clone(),
                token: token.clone(),
                response: match canary.response {
                    Response::Record => CanaryResponse::Record,
                    Response::Isolate => CanaryResponse::Isolate,
                    Response::Terminate => CanaryResponse::Terminate,
                },
                rule: canary.source.clone(),
            })?;
            if let (CanaryKind::File(file), Some(token)) = (&canary.bait, token) {
                let path = run.join(CANARY_DIRECTORY).join(number.to_string());
                fs::create_dir_all(run.join(CANARY_DIRECTORY))
                    .and_then(|()| fs::write(&path, file.text(token)))
                    .context("cannot write a canary's file")?;
                shares.add_canary(number, canary.source.clone(), path, name.clone())?;
            }
        }
        Ok(())
    }

    /// The touch that an event is, from the server of the canary `file` if that is given.
    pub(crate) fn touch_event(event: &Event, file: Option<usize>) -> Option<Event> {
        let Event::File {
            event: FileEvent::Request { action: Action::Open { .. }, path, .. }, ..
        } = event
        else {
            return None;
        };
        Some(Event::Broker(BrokerEvent::CanaryTouch {
            canary: file?,
            seen_in: CanaryLocation::File,
            place: path.clone(),
        }))
    }

    /// If the event is a touch that calls for containment: how far, and the canary's source.
    pub(crate) fn alarm(&self, event: &Event) -> Option<(Containment, String)> {
        let Event::Broker(BrokerEvent::CanaryTouch { canary, .. }) = event else { return None };
        let (canary, _) = self.0.get(*canary)?;
        let action = match canary.response {
            Response::Record => return None,
            Response::Isolate => Containment::Isolate,
            Response::Terminate => Containment::Terminate,
        };
        Some((action, canary.source.clone()))
    }
}
