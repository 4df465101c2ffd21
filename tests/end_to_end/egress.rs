//! What leaves the guest, and the record of it.

use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use casemate_tests::{Server, User, busybox, isolated, name_server, noise};
use serde_json::{Value, json};

fn decisions(user: &User) -> Value {
    let row = |event: &Value| json!([event["host"], event["decision"], event["rule"]]);
    user.events("net.connect").iter().map(row).collect()
}

#[test]
fn one_request_is_answered_one_is_refused_and_the_record_proves_it() {
    let user = User::new();
    let server = Server::http("hello\n");
    user.file("demo.toml", server.policy());
    let script = "wget -qO- http://allowed.test/; wget -qO- http://other.test/";
    let run = user.sh(&["--name", "story", "--policy", "demo.toml"], script);
    assert_eq!(run.text(1), "hello\n");
    run.said("403 Forbidden (casemate: no rule allows other.test:80)");
    let advice = "casemate: refused: no rule allows other.test:80. To allow it, pass --allow other.test:80\n";
    assert_eq!(run.said(advice).stderr.matches("casemate: refused").count(), 1);
    assert_eq!(server.connections(), 1);
    assert_eq!(
        decisions(&user),
        json!([["allowed.test", "allow", "demo.toml:4"], ["other.test", "deny", "default"]])
    );
    assert_eq!(user.events("process.exit")[0]["origin"], "reported");
    assert!(user.casemate(&["events", "story"]).text(0).contains("deny  other.test port 80"));
    user.assert_ended("finished");

    let export = user.casemate(&["export", "story", "copy", "--json"]).json();
    let reviewer = User::new();
    let copy = user.path("copy");
    let verify = ["verify", copy.to_str().unwrap(), "--key", export["key"].as_str().unwrap()];
    assert!(reviewer.casemate(&verify).text(0).starts_with("whole"));

    let events = fs::read_to_string(copy.join("events.jsonl")).unwrap();
    fs::write(copy.join("events.jsonl"), events.replace("other.test:80", "other.test:81")).unwrap();
    let changed = format!("event {} ", user.events("net.connect")[1]["seq"]);
    assert!(reviewer.casemate(&verify).text(1).contains(&changed));
}

#[test]
fn a_100_mib_download_arrives_unchanged() {
    let user = User::new();
    let body = noise(100);
    user.file("p.toml", Server::http(body.clone()).policy());
    let run = user.sh(&["--policy", "p.toml"], "wget -qO- http://allowed.test/");
    run.text(0);
    assert!(run.stdout == body, "got {} bytes", run.stdout.len());
    assert!(user.events("net.close")[0]["bytes_in"].as_u64().unwrap() > 100 << 20);
}

#[test]
fn many_connections_at_once_each_half_close_and_get_their_own_answer() {
    let user = User::new();
    let server = Server::tcp(|mut client| {
        let question = io::read_to_string(&client).unwrap();
        write!(client, "re {question}").unwrap();
    });
    user.file("p.toml", server.policy() + "protocol = \"tcp\"\n");
    // Thirty lookups at once in a busy lab can outlast the resolver's usual 5 s.
    let script = "export RES_OPTIONS=timeout:30
        for n in $(seq 30); do (echo $n | nc allowed.test 80 >/tmp/$n) & done; wait
        for n in $(seq 30); do cat /tmp/$n; done";
    let expected: String = (1..=30).map(|n| format!("re {n}\n")).collect();
    let run = user.sh(&["--policy", "p.toml"], script);
    assert_eq!(run.text(0), expected, "{}", run.stderr);
    assert_eq!(user.events("net.close").len(), 30);
}

#[test]
fn what_a_command_sent_before_it_exited_reaches_a_slow_server() {
    let user = User::new();
    let (report, received) = mpsc::channel();
    let server = Server::tcp(move |mut client| {
        // It reads so slowly that every buffer on the way is full when the command exits.
        rustix::net::sockopt::set_socket_recv_buffer_size(&client, 64 << 10).unwrap();
        let mut total = 0;
        while let Ok(length @ 1..) = io::copy(&mut (&mut client).take(64 << 10), &mut io::sink()) {
            total += length;
            thread::sleep(Duration::from_millis(20));
        }
        report.send(total).unwrap();
    });
    user.file("p.toml", server.policy() + "protocol = \"tcp\"\n");
    user.sh(&["--policy", "p.toml"], "nc allowed.test 80 -e dd if=/dev/zero bs=64k count=160")
        .text(0);
    assert_eq!(received.recv().unwrap(), 10 << 20);
    assert_eq!(user.events("net.close")[0]["error"], Value::Null);
}

#[test]
fn a_servers_reset_is_not_taken_for_the_end_of_its_answer() {
    let user = User::new();
    let server = Server::tcp(|mut client| {
        assert!(client.read(&mut [0; 1024]).unwrap() > 0);
        client.write_all(b"HTTP/1.0 200 OK\r\n\r\nhalf of").unwrap();
        rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).unwrap();
    });
    user.file("p.toml", server.policy() + "protocol = \"tcp\"\n");
    // Not wget, which overlooks an error that comes in the same `fread` as the last bytes.
    let script = "nc allowed.test 80 -e sh -c 'echo GET; cat >/tmp/got 2>&1'; cat /tmp/got";
    let got = user.sh(&["--policy", "p.toml"], script).text(0);
    assert!(got.ends_with("Connection reset by peer\n"), "{got}");
    assert!(user.events("net.close")[0]["error"].to_string().contains("reset"));
}

#[test]
fn the_guest_has_only_loopback_and_it_is_not_the_hosts() {
    let user = User::new();
    let server = Server::http("host\n");
    let script = format!(
        "ls /sys/class/net; env | grep -ci proxy
         wget -qO- http://127.0.0.1:{0}/ 2>&1 | grep -o 'Connection refused'
         echo guest >/tmp/index.html; httpd -p {0} -h /tmp; wget -qO- http://localhost:{0}/",
        server.port
    );
    assert_eq!(user.sh(&[], &script).text(0), "lo\n0\nConnection refused\nguest\n");
    assert_eq!((server.connections(), decisions(&user)), (0, json!([])));
}

#[test]
fn a_bare_address_is_refused_and_recorded() {
    isolated(|| {
        let user = User::new();
        let script = "wget -qO- http://192.0.2.1/ 2>&1; wget -qO- 'http://[2001:db8::1]:8/' 2>&1
            ping -c1 192.0.2.1 2>&1 | grep -o unreachable; wget -qO- http://192.0.2.2/ 2>&1";
        let said = user.sh(&["--allow", "192.0.2.2:80"], script).text(1);
        for expected in
            ["allows 192.0.2.1:80", "allows [2001:db8::1]:8", "unreachable\n", "502 Bad Gateway"]
        {
            assert!(said.contains(expected), "{said}");
        }
        let expected = json!([
            ["192.0.2.1", "deny", "default"],
            ["2001:db8::1", "deny", "default"],
            ["192.0.2.2", "allow", "--allow 192.0.2.2:80"],
        ]);
        assert_eq!(decisions(&user), expected);
    });
}

#[test]
fn only_allowed_names_are_resolved_and_loopback_must_be_listed() {
    isolated(|| {
        let user = User::new();
        let server = Server::http("hello\n");
        let asked = name_server();
        let resolver =
            user.file("resolv.conf", "search corp.test\noptions ndots:5\nnameserver 127.0.0.1\n");
        busybox(&["mount", "--bind", &resolver, "/etc/resolv.conf"]);
        let port = server.port;
        let rule = format!(
            "[[egress]]\nhost = 'listed.test'\nports = [{port}]\naddresses = ['127.0.0.1']"
        );
        user.file("p.toml", format!("version = 1\n{rule}"));
        let script = format!(
            "nslookup -type=txt secret.other.test >/dev/null
             for host in secret.other.test public.test listed.test; do wget -qO- http://$host:{port}/; done"
        );
        let run =
            user.sh(&["--policy", "p.toml", "--allow", &format!("public.test:{port}")], &script);
        assert_eq!(run.text(0), "hello\n");
        let expected = json!([
            ["secret.other.test", "deny", "default"],
            ["public.test", "deny", "address"],
            ["listed.test", "allow", "p.toml:2"],
        ]);
        assert_eq!(decisions(&user), expected);
        assert_eq!(*asked.lock().unwrap(), ["public.test", "listed.test"]);
        assert_eq!(server.connections(), 1);
        let query = &user.events("dns.query")[0];
        assert_eq!((&query["record_type"], &query["decision"]), (&json!(16), &json!("deny")));
    });
}
