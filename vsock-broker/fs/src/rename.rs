//! Renaming. Moving a directory moves every path beneath it, so each of those is judged too.

use casemate_policy::share::Place;
use casemate_record::{Action, Kind};
use rustix::fs::{self, RenameFlags};
use rustix::io::{Errno, Result};

use crate::rules::{Denial, Verdict, refuse};
use crate::server::Server;
use crate::tree::{PATH_LIMIT, Site, Stat, split};
use crate::undo::Effect;

/// What follows the top in each path that moves, the empty one included, and what is there.
type Moved = Vec<(Vec<u8>, Stat)>;

impl Server {
    pub fn rename(&mut self, old: (u64, &[u8]), new: (u64, &[u8]), flags: u32) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE | RenameFlags::WHITEOUT).contains(flags)
        {
            return Err(Errno::INVAL);
        }
        let from = self.child(old.0, old.1)?;
        let to = self.child(new.0, new.1)?;
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let action = Action::Rename { to: self.shown(&to.path), exchange };
        let stat = self.existing(action.clone(), &from)?;

        let mut there = Vec::new();
        let mut back = Vec::new();
        let verdict = self.may_move(&from, &stat, &to, &mut there).and_then(|()| match &to.stat {
            Some(other) if exchange => self.may_move(&to, other, &from, &mut back),
            Some(other) => self.may_remove(&to, other),
            None => Ok(()),
        });
        let verdict = match flags.contains(RenameFlags::WHITEOUT) {
            true => refuse(Errno::INVAL, "special-files", "would become a whiteout, a device"),
            false => verdict,
        };
        let verdict = verdict.and_then(|()| self.keep_moved((&from, &there), (&to, &back)));
        let recorded = self.decide(action, &from.path, verdict)?;
        if let Some(other) = to.stat.filter(|_| flags.is_empty()) {
            self.inherit_acl((&from, &stat), (&to, &other));
        }
        let source = from.reach(&recorded);
        let target = to.reach(&recorded);
        fs::renameat_with(source.0, source.1, target.0, target.1, flags)?;

        let old = (old.0, old.1.into());
        let new = (new.0, new.1.into());
        match &to.stat {
            // Two names of one file both stay.
            Some(other) if other.key == stat.key => return Ok(()),
            Some(other) if exchange => self.nodes.moved(other.key, &new, old.clone()),
            Some(other) => self.removed(&to, other, &new),
            None => {}
        }
        self.nodes.moved(stat.key, &old, new);
        self.changes.moved(&[(&from.path, &to.path, &there), (&to.path, &from.path, &back)]);
        Ok(())
    }

    fn keep_moved(&mut self, there: (&Site, &Moved), back: (&Site, &Moved)) -> Verdict {
        if self.undo.is_none() {
            return Ok(());
        }
        if let Some(replaced) = back.0.stat.filter(|_| back.1.is_empty()) {
            self.keep(&back.0.path, Some(&replaced), Effect::Replace)?;
        }
        for ((from, moved), (to, _)) in [(there, back), (back, there)] {
            for (rest, stat) in moved {
                self.keep(&[&from.path[..], rest].concat(), Some(stat), Effect::Move)?;
                let target = [&to.path[..], rest].concat();
                if self.tree.find(&target).err() == Some(Errno::NOENT) {
                    self.keep(&target, None, Effect::Move)?;
                }
            }
        }
        Ok(())
    }

    fn may_move(&self, from: &Site, stat: &Stat, to: &Site, moved: &mut Moved) -> Verdict {
        self.may_remove(from, stat)?;
        self.may_create(to, stat.key.kind)?;
        moved.push((Vec::new(), *stat));
        if !stat.is(Kind::Directory) {
            return Ok(());
        }
        self.may_complete_repository(&to.path, Kind::Directory, true)?;
        let mut bytes = 0;
        let visit = |(old, new): &(Place, Place), path: &[u8], stat: &Stat| {
            let name = split(path).1;
            let rest = &path[from.path.len()..];
            let guard = &self.terms.guard;
            let places = (guard.enter(old, name), guard.enter(new, name));
            let judge = || {
                self.may_hold(&places.0, stat.key.kind)?;
                self.may_hold(&places.1, stat.key.kind)?;
                self.spares_secret(path, stat)
                    .map_err(|own| Denial { errno: Errno::ACCESS, ..own })?;
                self.spares_repository(path, stat)?;
                self.keeps_role(path, &[&to.path[..], rest].concat(), stat.key.kind)
            };
            judge().map_err(within_directory)?;
            if to.path.len() + rest.len() >= PATH_LIMIT {
                refuse(Errno::NAMETOOLONG, "limit", "holds a path that would be too long")?;
            }
            bytes += path.len() + to.path.len() + rest.len();
            self.changes.has_room(bytes, 2 * moved.len())?;
            moved.push((rest.into(), *stat));
            Ok(places)
        };
        if !self.tree.walk(&from.path, (from.place.clone(), to.place.clone()), visit)?.is_empty() {
            return refuse(
                Errno::ACCESS,
                "unreadable",
                "holds a directory that cannot be searched",
            );
        }
        Ok(())
    }
}

fn within_directory(mut denial: Denial) -> Denial {
    denial.refusal.reason.insert_str(0, "holds a path that, before or after the move, ");
    denial
}
