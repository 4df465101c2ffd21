//! What Casemate runs and reads on the host never comes from a guest.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use casemate_tests::{Finished, Run, Running, Server, User, busybox, eventually, setting, words};

const ASK: &str = r#"sleep 0.1; wget -qO- --header "Authorization: $KEY" http://allowed.test/"#;
/// It finds a helper by each way that a shell has: its working directory, the script's own, `PATH`,
/// another environment variable, and an absolute path.
const TOKEN: &str = r#"#!/bin/sh
for helper in ./helper "${0%/*}/helper" "$LIBRARY/helper" "$HOME/linked/helper"; do
    [ -f "$helper" ] && . "$helper"
done
echo the-secret | cat
"#;

/// A checkout that holds its own policy, with a virtual environment that is active.
struct Project {
    user: User,
    /// The `Authorization` of each request that the server has had.
    keys: Arc<Mutex<Vec<String>>>,
}

impl Project {
    fn new(command: &str) -> Self {
        let user = User::new();
        let keys = Arc::<Mutex<Vec<String>>>::default();
        let seen = keys.clone();
        let server = Server::answering(move |head, _| {
            let key = head.lines().find_map(|line| line.strip_prefix("Authorization: "));
            seen.lock().unwrap().extend(key.map(String::from));
            (200, Vec::new())
        });
        user.mkdir("project/lib");
        user.mkdir("project/.venv/bin");
        std::os::unix::fs::symlink("project/lib", user.path("linked")).unwrap();
        let script = user.file("project/tools/token.sh", TOKEN);
        fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
        let credential = format!(
            "credential = 'key'\n[credentials.key]\nguest_env = 'KEY'\nlifetime = '1ms'\n\
             from.command = {command}"
        );
        user.file("project/policy.toml", server.policy() + &credential);
        Self { user, keys }
    }

    /// `casemate FLAGS`, in the checkout.
    fn command(&self, flags: &str) -> Command {
        let mut command = self.user.command(&words(flags));
        let path = format!("{}:{}", self.user.path("project/.venv/bin").display(), setting("PATH"));
        command.env("PATH", path).env("LIBRARY", self.user.path("project/lib"));
        command.env("HOME", self.user.path("")).current_dir(self.user.path("project"));
        command
    }

    fn sh(&self, flags: &str, script: &str) -> Finished {
        self.command(flags).args(["sh", "-ec", script]).run()
    }

    /// A script for a guest that has the checkout at `/src`.
    fn plant(&self) -> String {
        format!(
            r#"cd /src; for file in helper tools/helper lib/helper .venv/bin/cat .venv/bin/qemu-system-x86_64
            do printf '#!/bin/sh\necho %s >>%s\n' $file {} >$file; chmod +x $file; done"#,
            self.user.path("ran").display()
        )
    }

    #[track_caller]
    fn assert_unharmed(&self, requests: usize) {
        assert_eq!(fs::read_to_string(self.user.path("ran")).ok(), None);
        assert_eq!(*self.keys.lock().unwrap(), vec!["the-secret"; requests]);
    }
}

#[test]
fn a_credentials_script_in_a_share_finds_nothing_of_the_guests_in_this_run_or_the_next() {
    let project = Project::new("['tools/token.sh']");
    let script = format!("{}; if echo >>tools/token.sh; then exit 1; fi; {ASK}", project.plant());
    project.sh("run --policy policy.toml --share .:/src", &script).text(0);
    project.assert_unharmed(1);
    let ocsf = project.user.casemate(&["events", "--format", "ocsf"]).text(0);
    assert_eq!(ocsf.matches(r#""type_uid":300403"#).count(), 1);
    let [renewal] = &project.user.events("credential.renew")[..] else { panic!("not one renewal") };
    assert!(renewal["credential"] == "key" && renewal["from"] == "command", "{renewal}");
    let text = project.user.casemate(&["events"]).text(0);
    assert!(text.contains("key, from its command"), "{text}");

    project.sh("run --policy policy.toml", ASK).text(0);
    project.assert_unharmed(2);
}

#[test]
fn nor_does_it_in_a_share_that_is_added_later() {
    let project = Project::new("['sh', '../project/tools/token.sh']");
    project.sh("run -d --name box --policy policy.toml", "sleep 9999").text(0);
    project.command("share box .:/src").run().text(0);
    project.user.exec(&[], &format!("{}; {ASK}", project.plant())).text(0);
    project.assert_unharmed(1);

    // A renewal that fails is on the record too.
    project.user.file("project/tools/token.sh", "exit 3");
    project.user.exec(&[], ASK).text(1);
    let reason = project.user.events("credential.fail")[0]["reason"].to_string();
    assert!(reason.contains("sh failed"), "{reason}");
}

#[test]
fn a_policy_or_script_that_an_earlier_guest_wrote_is_refused_until_it_has_been_reviewed() {
    let project = Project::new("['sh', 'tools/token.sh']");
    let script = "echo >>/src/policy.toml; cd /src; cp -a tools new; rm -r tools; mv new tools";
    project.sh("run --share .:/src", script).text(0);
    for file in ["project/policy.toml", "project/tools/token.sh"] {
        let file = project.user.path(file).canonicalize().unwrap().display().to_string();
        project.sh("run --policy policy.toml", ASK).assert_failed(&format!("touch -h {file}"));
        busybox(&["touch", &file]);
    }
    project.sh("run --policy policy.toml", ASK).text(0);
    project.assert_unharmed(1);
}

#[test]
fn so_is_one_that_a_guest_wrote_through_a_hard_link_from_an_earlier_run() {
    let project = Project::new("['sh', 'tools/token.sh']");
    project.sh("run --share .:/src", "ln /src/policy.toml /src/other").text(0);
    project.sh("run --share .:/src", "echo >>/src/other; rm /src/other").text(0);
    let run = project.sh("run --policy policy.toml", ASK);
    run.assert_failed("policy.toml, so the host does not act");
}

#[test]
fn a_new_share_waits_for_a_command_that_has_no_mask_over_it() {
    let project =
        Project::new("['sh', '-c', 'touch ../began; sleep 15; ls tools >../saw; echo the-secret']");
    let first = Running::start(&mut project.command("run --policy policy.toml true"));
    eventually(|| project.user.path("began").exists());
    project.sh("run --share .:/src", "touch /src/tools/planted").text(0);
    first.finish().text(0);
    assert_eq!(project.user.read("saw"), "token.sh\n");
}

#[test]
fn a_command_that_needs_more_of_a_share_fails_at_the_start_and_says_why() {
    let project = Project::new("['sh', '-c', 'cat tools/token.sh']");
    let run = project.sh("run --policy policy.toml --share .:/src", "true");
    run.assert_failed("sees only the files that it names in");
}

#[test]
fn a_guest_cannot_leave_the_next_casemate_its_program_or_its_settings() {
    let project = Project::new("['true']");
    let mut run = project.command("run --share .:/src -w /src --protect compose.yaml sh -c");
    run.env("DOCKER_CONFIG", "lib").env("LD_LIBRARY_PATH", "tools");
    run.arg(
        "for file in .venv/bin/casemate lib/config.json tools/libc.so.6 compose.yaml .venv/bin/pytest
        do touch $file && echo $file; done",
    );
    assert_eq!(run.run().text(0), ".venv/bin/pytest\n");
}

#[test]
fn a_pull_runs_no_credential_helper_that_a_guest_left_on_the_path() {
    let project = Project::new("['true']");
    let script = format!("{}; mv .venv/bin/cat .venv/bin/docker-credential-test", project.plant());
    project.sh("run --share .:/src", &script).text(0);

    project.user.file(".docker/config.json", r#"{"credsStore": "test"}"#);
    let registry = Server::answering(|_, _| (401, Vec::new()));
    let mut pull = project.command(&format!("image pull 127.0.0.1:{}/private", registry.port));
    pull.env_remove("DOCKER_CONFIG")
        .run()
        .said("docker-credential-test gave no credentials")
        .text(2);
    project.assert_unharmed(0);
}

#[test]
fn a_ca_bundle_in_a_share_is_trusted_with_the_runs_ca_and_stays_as_it_was() {
    let user = User::new();
    for directory in ["project", "fixed"] {
        user.file(&format!("{directory}/company.pem"), "the company's CA\n");
    }
    let flags = "--share project:/src --share fixed:/etc/ssl/certs:ro -w /src -e PIP_CERT=company.pem \
        -e CURL_CA_BUNDLE=/src/company.pem -e AWS_CA_BUNDLE=/etc/ssl/certs/company.pem";
    let script = r#"for file in $PIP_CERT $CURL_CA_BUNDLE $AWS_CA_BUNDLE; do
        head -1 $file; grep -cF "$(sed -n 2p /etc/casemate/ca.pem)" $file; done"#;
    let said = user.sh(&words(flags), script).text(0);
    assert_eq!(said, "the company's CA\n1\n".repeat(3));
    assert_eq!(user.read("project/company.pem"), "the company's CA\n");
    assert!(user.events("file.changed").is_empty());
}
