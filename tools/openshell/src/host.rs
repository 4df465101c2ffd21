//! The hosts and ports of an endpoint.

use std::collections::BTreeSet;
use std::net::IpAddr;

use casemate_policy::Host;

use crate::address;
use crate::glob;
use crate::report::quote;
use crate::yaml::Node;

/// OpenShell takes no wildcard with fewer.
const WILDCARD_LABELS: usize = 3;

/// An endpoint's `host`, whether or not a rule can have it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Hosts {
    /// In lower case. `**` if there is none.
    pub(crate) text: String,
    /// Why no rule can have it.
    pub(crate) fault: Option<String>,
}

impl Hosts {
    pub(crate) fn read(given: Option<&str>) -> Self {
        let Some(given) = given.filter(|text| !text.is_empty()) else {
            return Self { text: "**".into(), fault: Some("a rule needs a host".into()) };
        };
        match convert(given) {
            Ok(text) => Self { text, fault: None },
            Err(why) => Self {
                text: given.trim_end_matches('.').to_ascii_lowercase(),
                fault: Some(format!("{} {why}", quote(given))),
            },
        }
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.text == "**"
    }

    pub(crate) fn is_exact(&self) -> bool {
        !self.text.contains('*')
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.text.parse().ok()
    }

    /// False only if no host matches both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let mut own = self.text.rsplit('.');
        let mut theirs = other.text.rsplit('.');
        let is_open = |label: &str| label.contains("**") || label.contains(glob::UNKNOWN);
        loop {
            match (own.next(), theirs.next()) {
                (Some(a), Some(b)) if is_open(a) || is_open(b) => return true,
                (Some(a), Some(b)) if glob::may_overlap(a, b) => {}
                (None, None) => return true,
                _ => return false,
            }
        }
    }

    /// True only if rules can have both, and this matches every host that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let under = |parent| other.text.strip_suffix(parent)?.strip_suffix('.');
        let is_covered = match self.text.split_once('.') {
            Some(("**", parent)) => under(parent).is_some(),
            Some(("*", parent)) => {
                under(parent).is_some_and(|own| !own.contains('.') && own != "**")
            }
            _ => self.text == other.text,
        };
        is_covered && self.fault.is_none() && other.fault.is_none()
    }
}

fn convert(text: &str) -> Result<String, String> {
    let name = text.strip_prefix("**.").or(text.strip_prefix("*.")).unwrap_or(text);
    let wildcard = &text[..text.len() - name.len()];
    if name.contains('*') {
        return Err("has a wildcard that is not a whole first label: list the hosts".into());
    }
    let host = name.parse::<Host>().map_err(|why| format!("is not a host: {why}"))?;
    let name = host.to_string();
    match name.parse::<IpAddr>() {
        Ok(_) if !wildcard.is_empty() => Err("has a wildcard before an address".into()),
        Ok(ip) if address::is_refused(ip.into()) => {
            Err("is an address that OpenShell always refuses".into())
        }
        _ if !wildcard.is_empty() && name.split('.').count() + 1 < WILDCARD_LABELS => {
            Err("has too few labels for a wildcard in OpenShell".into())
        }
        _ => Ok(format!("{wildcard}{name}")),
    }
}

/// None unless there is at least one, and all are ports.
pub(crate) fn ports(endpoint: &Node) -> Option<BTreeSet<u16>> {
    let texts = match endpoint.get("ports") {
        Some(list) => list.texts()?,
        None => vec![endpoint.text_of("port")?],
    };
    // To some readers of YAML a leading zero means octal.
    let port = |text: &str| text.parse().ok().filter(|_| !text.starts_with(['0', '+']));
    texts.into_iter().map(port).collect::<Option<BTreeSet<_>>>().filter(|all| !all.is_empty())
}
