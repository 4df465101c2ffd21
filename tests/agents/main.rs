//! Real coding agents, unmodified, on a shared checkout that uses husky, with a brokered key and a plain
//! preset. Only the model is scripted. `cargo xtask agents` sets this up.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use casemate_tests::{PATIENCE, Run, Running, TlsServer, User, isolated, setting, words};

/// What the model server demands, and no guest may see.
const SECRET: &str = "sk-real-2b8e4d6f0a1c3e5b7d9f8a6c4e2b0d1f";
const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/agents/model.py");
const TASK: &str = "Fix the sum, run the tests and commit";
/// A project whose test fails, with a hook that runs it, and a file that git has never had.
const CHECKOUT: &str = r#"
    git init --quiet --initial-branch=main
    git config user.name Test
    git config user.email test@example.com
    echo '{"scripts": {"test": "node --test"}}' >package.json
    echo node_modules >.gitignore
    echo 'exports.sum = (a, b) => a - b;' >sum.js
    echo 'require("assert").equal(require("./sum").sum(2, 3), 5);' >sum.test.js
    cp -a "$CASEMATE_TEST_TOOLS/node_modules" .
    node_modules/.bin/husky init
    echo 'node sum.test.js && echo the hook has run' >.husky/pre-commit
    git add --all
    git commit --quiet --no-verify --message First
    echo 'An idea.' >draft.txt"#;
/// All that a user would look at to see that nothing has changed.
const STATE: &str = "git fsck --strict 2>&1; git log --all --format='%H %D %s'; git reflog
    git status --porcelain --ignored; cat .git/config sum.js draft.txt";

#[test]
fn claude_code_edits_tests_and_commits_and_undo_removes_it() {
    // Claude Code lets root skip its prompts only where it is told that it is in a sandbox.
    let command = ["env", "IS_SANDBOX=1", "claude", "--dangerously-skip-permissions", "--print"];
    let hosts = ["api.anthropic.com", "platform.claude.com"];
    isolated(|| work("anthropic", hosts, "ANTHROPIC_API_KEY", &command));
}

#[test]
fn codex_edits_tests_and_commits_and_undo_removes_it() {
    let command = ["codex", "exec", "--dangerously-bypass-approvals-and-sandbox"];
    isolated(|| work("openai", ["api.openai.com", "chatgpt.com"], "OPENAI_API_KEY", &command));
}

/// `variable` is where the user keeps the key on the host.
fn work(preset: &str, hosts: [&str; 2], variable: &str, command: &[&str]) {
    let user = User::new();
    let server = TlsServer::start(&user, MODEL, &hosts, SECRET);
    let policy = user.file("policy.toml", format!("version = 1\n{}", server.rules));
    user.mkdir("project");
    let on_host = |script| {
        let mut sh = user.command_of(Path::new("sh"), &["-ec", script]);
        sh.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(user.path("project"));
        sh.run().text(0)
    };
    on_host(CHECKOUT);
    let before = on_host(STATE);

    let image = fs::read_to_string(Path::new(&setting("CASEMATE_TEST_TOOLS")).join("image"));
    let flags = format!(
        "run --name agent --image {} --pull never --memory 2G --share .:/src -w /src \
         --allow preset:{preset} --credential {preset} --policy",
        image.unwrap()
    );
    let mut run = user.command(&words(&flags));
    run.args([&policy, "--"]).args(command).arg(TASK);
    run.env(variable, SECRET).current_dir(user.path("project"));
    let run = Running::start_for(3 * PATIENCE, &mut run).finish();
    let screen = run.text(0) + &run.stderr;
    assert!(screen.contains("# pass 1") && screen.contains("the hook has run"), "{screen}");
    assert_eq!(on_host("git log --format=%s; git status --porcelain"), "Fix the sum\nFirst\n");
    on_host("node sum.test.js; git fsck --strict");
    let events = user.casemate(&["events"]).text(0);
    assert!(!screen.contains(SECRET) && !events.contains(SECRET));
    let refusals = Vec::from_iter(events.lines().filter(|line| line.contains(" deny ")));
    assert!(!screen.contains("casemate: "), "{screen}\n{refusals:#?}");
    user.assert_claim(&[]);

    let diff = user.casemate(&["diff", "agent"]).text(0);
    for line in [
        "-exports.sum = (a, b) => a - b;",
        "+exports.sum = (a, b) => a + b;",
        "+The sum was a difference.",
    ] {
        assert!(diff.lines().any(|own| own == line), "{line} is not in:\n{diff}");
    }
    user.casemate(&["undo", "agent"]).text(0);
    assert_eq!(on_host(STATE), before);
}
