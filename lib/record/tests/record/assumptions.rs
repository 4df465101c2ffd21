//! docs/reference/containment.md is the register, as a page. `CASEMATE_WRITE_DOCS=1` writes it.

use std::fs;

use casemate_record::{ASSUMPTIONS, AssumptionInfo, CLAIM, INSIDE, OUTSIDE, Settled, variant_name};

/// The sections between the scope and the tables stay as they are in `old`.
fn page(old: &str) -> String {
    let prose = &old[old.find("## Answers").unwrap()..old.find("\n## Checked at").unwrap()];
    let mut page = format!(
        "# Containment\n\n<!-- Made from lib/record/src/assumptions.rs by \
         lib/record/tests/record/assumptions.rs, except Answers and Monitoring. -->\n\n\
         ## Scope\n\n| | |\n|---|---|\n| The claim | {CLAIM} |\n| Inside it | {INSIDE} |\n\
         | Relied on, outside it | {OUTSIDE} |\n\n{prose}"
    );
    for (settled, title) in
        [(Settled::RunTime, "Checked at run time"), (Settled::DesignTime, "Settled at design time")]
    {
        page += &format!(
            "\n## {title}\n\n| Assumption | Owner | Signal | When it fails | Evidence |\n|---|---|---|---|---|\n"
        );
        for entry in ASSUMPTIONS.iter().filter(|entry| entry.settled == settled) {
            let name = entry.assumption.name();
            let owner = variant_name(&entry.owner).replace('_', " ");
            let caveat = entry.caveat.map(|text| format!(" The statement then adds: \"{text}\""));
            let caveat = caveat.unwrap_or_default();
            let AssumptionInfo { statement, signal, on_failure, evidence, .. } = entry;
            page += &format!(
                "| `{name}`: {statement} | {owner} | {signal} | {on_failure}{caveat} | {evidence} |\n"
            );
        }
    }
    page
}

#[test]
fn the_page_is_the_register() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/containment.md");
    let page = page(&fs::read_to_string(path).unwrap());
    if std::env::var_os("CASEMATE_WRITE_DOCS").is_some() {
        fs::write(path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "run it with CASEMATE_WRITE_DOCS=1");
}

#[test]
fn each_assumption_finds_its_own_row() {
    for entry in &ASSUMPTIONS {
        assert_eq!(entry.assumption.entry().assumption, entry.assumption);
    }
}
