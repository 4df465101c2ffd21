//! The guest cannot have the host's git run something.

use rustix::io::Errno;

use crate::guest::*;
use crate::host::Host;

const REPOSITORY: &str = "r/.git/config r/.git/hooks/sample r/.git/HEAD r/src/";

#[test]
fn hooks_and_settings_are_kept_in_every_folder_of_gits() {
    let folders = [
        "r/.git",
        "a/b.git",
        "r/.git/modules/m/n",
        "r/.git/worktrees/t",
        "r/.git/worktrees/t/modules/m",
    ];
    for folder in folders {
        let host = Host::new(&format!("{folder}/config {folder}/hooks/"));
        let guest = host.boot();
        guest.cannot_change(&format!("{folder}/config"), Errno::ACCESS);
        for name in ["hooks/pre-commit", "commondir", "config.worktree", "CONFIG"] {
            assert_eq!(guest.put(&*format!("{folder}/{name}"), "").err(), DENIED);
        }
        guest.put(&*format!("{folder}/index"), "").unwrap();
    }
}

#[test]
fn a_repository_cannot_be_moved_closed_or_pointed_elsewhere() {
    let host =
        Host::new(&format!("{REPOSITORY} r/sub/.git alias=r/sub/.git hook=r/.git/hooks/sample"));
    let guest = host.boot();
    for path in ["r", "r/.git", "r/.git/hooks", "r/sub", "r/sub/.git"] {
        assert_eq!(guest.rename(path, "new", 0).err(), DENIED);
    }
    for path in ["r/sub/.git", "alias", "hook"] {
        guest.cannot_change(path, Errno::ACCESS);
    }
    assert_eq!(guest.chmod("r/.git", 0).err(), DENIED);
    assert_eq!(guest.unlink("r/sub/.git").err(), DENIED);
    assert_eq!(guest.symlink("r/.git/modules", "../src").err(), DENIED);
    assert_eq!(guest.put("r/HEAD", "").err(), DENIED);
}

#[test]
fn no_repository_can_be_put_within_the_hosts() {
    let host = Host::new(&format!("{REPOSITORY} bare.git/HEAD"));
    let guest = host.boot();
    guest.mkdir("own").unwrap();
    guest.mkdir("own/.git").unwrap();
    for path in ["r/src/.git", "r/src/.GIT", "bare.git/.git"] {
        assert_eq!(guest.mkdir(path).err(), DENIED);
        assert_eq!(guest.rename("own/.git", path, 0).err(), DENIED);
    }
    assert_eq!(guest.rename("own", "r/src/own", 0).err(), DENIED);
    assert_eq!(guest.rename("r/src", "own", EXCHANGE).err(), DENIED);
}

#[test]
fn a_share_within_a_work_tree_or_of_a_bare_repository_takes_no_other() {
    for layout in ["../.git/", "HEAD objects/ refs/"] {
        assert_eq!(Host::new(layout).boot().mkdir(".git").err(), DENIED);
    }
}

#[test]
fn the_guest_may_do_as_it_likes_with_its_own_repository() {
    let host = Host::new(REPOSITORY);
    let guest = host.boot();
    for folder in ["own", "own/.git", "own/.git/hooks"] {
        guest.mkdir(folder).unwrap();
    }
    guest.put("own/.git/hooks/pre-commit", "").unwrap();
    guest.rename("own", "moved", 0).unwrap();
    guest.put("moved/.git/config", "").unwrap();
}

#[test]
fn an_old_node_is_no_way_into_a_repository_that_the_host_has_made_since() {
    let host = Host::new("");
    let guest = host.boot();
    guest.mkdir(".git").unwrap();
    let hooks = guest.mkdir(".git/hooks").unwrap();
    host.rename(".git", "old");
    host.add(".git/");
    host.rename("old/hooks", ".git/hooks");
    assert_eq!(guest.put((hooks, "pre-commit"), "").err(), DENIED);
}

#[test]
fn the_policy_can_lift_it_all() {
    let mut host = Host::new(REPOSITORY);
    host.share.protect_git = false;
    let guest = host.boot();
    guest.open("r/.git/config", WRITE).unwrap();
    for path in ["r/.git/hooks/pre-commit", "r/src/.git", "r/HEAD"] {
        guest.put(path, "").unwrap();
    }
    guest.rename("r", "moved", 0).unwrap();
}

#[test]
fn a_repository_cannot_be_replaced_even_while_it_is_empty() {
    let host = Host::new("bare.git/ other/");
    assert_eq!(host.boot().rename("other", "bare.git", 0).err(), DENIED);
}
