//! Credentials and limits. A policy says where a secret comes from, and never holds one.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Locate, Policy};

/// A secret that the guest may use, and never sees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Credential {
    /// The file and line, the flag or the preset that bound it, or else that declared it.
    #[serde(default)]
    pub source: String,
    /// Where the host gets it. With none it is not bound, and the guest gets no placeholder.
    pub from: Option<Source>,
    /// The guest's environment variables that hold its placeholder.
    #[serde(default, serialize_with = "Names::write", deserialize_with = "Names::read")]
    pub guest_env: Vec<String>,
    /// How long one reading of its source is good for.
    pub lifetime: Option<Duration>,
    /// The headers that it may go in, in lower case. None is the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<Vec<String>>,
    /// Whether it may be the user of a Basic login, which servers log, and not only the password.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub basic_user: bool,
}

/// Where services take a key, and so know to keep it secret.
const AUTHENTICATION_HEADERS: [&str; 12] = [
    "authorization",
    "api-key",
    "apikey",
    "ocp-apim-subscription-key",
    "private-token",
    "x-access-token",
    "x-api-key",
    "x-api-token",
    "x-auth-token",
    "x-goog-api-key",
    "x-key",
    "x-token",
];

/// One name, or a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "give a name, or a list of names")]
pub(crate) enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    pub(crate) fn list(self) -> Vec<String> {
        match self {
            Self::One(name) => vec![name],
            Self::Many(names) => names,
        }
    }

    fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
        Ok(Option::deserialize(from)?.map(Self::list).unwrap_or_default())
    }

    fn write<S: Serializer>(names: &[String], to: S) -> Result<S::Ok, S::Error> {
        if names.len() > 1 { names.serialize(to) } else { names.first().serialize(to) }
    }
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

impl Limits {
    /// Each with its key.
    pub(crate) fn named(self) -> [(&'static str, Option<u64>); 3] {
        [
            ("connections", self.connections.map(u64::from)),
            ("requests_per_second", self.requests_per_second.map(u64::from)),
            ("bytes_out", self.bytes_out),
        ]
    }
}

impl Source {
    /// Whether two policies' credentials come from one place. Only a variable means the same in any directory.
    pub(crate) fn is_same(
        a: (&Policy, &Credential),
        b: (&Policy, &Credential),
        locate: Locate,
    ) -> bool {
        let are_one = |own, other| locate(&a.0.directory, own) == locate(&b.0.directory, other);
        match (&a.1.from, &b.1.from) {
            (Some(Self::File(own)), Some(Self::File(other))) => are_one(own, other),
            (Some(Self::Command(_)), _) if !are_one(".", ".") => false,
            (own, other) => own == other,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "the variable {name}"),
            Self::File(path) => write!(f, "the file {path}"),
            Self::Command(words) => write!(f, "the command {words:?}"),
        }
    }
}

impl Credential {
    /// The headers that it may go in, in lower case.
    pub fn header_names(&self) -> Vec<&str> {
        let named = self.headers.as_ref().map(|all| all.iter().map(String::as_str).collect());
        named.unwrap_or_else(|| AUTHENTICATION_HEADERS.into())
    }

    /// A place in a request where it may go, and `other` may not.
    pub(crate) fn place_beyond(&self, other: &Self) -> Option<&str> {
        let theirs = HashSet::<_>::from_iter(other.header_names());
        let header = self.header_names().into_iter().find(|name| !theirs.contains(name));
        header.or((self.basic_user && !other.basic_user).then_some("the user of a Basic login"))
    }

    /// Fills in what this one leaves open.
    pub(crate) fn complete(&mut self, other: Self) {
        if self.source.is_empty() {
            self.source = other.source;
        }
        self.from = self.from.take().or(other.from);
        if self.guest_env.is_empty() {
            self.guest_env = other.guest_env;
        }
        self.lifetime = self.lifetime.or(other.lifetime);
        // Who names the headers says all of where it goes.
        if self.headers.is_none() {
            self.basic_user |= other.basic_user;
            self.headers = other.headers;
        }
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

pub(crate) fn header(text: &str) -> Result<String, String> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.is_empty() || !text.chars().all(is_name) {
        return Err("takes the names of headers, such as X-Api-Key".into());
    }
    Ok(text.to_ascii_lowercase())
}

/// Text that [`size`] cannot read.
#[derive(Debug, thiserror::Error)]
#[error("is not a size such as \"500M\"")]
pub struct SizeError;

/// `500M`, `2GiB` and the like. As on the command line, all units are powers of two.
pub fn size(text: &str) -> Result<u64, SizeError> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|own| *own == unit.trim_end_matches('b').trim_end_matches('i'));
    let bytes = number.trim().parse::<u64>().ok().zip(power);
    bytes.and_then(|(number, power)| number.checked_mul(1 << (10 * power))).ok_or(SizeError)
}
