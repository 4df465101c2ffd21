//! Credentials and limits. A policy says where a secret comes from, and never holds one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A secret that the guest may use, and never sees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Credential {
    /// Where the host gets it. With none it is not bound, and the guest gets no placeholder.
    pub from: Option<Source>,
    /// The guest's variable that holds its placeholder.
    pub guest_env: Option<String>,
    /// How long one reading of its source is good for.
    pub lifetime: Option<Duration>,
}

/// Where a secret comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", expecting = "a table such as { env = \"NAME\" }")]
pub enum Source {
    /// A variable of the host.
    Env(String),
    /// A file, relative to the policy's.
    File(String),
    /// What a program prints.
    Command(Vec<String>),
}

/// How much one run may send.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// Outbound connections at once.
    pub connections: Option<u16>,
    /// HTTP requests in a second, on average.
    pub requests_per_second: Option<u32>,
    /// Bytes to servers, in all.
    pub bytes_out: Option<u64>,
}

impl Credential {
    /// Fills in what this one leaves open.
    pub(crate) fn complete(&mut self, other: Self) {
        self.from = self.from.take().or(other.from);
        self.guest_env = self.guest_env.take().or(other.guest_env);
        self.lifetime = self.lifetime.or(other.lifetime);
    }
}

pub(crate) fn variable(text: &str) -> Result<String, String> {
    let is_name = text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    // The text is not repeated in the error: it may be the secret itself.
    if is_name {
        Ok(text.into())
    } else {
        Err("takes the name of a variable, such as API_KEY".into())
    }
}

/// `500M`, `2GiB` and the like. As on the command line, all units are powers of two.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|own| *own == unit.trim_end_matches('b').trim_end_matches('i'));
    let bytes = number.trim().parse::<u64>().ok().zip(power);
    bytes
        .and_then(|(number, power)| number.checked_mul(1 << (10 * power)))
        .ok_or("is not a size such as \"500M\"".into())
}
