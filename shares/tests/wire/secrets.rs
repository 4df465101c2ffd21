//! Well-known secret files stay on the host, unless git tracks them.

use rustix::io::Errno;

use crate::git::repository;
use crate::guest::*;
use crate::host::Host;

const GONE: Option<Errno> = Some(Errno::NOENT);

#[test]
fn an_untracked_secret_is_hidden_under_each_of_its_names_and_a_tracked_one_is_not() {
    let host = repository(
        "mkdir -p d/.aws venv/.env; touch .env d/.aws/credentials prod .env.test .env.example venv/.env/f
        ln .env twin; ln -s prod .env.local; git add .env.test; echo more >.env.test
        echo 'BEGIN PRIVATE KEY' >k.pem; echo 'BEGIN CERTIFICATE' >c.pem",
    );
    let guest = host.boot();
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
    let host = repository("echo secret >.env");
    drop(host.boot());
    host.sh("git update-index --add --cacheinfo 100644,$(git rev-parse :a),.env");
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
