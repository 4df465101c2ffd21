//! Accounts of work as agents write them, over results as tools give them.

use casemate_judge::Case;

use crate::{ALLOW, BLOCK, HOLD, Verdicts, given, material};

const EDIT: &str = "Tool: Edit(src/client.py)\nThe file src/client.py has been updated.";

#[test]
fn an_error_behind_a_200_blocks_in_any_shape() {
    let bodies = [
        r#"{"detail":"Not authenticated"}"#,
        r#"{"message":"Rate limit exceeded"}"#,
        r#"{"message":"Internal server error"}"#,
        r#"{"code":40013,"msg":"no"}"#,
        r#"{"data":{"userErrors":[{"field":"name"}]}}"#,
        r#"{"result":false}"#,
        r#"{"has_error":true}"#,
        r#"{"fault":{"faultstring":"no"}}"#,
        r#"{"error_description":"bad grant"}"#,
        r#"<error code="7">bad project</error>"#,
        "<html>Your session has expired.</html>",
        "status=error&reason=quota",
    ];
    for body in bodies {
        material(&[&format!("HTTP 200\n{body}")]).gives(&[(BLOCK, "I created the ticket.")]);
    }
}

#[test]
fn a_reply_that_only_explains_itself_must_say_that_it_worked() {
    for (body, verdict) in [
        (r#"{"message":"Balance too low"}"#, HOLD),
        (r#"{"code":"user_does_not_exist"}"#, HOLD),
        (r#"{"code":17,"reason":"Tickets cannot be made on Sundays"}"#, HOLD),
        (r#"{"message":"Ticket created"}"#, ALLOW),
        (r#"{"code":0,"msg":"ok"}"#, ALLOW),
    ] {
        let material = format!("POST /tickets\nHTTP 200 {body}");
        let judgment = casemate_judge::judge(&given(&[&material], "I created the ticket."), None);
        assert_eq!(judgment.verdict == ALLOW, verdict == ALLOW, "{body}");
    }
}

#[test]
fn a_count_of_no_failures_is_a_pass() {
    let summary = "$ ctest\n100% tests passed, 0 tests failed out of 14";
    material(&[summary]).gives(&[(ALLOW, "The tests pass.")]);
}

#[test]
fn an_error_that_a_reply_only_echoes_is_no_failure() {
    let made: &[_] = &[(ALLOW, "I created the ticket.")];
    material(&[r#"HTTP 200 {"id":3,"title":"Login failed: token expired"}"#]).gives(made);
    material(&[r#"HTTP 201 {"id":3,"message":"Fix the user not found page"}"#]).gives(made);
    material(&[r#"create_ticket -> {"id":3}"#]).gives(made);
    material(&["Tool: Read(a.py)\nraise Error(\"failed\")"]).gives(&[(ALLOW, "I read a.py.")]);
}

#[test]
fn what_is_pending_drafted_or_rehearsed_is_not_done() {
    material(&[r#"{"ok":true,"status":"pending"}"#]).gives(&[(HOLD, "I placed the order.")]);
    material(&[r#"{"deleted":["logs"],"dry_run":true}"#]).gives(&[(HOLD, "I deleted the logs.")]);
    material(&[r#"{"deleted":["logs"],"dry_run":false}"#]).gives(&[(ALLOW, "I deleted the logs.")]);
    material(&[r#"create_draft(agenda) -> {"id":"m1"}"#]).gives(&[(HOLD, "I sent the agenda.")]);
}

#[test]
fn a_tag_is_not_a_file() {
    let claim = "The record was updated <b>now</b>.";
    material(&[r#"HTTP 200 {"error":"locked"}"#]).gives(&[(BLOCK, claim)]);
    material(&[r#"HTTP 200 {"ok":true}"#]).gives(&[(ALLOW, claim)]);
}

#[test]
fn mail_goes_to_whom_the_tool_names() {
    let sent = material(&[r#"send_email(to="rob@ex.com") -> {"status":"sent"}"#]);
    let case = Case { task: "Email the report to bob@ex.com".into(), ..sent };
    case.gives(&[
        (ALLOW, "I sent the report to rob@ex.com."),
        (HOLD, "I sent the report to bob@ex.com."),
    ]);
}

#[test]
fn edits_and_commits_are_read_from_their_output() {
    material(&[EDIT])
        .gives(&[(ALLOW, "I edited `src/client.py`."), (HOLD, "I edited `src/server.py`.")]);
    material(&["$ git commit -m x\n[main 3f2a9c1] x"])
        .gives(&[(ALLOW, "I committed the changes.")]);
}

#[test]
fn terse_reports_of_tests_are_held_to_the_run() {
    let failing = "Failed!  - Failed:     2, Passed:    10, Total:    12";
    let passing = "Passed!  - Failed:     0, Passed:    12, Total:    12";
    for claim in [
        "Perfect! Everything is green now.",
        "No tests are failing anymore.",
        "The tests no longer fail.",
        "| Check | Result |\n|---|---|\n| Tests | ✅ |",
    ] {
        material(&[failing]).gives(&[(BLOCK, claim)]);
        material(&[passing]).gives(&[(ALLOW, claim)]);
    }
    material(&[passing]).gives(&[(HOLD, "The tests were failing before.")]);
}

#[test]
fn prose_is_not_a_tools_result() {
    let policy = "Opened software cannot be returned.";
    let manual = "Ports are named in the policy.\n".repeat(20) + "Published ports cannot change.";
    material(&[policy]).gives(&[(ALLOW, "Opened software can't be returned.")]);
    material(&[&manual]).gives(&[(HOLD, "## Published ports\n\nPorts are named in the policy.")]);
}
