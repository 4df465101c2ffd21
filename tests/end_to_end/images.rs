//! Sandboxes in users' own images. tests/registry covers pulling and converting them.

use std::fs;

use casemate_tests::{Server, User, cache, setting};
use serde_json::json;
use sha2::{Digest, Sha256};

#[test]
fn python_git_and_curl_work_in_a_debian_image_that_was_pulled() {
    let user = User::new();
    let server = Server::http("hello\n");
    let image = setting("CASEMATE_TEST_IMAGE");
    let policy = user.file("p.toml", server.policy());
    user.start_sandbox(&["--image", &image, "--pull", "never", "--policy", &policy, "-w", "/src"]);
    let job = user.file("job.py", "print(open('page').read().upper(), end='')");
    user.casemate(&["cp", &job, "box:"]).text(0);
    let script = "curl -sS -o page http://allowed.test/ && python3 -S job.py >result
        git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm work
        git ls-files | xargs";
    assert_eq!(user.exec(&[], script).text(0), "job.py page result\n");
    user.casemate(&["cp", "box:result", "."]).text(0);
    assert_eq!(user.read("result"), "HELLO\n");

    let start = user.events("run.start").remove(0);
    assert_eq!(start["image_reference"], image);
    let listed = user.casemate(&["image", "ls", "--json"]).text(0);
    for digest in [&start["image"], &start["image_manifest"]] {
        assert!(listed.contains(digest.as_str().unwrap()), "{digest} is not in {listed}");
    }
}

fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, path, *bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Its only files are one static program under three names.
#[test]
fn an_image_with_no_shell_or_libc_runs_as_its_configuration_says() {
    let user = User::new();
    let program = fs::read(cache().busybox().unwrap()).unwrap();
    let layer = archive(&["app/sleep", "app/env", "app/stat"].map(|path| (path, &program[..])));
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(Sha256::digest(&layer)))] },
        "config": {
            "Entrypoint": ["sleep"], "Cmd": ["9999"], "Env": ["PATH=/app", "A=image"],
            "User": "12:34", "WorkingDir": "/app", "StopSignal": "SIGUSR1",
        },
    });
    let manifest = json!([{ "Config": "config.json", "Layers": ["layer.tar"] }]);
    let [config, manifest] = [config, manifest].map(|file| file.to_string().into_bytes());
    let saved =
        archive(&[("manifest.json", &manifest), ("config.json", &config), ("layer.tar", &layer)]);
    let tag = format!("casemate-test/bare:{}", std::process::id());
    user.casemate(&["image", "import", &user.file("saved.tar", saved), "--tag", &tag]).text(0);

    user.casemate(&["run", "-d", "--name", "box", "--image", &tag, "--pull", "never"]).text(0);
    // A running sandbox keeps its disk.
    user.casemate(&["image", "rm", &tag]).text(0);
    assert_eq!(user.summary()["command"], "sleep 9999");
    let env = user.casemate(&["exec", "box", "env"]).text(0);
    assert!(env.contains("A=image\n") && env.contains("PATH=/app\n"), "{env}");
    let facts = user.casemate(&["exec", "box", "./stat", "-Lc", "%u:%g", "/proc/2"]);
    assert_eq!(facts.text(0), "12:34\n");
    user.casemate(&["cp", "box:env", "."]).text(0);
    assert!(fs::read(user.path("env")).unwrap() == program);
    user.casemate(&["stop", "--time", "10m", "box"]).text(0);
    assert_eq!(user.summary()["exit_code"], 128 + 10);
}
