//! The tables `[credentials.NAME]`.

use serde::Deserialize;
use toml::Spanned;

use super::{Parser, Result, Text};
use crate::credential::{Credential, Names, Source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [credentials.NAME] table")]
pub(super) struct CredentialEntry {
    from: Option<Source>,
    guest_env: Option<Spanned<Names>>,
    lifetime: Option<Text>,
    headers: Option<Spanned<Names>>,
    #[serde(default)]
    basic_user: bool,
}

impl Parser<'_> {
    pub(super) fn credential(&self, source: String, entry: CredentialEntry) -> Result<Credential> {
        let names = |key, names: Spanned<Names>, check: fn(&str) -> _| {
            let span = names.span();
            let names = names.into_inner().list();
            let names: Result<Vec<_>, &str> = names.iter().map(|own| check(own)).collect();
            names.map_err(|why| self.error(span, format!("`{key}` {why}")))
        };
        let variables = |own| names("guest_env", own, variable);
        let time =
            |text: &str| humantime::parse_duration(text).or(Err("is not a time such as \"50m\""));
        Ok(Credential {
            source,
            from: entry.from,
            headers: entry.headers.map(|own| names("headers", own, header)).transpose()?,
            basic_user: entry.basic_user,
            guest_env: entry.guest_env.map(variables).transpose()?.unwrap_or_default(),
            lifetime: entry.lifetime.map(|text| self.value(&text, time)).transpose()?,
        })
    }
}

impl Credential {
    /// Fills in what this one leaves open.
    pub(super) fn complete(&mut self, other: Self) {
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

/// The text is not repeated in the error: it may be the secret itself.
pub(super) fn variable(text: &str) -> Result<String, &'static str> {
    let is_name = text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| text.into()).ok_or("takes the name of a variable, such as API_KEY")
}

fn header(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    is_name
        .then(|| text.to_ascii_lowercase())
        .ok_or("takes the names of headers, such as X-Api-Key")
}
