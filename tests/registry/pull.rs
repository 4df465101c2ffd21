//! Pulls from a registry that works.

use std::io::Write;

use serde_json::json;

use crate::layout::Layout;
use crate::proxy::Server;
use crate::registry::Registry;
use crate::user::User;

#[test]
fn every_way_of_packing_an_image_gives_the_same_disk() {
    let layout = Layout::sample("agent");
    let user = User::new();
    let expected = user.import(layout.path().to_str().unwrap());
    assert_eq!(expected["config"]["entrypoint"], json!(["/agent"]));
    let check = |report: serde_json::Value, way: &str| {
        assert_eq!(
            (&report["disk"], &report["config"]),
            (&expected["disk"], &expected["config"]),
            "{way}"
        );
    };
    for flag in [
        "--preserve-digests",
        "--format=v2s2",
        "--dest-compress-format=zstd",
        "--dest-compress-format=zstd:chunked",
    ] {
        let registry = Registry::empty();
        check(User::new().pull(&registry.push(&layout, &[flag], "agent")), flag);
    }
    for transport in ["docker-archive", "oci-archive"] {
        layout.copy(&[], &format!("{transport}:{}:agent", user.path(transport).display()));
        check(user.import(transport), transport);
    }
    for packer in ["gzip", "xz -0"] {
        let script = format!("{packer} <docker-archive | casemate image import - --tag a --json");
        check(user.start(&script).report(), packer);
    }
}

#[test]
fn an_index_gives_the_amd64_image_or_names_its_platforms() {
    let registry = Registry::empty();
    let layout = Layout::new();
    let user = User::new();
    let images = ["arm64", "riscv64", "amd64"].map(|cpu| layout.image(&[vec![0; 1024]], cpu));
    let push = |images: &[serde_json::Value], repository| {
        let kind = "application/vnd.oci.image.index.v1+json";
        let index = json!({ "schemaVersion": 2, "mediaType": kind, "manifests": images });
        layout.name(layout.blob(kind, index.to_string()));
        registry.push(&layout, &["--all", "--preserve-digests"], repository)
    };
    assert_eq!(user.pull(&push(&images, "all"))["digest"], images[2]["digest"]);
    user.cannot_pull(&push(&images[..2], "others"), "built for linux/arm64, linux/riscv64,");
    let arm = images[0]["digest"].as_str().unwrap();
    user.cannot_pull(&registry.name(&format!("all@{arm}")), "built for linux/arm64,");
    user.cannot_pull(&registry.name("all:unknown"), "does not have it");
}

#[test]
fn a_tag_follows_the_registry_and_a_digest_does_not() {
    let registry = Registry::new();
    let user = User::new();
    let proxy = Server::proxy(&registry, |_, answer, mut client| client.write_all(&answer));
    let old = user.pull(&proxy.name("agent"));
    let pinned = proxy.name(&format!("agent@{}", old["digest"].as_str().unwrap()));
    assert_eq!(user.pull(&pinned)["disk"], old["disk"]);
    // The configuration twice, and each layer once.
    assert_eq!(proxy.requests("/blobs/").len(), 5);

    registry.push(&Layout::sample("newer"), &[], "agent");
    let new = user.pull(&proxy.name("agent"));
    user.assert_store_holds(&[&old, &new]);
    user.start(&format!("casemate image rm {pinned}")).text();
    user.assert_store_holds(&[&new]);
}

#[test]
fn a_digest_finds_the_image_that_was_pulled_by_its_tag() {
    let registry = Registry::new();
    let user = User::new();
    let digest = user.pull(&registry.name("agent"))["digest"].as_str().unwrap().to_owned();
    let cache = casemate_images::Cache::new(&user.path(".cache/casemate"), |_| ());
    let find = |name: &str| cache.image(&registry.name(name).parse().unwrap()).unwrap();
    assert_eq!(find(&format!("agent@{digest}")).unwrap().digest.as_ref(), Some(&digest));
    assert!(find(&format!("agen@{digest}")).is_none());
}

#[test]
fn progress_is_bars_on_a_terminal_and_lines_elsewhere() {
    let registry = Registry::new();
    let mut user = User::new();
    let other = User::new();
    let mut plain = other.start_pull(&registry.name("agent"));
    let said = plain.text() + &plain.stderr();
    assert!(
        said.contains("casemate: downloading layer 3 of 3") && !said.contains('\x1b'),
        "{said}"
    );

    user.env.push(("TERM", "xterm".into()));
    let pull = format!("stty cols 100 rows 24; casemate image pull {}", registry.name("agent"));
    let screen = user.start(&format!("script -qec '{pull}' /dev/null")).text();
    assert!(screen.contains("downloading layer 1 of 3") && screen.contains('░'), "{screen}");
}
