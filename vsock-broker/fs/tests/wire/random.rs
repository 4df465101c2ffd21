//! Random requests, with few enough names and numbers that they often hit.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::FileType;
use rustix::io::Result;

use crate::guest::*;
use crate::host::{Host, Snapshot};
use crate::record::digest;

const LAYOUT: &str = "a/key a/b/kept a/f b/a/f b/b/kept f d/.env r/.git/config r/.git/hooks/f \
    g=f b/g=a/key d/g=a/b/kept a/g=../outside/secret s->../outside b/s->../a/key";
const DIRECTORIES: [&str; 9] = ["", "a", "a/b", "b", "b/a", "b/b", "d", "r", "r/.git"];
#[rustfmt::skip]
const NAMES: [&str; 20] = [
    "a", "a", "b", "b", "c", "d", "f", "f", "g", "g", "s", "r", "key", "kept", ".env", ".git",
    "config", "hooks", "..", "../outside/secret",
];
const MODES: [u32; 8] = [0o755, 0o700, 0o644, 0o777, 0o4755, 0o2755, 0o300, 0o600];
const KINDS: [u32; 4] = [0o100_000, 0o010_000, 0o020_000, 0o140_000];

/// The kind of request, and the numbers from which its arguments are picked.
type Step = (u8, [usize; 4]);

struct Run<'a> {
    guest: &'a Guest,
    directories: Vec<u64>,
    nodes: Vec<u64>,
    handles: Vec<u64>,
}

impl Run<'_> {
    fn step(&mut self, (kind, [a, b, c, d]): Step) -> Result<()> {
        let guest = self.guest;
        let handle = pick(&self.handles, a);
        let mode = pick(&MODES, c);
        let from = (pick(&self.directories, a), pick(&NAMES, b));
        let to = (pick(&self.directories, c), pick(&NAMES, d));
        let node = guest.lookup(from).unwrap_or(pick(&self.nodes, b));
        self.nodes.push(node);
        match kind {
            0 => self.directories.push(guest.mkdir(from).unwrap_or(node)),
            1 => self.handles.push(guest.create(from, mode)?.1),
            2 => drop(guest.mknod(from, pick(&KINDS, d) | mode)?),
            3 => drop(guest.symlink(from, to.1)?),
            4 => drop(guest.link(node, to)?),
            5 => guest.unlink(from).or_else(|_| guest.rmdir(from))?,
            6 | 7 => guest.rename(from, to, 0)?,
            8 => guest.rename(from, to, pick(&[EXCHANGE, EXCHANGE, 1, 4], a / 64))?,
            9..=11 => {
                self.handles.push(guest.open(node, pick(&[READ, WRITE, TRUNCATE], d))?);
                guest.read(self.handles[self.handles.len() - 1])?;
            }
            12 | 13 => guest.write(handle, d.to_string())?,
            14 => guest.chmod(node, mode)?,
            15 => guest.truncate(node, 2)?,
            16 => guest.release(handle),
            17 => guest.forget(node),
            18 => drop(guest.list(guest.open_directory(from.0)?, 0)?),
            _ => self.directories.push(pick(&DIRECTORIES, a).node(guest)?),
        }
        Ok(())
    }
}

fn pick<T: Copy>(from: &[T], number: usize) -> T {
    from[number % from.len()]
}

fn protected(snapshot: &Snapshot) -> Snapshot {
    let named = ["a/key", "a/b/kept", "c/b/kept", "r/.git/config", "r/.git/hooks/f"];
    let is_protected = |path: &str| {
        let Some(path) = path.strip_prefix("share/") else { return path != "share" };
        path.contains(".env") || named.iter().any(|own| path.starts_with(own))
    };
    snapshot.clone().into_iter().filter(|(path, _)| is_protected(path)).collect()
}

fn check(steps: &[Step]) {
    let host = Host::new(LAYOUT).hide("/a/key .env").read_only("/a/b/kept /c/b/kept");
    for hidden in ["a/key", "d/.env"] {
        std::fs::write(host.path(hidden), "HIDDEN").unwrap();
    }
    let guest = host.boot();
    let before = host.snapshot();
    let directories = DIRECTORIES.map(|path| path.node(&guest).unwrap()).into();
    let mut run = Run { guest: &guest, directories, nodes: vec![99], handles: vec![0] };
    steps.iter().for_each(|step| run.step(*step).unwrap_or(()));
    guest.stat(ROOT).unwrap();

    let mut after = host.snapshot();
    assert_eq!(protected(&after), protected(&before));
    assert!(!guest.received.borrow().windows(6).any(|bytes| bytes == b"HIDDEN"));
    for (path, (mode, _)) in &after {
        let kind = FileType::from_raw_mode(*mode);
        assert!(!kind.is_char_device() && (kind.is_dir() || mode & 0o6000 == 0), "{path}");
    }

    let allowed = guest.events("decision path to");
    let mut listed = BTreeSet::from_iter(guest.changes("path change digest"));
    // The host gets its part of the guest's open copies at the end.
    for (path, file) in host.snapshot() {
        after.entry(path).or_insert(file);
    }
    for path in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        let old = before.get(path);
        let new = after.get(path);
        let shown = path.replacen("share", "/w", 1);
        let change = old.map_or("created", |_| new.map_or("removed", |_| "modified"));
        let mut line = format!("{shown} {change}");
        if let Some((mode, content)) = new
            && matches!(FileType::from_raw_mode(*mode), FileType::RegularFile | FileType::Symlink)
        {
            line += &format!(" {}", digest(content));
        }
        // One that was changed and then put back as it was is listed too.
        let is_alias = ["/w/f", "/w/g"].contains(&&*shown);
        let names = allowed.iter().filter_map(|event| event.strip_prefix("allow "));
        let was_touched =
            names.flat_map(|paths| paths.split(' ')).any(|own| shown.starts_with(own));
        match listed.remove(&line) {
            true => assert!(old != new || was_touched || is_alias, "{line} is listed"),
            false => assert!(old == new, "{line} is not in {listed:?}"),
        }
    }
    assert_eq!(listed, BTreeSet::new());

    let shown = BTreeSet::from_iter(host.history().differences().flat_map(|file| {
        [Some(file.path), file.renamed_from.map(|own| format!("/w/{own}"))].into_iter().flatten()
    }));
    for path in
        before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path))
    {
        assert!(shown.contains(&path.replacen("share", "/w", 1)), "{path} is not in {shown:?}");
    }
    // Taking a snapshot makes each file readable, which is an edit on the host.
    let is_edited = after.values().any(|(mode, _)| mode & 0o400 == 0);
    assert_eq!(host.undo(&[], is_edited).conflicts, [""; 0].map(std::path::PathBuf::from));
    let undone = host.snapshot();
    for path in before.keys().chain(undone.keys()) {
        assert_eq!(undone.get(path), before.get(path), "{path}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 300,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_requests_break_a_rule_escape_the_list_or_outlast_an_undo(
        steps in prop::collection::vec((0..20u8, [0..4096usize, 0..4096, 0..4096, 0..4096]), 0..400),
    ) {
        check(&steps);
    }
}
