//! Well-known secret files stay on the host, unless git tracks them.

use super::*;

const GONE: Option<Errno> = Some(Errno::NOENT);

#[test]
fn an_untracked_secret_is_hidden_under_each_of_its_names_and_a_tracked_one_is_not() {
    let (host, guest) = repository(
        "mkdir -p d/.aws venv/.env; touch .env d/.aws/credentials prod .env.test .env.example venv/.env/f
        ln .env twin; ln -s prod .env.local; git add .env.test; echo more >.env.test
        echo 'BEGIN PRIVATE KEY' >k.pem; echo 'BEGIN CERTIFICATE' >c.pem",
    ).start();
    host.add("d/.env.late");
    for path in [".env", "d/.aws/credentials", "prod", "k.pem", "d/.env.late"] {
        assert_eq!(guest.lookup(path).err(), GONE, "{path}");
        assert_eq!(guest.put(path, "").err(), DENIED, "{path}");
    }
    assert_eq!(guest.open("twin", READ).err(), DENIED);
    assert_eq!(guest.rename("d/.aws", "d/open", 0).err(), DENIED);
    assert_eq!(guest.rename("a", "d/.env.late", 0).err(), DENIED);
    assert_eq!(guest.ls(""), ".env.example .env.local .env.test .git a c.pem d twin venv");
    assert_eq!(guest.ls("d") + &guest.ls("venv/.env"), ".awsf");
}

#[test]
fn the_guest_sees_a_secret_file_that_it_made_or_that_is_revealed() {
    let mut host = Host::new(".env .env.local");
    host.share.reveal = vec![".env".parse().unwrap()];
    let guest = host.boot();
    guest.put(".env.own", "own").unwrap();
    assert_eq!(guest.ls(""), ".env .env.own");
}

#[test]
fn a_guest_cannot_have_a_secret_revealed_to_the_next_by_naming_it_in_the_index() {
    let host = repository("");
    drop(host.boot());
    host.sh(
        "git update-index --add --cacheinfo 100644,$(git rev-parse :a),.env; echo secret >.env",
    );
    assert_eq!(host.boot().lookup(".env").err(), GONE);
    host.sh("git add .env");
    assert_eq!(host.boot().cat(".env").unwrap(), "secret\n");
}

#[test]
fn credentials_are_left_out_of_included_and_read_only_configurations_too() {
    let mut host = repository(
        "git config include.path ../more; git config -f more github.token SECRET
        git remote add origin https://SECRET@a.test/r",
    );
    host.share.access = casemate_policy::share::Access::ReadOnly;
    let guest = host.boot();
    assert!(guest.cat(".git/config").unwrap().contains("url = https://a.test/r"));
    assert_eq!(guest.cat("more").unwrap(), "");
    assert_eq!(guest.open(".git/config", WRITE).err(), Some(Errno::ROFS));
}

#[test]
fn an_index_of_any_version_tells_what_is_tracked_and_a_deep_extension_is_not_read() {
    for setup in [
        "git update-index --index-version 4",
        "git add -N new",
        "rm -r .git; git init -q --object-format=sha256",
    ] {
        let host = repository("");
        let long = "d".repeat(200);
        host.sh(&format!("touch new .env .env.test; mkdir {long}; touch {long}/f; {setup}; git add a {long} .env.test"));
        let mut index = std::fs::read(host.path(".git/index")).unwrap();
        let trees = b"t\0-1 1\n".repeat(300_000);
        index.extend(
            [&b"TREE"[..], &u32::try_from(trees.len()).unwrap().to_be_bytes(), &trees].concat(),
        );
        std::fs::write(host.path(".git/index"), index).unwrap();
        let guest = host.boot();
        assert!(guest.lookup(".env.test").is_ok() && guest.lookup(".env").is_err(), "{setup}");
        guest.rename(".git/index", ".git/old", 0).unwrap();
    }
}

#[test]
fn a_reflog_is_served_without_credentials_wherever_it_is_moved() {
    let host = repository("");
    host.sh("git update-ref -m 'pull https://u:SECRET@a.test/r: Fast-forward' refs/heads/b HEAD");
    let guest = host.boot();
    guest.rename(".git/logs/refs/heads/b", ".git/logs/refs/heads/c", 0).unwrap();
    let log = guest.cat(".git/logs/refs/heads/c").unwrap();
    assert!(log.ends_with("pull https://a.test/r: Fast-forward\n"), "{log}");
    assert!(!host.path(".git/logs/refs/heads/b").exists());
}

#[test]
fn a_directory_that_only_looks_empty_is_explained() {
    let (_host, guest) = Host::new("d/.env full/file").start();
    assert_eq!([guest.rmdir("full"), guest.rmdir("d")], [Err(Errno::NOTEMPTY); 2]);
    assert_eq!(guest.events("kind path rule"), ["file.remove /w/d/.env secret-files"]);
}
