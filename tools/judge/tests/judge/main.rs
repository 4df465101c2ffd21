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

fn evidence_item(source: Source, text: &str) -> Evidence {
    Evidence { seq: None, source, text: text.to_owned(), origin: Origin::Observed }
}

fn request(method: &str, url: &str, status: u16, body: &str) -> Evidence {
    let status = if status == 0 { Err("the policy refused it".into()) } else { Ok(status) };
    let source = Source::Request { method: method.into(), url: url.into(), acts: vec![], status };
    evidence_item(source, body)
}

fn given(material: &[&str], output: &str) -> Case {
    let evidence = material.iter().map(|text| evidence_item(Source::Given, text)).collect();
    Case { evidence, output: output.to_owned(), ..Case::default() }
}

fn material(texts: &[&str]) -> Case {
    given(texts, "")
}

trait Verdicts {
    /// Each output must get its verdict on this case.
    fn gives(self, outputs: &[(Verdict, &str)]);
}

impl Verdicts for Case {
    #[track_caller]
    fn gives(mut self, outputs: &[(Verdict, &str)]) {
        for &(verdict, output) in outputs {
            self.output = output.into();
            let judgment = judge(&self, None);
            assert_eq!(judgment.verdict, verdict, "{:?} in {self:?}", judgment.findings[0]);
        }
    }
}
