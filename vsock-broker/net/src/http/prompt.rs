//! Unpacks and reads a request to a model.

use std::io::{self, Read};

use casemate_policy::{Content, Policy, Reader, Request};
use flate2::bufread::{GzDecoder, ZlibDecoder};
use hyper::HeaderMap;
use hyper::header::CONTENT_ENCODING;
use memchr::memmem;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use super::head::tokens;
use crate::refusal::Refusal;

pub const TOO_LARGE: &str = "it is larger than 50 MiB";
/// The largest window that a client may use (RFC 9659).
const ZSTD_WINDOW: u64 = 8 << 20;
/// How Codex asks for live search, and for search in the provider's cache. Within a string, the
/// quotes would be escaped.
const LIVE: &[u8] = br#""external_web_access":true"#;
const CACHED: &[u8] = br#""external_web_access":false"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Coding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
}

impl Coding {
    pub fn of(headers: &HeaderMap) -> Result<Self, &'static str> {
        let mut names = tokens(headers, CONTENT_ENCODING.as_str()).filter(|own| own != "identity");
        match (names.next().as_deref(), names.next()) {
            (None, _) => Ok(Self::Identity),
            (Some("gzip"), None) => Ok(Self::Gzip),
            (Some("deflate"), None) => Ok(Self::Deflate),
            (Some("zstd"), None) => Ok(Self::Zstd),
            _ => Err("it is compressed, and not once with gzip, deflate or zstd"),
        }
    }

    /// Up to a byte more than `limit`. Nothing may follow the stream, as servers differ about that.
    fn unpack(self, mut packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
        let decoder: Box<dyn Read> = match self {
            Self::Identity => Box::new(&mut packed),
            Self::Gzip => Box::new(GzDecoder::new(&mut packed)),
            Self::Deflate => Box::new(ZlibDecoder::new(&mut packed)),
            Self::Zstd => {
                let mut frames = FrameDecoder::new();
                frames.set_max_window_size(ZSTD_WINDOW);
                let decoder = StreamingDecoder::new_with_decoder(&mut packed, frames);
                Box::new(decoder.map_err(io::Error::other)?)
            }
        };
        let mut plain = Vec::new();
        decoder.take(limit as u64 + 1).read_to_end(&mut plain)?;
        let is_sound = packed.is_empty() || plain.len() > limit;
        is_sound.then_some(plain).ok_or(io::ErrorKind::InvalidData.into())
    }
}

/// The refusal of live search, if this is Codex and it may not have that. It asks by itself whenever
/// its own sandbox is off, and cannot go on after a refusal. Other clients ask on purpose, and are told.
pub fn live_search(policy: &Policy, request: Request, headers: &HeaderMap) -> Option<Refusal> {
    tokens(headers, "originator").find(|name| name.starts_with("codex"))?;
    let content = Content::from_acts(vec!["use web_search".into()]);
    let denial = policy.decide_request(Request { content: Some(&content), ..request }).err()?;
    let mut refusal = Refusal::from(denial).quiet_if(true);
    refusal.reason += ", so Codex searches only the provider's cache";
    Some(refusal)
}

/// What a body asks for, and whether it was changed. If so it is unpacked. With `offline`, live
/// search is first turned off where Codex turns it on. The decision rests on what is then read.
pub fn read(
    kind: &str,
    coding: Coding,
    body: &mut Vec<u8>,
    offline: bool,
) -> Result<(Content, bool), &'static str> {
    let unpack = || coding.unpack(body, Reader::Prompt.limit());
    let unpacked = (coding != Coding::Identity).then(unpack).transpose();
    let mut unpacked = unpacked.or(Err("its compression is broken, or more follows it"))?;
    let plain = unpacked.as_mut().unwrap_or(body);
    let live = offline.then(|| memmem::rfind(plain, LIVE)).flatten();
    if let Some(at) = live {
        plain.splice(at..at + LIVE.len(), CACHED.iter().copied());
    }
    let content = Reader::Prompt.read(kind, plain, true).ok_or(TOO_LARGE)?;
    if let (Some(plain), Some(_)) = (unpacked, live) {
        *body = plain;
    }
    Ok((content, live.is_some()))
}
