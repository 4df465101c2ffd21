//! The clauses of the standard that a finding can name.

use crate::text::{Span, head, part};
use crate::{Case, Change, Citation, Evidence, Finding, Origin, Source, Verdict};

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

    /// A contradiction blocks only if it is sure, and otherwise holds.
    pub fn blocks_if(self, is_sure: bool, claim: &str, reason: impl AsRef<str>) -> Finding {
        if is_sure { self.blocks(claim, reason) } else { self.holds(claim, reason) }
    }

    fn finds(self, verdict: Verdict, claim: &str, reason: &str) -> Finding {
        let reason = head(reason, REASON_LIMIT).into();
        let clause = self.number().into();
        Finding { verdict, claim: claim.into(), clause, reason, evidence: Vec::new() }
    }
}

impl Case {
    /// The items of evidence that can support a claim, each with its number.
    pub(crate) fn supporting(&self) -> impl Iterator<Item = (usize, &Evidence)> + Clone {
        self.evidence.iter().enumerate().filter(|(_, item)| item.origin != Origin::Own)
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
        let (name, result) = match &item.source {
            Source::Given => (format!("material {}", self.item + 1), None),
            Source::Request { method, url, status, .. } => {
                let status = status.as_ref().map_or_else(|why| short(why).into(), u16::to_string);
                (format!("{} {}", short(method), short(url)), Some(status))
            }
            Source::Connection { host, port, failure } => {
                let result = failure.as_deref().map_or("made", short);
                (format!("connection to {}:{port}", short(host)), Some(result.into()))
            }
            Source::Command { command, exit_code } => {
                let end = exit_code.map_or("never ended".into(), |it| format!("exit code {it}"));
                (short(command).into(), Some(end))
            }
            Source::Read { path } => (short(path).into(), Some("read".into())),
            Source::Change { path, change } => {
                let result = match change {
                    Change::Written => "written",
                    Change::Removed => "removed",
                    Change::Refused => "change refused",
                };
                (short(path).into(), Some(result.into()))
            }
        };
        let source = name + &result.map(|it| format!(" ({it})")).unwrap_or_default();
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
