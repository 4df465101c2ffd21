//! A Python server on loopback that stands in for real hosts, over TLS.

use std::io::BufRead;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use crate::process::{Run, Running};
use crate::user::User;
use crate::words;

/// It ends when it is dropped.
pub struct TlsServer {
    /// The rules that lead its hosts to it, and allow nothing.
    pub rules: String,
    process: Running,
}

impl TlsServer {
    /// Runs `script` in the user's directory, with `$SECRET` and a certificate for `hosts`. The script
    /// prints its port.
    pub fn start(user: &User, script: &str, hosts: &[&str], secret: &str) -> Self {
        certify(user, hosts);
        // The distribution's Python, which has its grpcio and websockets.
        let mut python = user.command_of(Path::new("/usr/bin/python3"), &["-B", script]);
        python.env("SECRET", secret).stderr(Stdio::inherit());
        let mut process = Running::start_for(Duration::MAX, &mut python);
        let mut port = String::new();
        process.stdout.as_mut().unwrap().read_line(&mut port).unwrap();
        let port: u16 = port.trim().parse().expect("the server did not start");
        let rule = |host| {
            format!(
                "[[egress]]\nhost = '{host}'\nallow = []\nconnect_to = '127.0.0.1:{port}'\nca = 'ca.pem'\n"
            )
        };
        Self { rules: hosts.iter().map(rule).collect(), process }
    }
}

impl Drop for TlsServer {
    /// The watchdog may not act before this process exits, and the server holds its standard error.
    fn drop(&mut self) {
        let _ = self.process.child.kill().and_then(|()| self.process.child.wait());
    }
}

/// Writes `ca.pem`, and `server.pem` with `server.key`.
fn certify(user: &User, hosts: &[&str]) {
    let issue = |args: &str| {
        let args = format!(
            "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {args}"
        );
        user.command_of(Path::new("openssl"), &words(&args)).run().text(0);
    };
    issue("-subj /CN=ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE");
    issue(&format!(
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=DNS:{}",
        hosts.join(",DNS:")
    ));
}
