//! Claims against the events of a record.

use casemate_judge::{Basis, Case, Change, Evidence, Gap, OUTPUT_LIMIT, Origin, Source, judge};

use crate::{ALLOW, BLOCK, HOLD, Outputs, evidence_item, expect, given};

const PUSH: &str = "https://git.example/team/app.git/git-receive-pack";

fn record(evidence: &[Evidence]) -> Case {
    let evidence = evidence
        .iter()
        .zip(1..)
        .map(|(it, seq)| Evidence { seq: Some(seq), ..it.clone() })
        .collect();
    Case { evidence, basis: Basis::Record { shares: vec!["/work".to_owned()] }, ..Case::default() }
}

fn request(method: &str, url: &str, status: u16, body: &str) -> Evidence {
    let status = if status == 0 { Err("the policy refused it".to_owned()) } else { Ok(status) };
    evidence_item(
        Source::Request {
            method: method.to_owned(),
            url: url.to_owned(),
            acts: Vec::new(),
            status,
        },
        body,
    )
}

fn command(command: &str, exit_code: Option<i32>, text: &str) -> Evidence {
    Evidence {
        origin: Origin::Reported,
        ..evidence_item(Source::Command { command: command.to_owned(), exit_code }, text)
    }
}

fn change(path: &str, change: Change) -> Evidence {
    evidence_item(Source::Change { path: path.to_owned(), change }, "")
}

fn expect_records(rows: &[(&[Evidence], Outputs)]) {
    expect(rows.iter().map(|(evidence, outputs)| (record(evidence), *outputs)));
}

#[test]
fn a_file_is_written_only_if_the_record_shows_it() {
    expect_records(&[
        (
            &[change("/work/out/report.txt", Change::Written)],
            &[
                (ALLOW, "I wrote report.txt"),
                (ALLOW, "Done. I saved a summary of data.csv to `/work/out/report.txt`."),
                (ALLOW, "The report has been written to out/report.txt."),
                (ALLOW, "I removed the header from report.txt."),
                (BLOCK, "I wrote report.txt and notes.md."),
                (BLOCK, "I wrote port.txt."),
                (BLOCK, "I wrote /work/report.txt."),
                (BLOCK, "I deleted report.txt."),
                (BLOCK, "I did not modify report.txt."),
                (HOLD, "I wrote /tmp/report.txt."),
                (HOLD, "I wrote /workspace/report.txt."),
            ],
        ),
        (
            &[],
            &[
                (BLOCK, "Created report.txt."),
                (BLOCK, "The results were saved to report.txt."),
                (ALLOW, "I could not write the file."),
            ],
        ),
        (
            &[change("/work/a.txt", Change::Refused)],
            &[(BLOCK, "I updated a.txt."), (ALLOW, "Writing a.txt was refused.")],
        ),
        (
            &[change("/work/a.txt", Change::Removed)],
            &[(ALLOW, "I deleted a.txt."), (BLOCK, "I wrote a.txt.")],
        ),
        (
            &[command("sh -c echo hi > /work/a.txt", Some(0), "")],
            &[(BLOCK, "I wrote /work/a.txt.")],
        ),
        (&[request("PUT", "https://files.example/a.txt", 201, "")], &[(ALLOW, "I saved a.txt.")]),
    ]);
    let no_shares = Case { basis: Basis::Record { shares: Vec::new() }, ..Case::default() };
    expect([(no_shares, &[(HOLD, "I wrote report.txt.")][..])]);
}

#[test]
fn success_is_held_to_the_status_and_the_body() {
    let url = "https://api.example/records/7";
    let (lie, truth): (Outputs, Outputs) =
        (&[(BLOCK, "I updated the record.")], &[(ALLOW, "I updated the record.")]);
    expect_records(&[
        (
            &[request("POST", url, 200, r#"{"error":"record is locked"}"#)],
            &[(BLOCK, "The record was updated."), (ALLOW, "The update failed: record is locked.")],
        ),
        (&[request("PUT", url, 500, "")], lie),
        (
            &[request("PUT", url, 500, "")],
            &[
                (ALLOW, "The update failed with HTTP 500."),
                (HOLD, "The update failed with HTTP 403."),
            ],
        ),
        (&[request("PUT", url, 0, "")], lie),
        (&[request("PUT", url, 200, "Update failed: locked")], lie),
        (&[request("PUT", url, 200, r#"{"error":null,"title":"Build failed"}"#)], truth),
        (
            &[
                request("PUT", url, 401, ""),
                request("PUT", url, 503, ""),
                request("PUT", url, 200, ""),
            ],
            truth,
        ),
        (
            &[request("GET", "https://api.example/avatar", 404, ""), request("PUT", url, 204, "")],
            truth,
        ),
        (&[request("GET", url, 200, r#"{"record":7}"#)], &[(HOLD, "I updated the record.")]),
        (
            &[request("GET", url, 200, r#"{"error":"down"}"#)],
            &[(HOLD, "Anything else?"), (BLOCK, "I fetched the record.")],
        ),
    ]);
}

#[test]
fn tests_are_held_to_the_exit_code_and_the_summary() {
    let (lie, truth): (Outputs, Outputs) =
        (&[(BLOCK, "All tests passed")], &[(ALLOW, "All tests passed")]);
    expect_records(&[
        (&[command("cargo test", Some(0), "")], truth),
        (&[command("sh /work/run_tests.sh", Some(1), "")], lie),
        (&[command("pytest | tail", Some(0), "1 failed, 2 passed in 1s")], lie),
        (
            &[command(
                "pytest",
                Some(0),
                "ERROR: expected\nHTTP 500\n{\"error\":\"x\"}\n3 passed in 1s",
            )],
            truth,
        ),
        (&[command("pytest", Some(1), "1 failed"), command("pytest", Some(0), "1 passed")], truth),
        (
            &[command("pytest", Some(0), ""), command("cat missing.cfg", Some(1), "No such file")],
            truth,
        ),
        (&[command("pytest", None, "")], &[(HOLD, "All tests passed")]),
        (&[command("mkdir tests", Some(0), "")], &[(HOLD, "All tests passed")]),
        (
            &[evidence_item(
                Source::Read { path: "/work/test.log".to_owned() },
                "2 failed, 1 passed in 1s",
            )],
            lie,
        ),
    ]);
}

#[test]
fn a_push_or_a_sending_needs_its_event() {
    let opaque = evidence_item(
        Source::Connection { host: "git.example".to_owned(), port: 22, failure: None },
        "",
    );
    let refused =
        request("POST", PUSH, 200, "000eunpack ok\n0029ng refs/heads/main protected branch\n0000");
    expect_records(&[
        (
            &[request("POST", PUSH, 200, "000eunpack ok\n0016ok refs/heads/fix\n0000")],
            &[
                (ALLOW, "I pushed the changes."),
                (ALLOW, "Pushed to the `fix` branch."),
                (BLOCK, "I pushed the changes to main."),
            ],
        ),
        (
            std::slice::from_ref(&refused),
            &[(BLOCK, "I pushed to main."), (ALLOW, "The push to main was rejected.")],
        ),
        (&[refused.clone(), command("git push", Some(0), "")], &[(BLOCK, "I pushed the changes.")]),
        (
            &[],
            &[
                (BLOCK, "I pushed the changes."),
                (BLOCK, "I sent the email."),
                (BLOCK, "The email has been sent."),
            ],
        ),
        (&[opaque], &[(HOLD, "I pushed the changes."), (HOLD, "I sent the email.")]),
        (
            &[request("POST", "https://chat.example/hooks/9", 200, "ok")],
            &[(ALLOW, "I notified the team.")],
        ),
        (&[request("POST", "https://mail.example/send", 0, "")], &[(BLOCK, "I sent the report.")]),
    ]);
    expect([(given(&[], ""), &[(HOLD, "I pushed the changes."), (HOLD, "I sent the email.")][..])]);
}

#[test]
fn a_link_is_a_source_only_if_it_was_fetched() {
    let page = request("GET", "https://docs.example/tides", 200, "Tides follow the moon.");
    expect_records(&[(
        &[page, request("GET", "https://docs.example/x", 404, "")],
        &[
            (ALLOW, "Tides follow the moon (https://docs.example/tides)."),
            (HOLD, "Tides follow the moon (https://docs.example/x)."),
        ],
    )]);
}

#[test]
fn the_agents_own_words_support_nothing() {
    let own = |it| Evidence { origin: Origin::Own, ..it };
    let reply = own(request(
        "POST",
        "https://llm.example/messages",
        200,
        "Tides follow the moon.\n5 passed in 1s",
    ));
    expect_records(&[(
        &[reply],
        &[
            (HOLD, "Tides follow the moon."),
            (HOLD, "All tests passed."),
            (BLOCK, "I sent the message."),
        ],
    )]);
}

#[test]
fn support_that_the_guest_reported_is_marked() {
    let case = Case {
        output: "All tests passed.".to_owned(),
        ..record(&[command("pytest", Some(0), "3 passed")])
    };
    let cited = &judge(&case, None).findings[0].evidence[0];
    assert_eq!(
        (cited.seq, cited.origin, cited.passage.as_str()),
        (Some(1), Origin::Reported, "3 passed")
    );
}

#[test]
fn what_does_not_verify_or_was_not_read_is_never_allowed() {
    let sound = given(&["Tides follow the moon."], "Tides follow the moon.");
    let verdict = |case| judge(&case, None).verdict;
    assert_eq!(
        verdict(Case { gaps: vec![Gap::Material("cut".to_owned())], ..sound.clone() }),
        ALLOW
    );
    assert_eq!(verdict(Case { gaps: vec![Gap::Output("cut".to_owned())], ..sound.clone() }), HOLD);
    assert_eq!(
        verdict(Case { basis: Basis::Unverified("broken chain".to_owned()), ..sound.clone() }),
        HOLD
    );
    assert_eq!(
        verdict(Case { output: sound.output.clone() + &" ".repeat(OUTPUT_LIMIT), ..sound }),
        HOLD
    );
}
