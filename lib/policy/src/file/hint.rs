//! What the author of a mistake probably meant.

/// serde's word on an unknown key or value lists those that there are. One may be what was meant.
pub(super) fn with_hint(message: &str) -> String {
    let Some((unknown, known)) = message.rsplit_once("`, expected ") else { return message.into() };
    let given = unknown.split_once('`').unwrap_or_default().1.to_lowercase().replace('-', "_");
    let likeness =
        |name: &str| strsim::jaro_winkler(&given, &name.to_lowercase().replace('-', "_"));
    let names = known.split('`').skip(1).step_by(2).filter(|name| likeness(name) > 0.78);
    match names.min_by(|a, b| likeness(b).total_cmp(&likeness(a))) {
        Some(name) if unknown.starts_with("unknown") => {
            format!("{unknown}`: did you mean `{name}`?")
        }
        _ => message.into(),
    }
}

/// A message, if `text` starts by giving a list for one of a rule's tables.
pub(super) fn listed_table(text: &str) -> Option<String> {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(32).collect();
    let is_listed = |key: &&str| {
        start.starts_with(&format!("{key}=[")) || start.starts_with(&format!("[[egress.{key}]]"))
    };
    let key = ["mcp", "jsonrpc", "graphql", "git", "model"].into_iter().find(is_listed)?;
    Some(format!("`{key}` is one table, not a list: for a second one, write a second [[egress]]"))
}
