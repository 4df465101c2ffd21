//! The commands at the start of a push: gitprotocol-pack(5), "Reference Update Request".

use super::{PROBE, PUSH, name};

pub(super) const PUSH_TYPE: &str = "application/x-git-receive-pack-request";
const INVALID: &str = "it is not a plain list of references to update";

/// None if the list has yet to end. What follows it is options and the pack.
pub(super) fn read(mut rest: &[u8]) -> Option<Result<Vec<String>, &'static str>> {
    let mut acts = Vec::new();
    loop {
        let mut digits = rest.get(..4)?.iter().map(|digit| char::from(*digit).to_digit(16));
        let length = digits.try_fold(0, |length, digit| Some(16 * length + digit? as usize));
        match length {
            Some(0) if acts.is_empty() => return Some(Ok(vec![PROBE.into()])),
            Some(0) => return Some(Ok(acts)),
            Some(length @ 5..) => match command(rest.get(4..length)?) {
                Ok(act) => {
                    acts.extend(act);
                    rest = &rest[length..];
                }
                Err(why) => return Some(Err(why)),
            },
            _ => return Some(Err(INVALID)),
        }
    }
}

fn command(line: &[u8]) -> Result<Option<String>, &'static str> {
    let line = str::from_utf8(line.strip_suffix(b"\n").unwrap_or(line)).or(Err(INVALID))?;
    let is_id = |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|c| c.is_ascii_hexdigit());
    let without_capabilities = line.split('\0').next().unwrap_or_default();
    match without_capabilities.split(' ').collect::<Vec<_>>()[..] {
        ["shallow", id] if is_id(id) => Ok(None),
        [old, new, reference] if is_id(old) && is_id(new) && !reference.contains("..") => {
            Ok(Some(format!("{PUSH} {}", name(reference)?)))
        }
        _ => Err(INVALID),
    }
}

pub(super) fn push(reference: &str) -> String {
    let line = format!("{} {} {reference}", "0".repeat(40), "1".repeat(40));
    format!("{:04x}{line}0000", line.len() + 4)
}
