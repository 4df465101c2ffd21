//! What the guest changes is kept, shown and put back. `random` tries that for any requests.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

fn differences(host: &Host) -> Vec<String> {
    let line = |file: casemate_undo::Difference| {
        let from = file.renamed_from.map(|own| format!(" from {own}")).unwrap_or_default();
        format!("{} {:?}{from} {}", file.path, file.change, String::from_utf8(file.hunks).unwrap())
            .trim_end()
            .into()
    };
    host.history().differences().map(line).collect()
}

/// The inodes of the regular files that have been kept.
fn kept(host: &Host) -> Vec<u64> {
    let files = fs::read_dir(host.state.path().join("undo/0")).unwrap().map(Result::unwrap);
    let files = files.filter(|own| own.file_name().to_str().unwrap().parse::<u64>().is_ok());
    files
        .map(|own| own.metadata().unwrap())
        .filter(fs::Metadata::is_file)
        .map(|own| own.ino())
        .collect()
}

#[test]
fn the_diff_is_by_content_whatever_the_guest_does_to_times() {
    let (host, guest) = Host::new("edited same d/moved gone").start();
    guest.touch("edited").unwrap();
    guest.overwrite("edited", "edit\nd").and_then(|()| guest.touch("edited")).unwrap();
    guest.overwrite("same", "same").unwrap();
    guest.rename("d/moved", "new", 0).and_then(|()| guest.unlink("gone")).unwrap();
    let no_end = "\n\\ No newline at end of file";
    let expected = [
        format!("/w/edited Modified @@ -1 +1,2 @@\n-edited{no_end}\n+edit\n+d{no_end}"),
        format!("/w/gone Removed @@ -1 +0,0 @@\n-gone{no_end}"),
        "/w/new Created from d/moved".into(),
    ];
    assert_eq!(differences(&host), expected);
}

#[test]
fn a_removal_is_kept_by_a_link_and_a_move_or_a_mode_costs_no_copy() {
    let (host, guest) = Host::new("gone d/moved mode").start();
    let inode = host.path("gone").metadata().unwrap().ino();
    let before = host.snapshot();
    guest.unlink("gone").unwrap();
    guest.rename("d", "e", 0).unwrap();
    guest.chmod("mode", 0o700).unwrap();
    guest.end().unwrap();
    assert_eq!(kept(&host), [inode]);
    host.undo(&[], false);
    assert_eq!((host.snapshot(), kept(&host)), (before, vec![]));
    assert_eq!(host.path("gone").metadata().unwrap().nlink(), 1);
}

#[test]
fn what_was_kept_is_out_of_reach_of_a_handle_and_of_a_removal_that_failed() {
    let (host, guest) = Host::new("open d/file").start();
    let before = host.snapshot();
    let handle = guest.open("open", WRITE).unwrap();
    guest.unlink("open").and_then(|()| guest.write(handle, "evil")).unwrap();
    assert_eq!(guest.rmdir("d/file").err(), Some(Errno::NOTDIR));
    guest.overwrite("d/file", "evil").unwrap();
    guest.end().unwrap();
    host.undo(&[], false);
    assert_eq!(host.snapshot(), before);
}

#[test]
fn past_the_limit_a_change_is_refused_unless_the_share_opts_out() {
    let mut host = Host::new("a b");
    host.share.limits.undo = 5000;
    let guest = host.boot();
    guest.unlink("a").unwrap();
    assert_eq!([guest.unlink("b"), guest.overwrite("b", "")], [Err(Errno::DQUOT); 2]);
    guest.put("new", "x").and_then(|_| guest.unlink("new")).unwrap();
    assert_eq!(host.read("b"), "b");
    host.share.undo = false;
    host.boot().unlink("b").unwrap();
}

#[test]
fn a_later_edit_on_the_host_stops_the_undo_until_it_is_forced_or_left_out() {
    let (host, guest) = Host::new("a b gone").start();
    let before = host.snapshot();
    ["a", "b"].iter().for_each(|path| guest.overwrite(*path, "guest").unwrap());
    guest.unlink("gone").and_then(|()| guest.put("new", "guest")).unwrap();
    guest.end().unwrap();
    host.sh("echo host | tee a gone new");
    let edited = host.snapshot();
    assert_eq!(host.undo(&[], false).conflicts, ["a", "gone", "new"].map(|own| host.path(own)));
    assert_eq!(host.snapshot(), edited);
    assert_eq!(host.undo(&["b"], false).restored, [host.path("b")]);
    assert!(host.undo(&[], true).conflicts.is_empty());
    assert_eq!(host.snapshot(), before);
    assert!(differences(&host).is_empty());
}

#[test]
fn an_edit_that_the_host_made_during_the_run_comes_back_first() {
    let (host, guest) = Host::new("a log").start();
    guest.overwrite("a", "guest").unwrap();
    host.sh("echo host >a");
    guest.unlink("a").unwrap();
    let handle = guest.open("log", WRITE).unwrap();
    guest.write(handle, "guest").unwrap();
    for _ in 0..4 {
        host.sh("echo host >>log");
        guest.write(handle, "again").unwrap();
    }
    guest.end().unwrap();
    assert_eq!(host.undo(&[], false).conflicts, [host.path("log")]);
    assert_eq!(host.undo(&["a"], false).partly, [host.path("a")]);
    assert_eq!(host.read("a"), "host\n");
    host.undo(&[], true);
    assert_eq!(host.read("a") + &host.read("log"), "alog");
}

#[test]
fn a_hosts_write_is_kept_before_the_guest_cuts_the_file_through_its_handle() {
    let (host, guest) = Host::new("log").start();
    let handle = guest.open("log", WRITE).unwrap();
    for _ in 0..5 {
        guest.write(handle, "guest").unwrap();
        host.sh("echo host >>log");
    }
    let hosts = host.read("log");
    guest
        .call(4, guest.lookup("log").unwrap(), &[&longs(&[1 << 3 | 1 << 6, handle, 0]), &[0; 64]])
        .unwrap();
    guest.end().unwrap();
    host.undo(&[], false);
    assert_eq!(host.read("log"), hosts);
}

#[test]
fn a_file_is_not_taken_for_an_earlier_one_with_its_inode_number() {
    let (host, guest) = Host::new("a z").start();
    guest.overwrite("z", "guest").unwrap();
    host.sh("sed -i s/g/G/ z; sed -i s/a/A/ a");
    guest.overwrite("z", "again").and_then(|()| guest.rename("a", "b", 0)).unwrap();
    guest.end().unwrap();
    host.undo(&[], false);
    assert_eq!(host.read("a") + &host.read("z"), "AGuest");
}

#[test]
fn a_database_is_not_put_back_under_the_hosts_journal_or_its_lock() {
    use std::os::fd::AsFd;
    let host = Host::new("db");
    host.boot().overwrite("db", "guest").unwrap();
    host.add("db-wal");
    assert_eq!(host.undo(&[], false).conflicts, [host.path("db")]);
    let file = fs::File::open(host.path("db")).unwrap();
    casemate_jailer::RangeLock { kind: 0, start: 9, length: 1 }.set(file.as_fd()).unwrap();
    assert_eq!(host.undo(&[], true).conflicts, [host.path("db")]);
}

#[test]
fn a_tag_of_the_hosts_keeps_its_objects_though_the_guest_has_packed_it() {
    let host = repository("");
    replay(
        &host,
        "echo two >a; git commit -qam b; mkdir -p .git/lfs/objects/aa; echo >.git/lfs/objects/aa/large",
    );
    host.sh("git tag saved");
    host.boot().unlink(".git/refs/tags/saved").unwrap();
    host.undo(&[], false);
    assert_eq!(
        host.sh("git fsck --strict 2>&1; git log --format=%s saved; ls .git/lfs/objects/aa"),
        "b\na\nlarge\n"
    );
}

#[test]
fn undoing_one_end_of_a_move_loses_nothing() {
    for first in ["d/a", "b"] {
        let (host, guest) = Host::new("d/a").start();
        let before = host.snapshot();
        guest.rename("d/a", "b", 0).and_then(|()| guest.rmdir("d")).unwrap();
        guest.end().unwrap();
        host.undo(&[first], false);
        assert_eq!([host.path("d/a").exists(), host.path("b").exists()], [first == "d/a"; 2]);
        host.undo(&[], false);
        assert_eq!(host.snapshot(), before);
    }
}

#[test]
fn an_undo_follows_no_link_of_the_guests_and_keeps_the_hosts_new_files() {
    let (host, guest) = Host::new("d/secret").start();
    let before = host.snapshot();
    guest.unlink("d/secret").and_then(|()| guest.rmdir("d")).unwrap();
    guest.symlink("d", "../outside").and_then(|_| guest.mkdir("new")).unwrap();
    guest.end().unwrap();
    host.add("new/hosts");
    assert_eq!(host.undo(&["d/secret"], false).restored, [host.path("d"), host.path("d/secret")]);
    assert_eq!(host.undo(&[], true).occupied, [host.path("new")]);
    fs::remove_dir_all(host.path("new")).unwrap();
    assert_eq!(host.snapshot(), before);
}

#[test]
fn the_longest_paths_and_closed_directories_do_not_stop_an_undo() {
    let (host, guest) = Host::new("").start();
    let before = host.snapshot();
    let name = "n".repeat(254);
    let made = Vec::from_iter(std::iter::successors(Some(ROOT), |own| {
        guest.mkdir((*own, &name)).or_else(|_| guest.mkdir((*own, "n"))).ok()
    }));
    made[1..].iter().rev().for_each(|own| guest.chmod(*own, 0).unwrap());
    guest.end().unwrap();
    assert_eq!(host.undo(&[], false).removed.len(), made.len() - 1);
    assert_eq!(host.snapshot(), before);
}

/// Has the guest bring about in the share what a script does to a copy of it.
fn replay(host: &Host, script: &str) {
    let list = "find . -type d ! -name . ; echo; find . -type f";
    let after = host.sh(&format!("cp -a . ../copy; cd ../copy; {script}; {list}"));
    let guest = host.boot();
    let (directories, files) = after.split_once("\n\n").unwrap();
    for path in directories.lines().map(|own| &own[2..]).filter(|own| !host.path(own).exists()) {
        guest.mkdir(path).unwrap();
    }
    for path in files.lines().map(|own| &own[2..]) {
        let content = fs::read(host.path("../copy").join(path)).unwrap();
        if fs::read(host.path(path)).ok().as_ref() != Some(&content) {
            guest.put("draft", content).unwrap();
            guest.rename("draft", path, 0).unwrap();
        }
    }
}

#[test]
fn git_status_on_the_host_is_no_edit_and_a_branch_keeps_its_objects() {
    for (later, log) in [("git status", "a\n"), ("git branch saved", "b\na\n")] {
        let host = repository("");
        replay(&host, "echo two >a; git commit -qam b");
        let index = host.path(".git/index").metadata().unwrap().ino();
        host.sh(later);
        let is_rewritten = host.path(".git/index").metadata().unwrap().ino() != index;
        assert_eq!(is_rewritten, later == "git status");
        assert!(host.undo(&[], false).conflicts.is_empty());
        let check = "git fsck --strict 2>&1; git status -s; git log --all --topo-order --format=%s";
        assert_eq!(host.sh(check), log);
    }
    let host = repository("");
    replay(&host, "echo two >a; git commit -qam b");
    host.sh("echo >new; git add new");
    assert_eq!(host.undo(&[], false).conflicts, [host.path(".git/index")]);
}

#[test]
fn a_server_that_dies_in_mid_change_leaves_enough_to_undo() {
    use casemate_shares::journal;
    let (host, guest) = Host::new("a").start();
    let before = host.snapshot();
    let path = host.state.path().join("undo/0/journal");
    let saved = host.state.path().join("saved");
    let copy = (path.clone(), saved.clone());
    guest.record.lock().unwrap().pause = Some(Box::new(move || fs::copy(copy.0, copy.1).is_ok()));
    guest.rename("a", "b", 0).unwrap();
    guest.end().unwrap();
    // The journal as it was just before the rename.
    fs::rename(saved, &path).unwrap();
    assert!(journal::read(&fs::read(path).unwrap()).unwrap().iter().all(|own| own.1.is_busy));
    host.undo(&[], false);
    assert_eq!(host.snapshot(), before);
}

#[test]
fn a_journal_of_version_1_still_opens() {
    use casemate_shares::journal::{self, Old};
    let entries = journal::read(include_bytes!("../../fixtures/journal-v1")).unwrap();
    let summary = |(_, own): &(u64, journal::Entry)| {
        (String::from_utf8(own.path.clone()).unwrap(), own.old, own.before.size, own.after.size)
    };
    let expected = [
        ("/edited", Old::Backup(0), 4, 6),
        ("/new", Old::Absent, 0, 4),
        ("/moved", Old::Live, 4, 0),
        ("/there", Old::Absent, 0, 4),
    ];
    assert_eq!(
        Vec::from_iter(entries.iter().map(summary)),
        expected.map(|own| (own.0.into(), own.1, own.2, own.3))
    );
    assert!(journal::read(b"casemate-undo 2\n").is_none());
}
