//! Registries that fail, stall or lie.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::layout::digest;
use crate::proxy::{Server, body, is_layer, respond};
use crate::registry::Registry;
use crate::user::User;

/// Pulls through `proxy`, and must end up with what a pull from the registry itself gives.
#[track_caller]
fn pull_through(user: &User, proxy: &Server, registry: &Registry) {
    let report = user.pull(&proxy.name("agent"));
    assert_eq!(report["disk"], User::new().pull(&registry.name("agent"))["disk"]);
    user.assert_store_holds(&[&report]);
}

fn flipped(mut answer: Vec<u8>) -> Vec<u8> {
    *answer.last_mut().unwrap() ^= 1;
    answer
}

#[test]
fn every_request_may_fail_once() {
    let registry = Registry::new();
    for failure in ["503 Unavailable", "429 Too Many Requests", "hang up", "damage"] {
        let proxy = Server::proxy(&registry, move |request, answer, mut client| match failure {
            _ if request.earlier > 0 => client.write_all(&answer),
            "hang up" => Ok(()),
            "damage" => client.write_all(&flipped(answer)),
            status => respond(client, status, ""),
        });
        pull_through(&User::new(), &proxy, &registry);
    }
}

#[test]
fn a_layer_that_breaks_off_or_stalls_goes_on_from_where_it_was() {
    let registry = Registry::new();
    let mut user = User::new();
    let proxy = Server::proxy(&registry, |request, answer, mut client| {
        if !is_layer(&answer) || request.earlier > 1 {
            return client.write_all(&answer);
        }
        client.write_all(&answer[..50_000])?;
        if request.earlier == 0 { Ok(()) } else { client.read(&mut [0]).map(drop) }
    });
    user.env.push(("CASEMATE_PULL_TIMEOUT", "2".into()));
    pull_through(&user, &proxy, &registry);
    let requests = proxy.requests("/blobs/");
    assert!(requests.iter().filter(|request| request.header("range").is_some()).count() >= 6);
}

#[test]
fn a_registry_that_ignores_ranges_is_read_from_the_start() {
    let registry = Registry::new();
    let address = registry.address.clone();
    let proxy = Server::start(move |request, mut client| {
        let answer = request.without_header("range").forward(&address)?;
        let is_cut = is_layer(&answer) && request.earlier == 0;
        client.write_all(&answer[..if is_cut { 50_000 } else { answer.len() }])
    });
    let user = User::new();
    pull_through(&user, &proxy, &registry);
    assert_eq!(proxy.requests("/blobs/").len(), 7);
}

#[test]
fn a_layer_that_is_always_damaged_is_given_up() {
    let registry = Registry::new();
    let proxy = Server::proxy(&registry, |_, mut answer, mut client| {
        // This is gzip's time stamp, so only the digest of the packed bytes can tell.
        let at = answer.len() - body(&answer).len() + 5;
        if is_layer(&answer) {
            answer[at] ^= 1;
        }
        client.write_all(&answer)
    });
    User::new().cannot_pull(&proxy.name("agent"), "gave up after 5 tries: it is damaged");
}

/// A proxy that changes the manifest, and gives no digest for it.
fn with_manifest(registry: &Registry, change: fn(&mut Value)) -> Server {
    Server::proxy(registry, move |request, answer, mut client| {
        if !request.target.contains("/manifests/") {
            return client.write_all(&answer);
        }
        let mut manifest = serde_json::from_slice(body(&answer))?;
        change(&mut manifest);
        respond(client, "200 OK", &manifest.to_string())
    })
}

#[test]
fn a_name_with_a_digest_takes_no_other_manifest() {
    let registry = Registry::new();
    let user = User::new();
    let pinned =
        format!("agent@{}", user.pull(&registry.name("agent"))["digest"].as_str().unwrap());
    let proxy = with_manifest(&registry, |manifest| manifest["changed"] = true.into());
    user.cannot_pull(&proxy.name(&pinned), "it is damaged");
}

#[test]
fn a_manifest_must_tell_the_truth_and_keep_to_the_limits() {
    let registry = Registry::new();
    let user = User::new();
    let refused =
        |change, text| user.cannot_pull(&with_manifest(&registry, change).name("agent"), text);
    refused(|manifest| manifest["layers"].as_array_mut().unwrap().swap(0, 1), "it is damaged");
    refused(|manifest| manifest["layers"][0]["size"] = 1000.into(), "should have 1000 bytes");
    refused(|manifest| manifest["layers"][0]["size"] = u64::MAX.into(), "limit of 128 GiB");
    refused(|manifest| manifest["config"]["size"] = (1 << 30).into(), "limit of 4 MiB");
    refused(|manifest| manifest["config"]["digest"] = digest(b"").into(), "does not have it");
    refused(|manifest| manifest["schemaVersion"] = 1.into(), "only 2 is supported");
    let said =
        refused(|manifest| manifest["config"]["mediaType"] = "\x1b[2J".into(), "not a container");
    assert!(!said.contains('\x1b'));
}

/// Up to 1 GiB, so that a client with no limit does not take the machine down.
fn flood(mut client: &TcpStream, status: &str) -> io::Result<()> {
    write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n")?;
    (0..1024).try_for_each(|_| client.write_all(&vec![b' '; 1 << 20]))
}

#[test]
fn an_answer_without_end_is_cut_off() {
    let registry = Registry::new();
    for (target, status, text) in [
        ("/manifests/", "200 OK", "answer is too long"),
        ("/blobs/", "400 Bad Request", "the registry answered 400"),
        ("/blobs/", "200 OK", "it should have"),
    ] {
        let proxy = Server::proxy(&registry, move |request, answer, mut client| {
            if request.target.contains(target) {
                flood(client, status)
            } else {
                client.write_all(&answer)
            }
        });
        User::new().cannot_pull(&proxy.name("agent"), text);
    }
}
