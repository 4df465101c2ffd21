//! Debian's docker-registry, on a port of its own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use casemate_tests::{eventually, setting};
use serde_json::{Value, json};

use crate::layout::Layout;
use crate::user::{Running, must, scratch};

pub struct Registry {
    server: Option<Running>,
    directory: tempfile::TempDir,
    pub address: String,
}

impl Registry {
    /// Open to all, over plain HTTP.
    pub fn empty() -> Self {
        let mut registry = Self { server: None, directory: scratch(), address: String::new() };
        registry.restart(|_| ());
        registry
    }

    /// With a sample image named `agent`.
    pub fn new() -> Self {
        let registry = Self::empty();
        registry.push(&Layout::sample("agent"), &[], "agent");
        registry
    }

    /// Serves the same images with other settings.
    pub fn restart(&mut self, change: impl FnOnce(&mut Value)) {
        let mut config = json!({
            "version": "0.1",
            "http": { "addr": "127.0.0.1:0" },
            "storage": { "filesystem": { "rootdirectory": self.path("storage") } },
        });
        change(&mut config);
        fs::write(self.path("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new(setting("CASEMATE_TEST_REGISTRY"));
        command.arg("serve").arg(self.path("config.yml"));
        let server = self.server.insert(Running::start(&mut command));
        eventually(|| {
            assert!(!server.is_over(), "{}", server.stderr());
            let log = server.stderr();
            let address =
                log.split_once("listening on ").and_then(|(_, rest)| rest.split_once([',', '"']));
            address.map(|(address, _)| self.address = address.into()).is_some()
        });
    }

    pub fn push(&self, layout: &Layout, flags: &[&str], repository: &str) -> String {
        layout.copy(flags, &format!("docker://{}", self.name(repository)));
        self.name(repository)
    }

    pub fn name(&self, repository: &str) -> String {
        format!("{}/{repository}", self.address)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes `ca.crt`, and under it `server.crt` and `server.key`.
    pub fn make_certificates(&self) {
        let new = "req -x509 -newkey rsa:2048 -nodes -days 2";
        for rest in [
            "-subj /CN=ca -keyout ca.key -out ca.crt",
            "-subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:0.0.0.0",
        ] {
            let args = new.split(' ').chain(rest.split_whitespace());
            must(Command::new("openssl").args(args).current_dir(&self.directory));
        }
    }
}
