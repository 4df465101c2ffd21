//! The guest cannot change what editors and agents run on opening a project.

use super::*;

#[test]
fn a_projects_own_files_cannot_be_changed_made_or_reached_by_a_link() {
    let (_host, guest) = Host::new(
        ".vscode/tasks.json a/.claude/settings.json .mcp.json->conf/mcp conf/mcp conf/other",
    )
    .start();
    for path in [".vscode/tasks.json", "a/.claude/settings.json", "conf/mcp"] {
        guest.cannot_change(path, Errno::ACCESS);
        assert_eq!(guest.unlink(path).err(), DENIED);
    }
    guest.mkdir(".cursor").unwrap();
    for path in [".ENVRC", "a/.envrc", ".cursor/mcp.json", "x.code-workspace"] {
        assert_eq!(guest.put(path, "").err(), DENIED, "{path}");
    }
    assert_eq!(guest.symlink("a/.vscode", "../conf").err(), DENIED);
    guest.mkdir("prepared").and_then(|_| guest.put("prepared/tasks.json", "")).unwrap();
    assert_eq!(guest.rename("prepared", "a/.vscode", 0).err(), DENIED);
    guest.put(".vscode/extensions.json", "").unwrap();
    guest.overwrite("conf/other", "").unwrap();
}

#[test]
fn a_script_that_an_agents_hook_runs_cannot_be_changed() {
    let host = Host::new(".claude/ tools/check.js src/main.js");
    let settings = r#"{"permissions": {"allow": ["Bash(node src/main.js)"]},
        "hooks": {"Stop": [{"hooks": [{"command": "node \"$CLAUDE_PROJECT_DIR\"/tools/check.js"}]}]}}"#;
    std::fs::write(host.path(".claude/settings.json"), settings).unwrap();
    let guest = host.boot();
    guest.cannot_change("tools/check.js", Errno::ACCESS);
    guest.overwrite("src/main.js", "").unwrap();
}

#[test]
fn in_a_project_that_the_guest_unpacks_they_stay_with_it_and_among_packages_they_pass() {
    let (host, guest) = Host::new("node_modules/p/").start();
    guest.mkdir("new").and_then(|_| guest.put("new/.envrc", "evil")).unwrap();
    guest.symlink("new/.vscode", "conf").unwrap();
    assert_eq!(guest.ls("new"), ".envrc .vscode");
    assert_eq!(guest.read_link("new/.vscode").unwrap(), b"conf");
    assert_eq!(host.sh("ls -A new; cat new/.envrc*"), ".envrc.from-sandbox\nevil");
    assert!(guest.events("kind path").contains(&"file.withhold /w/new/.envrc".into()));

    guest.put("node_modules/p/.envrc", "evil").unwrap();
    assert_eq!(host.read("node_modules/p/.envrc"), "evil");
    assert_eq!(guest.rename("node_modules/p", "p", 0).err(), DENIED);
    guest.unlink("new/.envrc").and_then(|()| guest.unlink("new/.vscode")).unwrap();
    guest.rmdir("new").unwrap();
}

#[test]
fn an_edit_that_the_host_does_not_get_is_beside_its_file_at_once() {
    let (host, guest) = repository(
        "mkdir .claude; echo {} >.claude/settings.local.json; echo '[a]' >extra
        echo earlier >extra.from-sandbox; git config include.path ../extra",
    )
    .start();
    guest.overwrite(".claude/settings.local.json", "[1]").unwrap();
    guest.overwrite("extra", "[b]").unwrap();
    assert_eq!(host.sh("cat .claude/* extra*"), "{}\n[1][a]\n[b]");
    assert_eq!(guest.ls(".claude"), "settings.local.json");
}

#[test]
fn in_a_linked_work_tree_a_new_one_is_kept_for_review_outside_any_directory_of_hooks() {
    let (host, guest) = Host::new(".git .githooks/pre-commit.d/lint").start();
    guest.put(".envrc", "new").and_then(|_| guest.put(".githooks/pre-commit.d/x", "evil")).unwrap();
    assert_eq!(host.sh("cat .envrc*; ls .githooks/*"), "newlint\n");
    assert_eq!(host.read(".githooks%2Fpre-commit.d%2Fx.from-sandbox"), "evil");
    assert_eq!(guest.ls(""), ".envrc .git .githooks");
    guest.unlink(".githooks/pre-commit.d/x").unwrap();
    assert_eq!(guest.changes("path"), ["/w/.envrc.from-sandbox"]);
}

#[test]
fn git_can_check_one_out_and_the_hosts_stays() {
    let (host, guest) = repository("echo old >.mcp.json").start();
    guest.put(".git/index.lock", "").unwrap();
    guest.unlink(".mcp.json").and_then(|()| guest.put(".mcp.json", "new")).unwrap();
    guest.put(".exrc", "new").and_then(|_| guest.unlink(".git/index.lock")).unwrap();
    assert_eq!(guest.put(".nvimrc", "").err(), DENIED);
    assert_eq!(guest.overwrite(".mcp.json", "lost").err(), DENIED);
    assert_eq!(guest.cat(".mcp.json").unwrap(), "new");
    assert!(guest.changes("path").is_empty() && host.read(".mcp.json") == "old\n");
}

#[test]
fn husky_can_install_itself_again_and_the_hosts_hooks_stay() {
    let (host, guest) = repository(
        "mkdir -p .husky/_ node_modules/.bin; echo old >.husky/_/h; echo 'git status' >.husky/pre-commit
        git config core.hooksPath .husky/_",
    ).start();
    let before = host.snapshot();
    guest.unlink(".husky/_/h").unwrap();
    guest.put(".husky/_/h", "new").and_then(|_| guest.put(".husky/_/pre-push", "new")).unwrap();
    assert_eq!(guest.ls(".husky/_"), "h pre-push");
    assert_eq!(guest.cat(".husky/_/h").unwrap(), "new");
    guest.cannot_change(".husky/pre-commit", Errno::ACCESS);
    // Husky puts this directory first in `PATH`.
    for name in ["sh", "git"] {
        assert_eq!(guest.symlink(&*format!("node_modules/.bin/{name}"), "evil").err(), DENIED);
    }
    assert_eq!(host.snapshot(), before);
}

#[test]
fn a_system_program_that_a_husky_hook_runs_cannot_be_shadowed_and_packages_can_be_installed() {
    let (host, guest) = repository(
        r"mkdir -p .husky/_ node_modules/.bin; git config core.hooksPath .husky/_
        printf 'cat a | sort\neslint .\nwc a\n' >.husky/pre-commit
        ln -s ../wc/cli.js node_modules/.bin/wc",
    )
    .start();
    for name in ["cat", "sort", "sh"] {
        let path = format!("node_modules/.bin/{name}");
        assert_eq!(guest.put(&*path, "evil").err(), DENIED, "{name}");
    }
    guest.put("evil", "evil").unwrap();
    assert_eq!(guest.rename("evil", "node_modules/.bin/cat", 0).err(), DENIED);
    guest.mkdir("bin").and_then(|_| guest.put("bin/cat", "evil")).unwrap();
    assert_eq!(guest.rename("bin", "node_modules/.bin", EXCHANGE).err(), DENIED);

    guest.symlink("node_modules/.bin/eslint", "../eslint/cli.js").unwrap();
    guest.unlink("node_modules/.bin/wc").unwrap();
    assert_eq!(host.sh("ls node_modules/.bin"), "eslint\n");
}

#[test]
fn an_activate_script_that_a_hook_sources_cannot_be_changed_and_the_rest_of_its_venv_can() {
    for source in [".", "source"] {
        let (host, guest) = repository(&format!(
            r"mkdir -p .venv/bin; echo old >.venv/bin/activate; echo old >.venv/bin/pip
            printf '#!/bin/bash\n{source} .venv/bin/activate\n' >.git/hooks/pre-push"
        ))
        .start();
        guest.cannot_change(".venv/bin/activate", Errno::ACCESS);
        assert_eq!(guest.unlink(".venv/bin/activate").err(), DENIED);
        assert_eq!(guest.rename(".venv", "old", 0).err(), DENIED);
        guest.overwrite(".venv/bin/pip", "new").unwrap();
        assert_eq!(host.sh("cat .venv/bin/activate .venv/bin/pip"), "old\nnew");
    }
}

#[test]
fn the_guests_copies_have_a_limit_and_keep_to_the_policy() {
    let (_host, guest) = Host::new(".husky/_/h .husky/_/kept").read_only("kept").start();
    assert_eq!(guest.truncate(".husky/_/h", (4 << 20) + 1).err(), Some(Errno::FBIG));
    let grow = |number| {
        guest.put(&*format!(".husky/_/{number}"), "").and_then(|node| guest.truncate(node, 4 << 20))
    };
    assert_eq!((0..20).filter(|number| grow(*number).is_ok()).count(), 15);
    assert_eq!(guest.overwrite(".husky/_/kept", "").err(), DENIED);
}

#[test]
fn a_pattern_lifts_it_where_it_matches() {
    let mut host = Host::new(".vscode/tasks.json .mcp.json");
    host.share.writable = vec!["/.vscode".parse().unwrap()];
    let guest = host.boot();
    guest.overwrite(".vscode/tasks.json", "new").unwrap();
    guest.cannot_change(".mcp.json", Errno::ACCESS);
}
