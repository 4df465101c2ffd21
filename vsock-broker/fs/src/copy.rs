//! Gives a copy out of the guest the rules, the record and the undo of a share.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use casemate_protocol::tree::{Admission, Gate, Incoming};
use casemate_record::{Action, Kind};
use rustix::io::Errno;

use crate::overlay::FILE_LIMIT;
use crate::rules::Denial;
use crate::server::Server;
use crate::tree::Site;
use crate::undo::Effect;
use crate::{Channels, Terms};

/// The most reasons that are given. The record has them all.
const REASON_LIMIT: usize = 20;

/// Judges each entry of one copy.
pub struct CopyGate {
    server: Server,
    top: PathBuf,
    refusals: Vec<String>,
}

impl CopyGate {
    /// `terms` are those of the copy's top entry, which need not exist yet.
    pub fn new(terms: Terms, channels: Channels) -> io::Result<Self> {
        let top = PathBuf::from(&terms.host_path);
        let base = std::fs::File::open(top.parent().unwrap_or(&top))?.into();
        let name = top.file_name().map_or(&b"."[..], OsStrExt::as_bytes);
        let mut server = Server::new(terms, channels, base, name)?;
        server.is_copy = true;
        Ok(Self { server, top, refusals: Vec::new() })
    }

    /// Records what was changed. Gives the reason for each entry that was left out.
    pub fn finish(self) -> io::Result<Vec<String>> {
        self.server.account().map(|()| self.refusals)
    }

    fn site(&self, path: &Path) -> io::Result<Site> {
        let rest = path.strip_prefix(&self.top).map_err(io::Error::other)?;
        let guard = &self.server.terms.guard;
        let rest = Path::new("/").join(rest);
        let rest = rest.as_os_str().as_bytes();
        let path = [&self.server.tree.root[..], rest.strip_suffix(b"/").unwrap_or(rest)].concat();
        Ok(self.server.tree.site(path, guard.descend(guard.root(), rest), None)?)
    }

    fn refuse(&mut self, action: Action, site: &Site, denial: Denial) -> io::Result<()> {
        let remedy = denial.refusal.remedy.as_ref().map(|own| format!(". To allow it, {own}"));
        let path = self.server.shown(&site.path);
        let reason = &denial.refusal.reason;
        let text = format!("{path} {reason}{}", remedy.unwrap_or_default());
        match self.refusals.len() {
            ..REASON_LIMIT => self.refusals.push(text),
            REASON_LIMIT => self.refusals.push("more, which `casemate events` lists".into()),
            _ => {}
        }
        self.server.deny(action, &site.path, denial);
        self.server.recorder.check()
    }
}

fn action(site: &Site, incoming: Incoming) -> (Action, Kind) {
    let kind = match incoming {
        Incoming::File(_) => Kind::File,
        Incoming::Directory => Kind::Directory,
        Incoming::Link => Kind::Symlink,
    };
    match site.stat {
        Some(_) if kind == Kind::File => (Action::Open { read: false, write: true }, kind),
        _ => (Action::Create { kind, target: None }, kind),
    }
}

impl Gate for CopyGate {
    fn admit(&mut self, path: &Path, incoming: Incoming) -> io::Result<Admission> {
        let site = self.site(path)?;
        let (action, kind) = action(&site, incoming);
        let verdict = match site.stat {
            Some(stat) if kind == Kind::Directory && stat.is(kind) => self.server.may_see(&site),
            Some(stat) => {
                self.server.may_remove(&site, &stat).and(self.server.may_create(&site, kind))
            }
            None => self.server.may_create(&site, kind),
        };
        match (verdict, incoming) {
            (Ok(()), _) => Ok(Admission::Allow),
            // It may be the same as the host's, or have a harmless part.
            (Err(_), Incoming::Link) if self.server.is_visible(&site) => Ok(Admission::Inspect),
            (Err(_), Incoming::File(size))
                if size <= FILE_LIMIT as u64 && self.server.is_visible(&site) =>
            {
                Ok(Admission::Inspect)
            }
            (Err(denial), _) => self.refuse(action, &site, denial).map(|()| Admission::Deny),
        }
    }

    fn inspect(&mut self, path: &Path, incoming: Incoming, content: &[u8]) -> io::Result<()> {
        let site = self.site(path)?;
        let server = &mut self.server;
        let (action, kind) = action(&site, incoming);
        let hosts = match site.stat.filter(|stat| stat.is(kind)) {
            Some(_) if kind == Kind::Symlink => site.read_link().ok(),
            found => found.and_then(|_| server.tree.read(&site.path, FILE_LIMIT).ok()),
        };
        if hosts.as_deref() == Some(content) {
            return Ok(());
        }
        let overlaid =
            server.overlaid(&site.path, site.stat.as_ref()).filter(|_| kind == Kind::File);
        let denial = server.may_create(&site, kind).err();
        let denial = denial.ok_or_else(|| io::Error::from(Errno::ISDIR))?;
        if let Some(kind) = overlaid.filter(|_| server.may_hold(&site.place, kind).is_ok()) {
            let passed = server.pass(&site, kind, hosts.as_deref(), Some(content))?;
            let is_whole_file = passed.withheld.contains("");
            if !is_whole_file {
                server.replace(&site, passed.content)?;
                return Ok(server.withhold(&site.path, passed.withheld.into_iter().collect())?);
            }
        }
        self.refuse(action, &site, denial)
    }

    fn place(
        &mut self,
        path: &Path,
        incoming: Incoming,
        act: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let site = self.site(path)?;
        let server = &mut self.server;
        let (action, kind) = action(&site, incoming);
        if site.stat.is_some_and(|stat| stat.is(Kind::Directory))
            || site.stat.is_some() && kind == Kind::Directory
        {
            // Nothing replaces a directory, and a directory replaces nothing.
            return act();
        }
        if let Err(denial) = server.keep(&site.path, site.stat.as_ref(), Effect::Replace) {
            server.settle(false);
            return self.refuse(action, &site, denial);
        }
        let done =
            server.decide(action, &site.path, Ok(())).map_err(io::Error::from).and_then(|_| act());
        server.settle(done.is_ok());
        done?;
        let stat = server.tree.restat(&site)?;
        server.bytes_written += if kind == Kind::File { stat.size } else { 0 };
        match site.stat {
            Some(_) => server.changes.modified(Some(&site.path), &stat),
            None => server.note_made(&site.path, &stat),
        }
        Ok(())
    }
}
