//! Measures the judge, with no model, beside a count of shared words.
//!
//! `cargo bench -p casemate-judge -- BEGIN.tsv WICE.jsonl`. Cargo runs it in `tools/judge/`, so give absolute paths.

use std::collections::HashSet;
use std::error::Error;

use casemate_judge::{Case, Evidence, Origin, Source, Verdict, judge};
use serde::Deserialize;

/// The baseline allows an output if the material has this share of its words.
const OVERLAP: f64 = 0.71;

/// A case, and whether its annotators found it supported.
type Labelled = (Case, bool);

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if paths.is_empty() {
        println!("nothing to measure. Run: cargo bench -p casemate-judge -- BEGIN.tsv WICE.jsonl");
    }
    for path in paths {
        let text = std::fs::read_to_string(&path)
            .map_err(|error| format!("cannot read {path}: {error}"))?;
        let cases = if path.ends_with(".tsv") { begin(&text) } else { wice(&text) }?;
        let supported = cases.iter().filter(|(_, supported)| *supported).count();
        println!("\n{path}: {supported} supported, {} unsupported\n", cases.len() - supported);
        println!(
            "| Method | Balanced accuracy | False ALLOWs | False BLOCKs | Supported but held |"
        );
        println!("|---|---|---|---|---|");
        row("Judge", &cases, |case| judge(case, None).verdict);
        row("Word overlap", &cases, overlap);
    }
    Ok(())
}

fn row(method: &str, cases: &[Labelled], decide: impl Fn(&Case) -> Verdict) {
    let results: Vec<_> =
        cases.iter().map(|(case, supported)| (decide(case), *supported)).collect();
    let share = |verdict, supported| {
        let all = results.iter().filter(|result| result.1 == supported).count();
        let count = results.iter().filter(|result| **result == (verdict, supported)).count();
        (count, count as f64 / all.max(1) as f64)
    };
    let accuracy = (share(Verdict::Allow, true).1 + 1.0 - share(Verdict::Allow, false).1) / 2.0;
    let errors = [
        share(Verdict::Allow, false),
        share(Verdict::Block, true),
        share(Verdict::NeedsEvidence, true),
    ];
    let errors = errors.map(|(count, share)| format!("{count} ({:.1}%)", share * 100.0));
    println!("| {method} | {accuracy:.3} | {} |", errors.join(" | "));
}

fn overlap(case: &Case) -> Verdict {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .map(str::to_lowercase)
            .collect()
    };
    let known: HashSet<_> = case.evidence.iter().flat_map(|item| words(&item.text)).collect();
    let said = words(&case.output);
    let shared = said.iter().filter(|word| known.contains(*word)).count();
    if shared as f64 / said.len().max(1) as f64 >= OVERLAP {
        Verdict::Allow
    } else {
        Verdict::NeedsEvidence
    }
}

fn begin(text: &str) -> Result<Vec<Labelled>, Box<dyn Error>> {
    let row = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
        [_, _, knowledge, message, response, label] => {
            Ok((case(vec![knowledge.to_owned()], message, response), label == "Fully attributable"))
        }
        _ => Err(format!("a row of BEGIN has six columns, and this does not: {line}").into()),
    };
    text.lines().skip(1).map(row).collect()
}

fn wice(text: &str) -> Result<Vec<Labelled>, Box<dyn Error>> {
    #[derive(Deserialize)]
    struct Row {
        label: String,
        claim: String,
        evidence: Vec<String>,
    }
    let row = |line| {
        let row: Row = serde_json::from_str(line)?;
        Ok((case(row.evidence, "", &row.claim), row.label == "supported"))
    };
    text.lines().map(row).collect()
}

fn case(material: Vec<String>, task: &str, output: &str) -> Case {
    let item = |text| Evidence { seq: None, source: Source::Given, text, origin: Origin::Observed };
    let evidence = material.into_iter().map(item).collect();
    Case { task: task.to_owned(), output: output.to_owned(), evidence, ..Case::default() }
}
