//! Fields such as `_method`, which frameworks take in place of a request's own method.
//!
//! Servers parse forms in many ways, so nothing is parsed here. All that some server ignores is
//! dropped, and the field is looked for in what is left.

use std::collections::BTreeSet;

/// Those of HTTP and of WebDAV, and what caches and frameworks add.
pub const METHODS: [&str; 22] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "TRACE",
    "CONNECT",
    "QUERY",
    "COPY",
    "LOCK",
    "MKCOL",
    "MOVE",
    "PROPFIND",
    "PROPPATCH",
    "REPORT",
    "SEARCH",
    "UNLOCK",
    "LINK",
    "UNLINK",
    "PURGE",
];
/// In lower case, with `_` for `-` and `.`.
const FIELDS: [&str; 8] = [
    "_method",
    "__method",
    "__method_override__",
    "_httpmethod",
    "$httpmethod",
    "x_http_method",
    "x_http_method_override",
    "x_method_override",
];
/// More than a field's name takes, with all that marks it as one.
const OVERLAP: usize = 64;
/// More than an escape takes.
const ESCAPE: usize = 8;

/// Looks through a query or a body, piece by piece.
pub struct Form {
    syntax: Syntax,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    UrlEncoded,
    Multipart,
    Json,
}

/// The methods that a target's query asks for.
pub fn in_target(target: &str) -> Vec<String> {
    let methods =
        |(_, query): (_, &str)| Form::new(Syntax::UrlEncoded).start(query.as_bytes(), true);
    target.split_once('?').and_then(methods).unwrap_or_default()
}

impl Form {
    pub(crate) fn new(syntax: Syntax) -> Self {
        Self { syntax, text: "&".into() }
    }

    /// The methods that the start of a body asks for. None if it ends within such a field.
    pub fn start(&mut self, bytes: &[u8], is_whole: bool) -> Option<Vec<String>> {
        self.append(bytes);
        let mut methods = BTreeSet::new();
        for mut value in self.fields() {
            if self.syntax == Syntax::Multipart {
                // The part's other headers come first. Each search is bounded, as fields may be many.
                let near = &value[..value.len().min(16 * OVERLAP)];
                value = value[near.find("\n\n")?..].trim_start();
            }
            let length = value.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(value.len());
            if !is_whole && value.len() < length + ESCAPE {
                return None;
            }
            methods.extend(METHODS.iter().find(|own| own.eq_ignore_ascii_case(&value[..length])));
        }
        self.forget();
        Some(methods.into_iter().map(|own: &&str| own.to_string()).collect())
    }

    /// Whether a later piece completes the name of such a field, whatever its value.
    pub fn has_field(&mut self, piece: &[u8]) -> bool {
        let known = self.fields().count();
        self.append(piece);
        let is_found = self.fields().count() > known;
        self.forget();
        is_found
    }

    fn forget(&mut self) {
        self.text = self.text[self.text.len().saturating_sub(OVERLAP)..].into();
    }

    /// What follows the name of each.
    fn fields(&self) -> impl Iterator<Item = &str> {
        let (openers, closers): (&[_], &[_]) = match self.syntax {
            Syntax::UrlEncoded => (&["&"], &["="]),
            Syntax::Multipart => (&[";name=", ":name=", "\nname=", "content_id:"], &["\n", ";"]),
            Syntax::Json => (&["\""], &["\":\""]),
        };
        let value = move |rest| {
            let mut rests = FIELDS.iter().filter_map(|name| str::strip_prefix(rest, name));
            rests.find_map(|rest| {
                let value = closers.iter().find_map(|closer| rest.strip_prefix(closer))?;
                Some(if self.syntax == Syntax::Multipart { rest } else { value })
            })
        };
        let starts = openers.iter().flat_map(|opener| self.text.match_indices(opener));
        starts.filter_map(move |(at, opener)| value(&self.text[at + opener.len()..]))
    }

    fn append(&mut self, bytes: &[u8]) {
        let escape = if self.syntax == Syntax::Json { "\\u00" } else { "%" };
        for byte in bytes {
            self.push(*byte);
            let Some(start) = self.text.len().checked_sub(escape.len() + 2) else { continue };
            let digits = self.text[start..].strip_prefix(escape);
            if let Some(byte) = digits.and_then(|own| u8::from_str_radix(own, 16).ok()) {
                self.text.truncate(start);
                // An escaped separator separates nothing.
                self.push(if b"&;=%\"\\:\n".contains(&byte) { b'?' } else { byte });
            }
        }
    }

    fn push(&mut self, byte: u8) {
        self.text.push(match (byte, self.syntax) {
            (b'\n', Syntax::Multipart) => '\n',
            (b'"' | b'\'' | b'\\', Syntax::Multipart) => return,
            (b'\0' | b'\t'..=b'\r' | b' ' | b'+' | b'[' | b']', _) => return,
            (b';', Syntax::UrlEncoded) => '&',
            (b'.' | b'-', _) => '_',
            (0x80.., _) => '?',
            _ => byte.to_ascii_lowercase().into(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::Syntax::{Json, Multipart, UrlEncoded};
    use super::*;

    const PART: &str =
        "--b\r\nContent-Disposition: form-data; name=\"_method\"\r\nA: b\r\n\r\nDELETE\r\n--b--";

    #[test]
    fn a_field_is_found_in_any_spelling_and_wherever_the_body_is_cut() {
        for (syntax, body) in [
            (UrlEncoded, "_method=DELETE"),
            (UrlEncoded, "a=%ff;%5FMethod=dele%74e&b=1"),
            (UrlEncoded, "a=1&++.method[]=+delete"),
            (UrlEncoded, "%24httpMethod=DELETE"),
            (UrlEncoded, "X-HTTP-Method-Override=DELETE"),
            (Multipart, PART),
            (Json, r#"{"a": 1, "\u005fmethod" : "D\u0045LETE"}"#),
        ] {
            let body = body.as_bytes();
            assert_eq!(Form::new(syntax).start(body, true).unwrap(), ["DELETE"]);
            for (start, rest) in (0..body.len()).map(|at| body.split_at(at)) {
                let mut form = Form::new(syntax);
                let is_caught = form.start(start, false).is_none_or(|own| own == ["DELETE"]);
                assert!(
                    is_caught || rest.chunks(1).any(|piece| form.has_field(piece)),
                    "{start:?}"
                );
            }
        }
    }

    #[test]
    fn a_mention_is_no_field() {
        for (syntax, body) in [
            (UrlEncoded, "payment_method=delete&user[_method]=DELETE&_method=getUser"),
            (UrlEncoded, "next=%2Fx%3Fa%3D1%26_method%3DDELETE"),
            (Multipart, "<input type=\"hidden\" name=\"_method\"\n\nDELETE"),
            (Json, r#"{"text": "{\"_method\":\"DELETE\"} &_method=DELETE"}"#),
        ] {
            assert_eq!(Form::new(syntax).start(body.as_bytes(), true), Some(Vec::new()), "{body}");
        }
    }
}
