//! The shape that `access`, `rules` and `deny_rules` have for every protocol.

use crate::report::{Report, quote};
use crate::yaml::Node;

#[derive(Clone, Copy)]
pub(crate) enum Preset {
    ReadOnly,
    ReadWrite,
    Full,
}

pub(crate) struct Rules<'a> {
    pub(crate) line: usize,
    pub(crate) preset: Option<Preset>,
    allows: &'a [Node],
    pub(crate) denies: &'a [Node],
}

impl<'a> Rules<'a> {
    pub(crate) fn read(endpoint: &'a Node) -> Result<Self, &'static str> {
        let preset = match endpoint.get("access").map(Node::text) {
            None => None,
            Some(_) if endpoint.get("rules").is_some() => {
                return Err("it has both `access` and `rules`");
            }
            Some(Some("read-only")) => Some(Preset::ReadOnly),
            Some(Some("read-write")) => Some(Preset::ReadWrite),
            Some(Some("full")) => Some(Preset::Full),
            Some(_) => return Err("its `access` is not read-only, read-write or full"),
        };
        let list = |key| {
            let list = endpoint.get(key).map_or(Some(&[][..]), Node::list);
            list.ok_or("its `rules` or `deny_rules` are not a list")
        };
        let allows = list("rules")?;
        let denies = list("deny_rules")?;
        // It could be meant as a deny.
        let is_odd =
            |rule: &Node| rule.get("allow").is_none() || rule.unknown(&["allow"]).is_some();
        if allows.iter().any(is_odd) {
            return Err("one of its `rules` is not just an `allow`");
        }
        Ok(Self { line: endpoint.line, preset, allows, denies })
    }

    pub(crate) fn has_allows(&self) -> bool {
        !self.allows.is_empty()
    }

    /// Whether any allow has one of these keys.
    pub(crate) fn allows_by(&self, keys: &[&str]) -> bool {
        self.allows.iter().filter_map(|rule| rule.get("allow")).any(|rule| rule.has_any(keys))
    }

    /// The allows that have only these keys. The others are named.
    pub(crate) fn allows(&self, keys: &[&str], report: &mut Report) -> Vec<&'a Node> {
        let is_known = |rule: &&Node| {
            let Some((key, value)) = rule.unknown(keys) else { return true };
            leave_out(value, &format!("its {} cannot be checked", quote(key)), report);
            false
        };
        self.allows.iter().filter_map(|rule| rule.get("allow")).filter(is_known).collect()
    }
}

pub(crate) fn leave_out(rule: &Node, why: &str, report: &mut Report) {
    report.note(rule.line, format!("the allow is left out: {why}"));
}

/// Says so if a deny has a condition besides these, without which it refuses more.
pub(crate) fn note_unchecked(rule: &Node, keys: &[&str], report: &mut Report) {
    if let Some((key, value)) = rule.unknown(keys) {
        let message = format!("the deny refuses more: its {} cannot be checked", quote(key));
        report.note(value.line, message);
    }
}
