//! Byte ranges (RFC 9110, 14), by which a guest could fetch a secret in parts that no search finds.
//!
//! The server is asked for a margin on each side, as long as the longest secret. So a secret that
//! touches the guest's range arrives whole. It is replaced, and then the margins are cut off.

use std::io;

use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderValue};
use hyper::http::response::Parts;
use hyper::{HeaderMap, StatusCode};

/// Azure's takes precedence there.
const RANGE_HEADERS: [&str; 2] = ["x-ms-range", "range"];
/// They would describe the wider range, and give its bytes away to a guest that guesses them one by one.
const PART_DIGESTS: [&str; 3] = ["content-digest", "content-md5", "x-ms-content-crc64"];

/// What the guest asked for.
#[derive(Clone, Copy)]
pub enum ByteRange {
    /// The first byte, and the last unless that is the file's.
    Span(u64, Option<u64>),
    /// So many bytes at the end.
    Suffix(u64),
}

/// The part of a body that the guest gets.
pub struct Window {
    skip: u64,
    left: u64,
    /// Its last piece waits for the body's end, or hyper would drop the server's connection.
    pub last: Vec<u8>,
}

/// Marks a 403 for a widened range, and then the request that asks again for the guest's own. Hugging
/// Face's Xet and S3's clients sign the range, so that no other can be had.
#[derive(Clone)]
pub struct SignedRange;

/// Whether a request asks for a range, in any unit.
pub fn is_requested(headers: &HeaderMap) -> bool {
    RANGE_HEADERS.into_iter().any(|name| headers.contains_key(name))
}

/// Adds the margins to a request. One for several ranges becomes one for all, which a client must accept.
pub fn widen(headers: &mut HeaderMap, margin: u64) -> Option<ByteRange> {
    let name = RANGE_HEADERS.into_iter().find(|name| in_bytes(headers.get(*name)).is_some())?;
    let value = headers.remove(name)?;
    let range = match in_bytes(Some(&value))?.split_once('-')? {
        ("", length) => ByteRange::Suffix(length.parse().ok()?),
        (first, "") => ByteRange::Span(first.parse().ok()?, None),
        (first, last) => ByteRange::Span(first.parse().ok()?, Some(last.parse().ok()?)),
    };
    // Servers read these as signed numbers.
    let plus_margin = |number: u64| number.saturating_add(margin).min(u64::MAX >> 1).to_string();
    let wider = match range {
        ByteRange::Span(first, Some(last)) if last < first => return None,
        ByteRange::Span(first, last) => {
            format!(
                "{}-{}",
                first.saturating_sub(margin),
                last.map(plus_margin).unwrap_or_default()
            )
        }
        ByteRange::Suffix(length) => format!("-{}", plus_margin(length)),
    };
    headers.insert(name, format!("bytes={wider}").try_into().ok()?);
    Some(range)
}

/// Makes a response's head that of the guest's own range. It goes by what the server sent, however
/// that was asked for, and fails for a part without its margins. `None` if nothing is to be cut off.
pub fn narrow(
    head: &mut Parts,
    asked: Option<ByteRange>,
    margin: u64,
) -> io::Result<Option<Window>> {
    let unsearchable =
        || io::Error::other("the server sent a byte range that cannot be searched for secrets");
    let is_partial = head.status == StatusCode::PARTIAL_CONTENT;
    let Some(part) = in_bytes(head.headers.get(CONTENT_RANGE)) else {
        // Otherwise it is whole, or in some other unit, such as the rows of a table.
        let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
        let is_multipart = kind.is_some_and(|kind| kind.starts_with(b"multipart/"));
        return if is_partial && (is_multipart || asked.is_some()) {
            Err(unsearchable())
        } else {
            Ok(None)
        };
    };
    let (sent, total) = content_range(part).ok_or_else(unsearchable)?;
    // A client takes a 200 for the whole file, as after a stale `If-Range`.
    if !is_partial && sent.start == 0 && Some(sent.end) == total {
        return Ok(None);
    }
    let wanted = match asked.unwrap_or(ByteRange::Span(sent.start, None)) {
        ByteRange::Span(first, last) => first..last.unwrap_or(u64::MAX).saturating_add(1),
        ByteRange::Suffix(length) => {
            total.ok_or_else(unsearchable)?.saturating_sub(length)..u64::MAX
        }
    };
    if let Some(total) = total.filter(|total| wanted.start >= *total) {
        head.status = StatusCode::RANGE_NOT_SATISFIABLE;
        head.headers.remove(CONTENT_LENGTH);
        return cut(head, format!("*/{total}"), 0, 0);
    }
    let safe_start = if sent.start == 0 { 0 } else { sent.start.saturating_add(margin) };
    let safe_end = if Some(sent.end) == total { sent.end } else { sent.end.saturating_sub(margin) };
    let given = wanted.start..wanted.end.min(safe_end);
    // Only a client that asked for a range, and is told the total, can see that it has less.
    let is_cut_unseen =
        given.end < wanted.end.min(sent.end) && (asked.is_none() || total.is_none());
    if given.start < safe_start || given.is_empty() || is_cut_unseen {
        return Err(unsearchable());
    }
    if given == sent {
        return Ok(None);
    }
    let length = given.end - given.start;
    let total = total.map_or("*".into(), |total| total.to_string());
    head.headers.insert(CONTENT_LENGTH, length.into());
    cut(
        head,
        format!("{}-{}/{total}", given.start, given.end - 1),
        given.start - sent.start,
        length,
    )
}

fn cut(head: &mut Parts, range: String, skip: u64, left: u64) -> io::Result<Option<Window>> {
    head.headers
        .insert(CONTENT_RANGE, format!("bytes {range}").try_into().map_err(io::Error::other)?);
    for name in PART_DIGESTS {
        head.headers.remove(name);
    }
    Ok(Some(Window { skip, left, last: Vec::new() }))
}

impl Window {
    /// What can be passed on of the body's next piece.
    pub fn trim(&mut self, mut piece: Vec<u8>) -> Vec<u8> {
        let skipped =
            piece.drain(..piece.len().min(self.skip.try_into().unwrap_or(usize::MAX))).len();
        self.skip -= skipped as u64;
        piece.truncate(self.left.try_into().unwrap_or(usize::MAX));
        self.left -= piece.len() as u64;
        if self.left == 0 {
            self.last.append(&mut piece);
        }
        piece
    }
}

/// What follows the unit, if that is `bytes`.
fn in_bytes(value: Option<&HeaderValue>) -> Option<&str> {
    let (unit, rest) = value?.to_str().ok()?.split_once(['=', ' '])?;
    unit.eq_ignore_ascii_case("bytes").then(|| rest.trim())
}

/// The bytes that were sent, and the file's length if the server knows it.
fn content_range(text: &str) -> Option<(std::ops::Range<u64>, Option<u64>)> {
    let (span, total) = text.split_once('/')?;
    let (first, last) = span.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, total.parse().ok()))
}
