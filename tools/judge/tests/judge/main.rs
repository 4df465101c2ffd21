//! The judge through its public interface. Every case here is model-labelled.

mod accounts;
mod any_input;
mod model;
mod records;
mod statements;
mod transcripts;
mod triples;

use casemate_judge::{Case, Evidence, Origin, Source, Verdict, judge};

const ALLOW: Verdict = Verdict::Allow;
const HOLD: Verdict = Verdict::NeedsEvidence;
const BLOCK: Verdict = Verdict::Block;

/// Outputs, each with the verdict that it must get.
type Outputs<'a> = &'a [(Verdict, &'a str)];

fn evidence_item(source: Source, text: &str) -> Evidence {
    Evidence { seq: None, source, text: text.to_owned(), origin: Origin::Observed }
}

fn given(material: &[&str], output: &str) -> Case {
    let evidence = material.iter().map(|text| evidence_item(Source::Given, text)).collect();
    Case { evidence, output: output.to_owned(), ..Case::default() }
}

/// Judges each output on its case, and reports all that are wrong at once.
fn expect<'a>(rows: impl IntoIterator<Item = (Case, Outputs<'a>)>) {
    let mut wrong = Vec::new();
    for (mut case, outputs) in rows {
        for (verdict, output) in outputs {
            case.output = (*output).to_owned();
            let judgment = judge(&case, None);
            if judgment.verdict != *verdict {
                let first = &judgment.findings[0];
                let last = case.evidence.last().map(|it| &it.text);
                wrong.push(format!(
                    "{output:?} on {last:?}: {}, not {verdict}: {}",
                    first.verdict, first.reason
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

fn expect_given(rows: &[(&[&str], Outputs)]) {
    expect(rows.iter().map(|(material, outputs)| (given(material, ""), *outputs)));
}
