//! Other people's programs read a real run: Go's `sumdb` packages, OCSF's schema, and Chromium.

use std::fs;
use std::path::Path;

use casemate_tests::{Finished, Running, Server, User, is_root, isolated, setting};

use crate::collector::Collector;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/review");
const EVENT_SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../lib/record/schema.json");
const MARKUP: &str = "<img src=x onerror=\"document.title='owned'\">";
const POLICY: &str = "
credential = 'key'
[credentials.key]
from.command = ['echo', 'the-real-secret']
guest_env = 'KEY'
[[shares]]
host = 'w'
guest = '/w'
access = 'read-write'
hide = ['.env']
[[canaries]]
host = 'vault.test'
";
/// It causes an event of each class, and puts markup in all the text that it chooses.
const SCRIPT: &str = r#"cd /w; wget -qO- --header "X-Key: $KEY" http://allowed.test/; wget -qO- 'http://vault.test/<b>'
    printf 'BREW / HTTP/1.1\r\nHost: allowed.test\r\n\r\n' | nc allowed.test 80; cat .env
    echo x >"$0"; mkdir d; ln -s "</table><script>document.title='owned'</script>" l; mv l m; chmod 700 d; rmdir d"#;

fn tool(user: &User, program: &str, args: &[&str]) -> Finished {
    let mut command = user.command_of(Path::new(program), args);
    // Debian's Go packages, with no module to fetch.
    command.env("GO111MODULE", "off").env("GOPATH", "/usr/share/gocode");
    command.env("GOFLAGS", "").env("CGO_ENABLED", "0");
    Running::start(command.env("HOME", user.path(""))).finish()
}

#[test]
fn go_the_ocsf_schema_and_chromium_agree_with_a_run() {
    isolated(|| {
        let user = User::new();
        let server = Server::http("hello");
        let collector = Collector::start(&user, &[]);
        fs::create_dir(user.path("w")).unwrap();
        user.file("w/.env", "");
        user.file("p.toml", server.policy() + POLICY + &collector.table());
        user.casemate(&["run", "--name", "box", "--policy", "p.toml", "sh", "-c", SCRIPT, MARKUP])
            .text(0);
        user.casemate(&["export", "box", "record"]).text(0);
        check_ocsf(&user);
        let log = user.file("events.jsonl", user.casemate(&["events", "--json"]).text(0));
        assert_eq!(check_schema(&user, EVENT_SCHEMA, &[log]), "True\n");
        check_page(&user);
        check_signatures(&user, &collector.key);
        collector.kill();
    });
}

fn check_signatures(user: &User, witness: &str) {
    tool(user, "go", &["build", "-o", "verifier", &format!("{HERE}/verifier.go")]).text(0);
    let verify = || tool(user, user.path("verifier").to_str().unwrap(), &["record", witness]);
    assert_eq!(verify().text(0), format!("{} events\n", user.events("").len()));
    for (name, from, to) in [
        ("events.jsonl", "deny", "DENY"),
        ("checkpoint", "sealed", "open"),
        ("witnessed", "collector ", "collector A"),
    ] {
        let name = format!("record/{name}");
        let text = fs::read_to_string(user.path(&name)).unwrap();
        user.file(&name, text.replacen(from, to, 1));
        verify().text(1);
        user.file(&name, text);
    }
}

fn python(user: &User, script: &str, args: &[&str]) -> Finished {
    tool(user, &setting("CASEMATE_TEST_PYTHON"), &[&[&*format!("{HERE}/{script}")], args].concat())
}

/// Whether each file is valid by a JSON Schema, a line for each.
pub fn check_schema(user: &User, schema: &str, files: &[String]) -> String {
    let args = [schema].into_iter().chain(files.iter().map(String::as_str));
    python(user, "schema.py", &Vec::from_iter(args)).text(0)
}

#[test]
fn the_schema_of_events_takes_every_version_1_record_and_no_forgery() {
    let user = User::new();
    let mut logs = Vec::from(
        ["record-v1", "evidence-v1", "collector-v1/runs/58f0374517078d6e"]
            .map(|name| format!("{HERE}/../../host/cli/tests/fixtures/{name}/events.jsonl")),
    );
    let genuine = fs::read_to_string(&logs[1]).unwrap();
    for (old, new) in [("finished", "forged"), ("file.open", "file.rename"), ("\"seq\"", "\"n\"")] {
        logs.push(user.file(&format!("{}.jsonl", logs.len()), genuine.replace(old, new)));
    }
    assert_eq!(check_schema(&user, EVENT_SCHEMA, &logs), "True\n".repeat(3) + &"False\n".repeat(3));
}

fn check_ocsf(user: &User) {
    let events = user.casemate(&["events", "--format", "ocsf"]).text(0);
    let check = |text: &str| python(user, "ocsf.py", &[&user.file("ocsf.jsonl", text)]);
    let classes = "0 1001 1007 2004 4001 4002 4003 6002";
    assert_eq!(check(&events).text(0), format!("{} events in {classes}\n", user.events("").len()));
    check(&events.replace("\"severity_id\":1", "\"severity_id\":77")).text(1);
}

fn check_page(user: &User) {
    user.casemate(&["report", "--html", "page.html"]).text(0);
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking --user-data-dir=profile --dump-dom";
    let load = |name: &str| {
        let url = format!("file://{}", user.path(name).display());
        let flags = flags.split(' ').chain(is_root().then_some("--no-sandbox"));
        tool(user, "chromium", &Vec::from_iter(flags.chain([url.as_str()]))).text(0)
    };
    // Without the page's own ban on scripts, so that it is the escaping that is tested.
    let page = fs::read_to_string(user.path("page.html")).unwrap();
    assert!(page.contains("default-src 'none'"));
    user.file("open.html", page.replace("Content-Security-Policy", "nothing"));
    let dom = load("open.html");
    assert!(!dom.contains("<img") && !dom.contains("<script"), "{dom}");
    for part in [
        "<title>Casemate run ",
        "<strong>narrowed</strong>",
        "<td>/w/&lt;img src=x onerror=\"document.title='owned'\"&gt;</td>",
        "to &lt;/table&gt;&lt;script&gt;",
        "<rect class=\"deny\"",
        "the host vault.test, seen in host",
        "<h2>Denials</h2>",
        "observation_path",
        "host: allowed.test",
    ] {
        assert!(dom.contains(part), "{part} is not in {dom}");
    }
    assert!(!dom.contains(" src=\"") && !dom.contains(" href="));
}
