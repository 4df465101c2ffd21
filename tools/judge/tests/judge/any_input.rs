//! Whatever the input, the judge answers, and quotes exactly.

use casemate_judge::{Basis, Case, Change, Citation, Source, judge};

use crate::{evidence_item, given, request};

const PIECES: &str = "I |wrote |pushed to |sent |deleted |all |tests |passed|failed|not |n't|was |a.txt|/work/|main|\
    \x20and |, |. |\
    \n|\r\n|\\n|\\u00e|\\|\"|“|'|[1]|[|]|{|}|(|)|:|?|```|# |- |$ |https://a.b/|10.1234/|Lee et al. |2019|-|1,000|0|9e9|\
    99999999999999999999|.5|%|million |twenty |about |HTTP 200 |HTTP 500|exit code 1|\"error\": |\
    \"ok\":true|2 failed, |\
    3 passed in 1s|0000ng refs/heads/x|é|İ|ß|ﬃ|½|…|东京|。|👍|\u{301}|\0|\u{1b}[|\u{a0}|camelCase| ";

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        usize::try_from(self.0 >> 33).unwrap_or_default() % bound
    }

    fn text(&mut self) -> String {
        let pieces: Vec<_> = PIECES.split('|').collect();
        let most = if self.below(50) == 0 { 600 } else { 16 };
        (0..self.below(most)).map(|_| pieces[self.below(pieces.len())]).collect()
    }
}

#[test]
fn random_cases_get_findings_that_quote_exactly() {
    let mut random = Random(1);
    for round in 0..1500 {
        let shared = random.text();
        let name = random.text();
        let mut case = Case {
            task: random.text(),
            ..given(&[&(random.text() + &shared)], &(shared + &random.text()))
        };
        let source = match round % 4 {
            0 => Source::Given,
            1 => Source::Command { command: name, exit_code: Some(round % 3) },
            2 => request("POST", &name, 200, "").source,
            _ => Source::Change { path: name, change: Change::Written },
        };
        if source != Source::Given {
            case.basis = Basis::Record { shares: vec![random.text()] };
        }
        case.evidence.push(evidence_item(source, &random.text()));
        let judgment = judge(&case, None);
        let gravest = judgment.findings.iter().map(|finding| finding.verdict).max();
        assert_eq!(gravest, Some(judgment.verdict));
        let is_real =
            |it: &Citation| case.evidence.iter().any(|own| own.text.contains(&it.passage));
        for finding in judgment.findings {
            let is_exact = case.output.contains(&finding.claim) && finding.claim.len() <= 1000;
            assert!(is_exact && finding.evidence.iter().all(is_real), "{finding:?} in {case:?}");
        }
    }
}
