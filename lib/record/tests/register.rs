//! docs/reference/containment.md is the register, as a page. `CASEMATE_WRITE_DOCS=1` writes it.
#![allow(clippy::unwrap_used)]

use std::fs;

use casemate_record::{CLAIM, INSIDE, OUTSIDE, REGISTER, Settled, variant_name};

const METHOD: &str = "\
## Answers

`casemate report RUN` computes the claim from the record alone, so `casemate report DIR --key KEY` gives the same answer
on any machine. The first answer that applies wins. Each answer except `held` names the failed assumptions and their
owners.

| `claim` | Exit | Meaning |
|---|---|---|
| `breached` | 1 | A control was seen not to be in force. This does not say that the guest exploited it |
| `unknown` | 2 | Part of the run was not watched, or the record cannot be trusted. A run that is still going is `unknown` |
| `narrowed` | 0 | Nothing failed, but a control was absent. `statement` is what can still be said |
| `held` | 0 | Each run-time assumption that applies was checked and held |

A denied request does not change the claim, because the policy worked. Neither does a guest that crashes by itself, or a
[canary touch](../guides/auditing.md#canaries), which the report lists for review.

## Monitoring

The supervisor makes its checks from outside the jails: once the guest is up and before its command, each second after
that, and at the end. A control that is lifted and put back between two checks is not seen. A check that cannot be made
ends the sandbox, as `unknown`. A failure is recorded at once, and success as a heartbeat:

```toml
[monitor]
heartbeat = \"5s\"    # the default. From 1s to 24h
max_gap = \"60s\"     # the default, or three heartbeats if that is more
durable = false     # the default. If true, each event is on disk before its effect
```

Time during which Ctrl-Z suspends the sandbox, or the host sleeps, does not count as a gap.
";

fn page() -> String {
    let mut page = format!(
        "# Containment\n\n<!-- Made from lib/record/src/register.rs by lib/record/tests/register.rs. -->\n\n\
         ## Scope\n\n| | |\n|---|---|\n| The claim | {CLAIM} |\n| Inside it | {INSIDE} |\n\
         | Relied on, outside it | {OUTSIDE} |\n\n{METHOD}"
    );
    for (settled, title) in
        [(Settled::RunTime, "Checked at run time"), (Settled::DesignTime, "Settled at design time")]
    {
        page += &format!(
            "\n## {title}\n\n| Assumption | Owner | Signal | When it fails | Evidence |\n|---|---|---|---|---|\n"
        );
        for entry in REGISTER.iter().filter(|entry| entry.settled == settled) {
            let name = entry.assumption.name();
            let owner = variant_name(&entry.owner).replace('_', " ");
            let caveat = entry.caveat.map(|text| format!(" The statement then adds: \"{text}\""));
            page += &format!(
                "| `{name}`: {} | {owner} | {} | {}{} | {} |\n",
                entry.statement,
                entry.signal,
                entry.on_failure,
                caveat.unwrap_or_default(),
                entry.evidence
            );
        }
    }
    page
}

#[test]
fn the_page_is_the_register() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/containment.md");
    if std::env::var_os("CASEMATE_WRITE_DOCS").is_some() {
        fs::write(path, page()).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page(), "run it with CASEMATE_WRITE_DOCS=1");
}

#[test]
fn each_assumption_finds_its_own_row() {
    for entry in &REGISTER {
        assert_eq!(entry.assumption.entry().assumption, entry.assumption);
    }
}
