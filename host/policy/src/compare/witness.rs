//! What a comparison finds.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The answer to whether one policy allows anything that another does not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    /// What only the new one allows.
    pub widenings: Vec<Widening>,
    /// The rules for which there is no proof either way, each with the reason.
    pub undecided: Vec<String>,
}

/// One thing that only the new policy allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Widening {
    /// The source of the new policy's rule.
    pub rule: String,
    /// The thing.
    pub witness: Witness,
    /// The credentials that it may carry, and could not before.
    pub credentials: Vec<String>,
    /// Why the old policy refuses it.
    pub before: String,
}

/// Something that a sandbox could do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's line covers its fields")]
pub enum Witness {
    /// Send an HTTP request. It has a body where a rule reads that.
    Request { host: String, port: u16, method: String, target: String, body: Option<String> },
    /// Send bytes that nothing reads.
    Stream { host: String, port: u16 },
    /// Open a connection, which may end up at `address`.
    Connection { host: String, port: u16, address: Option<SocketAddr> },
    /// Talk to a server that only the private CA in `file` vouches for.
    Authority { host: String, port: u16, file: String },
    /// Read or write a path of the host, perhaps only on the more generous `term` of its share.
    File { path: String, writes: bool, term: Option<String> },
    /// Go past the old value of a key of `[limits]`, up to `value` or without end.
    Limit { key: String, value: Option<u64> },
    /// Have a credential's secret put in a further `place`: a header, or part of one.
    Header { credential: String, place: String },
    /// As a ceiling, let `run` be given this flag.
    Flag { flag: String },
    /// Have the host run a program for a credential.
    Command { words: Vec<String> },
}

impl Comparison {
    /// Whether it is proved that the new policy allows nothing more.
    pub fn is_no_wider(&self) -> bool {
        self.widenings.is_empty() && self.undecided.is_empty()
    }
}

impl Widening {
    pub(super) fn new(rule: &str, witness: Witness, before: impl ToString) -> Self {
        Self { rule: rule.into(), witness, credentials: Vec::new(), before: before.to_string() }
    }
}

impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.witness.fmt(f)?;
        self.credentials.iter().try_for_each(|name| write!(f, ", with the credential {name}"))
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |host: &str, port| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        match self {
            Self::Request { host, port, method, target, body } => {
                match port {
                    443 if !host.contains(':') => write!(f, "{method} https://{host}{target}"),
                    80 if !host.contains(':') => write!(f, "{method} http://{host}{target}"),
                    _ => write!(f, "{method} https://{}{target}", place(host, port)),
                }?;
                let mut body = body.iter().filter(|body| !body.is_empty());
                body.try_for_each(|body| write!(f, " with the body {body}"))
            }
            Self::Stream { host, port } => write!(f, "any bytes to tcp://{}", place(host, port)),
            Self::Connection { host, port, address } => {
                write!(f, "a connection to {}", place(host, port))?;
                address.iter().try_for_each(|address| write!(f, " that leads to {address}"))
            }
            Self::Authority { host, port, file } => {
                write!(f, "a server at {} that the CA in {file} vouches for", place(host, port))
            }
            Self::File { path, writes, term } => {
                write!(f, "{} {path}", if *writes { "a write to" } else { "a read of" })?;
                term.iter().try_for_each(|term| write!(f, " under `{term}`"))
            }
            Self::Limit { key, value: Some(value) } => write!(f, "`limits.{key}` of {value}"),
            Self::Limit { key, value: None } => write!(f, "no `limits.{key}`"),
            Self::Header { credential, place } => {
                write!(f, "the credential {credential} in {place}")
            }
            Self::Flag { flag } => flag.fmt(f),
            Self::Command { words } => write!(f, "a run of {words:?} on the host"),
        }
    }
}
