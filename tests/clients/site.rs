//! A server from `servers/`, and a sandbox whose policy leads to it.

use std::fs;
use std::io::BufRead;
use std::path::Path;
use std::process::Stdio;

use casemate_tests::{Finished, Running, User, isolated, setting};

/// What the servers demand, and no guest may see.
const SECRET: &str = "sk-real-5f0c1e7a9b3d4c6e8f2a1b0c9d8e7f6a";
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients");

pub struct Site {
    pub user: User,
    server: Running,
}

impl Site {
    /// Runs a test with `servers/SERVER.py` standing in for `hosts`. Presets name real hosts, so
    /// there is no route out. `policy` takes its secrets from `$SECRET`.
    pub fn test(server: &str, hosts: &[&str], policy: &str, test: impl FnOnce(&Self)) {
        isolated(|| test(&Self::start(server, hosts, policy)));
    }

    fn start(server: &str, hosts: &[&str], policy: &str) -> Self {
        let user = User::new();
        certify(&user, hosts);
        let script = format!("{SOURCES}/servers/{server}.py");
        // The distribution's Python, which has its grpcio and websockets.
        let mut python = user.command_of(Path::new("/usr/bin/python3"), &["-B", &script]);
        let mut server = Running::start(python.env("SECRET", SECRET).stderr(Stdio::inherit()));
        let mut port = String::new();
        server.stdout.as_mut().unwrap().read_line(&mut port).unwrap();
        let port: u16 = port.trim().parse().expect("the server did not start");

        let mut policy = format!("version = 1\n{policy}\n");
        for host in hosts {
            policy += &format!(
                "[[egress]]\nhost = '{host}'\nallow = []\nconnect_to = '127.0.0.1:{port}'\nca = 'ca.pem'\n"
            );
        }
        user.file("policy.toml", policy);
        Self { user, server }
    }

    /// Runs a script that must succeed in a new sandbox, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let finished = self.run(script);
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

    fn run(&self, script: &str) -> Finished {
        let image = setting("CASEMATE_TEST_IMAGE");
        let mut run = self.user.command(&["run", "--image", &image, "--pull", "never"]);
        run.args(["--policy", "policy.toml", "-w", "/job", "--", "sh", "-ec", script]);
        Running::start(run.env("SECRET", SECRET)).finish()
    }

    /// Each request that the web server has seen, as `METHOD TARGET`.
    pub fn seen(&self) -> Vec<String> {
        fs::read_to_string(self.user.path("seen")).unwrap().lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn assert_seen(&self, request: &str) {
        let seen = self.seen();
        assert!(seen.iter().any(|own| own == request), "{request} is not in {seen:?}");
    }
}

impl Drop for Site {
    /// The watchdog may not act before this process exits, and the server holds its standard error.
    fn drop(&mut self) {
        let _ = self.server.child.kill().and_then(|()| self.server.child.wait());
    }
}

/// Writes `ca.pem`, and `server.pem` with `server.key`.
fn certify(user: &User, hosts: &[&str]) {
    let issue = |args: &str| {
        let args = format!(
            "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {args}"
        );
        let args: Vec<_> = args.split_whitespace().collect();
        Running::start(&mut user.command_of(Path::new("openssl"), &args)).finish().text(0);
    };
    issue("-subj /CN=ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE");
    issue(&format!(
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=DNS:{}",
        hosts.join(",DNS:")
    ));
}
