//! A real collector, with runs that are delivered, held up and rewritten.

use std::fs;
use std::io::BufRead;

use casemate_record::{Event, Log, Outcome};
use casemate_tests::{Running, User, eventually, isolated};
use rustix::process::Signal;
use serde_json::Value;

/// It has a fixed port, to come back on, and so needs [`isolated`].
pub struct Collector {
    process: Running,
    pub key: String,
}

impl Collector {
    pub fn start(user: &User, flags: &[&str]) -> Self {
        let mut process = user.begin(&[&["collect", "store", "--json"], flags].concat());
        let line = process.stdout.as_mut().unwrap().lines().next().unwrap().unwrap();
        let key = serde_json::from_str::<Value>(&line).unwrap()["key"].as_str().unwrap().into();
        Self { process, key }
    }

    pub fn table(&self) -> String {
        let files = "token.file = 'store/tokens'\nca = 'store/tls.pem'";
        format!("[collector]\nurl = 'https://localhost:7443'\nkey = '{}'\n{files}\n", self.key)
    }

    /// Gives what it said.
    pub fn kill(self) -> String {
        self.process.signal(Signal::KILL);
        self.process.finish().stderr
    }
}

fn witness(user: &User, args: &[&str], code: i32) -> Value {
    let answer = user.casemate(&[&["verify", "--json"], args].concat()).text(code);
    serde_json::from_str::<Value>(&answer).unwrap()["witness"]["status"].take()
}

#[test]
fn an_outage_pauses_the_guest_and_delivery_resumes_even_after_the_run() {
    isolated(|| {
        let user = User::new();
        let collector = Collector::start(&user, &[]);
        let key = collector.key.clone();
        user.file("p.toml", format!("version = 1\n{}max_lag = '2s'", collector.table()));
        user.start_sandbox(&["--policy", "p.toml"]);
        eventually(|| witness(&user, &[], 2) == "partly");
        collector.kill();
        let is_paused = || user.events("run.pause").len() > user.events("run.resume").len();
        eventually(is_paused);
        let qemu = format!("/proc/{}/status", user.jails()[1].1);
        eventually(|| fs::read_to_string(&qemu).unwrap().contains("(stopped)"));
        let mut held_up = user.begin(&["exec", "box", "echo", "on"]);

        let collector = Collector::start(&user, &[]);
        held_up.expect_line("on");
        collector.kill();
        user.casemate(&["contain", "box", "terminate"]).text(0);
        assert_eq!(witness(&user, &[], 0), "partly");
        assert_eq!(witness(&user, &["--witness", &key], 2), "partly");
        user.assert_claim(&["narrowed witness"]);
        let deliver = || user.casemate(&["deliver", "box", "--policy", "p.toml"]);
        assert!(deliver().refusal().contains("cannot deliver"));

        let collector = Collector::start(&user, &[]);
        (0..2).for_each(|_| drop(deliver().text(0)));
        assert_eq!(witness(&user, &["--witness", &key], 0), "witnessed");
        user.assert_claim(&[]);
        let copy = format!("store/runs/{}", user.summary()["id"].as_str().unwrap());
        assert_eq!(user.answer(&["report", &copy], "claim"), user.answer(&["report"], "claim"));
        collector.kill();

        let collector = Collector::start(&user, &["--retention", "1s"]);
        eventually(|| fs::read_dir(user.path(&copy)).unwrap().count() == 1);
        assert!(deliver().stderr.contains("retention") && collector.kill().contains("removed"));
    });
}

#[test]
fn the_runners_root_cannot_rewrite_a_run_unseen() {
    isolated(|| {
        let user = User::new();
        let collector = Collector::start(&user, &[]);
        user.file("p.toml", format!("version = 1\n{}", collector.table()));
        user.sh(&["--policy", "p.toml"], "wget http://other.test/").text(1);
        assert_eq!(witness(&user, &["--witness", &collector.key], 0), "witnessed");

        let id = user.summary()["id"].as_str().unwrap().to_owned();
        let directory = user.path("home/runs").join(&id);
        let cosigned = fs::read(directory.join("witnessed")).unwrap();
        fs::remove_dir_all(&directory).and_then(|()| fs::create_dir(&directory)).unwrap();
        let key = fs::read_to_string(user.path("home/signing.key")).unwrap().parse().unwrap();
        let end = Event::RunEnd { outcome: Outcome::Finished, reason: None };
        Log::create(&directory, &id, key).unwrap().seal(&end).unwrap();
        assert_eq!(witness(&user, &[], 0), "unwitnessed");
        assert_eq!(witness(&user, &["--witness", &collector.key], 2), "unwitnessed");
        user.casemate(&["deliver", &id, "--policy", "p.toml"]).text(1);
        let copy = user.answer(&["report", &format!("store/runs/{id}")], "claim");
        assert_eq!([&copy["claim"], &copy["faults"][0]["assumption"]], ["unknown", "witness"]);
        fs::write(directory.join("witnessed"), cosigned).unwrap();
        witness(&user, &["--witness", &collector.key], 1);
        let kept = user.casemate(&["events", &format!("store/runs/{id}")]).text(0);
        assert!(kept.contains("other.test"));
        assert!(collector.kill().contains("does not extend"));
    });
}

#[test]
fn each_side_must_be_who_the_other_expects() {
    isolated(|| {
        let user = User::new();
        let stranger = User::new();
        let other = Collector::start(&stranger, &["--listen", "127.0.0.1:0"]);
        let collector = Collector::start(&user, &[]);
        let policy = format!("version = 1\n{}", collector.table());
        let strangers = |name: &str| stranger.path(name).to_str().unwrap().to_owned();
        user.file("p.toml", policy.replace("store/tokens", &strangers("store/tokens")));
        user.sh(&["--name", "box", "--policy", "p.toml"], "sleep 9999")
            .assert_failed("does not know that token");
        let report = user.answer(&["report"], "claim");
        assert_eq!([&report["claim"], &report["faults"][0]["assumption"]], ["unknown", "witness"]);
        assert_eq!(fs::read_dir(user.path("store/runs")).unwrap().count(), 0);

        for (from, to, code, reason) in [
            ("store/tls.pem", &strangers("store/tls.pem"), 2, "certificate"),
            (&collector.key, &other.key, 1, "did not cosign with the policy's key"),
            (&collector.key, &"nonsense".into(), 2, "`key` is not"),
        ] {
            user.file("p.toml", policy.replace(from, to));
            let refused = user.casemate(&["deliver", "box", "--policy", "p.toml"]);
            assert_eq!(refused.text(code), "");
            assert!(refused.stderr.contains(reason), "{}", refused.stderr);
        }
        assert_eq!(witness(&user, &[], 0), "unwitnessed");
        collector.kill();
        other.kill();
    });
}
