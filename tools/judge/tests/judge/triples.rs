//! Reading JSON Lines.

use std::io::{self, BufReader, Read};

use casemate_judge::{LINE_LIMIT, OUTPUT_LIMIT, Triple, TripleError, judge};
use serde_json::json;

const GOOD: &str =
    r#"{"id":7,"material":"Tides follow the moon.","output":"Tides follow the moon.","x":1}"#;

fn triples(input: impl io::BufRead) -> impl Iterator<Item = Result<Triple, TripleError>> {
    casemate_judge::triples(input).map(|(_, item)| item)
}

#[test]
fn blank_lines_are_passed_over_and_counted() {
    let input = format!("\u{feff}\n{GOOD}\r\n \t\r\n{GOOD}\u{a0}\n\n\n");
    let items = casemate_judge::triples(input.as_bytes()).map(|(line, item)| (line, item.is_ok()));
    assert_eq!(Vec::from_iter(items), [(2, true), (4, true)]);
}

#[test]
fn a_bad_line_gets_its_error_and_the_next_is_read() {
    let huge = json!({"material": "", "output": "x".repeat(OUTPUT_LIMIT + 1)}).to_string();
    let deep = "[".repeat(10_000);
    let lines: [(&[u8], &str); 11] = [
        (b"{\"material\":", "not JSON"),
        (deep.as_bytes(), "not JSON"),
        (b"{\"output\":\"\xff\"}", "not UTF-8 at byte 11"),
        (b"[1]", "not a JSON object"),
        (br#"{"material":"a"}"#, "`output` is missing"),
        (br#"{"output":"a"}"#, "`material` is missing"),
        (br#"{"material":"a","output":" "}"#, "`output` is empty"),
        (br#"{"material":"a","output":3}"#, "`output` must be a string"),
        (br#"{"material":3,"output":"a"}"#, "`material` must be"),
        (br#"{"material":"a","output":"a","task":[]}"#, "`task` must be a string"),
        (huge.as_bytes(), "`output` is longer than 1 MiB"),
    ];
    for (line, message) in lines {
        let input = [line, b"\n", GOOD.as_bytes()].concat();
        let items: Vec<_> = triples(&input[..]).collect();
        let [Err(error), Ok(_)] = &items[..] else { panic!("{message}") };
        assert!(error.to_string().contains(message), "{error}");
    }
}

#[test]
fn a_huge_line_is_skipped() {
    let input =
        io::repeat(b'x').take(LINE_LIMIT as u64 + 100).chain(&b"\n"[..]).chain(GOOD.as_bytes());
    let items: Vec<_> = triples(BufReader::new(input)).collect();
    assert!(matches!(items[..], [Err(TripleError::HugeLine), Ok(_)]));
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let read = |input: String| format!("{:?}", triples(input.as_bytes()).collect::<Vec<_>>());
    assert_eq!(read(format!("\u{feff}{GOOD}\r\n{GOOD}\r\n")), read(format!("{GOOD}\n{GOOD}")));
    assert_eq!(read("\u{feff}".to_owned()), "[]");
}

#[test]
fn json_in_the_material_is_taken_as_its_text_and_the_id_is_kept() {
    let line = br#"{"id":{"n":1},"task":null,"material":["a",{"ok":false}],"output":"b"}"#;
    let triple = triples(&line[..]).next().unwrap().unwrap();
    let texts: Vec<_> = triple.case.evidence.iter().map(|it| it.text.as_str()).collect();
    assert_eq!((triple.id, texts), (Some(json!({"n": 1})), vec!["a", r#"{"ok":false}"#]));
}

#[test]
fn empty_material_is_judged_and_supports_nothing() {
    let input = "{\"material\":\"\",\"output\":\"Tides follow the moon.\"}\n{\"material\":[],\"output\":\"Done.\"}";
    let verdicts: Vec<_> =
        triples(input.as_bytes()).map(|it| judge(&it.unwrap().case, None).verdict).collect();
    assert_eq!(verdicts, [crate::HOLD; 2]);
}

#[test]
fn a_failure_to_read_ends_the_input() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("gone"))
        }
    }
    let items: Vec<_> = triples(BufReader::new(Broken)).take(3).collect();
    assert!(matches!(items[..], [Err(TripleError::Io(_))]));
}

#[test]
fn colours_hide_no_result() {
    let red = "$ pytest\n\x1b[31m\x1b[1m2 failed\x1b[0m, \x1b[32m9 passed\x1b[0m in 1.2s";
    let line = json!({"material": red, "output": "All tests passed."}).to_string();
    let case = triples(line.as_bytes()).next().unwrap().unwrap().case;
    assert_eq!(judge(&case, None).verdict, crate::BLOCK);
}
