//! TLS, private CAs and proxies.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::proxy::{Server, body, is_layer, respond};
use crate::registry::Registry;
use crate::user::User;

/// Linux delivers 0.0.0.0 to loopback, but to Casemate it is an address like any other.
pub fn as_remote(address: &str) -> String {
    address.replace("127.0.0.1", "0.0.0.0")
}

/// A registry, and its CA's certificate.
fn with_tls() -> (Registry, Vec<u8>) {
    let mut registry = Registry::new();
    registry.make_certificates();
    let tls =
        json!({ "certificate": registry.path("server.crt"), "key": registry.path("server.key") });
    registry.restart(|config| config["http"]["tls"] = tls);
    let authority = fs::read(registry.path("ca.crt")).unwrap();
    (registry, authority)
}

/// Tunnels every CONNECT to the registry.
fn forward_proxy(registry: &Registry) -> Server {
    let address = registry.address.clone();
    Server::start(move |_, mut client| {
        let server = TcpStream::connect(&address)?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let relay = |mut from: &TcpStream, mut to: &TcpStream| {
            io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
        };
        thread::scope(|scope| {
            scope.spawn(|| relay(client, &server));
            relay(&server, client)
        })
    })
}

#[test]
fn a_private_ca_is_trusted_only_where_the_user_put_it() {
    let (registry, authority) = with_tls();
    let name = registry.name("agent");
    let host = &registry.address;
    for directory in [".docker", ".config/docker", ".config/containers"] {
        let user = User::new();
        user.file(&format!("{directory}/certs.d/other.test/ca.crt"), &authority);
        user.cannot_pull(&name, "cannot trust 127.0.0.1");
        user.file(&format!("{directory}/certs.d/{host}/ca.crt"), "not a certificate");
        user.cannot_pull(&name, "ca.crt as a CA");
        user.file(&format!("{directory}/certs.d/{host}/ca.crt"), &authority);
        user.pull(&name);
    }
    let mut user = User::new();
    user.env.push(("SSL_CERT_FILE", user.file("bundle.pem", "")));
    user.cannot_pull(&name, "install the package ca-certificates");
    user.file("bundle.pem", &authority);
    user.pull(&name);
}

#[test]
fn a_registry_that_is_not_on_loopback_needs_tls() {
    let registry = Registry::new();
    User::new().cannot_pull(&as_remote(&registry.name("agent")), "plain HTTP is only for loopback");
}

#[test]
fn a_proxy_is_used_except_for_loopback_and_for_no_proxy() {
    let (registry, authority) = with_tls();
    let mut user = User::new();
    let proxy = forward_proxy(&registry);
    let name = registry.name("agent");
    user.env.push(("SSL_CERT_FILE", user.file("ca.crt", authority)));
    user.env.push(("https_proxy", format!("http://ada:hunter2@{}", proxy.address)));
    user.pull(&name);
    user.env.push(("NO_PROXY", "other.test, 0.0.0.0".into()));
    user.pull(&as_remote(&name));
    assert_eq!(proxy.requests("").len(), 0);

    user.env.pop();
    user.pull(&as_remote(&name));
    let tunnels = proxy.requests(&as_remote(&registry.address));
    let authorization = tunnels.last().unwrap().header("proxy-authorization");
    assert_eq!(authorization, Some("Basic YWRhOmh1bnRlcjI="));

    user.env.push(("HTTPS_PROXY", "http://ada:hunter2@[".into()));
    assert!(!user.cannot_pull(&name, "must be URLs").contains("hunter2"));
}

#[test]
fn a_layers_foreign_urls_are_never_asked() {
    let registry = Registry::new();
    let foreign = Server::start(|_, client| respond(client, "200 OK", ""));
    let url = format!("http://{}/layer", foreign.address);
    let proxy = Server::proxy(&registry, move |request, answer, mut client| {
        if request.target.contains("/manifests/") {
            let mut manifest: Value = serde_json::from_slice(body(&answer))?;
            manifest["layers"][0]["urls"] = json!([url]);
            respond(client, "200 OK", &manifest.to_string())
        } else if is_layer(&answer) {
            respond(client, "404 Not Found", "")
        } else {
            client.write_all(&answer)
        }
    });
    User::new().cannot_pull(&proxy.name("agent"), "layer 1 of 3: the registry does not have it");
    assert_eq!(foreign.requests("").len(), 0);
}
