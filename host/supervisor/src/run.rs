//! What stays the same throughout a run, and every part of the supervisor may read.

use std::fs::File;

use anyhow::Result;
use casemate_engine::Boot;
use casemate_protocol::control::Command;
use casemate_record::Event;
use casemate_state::{Home, RunDirectory};

use crate::canaries::Canaries;
use crate::capture::Capture;
use crate::clients::Clients;
use crate::inbox::Inbox;
use crate::recorder::Recorder;
use crate::secrets::Secrets;
use crate::spec::Spec;

pub(crate) struct Run {
    pub(crate) spec: Spec,
    pub(crate) boot: Boot,
    pub(crate) home: Home,
    pub(crate) directory: RunDirectory,
    /// A pod's, unless that is ours.
    pub(crate) network_namespace: Option<File>,
    pub(crate) recorder: Recorder,
    pub(crate) secrets: Secrets,
    pub(crate) canaries: Canaries,
    /// If the run keeps its evidence.
    pub(crate) capture: Option<Capture>,
    pub(crate) clients: Clients,
    pub(crate) inbox: Inbox,
}

impl Run {
    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        self.recorder.record(event)
    }

    /// Gives a command that is about to enter the guest its placeholders and canaries.
    pub(crate) fn prepare(&self, command: &mut Command) {
        self.secrets.substitute(command);
        self.canaries.add_to(command);
    }

    /// Tells the user without waiting, since a guest can fill the pipe that this goes to.
    pub(crate) fn note(&self, text: String) {
        let note = self.home.note;
        let _ = std::thread::Builder::new().spawn(move || note(&text));
    }
}
