//! A server from `servers/`, and a sandbox whose policy leads to it.

use std::fs;

use casemate_tests::{Running, TlsServer, User, isolated, setting};

/// What the servers demand, and no guest may see.
const SECRET: &str = "sk-real-5f0c1e7a9b3d4c6e8f2a1b0c9d8e7f6a";
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients");

pub struct Site {
    pub user: User,
}

impl Site {
    /// Runs a test with `servers/SERVER.py` standing in for `hosts`. Presets name real hosts, so
    /// there is no route out. `policy` takes its secrets from `$SECRET`.
    pub fn test(server: &str, hosts: &[&str], policy: &str, test: impl FnOnce(&Self)) {
        isolated(|| {
            let user = User::new();
            let server =
                TlsServer::start(&user, &format!("{SOURCES}/servers/{server}.py"), hosts, SECRET);
            user.file("policy.toml", format!("version = 1\n{policy}\n{}", server.rules));
            test(&Self { user });
        });
    }

    /// Runs a script that must succeed in a new sandbox, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let image = setting("CASEMATE_TEST_IMAGE");
        let mut run = self.user.command(&["run", "--image", &image, "--pull", "never"]);
        run.args(["--policy", "policy.toml", "-w", "/job", "--", "sh", "-ec", script]);
        let finished = Running::start(run.env("SECRET", SECRET)).finish();
        let text = finished.text(0);
        assert!(!text.contains(SECRET) && !finished.stderr.contains(SECRET), "{text}");
        assert!(!self.user.casemate(&["events", "--json"]).text(0).contains(SECRET));
        text
    }

    /// Runs `guest/PROGRAM.py` likewise.
    #[track_caller]
    pub fn python(&self, program: &str) -> String {
        let source = fs::read_to_string(format!("{SOURCES}/guest/{program}.py")).unwrap();
        self.sh(&format!("PYTHONPATH=/opt/openai python3 - <<'END'\n{source}END"))
    }

    /// Each request that the web server has seen, as `METHOD TARGET`.
    pub fn seen(&self) -> Vec<String> {
        fs::read_to_string(self.user.path("seen")).unwrap().lines().map(String::from).collect()
    }
}
