//! Credentials and limits. A policy says where a secret comes from, and never holds one.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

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
}
