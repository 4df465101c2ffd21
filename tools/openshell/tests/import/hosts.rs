//! Hosts, ports and addresses.

use crate::Case;

#[test]
fn a_wildcard_covers_the_same_labels() {
    Case::endpoints(&["host: '*.a.test', port: 443", "host: '**.b.test', port: 443"]).decides(
        &["x.a.test GET /", "x.y.b.test GET /"],
        &["a.test GET /", "x.y.a.test GET /", "b.test GET /", "x.a.test:80 GET /"],
    );
}

#[test]
fn a_host_that_no_rule_can_have_is_left_out() {
    for host in
        ["'*.test'", "'**.test'", "'x*.a.test'", "'x.*.test'", "'**'", "https://a.test", "~"]
    {
        Case::endpoints(&[&format!("host: {host}, port: 443")])
            .decides(&[], &["GET /", "x.a.test GET /"])
            .says("p.yaml:6: the endpoint is left out");
    }
}

#[test]
fn the_addresses_that_openshell_refuses_stay_refused() {
    for ip in [
        "127.0.0.1",
        "0.0.0.0",
        "169.254.1.1",
        "::1",
        "fe80::1",
        "::ffff:127.0.0.1",
        "64:ff9b::7f00:1",
    ] {
        let case = Case::endpoints(&[
            &format!("host: '{ip}', port: 80"),
            &format!("host: a.test, port: 80, allowed_ips: ['{ip}']"),
        ]);
        assert_eq!(case.reaches(ip, 80, ip).or(case.reaches("a.test", 80, ip)), None, "{ip}");
    }
    assert!(Case::endpoints(&["host: 10.0.0.1, port: 80"]).reaches("10.0.0.1", 80, "").is_some());
}

#[test]
fn allowed_ips_never_let_a_name_reach_another_address() {
    let case = Case::endpoints(&[
        "host: a.test, port: 80, allowed_ips: [10.0.0.1/8]",
        "host: b.test, ports: [80, 81], allowed_ips: [10.0.0.5/32]",
        "host: '*.c.test', port: 80, allowed_ips: [10.0.0.5]",
        "host: 10.1.0.1, port: 80, allowed_ips: [10.2.0.0/16]",
        "host: 10.2.0.1, port: 80, allowed_ips: [10.2.0.0/16]",
        "port: 80, allowed_ips: [10.3.0.0/16]",
    ]);
    let reach = |host, port| case.reaches(host, port, "11.0.0.1");
    assert_eq!(reach("a.test", 80).or(reach("x.c.test", 80)).or(reach("10.1.0.1", 80)), None);
    assert_eq!(reach("b.test", 81).unwrap(), "10.0.0.5:81");
    assert_eq!(reach("10.2.0.1", 80).unwrap(), "10.2.0.1:80");
    case.says("p.yaml:6: the rule is written as a comment");
    assert!(case.imported.policy.contains("# addresses = [\"10.0.0.0/8\"]"));
}

#[test]
fn ports_win_over_port_and_blocked_ones_stay_blocked() {
    Case::endpoints(&[
        "host: x.a.test, port: 80, ports: [443, 6443]",
        "host: '*.a.test', port: 6443",
        "host: b.test, port: 0443",
        "host: c.test, port: 2379",
    ])
    .decides(
        &["x.a.test GET /", "y.a.test:6443 GET /"],
        &["x.a.test:80 GET /", "x.a.test:6443 GET /", "b.test GET /", "c.test:2379 GET /"],
    )
    .says("port 6443 is left out");
}

#[test]
fn bytes_pass_unread_only_where_the_original_says_so() {
    let case = Case::endpoints(&[
        "host: a.test, port: 1, protocol: tcp",
        "host: a.test, port: 2, tls: skip",
        "host: a.test, port: 3",
        "host: a.test, port: 4, protocol: rest, tls: skip, access: read-only",
        "host: a.test, port: 5, access: read-only",
    ]);
    Case::endpoints(&["host: 10.0.0.1, port: 1, protocol: tcp"])
        .decides(&[], &["10.0.0.1:1 GET /"]);
    let is_opaque = |port| case.policy.is_opaque(&"a.test".parse().unwrap(), port);
    assert_eq!([1, 2, 3, 4, 5].map(is_opaque), [true, true, false, false, false]);
    case.decides(&["a.test:3 PUT /", "a.test:5 GET /"], &["a.test:4 PUT /", "a.test:5 PUT /"]);
}
