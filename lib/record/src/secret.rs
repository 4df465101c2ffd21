//! The forms in which a secret can turn up.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// An encoded form that is shorter would turn up in innocent data more often than the secret.
const SHORTEST_ENCODING: usize = 8;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// A secret as servers commonly write it: in JSON, in a URL, and in base64 after any number of
/// other bytes. Each comes with what can stand for it there.
pub fn encodings(secret: &str, placeholder: &str) -> Vec<[String; 2]> {
    let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
    let in_url = |set| utf8_percent_encode(secret, set).to_string();
    let lower = in_url(RESERVED).replace("%2F", "%2f").replace("%2B", "%2b").replace("%3D", "%3d");
    let escaped = [json.replace('/', "\\/"), json, in_url(RESERVED), in_url(IN_PATH), lower];
    let encoded = (0..3).map(|shift| [secret, placeholder].map(|text| base64_core(text, shift)));
    let url_safe =
        encoded.clone().map(|pair| pair.map(|text| text.replace('+', "-").replace('/', "_")));
    let escaped = escaped.map(|form| [form, placeholder.into()]);
    let all = escaped.into_iter().chain(encoded).chain(url_safe);
    all.filter(|[form, _]| form.len() >= SHORTEST_ENCODING.min(secret.len())).collect()
}

/// The characters of `text` in base64 that do not depend on its neighbours.
fn base64_core(text: &str, shift: usize) -> String {
    let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..shift], text.as_bytes()].concat());
    encoded.get((shift * 8).div_ceil(6)..(shift + text.len()) * 8 / 6).unwrap_or_default().into()
}
