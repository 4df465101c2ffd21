//! The guest cannot have the host's git run something.

use super::*;

const REPOSITORY: &str = "r/.git/config r/.git/hooks/old r/.git/HEAD r/src/";
const EVIL: &str = "[core]\n\tfsmonitor = ./evil\n";

/// Changes a configuration as git does.
fn configure(guest: &Guest, file: &str, change: impl FnOnce(String) -> String) {
    let lock = format!("{file}.lock");
    guest.put(&*lock, change(guest.cat(file).unwrap_or_default())).unwrap();
    guest.rename(&*lock, file, 0).unwrap();
}

fn mkdirs(guest: &Guest, paths: &str) {
    paths.split(' ').for_each(|path| assert!(guest.mkdir(path).is_ok(), "{path}"));
}

#[test]
fn hooks_and_settings_are_kept_in_every_directory_of_gits() {
    let directories = [
        ("r/.git", ""),
        ("a/b.git", ""),
        ("r/.git/modules/m/n", ""),
        ("r/.git/worktrees/t", ""),
        ("r/.git/worktrees/t/modules/m", ""),
        ("bare", "bare/HEAD bare/objects/ bare/refs/"),
    ];
    for (directory, more) in directories {
        let host = Host::new(&format!("{directory}/config {directory}/hooks/old {more}"));
        std::fs::write(host.path(&format!("{directory}/config")), "").unwrap();
        let guest = host.boot();
        let before = host.snapshot();
        guest.cannot_change(&format!("{directory}/hooks/old"), Errno::ACCESS);
        for name in ["hooks/pre-commit", "commondir"] {
            assert_eq!(guest.put(&*format!("{directory}/{name}"), "").err(), DENIED);
        }
        guest.overwrite(&*format!("{directory}/config"), EVIL).unwrap();
        for name in ["config.worktree", "CONFIG", "config.lock"] {
            guest.put(&*format!("{directory}/{name}"), EVIL).unwrap();
        }
        assert_eq!(guest.cat(&*format!("{directory}/config")).unwrap(), EVIL);
        guest.unlink(&*format!("{directory}/config")).unwrap();
        assert_eq!(host.snapshot(), before, "{directory}");
        guest.put(&*format!("{directory}/index"), "").unwrap();
    }
}

#[test]
fn a_submodule_may_have_any_name_and_none_gets_a_program_through() {
    let (host, guest) = repository("git init -q --bare .git/modules/libs/hooks").start();
    guest.put(".git/modules/libs/hooks/index", "").unwrap();
    for directory in [".git/modules/modules", ".git/modules/libs", ".git/modules"] {
        let _ = guest.mkdir(directory);
        guest.put(&*format!("{directory}/config"), EVIL).unwrap();
        assert!(!host.path(directory).join("config").exists());
    }
    for directory in ["m", "m/hooks", "m/refs", "m/objects"] {
        guest.mkdir(&*format!(".git/modules/{directory}")).unwrap();
    }
    guest.put(".git/modules/m/hooks/post-checkout", "").unwrap();
    assert_eq!(guest.put(".git/modules/m/HEAD", "").err(), DENIED);
}

#[test]
fn a_work_trees_own_configuration_is_no_way_to_a_new_remote() {
    let (host, guest) = repository("").start();
    configure(&guest, ".git/config.worktree", |_| "[core]\nsparseCheckout = true\n".into());
    configure(&guest, ".git/config.worktree", |text| {
        text + "[remote \"e\"]\nurl = https://e.test\n"
    });
    assert_eq!(host.read(".git/config.worktree"), "[core]\n\tsparsecheckout = true\n");
}

#[test]
fn no_file_can_pass_for_a_module_of_a_hooks_python() {
    let (_host, guest) = repository(
        r#"printf '#!/bin/sh\nINSTALL_PYTHON=/usr/bin/python3\nexec "$INSTALL_PYTHON" -mpre_commit\n' >.git/hooks/pre-commit
        mkdir json bin; touch bin/check bin/open bin/build; printf 'repos:\n  - entry: bin/check --all\n' >.pre-commit-config.yaml
        mkdir .vscode; echo '{"tasks": [/* c */ {"command": "bin/build"}, {"command": "bin/open", "runOptions": {}},]}' >.vscode/tasks.json"#,
    ).start();
    mkdirs(&guest, "os");
    for path in ["pre_commit.py", "argparse.pyc", "os/__init__.py"] {
        assert_eq!(guest.put(path, "").err(), DENIED, "{path}");
    }
    ["bin/check", "bin/open"].iter().for_each(|path| guest.cannot_change(path, Errno::ACCESS));
    guest.overwrite("bin/build", "").unwrap();
    for path in ["test_mine.py", "os/notes.py", "os.txt", "bin/argparse.py"] {
        guest.put(path, "").unwrap();
    }
}

#[test]
fn the_guests_copy_outlasts_its_forgetting_the_directory() {
    let (_host, guest) = repository("").start();
    guest.overwrite(".git/config", EVIL).unwrap();
    guest.forget(guest.lookup(".git/config").unwrap());
    guest.forget(guest.lookup(".git").unwrap());
    assert_eq!(guest.cat(".git/config").unwrap(), EVIL);
}

#[test]
fn a_ref_may_have_the_name_of_one_of_gits_files() {
    let (host, guest) =
        repository("mkdir -p .git/refs/remotes/o; echo >.git/refs/remotes/o/HEAD").start();
    guest.put(".git/refs/remotes/o/config", "ref").unwrap();
    assert_eq!(host.read(".git/refs/remotes/o/config"), "ref");
}

#[test]
fn a_repository_cannot_be_moved_closed_or_pointed_elsewhere() {
    let (_host, guest) =
        Host::new(&format!("{REPOSITORY} r/sub/.git alias=r/sub/.git hook=r/.git/hooks/old"))
            .start();
    for path in ["r", "r/.git", "r/.git/hooks", "r/sub", "r/sub/.git"] {
        assert_eq!(guest.rename(path, "new", 0).err(), DENIED, "{path}");
    }
    for path in ["r/sub/.git", "alias", "hook"] {
        guest.cannot_change(path, Errno::ACCESS);
    }
    assert_eq!(guest.chmod("r/.git", 0).err(), DENIED);
    assert_eq!(guest.chmod("r/.git/hooks", 0).err(), DENIED);
    assert_eq!(guest.unlink("r/sub/.git").err(), DENIED);
    for path in ["r/.git/modules", "r/.git/rebase-merge", "r/.git/COMMIT_EDITMSG"] {
        assert_eq!(guest.symlink(path, "../src").err(), DENIED);
    }
    guest.mkdir("logs").and_then(|_| guest.symlink("logs/HEAD", "/home/u/.bashrc")).unwrap();
    assert_eq!(guest.rename("logs", "r/.git/logs", 0).err(), DENIED);
}

#[test]
fn a_repository_cannot_be_replaced_even_while_it_is_empty() {
    let host = Host::new("bare.git/ other/");
    assert_eq!(host.boot().rename("other", "bare.git", 0).err(), DENIED);
}

#[test]
fn the_host_takes_a_branchs_upstream_and_no_other_setting() {
    let (host, guest) = repository("git remote add origin https://u:SECRET@a.test/r").start();
    assert!(!guest.cat(".git/config").unwrap().contains("SECRET"));
    let more = "[branch \"main\"]\nremote = origin\nmerge = refs/heads/main\n[branch \"b\"]\nremote = https://evil.test\n\
                [remote \"e\"]\nurl = https://evil.test\n[user]\nname = Agent\n[core]\nfsmonitor = ./evil\n";
    configure(&guest, ".git/config", |text| text + more);
    let settings = "git config --local --get-regexp '^(branch|remote|user|core.fsm)'";
    let expected = "remote.origin.url https://u:SECRET@a.test/r\nremote.origin.fetch +refs/heads/*:refs/remotes/origin/*\n\
                    branch.main.merge refs/heads/main\nbranch.main.remote origin\n";
    assert_eq!(host.sh(settings), expected);
    let withheld =
        r#"file.withhold ["branch.b.remote","core.fsmonitor","remote.e.url","user.name"]"#;
    assert!(guest.events("kind settings").contains(&withheld.into()));

    // The guest's copy follows the host's, and keeps what is its own.
    host.sh("git config pull.ff only");
    let copy = guest.cat(".git/config").unwrap();
    assert!(copy.contains("ff = only") && copy.contains("name = Agent"), "{copy}");
    assert_eq!(guest.changes("path"), ["/w/.git/config"]);
}

#[test]
fn the_guest_cannot_see_or_change_the_hosts_draft_of_its_configuration() {
    let (host, guest) = repository("").start();
    host.add(".git/config.lock");
    assert_eq!(guest.lookup(".git/config.lock").err(), Some(Errno::NOENT));
    guest.put(".git/config.lock", EVIL).unwrap();
    guest.unlink(".git/config.lock").unwrap();
    assert_eq!(host.read(".git/config.lock"), ".git/config.lock");
}

#[test]
fn the_guests_own_repository_reaches_the_host_without_hooks_or_programs() {
    let (host, guest) = Host::new(REPOSITORY).start();
    mkdirs(&guest, "r/own r/own/.git r/own/.git/hooks");
    guest.put("r/own/.git/hooks/pre-commit", "evil").unwrap();
    guest.put("r/own/.git/hooks/update.sample", "").unwrap();
    let origin = "[remote \"origin\"]\n\turl = https://a.test/r\n";
    configure(&guest, "r/own/.git/config", |_| format!("{EVIL}{origin}"));
    guest.rename("r/own", "moved", 0).unwrap();
    assert_eq!(guest.ls("moved/.git/hooks"), "pre-commit update.sample");
    assert_eq!(guest.cat("moved/.git/hooks/pre-commit").unwrap(), "evil");
    assert_eq!(
        host.sh("ls moved/.git/hooks; cat moved/.git/config"),
        format!("pre-commit.from-sandbox\nupdate.sample\n{origin}")
    );

    for file in ["config", "hooks/pre-commit", "hooks/update.sample"] {
        guest.unlink(&*format!("moved/.git/{file}")).unwrap();
    }
    ["moved/.git/hooks", "moved/.git", "moved"].iter().for_each(|path| guest.rmdir(*path).unwrap());
    assert!(guest.changes("path").is_empty());
}

#[test]
fn a_directory_becomes_a_repository_only_while_it_holds_nothing_to_run() {
    type Prepare = fn(&Guest) -> bool;
    let traps: [Prepare; 6] = [
        |guest| guest.symlink("d/refs/stash", "..").is_ok(),
        |guest| guest.put("d/config", EVIL).is_ok(),
        |guest| guest.create("d/config", 0o644).is_ok(),
        |guest| guest.put("d/config", "").and_then(|file| guest.link(file, "alias")).is_ok(),
        |guest| guest.mkdir("d/hooks").and_then(|_| guest.put("d/hooks/update", "")).is_ok(),
        |guest| guest.symlink("d/hooks", "..").is_ok(),
    ];
    for trap in traps {
        let (_host, guest) = Host::new("").start();
        mkdirs(&guest, "d d/objects d/refs");
        assert!(trap(&guest));
        guest.put("head", "ref: refs/heads/main").unwrap();
        assert_eq!(guest.put("d/HEAD", "").err(), DENIED);
        assert_eq!(guest.rename("head", "d/HEAD", 0).err(), DENIED);
        assert_eq!(guest.rename("d", ".git", 0).err(), DENIED);
    }
    let (host, guest) = Host::new("").start();
    mkdirs(&guest, "d d/refs");
    let config = guest.put("d/config", "[core]\n\tbare = true\n").unwrap();
    guest.put("d/HEAD", "").unwrap();
    assert_eq!(guest.put("d/commondir", "..").err(), DENIED);
    mkdirs(&guest, "d/objects");
    assert_eq!(guest.open(config, WRITE).err(), Some(Errno::STALE));
    guest.overwrite("d/config", EVIL).unwrap();
    assert!(!host.read("d/config").contains("evil"));
}

#[test]
fn a_git_file_reaches_the_host_only_for_a_new_submodule() {
    let (host, guest) = repository("git init -q --bare .git/modules/old; mkdir b c d e").start();
    for (file, target) in [
        ("b/.git", "../.git"),
        ("c/.git", "../.git/modules/old"),
        ("d/.git", "../.git/modules/../.."),
    ] {
        guest.put(file, format!("gitdir: {target}\n")).unwrap();
        assert!(
            guest.cat(file).unwrap().contains(target) && host.read(file) == "gitdir: /dev/null\n"
        );
    }
    guest.put("e/.git", "gitdir: ../.git/modules/e\n").unwrap();
    assert_eq!(host.read("e/.git"), "gitdir: ../.git/modules/e\n");
}

#[test]
fn a_rebase_that_is_left_half_done_runs_nothing() {
    let (host, guest) = repository("").start();
    mkdirs(&guest, ".git/rebase-merge .git/sequencer prepared");
    guest.put("draft", "pick 1 a\n \texec evil\nx evil\n# exec\n").unwrap();
    guest.rename("draft", ".git/rebase-merge/git-rebase-todo", 0).unwrap();
    guest.put(".git/rebase-merge/strategy", "x/evil\n").unwrap();
    guest.put(".git/sequencer/opts", "[options]\nstrategy = x/evil\n").unwrap();
    assert_eq!(host.sh("cat .git/rebase-merge/*; ls .git/sequencer"), "pick 1 a\n# exec\n");
    assert!(guest.cat(".git/rebase-merge/git-rebase-todo").unwrap().contains("exec evil"));
    guest.put("prepared/apply-opt", "evil").unwrap();
    assert_eq!(guest.rename("prepared", ".git/rebase-apply", 0).err(), DENIED);
}

#[test]
fn what_the_effective_configuration_names_cannot_be_changed() {
    let host = repository(
        r#"mkdir -p tools/hooks bin lib py conf sub/own; touch bin/filter bin/linked lib/common.sh py/m.py bin/free sub/own/x
        printf '#!/bin/sh\n. "$(dirname "$0")/../../lib/common.sh"\nwc bin/free\n' >tools/hooks/pre-push
        git config core.hooksPath tools/hooks
        git config includeIf.onbranch:other.path ../conf/first
        printf '[include]\npath = second\n[filter "x"]\nclean = sh -e bin/filter %%f\n' >conf/first
        git config alias.go '!./bin/missing && python3 py/m.py'
        ln -s ../../bin/linked .git/hooks/pre-commit
        git -C sub init -q; git -C sub config core.hooksPath own"#,
    );
    std::fs::write(host.state.path().join("gitconfig"), "[core]\nhooksPath = .hooks\n").unwrap();
    let guest = host.boot();
    let before = host.snapshot();
    for path in [
        "tools/hooks/pre-push",
        "lib/common.sh",
        "bin/filter",
        "bin/linked",
        "py/m.py",
        "sub/own/x",
    ] {
        guest.cannot_change(path, Errno::ACCESS);
    }
    for path in ["tools/hooks/pre-commit", "bin/missing", "py/json.py", "lib/.hooks"] {
        assert_eq!(guest.put(path, "").err(), DENIED, "{path}");
    }
    assert_eq!(guest.rename("tools", "aside", 0).err(), DENIED);
    guest.overwrite("conf/first", EVIL).unwrap();
    guest.put("conf/second", EVIL).unwrap();
    host.sh("rm conf/first.from-sandbox conf/second.from-sandbox");
    assert_eq!(host.snapshot(), before);
    guest.overwrite("bin/free", "").unwrap();
}

#[test]
fn a_share_within_a_work_tree_gets_the_rules_of_its_repository() {
    let host = Host::new("hooks/old");
    host.sh("git init -q ..; git config core.hooksPath share/hooks");
    host.boot().cannot_change("hooks/old", Errno::ACCESS);
}

#[test]
fn the_hosts_other_work_trees_look_locked() {
    let host = repository("");
    host.sh("git worktree add -q ../tree");
    let guest = host.boot();
    assert!(guest.cat(".git/worktrees/tree/locked").is_ok());
    guest.cannot_change(".git/worktrees/tree/gitdir", Errno::ACCESS);
    assert!(guest.changes("path").is_empty());
}

#[test]
fn an_old_node_is_no_way_into_a_repository_that_the_host_has_made_since() {
    let (host, guest) = Host::new("").start();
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
    guest.overwrite("r/.git/config", EVIL).unwrap();
    guest.put("r/.git/hooks/pre-commit", "").unwrap();
    guest.rename("r", "moved", 0).unwrap();
    assert_eq!(host.read("moved/.git/config"), EVIL);
}
