//! Reads the start of a request's body before the decision, for a rule that looks inside.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use casemate_policy::{BODY_LIMIT, Content};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Body as _;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::body::Body;
use super::head::tokens;

/// The most bodies that are held at once. Further requests wait.
const HELD_LIMIT: usize = 32;
/// How long a request has to get its turn, and to send what must be read.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub struct Reader(Arc<Semaphore>);

/// What has been read. It keeps its place until it has been sent or dropped.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    place: Option<OwnedSemaphorePermit>,
}

impl Reader {
    pub fn new() -> Self {
        Self(Semaphore::new(HELD_LIMIT).into())
    }

    /// The body still gives all of its bytes afterwards.
    pub async fn read(&self, headers: &HeaderMap, body: &mut Body) -> Content {
        let kind = match kind(headers) {
            Ok(kind) => kind,
            Err(why) => return Content::unreadable(why),
        };
        let (mut held, mut trailers) = (Held::default(), None);
        let reading = async {
            held.place = self.0.clone().acquire_owned().await.ok();
            let (mut is_whole, mut next_look) = (body.is_end_stream(), 0);
            loop {
                // Looking after each piece would let many small ones cost much.
                if is_whole || held.bytes.len() >= next_look {
                    if let Some(content) = Content::read(kind, &held.bytes, is_whole) {
                        return content;
                    }
                    next_look = (2 * held.bytes.len()).clamp(1, BODY_LIMIT + 1);
                }
                match body.frame().await.map(|frame| frame.map(|own| own.into_data())) {
                    Some(Ok(Ok(data))) => held.bytes.extend_from_slice(&data),
                    Some(Ok(Err(last))) => trailers = last.into_trailers().ok(),
                    Some(Err(_)) => return Content::unreadable("it breaks off"),
                    None => is_whole = true,
                }
            }
        };
        let content = tokio::time::timeout(TIME_LIMIT, reading).await;
        body.put_back(
            if held.bytes.is_empty() { Bytes::new() } else { Bytes::from_owner(held) },
            trailers,
        );
        content.unwrap_or_else(|_| Content::unreadable("it has not come within 60 seconds"))
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The `Content-Type`, unless a server could read the body in another way than that says.
fn kind(headers: &HeaderMap) -> Result<&str, &'static str> {
    let mut kinds = headers.get_all(CONTENT_TYPE).iter();
    let kind = kinds.next().map_or(Ok(""), |own| own.to_str());
    let has_twin = headers.keys().any(|name| name.as_str().starts_with("content_"));
    let is_dropped = tokens(headers, "connection").any(|name| name.starts_with("content-"));
    if tokens(headers, "upgrade").any(|own| own == "websocket") {
        Err("it would go on as a WebSocket")
    } else if tokens(headers, CONTENT_ENCODING.as_str()).any(|own| own != "identity") {
        Err("it is compressed")
    } else {
        let is_plain = kinds.next().is_none() && !has_twin && !is_dropped;
        kind.ok().filter(|_| is_plain).ok_or("its Content-Type is ambiguous")
    }
}
