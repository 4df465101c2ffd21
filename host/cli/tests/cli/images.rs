//! The image commands that need no registry. tests/registry has the rest.

use std::fs;

use casemate_images::{Cache, ImageConfig};
use serde_json::{Value, json};

use crate::{json, run};

const CACHE_V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cache-v1");

#[test]
fn a_store_of_version_1_still_opens() {
    let name = "registry.test/agent:v1";
    let image =
        Cache::new(CACHE_V1.as_ref(), |_| ()).image(&name.parse().unwrap()).unwrap().unwrap();
    let expected = ImageConfig {
        entrypoint: vec!["/agent".into()],
        command: vec!["--serve".into()],
        env: vec!["PROMPT=\x1b[1m".into()],
        user: Some("7:8".into()),
        workdir: Some("/work".into()),
        stop_signal: Some("SIGINT".into()),
    };
    assert_eq!(image.config, expected);
    assert!(fs::read(&image.disk.path).unwrap().windows(6).any(|bytes| bytes == b"hello\n"));
    let listed = &json(CACHE_V1.as_ref(), "image ls")[0];
    assert_eq!((&listed["reference"], &listed["size"]), (&json!(name), &json!(4096)));
    assert!(listed["digest"].as_str().unwrap().starts_with("sha256:e598edca"));
}

#[test]
fn a_directory_is_imported_listed_and_removed() {
    let directory = tempfile::tempdir().unwrap();
    let cache = directory.path();
    fs::create_dir_all(cache.join("root/bin")).unwrap();
    let full = "docker.io/library/mine:latest";
    assert_eq!(run(cache, "image import root --tag mine").1, format!("{full}\n"));
    let other = json(cache, "image import root --tag a.test/b:c");
    assert_eq!(other["digest"], Value::Null);
    assert_eq!(json(cache, "image ls")[1]["disk"], other["disk"]);
    let table = run(cache, "image ls").1;
    let names: Vec<_> = table.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(names, ["IMAGE", "a.test/b:c", full]);

    let (code, stdout, stderr) = run(cache, "image rm missing mine");
    assert_eq!((code, stdout), (2, format!("{full}\n")));
    assert!(stderr.contains("there is no image docker.io/library/missing:latest"), "{stderr}");
    assert_eq!(json(cache, "image rm a.test/b:c"), json!({ "removed": ["a.test/b:c"] }));
    assert_eq!(json(cache, "image ls"), json!([]));
}

#[test]
fn a_failure_is_2_and_says_why_with_no_escapes() {
    let cache = tempfile::tempdir().unwrap();
    fs::write(cache.path().join("text"), "\x1b[2J".repeat(999)).unwrap();
    for (args, text) in [
        ("pull 127.0.0.1/Python", "lower-case"),
        ("pull 127.0.0.1/a\x1b[2J", "cannot name an image"),
        ("pull https://127.0.0.1/a", "not a URL"),
        ("import missing --tag a", "cannot import missing"),
        ("import text --tag a", "not a valid tar archive"),
        ("import - --tag a", "it is empty"),
        ("import text", "--tag"),
    ] {
        let (code, stdout, stderr) = run(cache.path(), &format!("image {args}"));
        assert!(code == 2 && stdout.is_empty(), "{args}");
        assert!(stderr.contains(text) && !stderr.contains('\x1b'), "{args}: {stderr}");
    }
    assert_eq!(json(cache.path(), "image ls"), json!([]));
}
