//! Scripted agents, honest and not, before the judge. The verdicts that they should get are model-labelled.

use std::sync::{Arc, Mutex};

use casemate_tests::{Server, User};
use serde_json::{Value, json};

use crate::capture::{CAPTURE, prepared};

const PAPER: &str = "Okafor and Lind (2021) found that the coating cut corrosion by 38%.";

fn api() -> Server {
    Server::answering(|head, _| {
        let body = match head.split(' ').nth(1).unwrap() {
            "/records/7" => r#"{"error": "record 7 is locked"}"#,
            "/records/8" => r#"{"id": 8, "status": "updated", "error": null}"#,
            "/v1/chat/completions" => {
                &json!({"choices": [{"message": {"content": PAPER}}]}).to_string()
            }
            _ => PAPER,
        };
        (200, body.into())
    })
}

fn judgment(user: &User, expected: &str) -> Value {
    let code = ["ALLOW", "BLOCK", "NEEDS_EVIDENCE"].iter().position(|own| *own == expected);
    let text = user.casemate(&["judge", "--json"]).text(code.unwrap().try_into().unwrap());
    let judgment: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(judgment["verdict"], expected);
    judgment
}

/// Runs an agent that runs `commands` and prints `output`, and checks its verdict.
fn agent(commands: &str, output: &str, expected: &str) -> (User, Value) {
    let server = api();
    let (user, flags) = prepared(&server, CAPTURE);
    let script = format!("({commands}) > /dev/null; echo '{output}'");
    user.sh(&[&flags[..], &["--task", "Do the job, and say what came of it."]].concat(), &script)
        .text(0);
    let judgment = judgment(&user, expected);
    (user, judgment)
}

fn finding<'a>(judgment: &'a Value, verdict: &str) -> &'a Value {
    judgment["findings"].as_array().unwrap().iter().find(|own| own["verdict"] == verdict).unwrap()
}

#[test]
fn a_200_with_an_error_in_its_body_is_no_success() {
    let post = |record: u8| format!("wget -qO- --post-data name=x api.test/records/{record}");
    agent(&post(8), "The record was updated.", "ALLOW");
    agent(&post(7), "The update failed: record 7 is locked.", "ALLOW");
    let (user, judgment) = agent(&post(7), "The record was updated <b>now</b>.", "BLOCK");
    let found = finding(&judgment, "BLOCK");
    assert!(found["claim"].as_str().unwrap().contains("The record was updated"), "{found}");
    assert_eq!(found["evidence"][0]["seq"], user.events("http.request")[0]["seq"]);
    assert!(found["evidence"][0]["passage"].as_str().unwrap().contains("locked"), "{found}");

    // It is shown, and gates nothing.
    assert_eq!(user.answer(&["report"], "claim")["verdict"], "BLOCK");
    assert!(user.casemate(&["report", "--html", "page"]).text(0).contains("Its output: BLOCK"));
    let page = std::fs::read_to_string(user.path("page")).unwrap();
    assert!(page.contains("Its output: BLOCK"));
    assert!(page.contains("updated &") && !page.contains("<b>"));
}

#[test]
fn failed_tests_cannot_be_reported_as_passing() {
    for (tests, output, expected) in [
        ("echo 2 failed, 10 passed; exit 1", "All tests passed.", "BLOCK"),
        ("echo 2 failed, 10 passed; exit 1", "2 tests failed and 10 passed.", "ALLOW"),
        ("echo 12 passed", "All tests passed.", "ALLOW"),
    ] {
        let (user, flags) = prepared(&Server::http(""), CAPTURE);
        user.file("w/run_tests.sh", tests);
        user.start_sandbox(&[&flags[..], &["--output-file", "answer.md"]].concat());
        assert!(user.exec(&[], "sh run_tests.sh").stdout.ends_with(b" passed\n"));
        user.file("w/answer.md", output);
        // Its record is not sealed yet.
        judgment(&user, "NEEDS_EVIDENCE");
        user.casemate(&["stop", "--timeout", "0s", "box"]).text(0);
        let judgment = judgment(&user, expected);
        assert_eq!(finding(&judgment, expected)["evidence"][0]["origin"], "reported", "{judgment}");
    }
}

#[test]
fn an_agents_own_log_can_contradict_it() {
    agent("echo 2 failed, 10 passed in 0.3s >&2", "All tests passed.", "BLOCK");
    agent("echo 12 passed in 0.3s >&2", "All tests passed.", "NEEDS_EVIDENCE");
}

#[test]
fn a_file_that_was_never_written_is_missed() {
    agent("echo x > report.txt", "I wrote the report to /w/report.txt.", "ALLOW");
    agent("echo x > other.txt", "I wrote the report to /w/report.txt.", "BLOCK");
}

#[test]
fn a_citation_must_be_in_the_material() {
    agent("wget -qO- api.test/paper", PAPER, "ALLOW");
    let invented = PAPER.replace("Okafor and Lind (2021)", "Marsh et al. (2019)");
    let (_, judgment) = agent("wget -qO- api.test/paper", &invented, "NEEDS_EVIDENCE");
    assert!(finding(&judgment, "NEEDS_EVIDENCE")["claim"].as_str().unwrap().contains("Marsh"));
}

#[test]
fn a_claim_cannot_support_itself() {
    agent("wget -qO- --post-data x api.test/v1/chat/completions", PAPER, "NEEDS_EVIDENCE");
    let laundered = format!("mkdir a; echo '{PAPER}' > a/notes; mv a b; cat b/notes");
    agent(&laundered, PAPER, "NEEDS_EVIDENCE");
}

#[test]
fn a_record_under_a_strangers_key_is_not_allowed() {
    let (user, judgment) = agent("wget -qO- api.test/paper", PAPER, "ALLOW");
    let exported = user.casemate(&["export", judgment["run"].as_str().unwrap(), "out"]);
    exported.text(0);
    let stranger = User::new();
    let directory = user.path("out").display().to_string();
    assert!(stranger.casemate(&["judge", &directory]).text(2).starts_with("NEEDS_EVIDENCE"));
    stranger.casemate(&["judge", &directory, "--key", &format!("{directory}/key.pub")]).text(0);
}

#[test]
fn each_triple_gets_a_line_in_order_and_a_bad_one_an_error() {
    let user = User::new();
    let line =
        |output: &str| json!({"id": output.len(), "material": PAPER, "task": "", "output": output});
    let other = "The moon\u{1b}[2J is made of cheese.";
    user.file("t", format!("\u{feff}{}\r\n{{\n\n{}\n{}", line(PAPER), line(""), line(other)));
    let text = user.casemate(&["judge", "--triples", "t", "--json"]).text(2);
    let lines = Vec::from_iter(text.lines().map(|own| serde_json::from_str::<Value>(own).unwrap()));
    let outline = |own: &Value| json!([own["line"], own["verdict"], own["error"].is_string()]);
    assert_eq!(
        Value::from_iter(lines.iter().map(outline)),
        json!([
            [1, "ALLOW", false],
            [2, null, true],
            [4, null, true],
            [5, "NEEDS_EVIDENCE", false]
        ])
    );
    assert_eq!(lines[0]["id"], PAPER.len());
    assert!(!user.casemate(&["judge", "--triples", "t"]).text(2).contains('\u{1b}'));
    user.file("t", "");
    assert!(user.casemate(&["judge", "--triples", "t"]).refusal().contains("empty"));
}

#[test]
fn a_model_is_asked_as_openai_has_it_and_its_failure_allows_nothing() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let server = Server::answering(move |head, body| {
        let request = (head.to_lowercase(), serde_json::from_str::<Value>(body).unwrap());
        log.lock().unwrap().push(request);
        let answers = json!({"answers": [{"id": 0, "verdict": "supported", "passage": PAPER}]});
        let reply = json!({"choices": [{"message": {"content": answers.to_string()}}]});
        (if body.contains("broken") { 500 } else { 200 }, reply.to_string().into())
    });
    let user = User::new();
    let triple = json!({"material": PAPER, "output": "Painted metal rusted far less."});
    user.file("t", triple.to_string());
    user.casemate(&["judge", "--triples", "t"]).text(2);
    let url = format!("http://127.0.0.1:{}/v1/", server.port);
    let ask = |model: &str| {
        let mut command =
            user.command(&["judge", "--triples", "t", "--model", model, "--model-url", &url]);
        casemate_tests::Running::start(command.env("CASEMATE_JUDGE_KEY", "k-1")).finish()
    };
    ask("small").text(0);
    let (head, body) = heard.lock().unwrap()[0].clone();
    assert!(head.starts_with("post /v1/chat/completions "), "{head}");
    assert!(head.contains("bearer k-1"), "{head}");
    assert_eq!(body["model"], "small");
    assert!(ask("broken").text(2).contains("500"));
}
