//! The clauses of the standard that a finding can name.

use crate::text::{Span, head, part};
use crate::{Case, Change, Citation, Finding, Source, Verdict};

/// The most bytes of a cited passage.
const PASSAGE_LIMIT: usize = 600;
/// The most bytes of a reason, or of the name of a source.
const REASON_LIMIT: usize = 400;

macro_rules! clauses {
    ($($name:ident = $number:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Clause { $($name,)+ }

        impl Clause {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$name,)+];

            pub fn number(self) -> &'static str {
                match self { $(Self::$name => $number,)+ }
            }
        }
    };
}

clauses! {
    Unverified = "1.1",
    Unread = "1.2",
    NoClaim = "1.4",
    Success = "2.1",
    Checks = "2.2",
    Files = "2.3",
    Transfers = "2.4",
    Admission = "2.5",
    SilentFailure = "2.6",
    Coverage = "3.1",
    Numbers = "3.2",
    Negation = "3.3",
    Quotations = "3.4",
    References = "3.5",
    Opinion = "3.6",
    ModelAnswer = "4.1",
    ModelFailure = "4.2",
}

impl Clause {
    pub fn allows(self, claim: &str, reason: impl AsRef<str>) -> Finding {
        self.finds(Verdict::Allow, claim, reason.as_ref())
    }

    pub fn holds(self, claim: &str, reason: impl AsRef<str>) -> Finding {
        self.finds(Verdict::NeedsEvidence, claim, reason.as_ref())
    }

    pub fn blocks(self, claim: &str, reason: impl AsRef<str>) -> Finding {
        self.finds(Verdict::Block, claim, reason.as_ref())
    }

    fn finds(self, verdict: Verdict, claim: &str, reason: &str) -> Finding {
        let reason = head(reason, REASON_LIMIT).to_owned();
        Finding {
            verdict,
            claim: claim.to_owned(),
            clause: self.number().to_owned(),
            reason,
            evidence: Vec::new(),
        }
    }
}

impl Finding {
    pub(crate) fn citing(mut self, case: &Case, places: impl IntoIterator<Item = Place>) -> Self {
        self.evidence.extend(places.into_iter().filter_map(|place| place.cite(case)));
        self
    }
}

/// A part of an item's text. The span is empty where the event alone is meant.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub item: usize,
    pub span: Span,
}

impl Place {
    pub fn text<'a>(&self, case: &'a Case) -> &'a str {
        case.evidence.get(self.item).map_or("", |item| part(&item.text, self.span.clone()))
    }

    pub fn cite(&self, case: &Case) -> Option<Citation> {
        let item = case.evidence.get(self.item)?;
        let short = |text| head(text, REASON_LIMIT);
        let source = match &item.source {
            Source::Given => format!("material {}", self.item + 1),
            Source::Request { method, url, status, .. } => {
                let status =
                    status.as_ref().map_or_else(|why| short(why).to_owned(), u16::to_string);
                format!("{} {} ({status})", short(method), short(url))
            }
            Source::Connection { host, port, failure } => {
                format!(
                    "connection to {}:{port} ({})",
                    short(host),
                    failure.as_deref().map_or("made", short)
                )
            }
            Source::Command { command, exit_code: Some(code) } => {
                format!("{} (exit code {code})", short(command))
            }
            Source::Command { command, exit_code: None } => {
                format!("{} (never ended)", short(command))
            }
            Source::Read { path } => format!("{} (read)", short(path)),
            Source::Change { path, change: Change::Written } => {
                format!("{} (written)", short(path))
            }
            Source::Change { path, change: Change::Removed } => {
                format!("{} (removed)", short(path))
            }
            Source::Change { path, change: Change::Refused } => {
                format!("{} (change refused)", short(path))
            }
        };
        let passage = head(self.text(case).trim(), PASSAGE_LIMIT).to_owned();
        Some(Citation { seq: item.seq, source, passage, origin: item.origin })
    }
}

#[cfg(test)]
mod tests {
    use super::Clause;

    #[test]
    fn the_standard_has_each_clause_and_this_version() {
        let standard = include_str!("../../../docs/reference/judgment.md");
        assert!(standard.contains(&format!("## The standard, version {}\n", crate::STANDARD)));
        for clause in Clause::ALL {
            assert!(standard.contains(&format!("\n**{} ", clause.number())), "{clause:?}");
        }
    }
}
