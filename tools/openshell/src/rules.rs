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
    /// What each of `rules` has under `allow`.
    pub(crate) allows: Vec<&'a Node>,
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
        // Any other could be meant as a deny.
        let allow =
            |rule: &'a Node| rule.get("allow").filter(|_| rule.unknown(&["allow"]).is_none());
        let allows = allows.iter().map(allow).collect::<Option<_>>();
        let allows = allows.ok_or("one of its `rules` is not just an `allow`")?;
        Ok(Self { line: endpoint.line, preset, allows, denies })
    }

    /// The allows that have only these keys. The others are named.
    pub(crate) fn checkable_allows(&self, keys: &[&str], report: &mut Report) -> Vec<&'a Node> {
        let is_known = |rule: &&Node| {
            let Some((key, value)) = rule.unknown(keys) else { return true };
            report.drop_allow(value.line, &format!("its {} cannot be checked", quote(key)));
            false
        };
        self.allows.iter().copied().filter(is_known).collect()
    }
}

/// Says so if a deny has a condition besides these, without which it refuses more.
pub(crate) fn note_unchecked(rule: &Node, keys: &[&str], report: &mut Report) {
    if let Some((key, value)) = rule.unknown(keys) {
        let message = format!("the deny refuses more: its {} cannot be checked", quote(key));
        report.note(value.line, message);
    }
}
