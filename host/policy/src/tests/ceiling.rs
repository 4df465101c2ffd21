//! Ceilings, and updates within them.

use casemate_policy::share::Share;

use super::{locate, parse};
use crate::{bound_by, check_allowance, update};

const CEILING: &str = r#"
    credentials.key = { from = { env = "KEY" }, guest_env = "KEY" }
    egress = [
        { host = "**.a.test", addresses = ["10.0.0.0/16"] },
        { host = "pay.a.test", allow = [], deny = ["* /wages/**"] },
        { host = "b.test", allow = ["GET /repos/**"], credential = "key" },
        { host = "b.test", allow = ["POST /repos/**"] },
    ]
    shares = [{ host = "/data", guest = "/data" }]"#;

fn passes(ceiling: &str, text: &str) -> bool {
    let Err(why) = bound_by(&mut parse(text), parse(ceiling), &locate) else { return true };
    assert!(why.to_string().contains("goes past the ceiling"), "{why}");
    false
}

#[track_caller]
fn assert_fixed(before: &str, after: &str) {
    let error = update(&parse(before), parse(after), &locate).unwrap_err().to_string();
    assert!(error.contains("in a live sandbox"), "{error}");
}

#[test]
fn a_rule_passes_only_within_the_ceilings() {
    let with = |source: &str, rule: &str| {
        let key = format!("credentials.k = {{ from = {{ env = '{source}' }}, guest_env = 'K' }}");
        passes(CEILING, &format!("{key}\negress = [{{ {rule} }}]"))
    };
    for rule in [
        "host = 'x.a.test', addresses = ['10.0.1.0/24']",
        "host = '*.x.a.test'",
        "host = '*.a.test', deny = ['* /wages/**']",
        "host = 'b.test', allow = ['GET /repos/x/*'], credential = 'k'",
        "host = 'b.test', allow = ['GET /repos/x', 'POST /repos/y']",
    ] {
        assert!(with("KEY", rule), "{rule}");
    }
    assert!(!with("OTHER", "host = 'b.test', allow = ['GET /repos/x'], credential = 'k'"));
    for rule in [
        "host = 'a.test'",
        "host = '**.xa.test'",
        "host = '*.a.test'",
        "host = 'pay.a.test', deny = ['GET /wages/**']",
        "host = 'x.a.test', ports = [443, 80]",
        "host = 'x.a.test', protocol = 'tcp'",
        "host = 'x.a.test', addresses = ['10.0.0.0/8']",
        "host = 'x.a.test', connect_to = '127.0.0.1:1'",
        "host = 'x.a.test', ca = 'ca.pem'",
        "host = 'x.a.test', credential = 'k'",
        "host = 'b.test'",
        "host = 'b.test', allow = ['* /repos/x']",
        "host = 'b.test', allow = ['GET /repos2/x']",
        "host = 'b.test', allow = ['POST /repos/x'], credential = 'k'",
    ] {
        assert!(!with("KEY", rule), "{rule}");
    }
    let unbound = "credentials.k = {}\negress = [{ host = 'x.a.test', credential = 'k' }]";
    assert!(passes(CEILING, unbound));
}

#[test]
fn a_policy_keeps_back_what_the_ceilings_inner_shares_do() {
    let [all, models, app] = [
        "{ host = 'd', guest = '/d', access = 'read-write' }",
        "{ host = 'd/models', guest = '/m' }",
        "{ host = 'd/app', guest = '/a', hide = ['.env'] }",
    ];
    let list = |shares: &[&str]| format!("shares = [{}]", shares.join(","));
    let with = |shares: &[&str]| passes(&list(&[all, models, app]), &list(shares));
    assert!(with(&[all, models, app]) && with(&[models]) && with(&[app]));
    assert!(!with(&[all, models]) && !with(&[all, app]));
    assert!(!with(&["{ host = 'd/app/x', guest = '/x' }"]));
    assert!(!with(&["{ host = 'd/models', guest = '/m', access = 'read-write' }"]));
}

#[test]
fn a_share_and_a_limit_pass_only_within_the_ceilings() {
    let share = |rest| passes(CEILING, &format!("shares = [{{ guest = '/w', {rest} }}]"));
    assert!(share("host = '/data/x'"));
    assert!(!share("host = '/data2'") && !share("host = '/data', access = 'read-write'"));
    let limit = |text| passes("limits.connections = 9", text);
    assert!(limit("limits.connections = 9") && !limit("limits.connections = 10") && !limit(""));
}

#[test]
fn a_credential_goes_in_no_header_that_it_does_not_in_the_ceiling() {
    let with = |more: &str| {
        let rule = "{ host = 'b.test', allow = ['GET /repos/x'], credential = 'k' }";
        format!("egress = [{rule}]\n[credentials.k]\nfrom.env = 'KEY'\n{more}")
    };
    let within = |more| passes(CEILING, &with(more));
    let all = ["headers = 'Authorization'", "headers = ['X-Title']", "basic_user = true"];
    assert_eq!(all.map(within), [true, false, false]);
    assert_fixed(&with(""), &with(all[0]));
}

#[test]
fn a_ceiling_bounds_published_ports_and_devices() {
    let table = "ceiling = { publish = [80, '81-90', '[::]:*'], gpus = 2, devices = ['1A:00.0'] }";
    let fits = |ceiling, address: &str, gpus, device: &str| {
        let mut policy = parse("");
        bound_by(&mut policy, parse(ceiling), &locate).unwrap();
        let devices = device.split_terminator(' ').map(String::from).collect();
        check_allowance(&policy, &Vec::from_iter(address.parse()), gpus, devices).is_ok()
    };
    assert!(fits(table, "127.0.0.1:90", 2, "0000:1a:00.0") && fits(table, "[::]:0", 0, ""));
    for address in ["127.0.0.1:91", "127.0.0.1:0", "0.0.0.0:80"] {
        assert!(!fits(table, address, 0, ""), "{address}");
    }
    assert!(!fits(table, "", 3, "") && !fits(table, "", 0, "0000:1b:00.0"));
    assert!(!fits("", "127.0.0.1:80", 0, "") && !fits("", "", 1, "") && fits("", "", 0, ""));
    let within = |ports| passes(table, &format!("ceiling.publish = ['{ports}']"));
    assert_eq!(["80-90", "80-91"].map(within), [true, false]);
}

#[test]
fn a_successor_has_new_rules_and_all_that_was_fixed() {
    let rule = |allow| {
        let rule = format!("{{ host = 'b.test', allow = ['{allow}'], credential = 'k' }}");
        parse(&format!("credentials.k.guest_env = 'K'\negress = [{rule}]"))
    };
    let mut first = rule("GET /repos/a");
    first.bind("k=KEY").unwrap();
    first.share(Share::from_flag("/data:/d:ro", "--share".into()).unwrap()).unwrap();
    bound_by(&mut first, parse(CEILING), &locate).unwrap();
    let (bare, change) = update(&first, parse(""), &locate).unwrap();
    assert!(change.is_no_wider() && !bare.uses("k") && bare.shares.len() == 1);
    assert!(bare.has_credential(&"b.test".parse().unwrap(), 443));

    let (_, change) = update(&bare, rule("GET /repos/b"), &locate).unwrap();
    assert!(change.widenings.iter().any(|own| own.credentials == ["k"]), "{change:?}");
    let error = update(&bare, rule("GET /b"), &locate).unwrap_err().to_string();
    assert!(error.contains("past the ceiling"), "{error}");
}

#[test]
fn what_was_fixed_at_the_start_cannot_change() {
    let shares = "shares = [{ host = 'a', guest = '/a' }]";
    for (text, from, to) in [
        (shares, "'a'", "'b'"),
        ("canaries = [{ env = 'A' }]", "'A'", "'B'"),
        ("monitor.heartbeat = '1s'", "1s", "2s"),
        ("credentials.k.from.env = 'A'", "'A'", "'B'"),
        ("evidence.capture = 'bodies'", "bodies", "off"),
    ] {
        assert!(update(&parse(text), parse(&format!("\n{text}")), &locate).is_ok(), "{text}");
        assert_fixed(text, &text.replace(from, to));
        assert_fixed("", text);
    }
    assert_fixed(shares, "");
}
