//! Reads a request's body before the decision, where that turns on it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use casemate_policy::{BODY_LIMIT, Content, Form, Policy, Reader};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Body as _;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::body::Body;
use super::head::tokens;
use super::policy_request::PolicyRequest;
use super::prompt::{self, Coding};
use crate::refusal::Refusal;

/// The most bodies that are held at once. Further requests wait.
const HELD_LIMIT: usize = 32;
/// The most bytes, in all, of those that are larger than [`BODY_LIMIT`].
const LARGE_LIMIT: usize = 64 << 20;
/// How long a request has to get its turn, and to send what must be read.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Inspector {
    slots: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    /// Held while a prompt is unpacked and read, which takes memory of its own.
    turn: Arc<Mutex<()>>,
}

/// What has been read. It keeps its place until it has been sent or dropped.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    _slot: Option<OwnedSemaphorePermit>,
    memory: Option<OwnedSemaphorePermit>,
}

/// A body that is being read. Once this is dropped, the body gives all of its bytes again.
struct Reading<'a> {
    body: &'a mut Body,
    held: Held,
    trailers: Option<HeaderMap>,
    is_whole: bool,
    deadline: Instant,
}

/// Why a body cannot be read.
type Unreadable = &'static str;

impl Inspector {
    pub fn new() -> Self {
        let [slots, bytes] = [HELD_LIMIT, LARGE_LIMIT].map(|count| Semaphore::new(count).into());
        Self { slots, bytes, turn: Arc::default() }
    }

    /// Adds to `policy_request` what the body asks for. If part of that was refused and the rest can do
    /// without it, that part is taken out of the body, and its refusal is returned.
    pub async fn inspect(
        &self,
        policy: &Policy,
        policy_request: &mut PolicyRequest,
        headers: &mut HeaderMap,
        body: &mut Body,
    ) -> Result<Option<Refusal>, Refusal> {
        let mut withheld = None;
        let content = match policy.reader(policy_request.request()) {
            Some(Reader::Calls) => self.calls(headers, body).await,
            Some(Reader::Prompt) => {
                withheld = prompt::live_search(policy, policy_request.request(), headers);
                self.prompt(headers, body, &mut withheld).await
            }
            None if body.is_end_stream() => return Ok(None),
            None => {
                let kind = kind(headers);
                let Some(form) = policy.form(policy_request.request(), kind.unwrap_or_default())
                else {
                    return Ok(None);
                };
                let methods = self.overrides(form, headers, body).await.map_err(|why| {
                    let reason = format!("the request's body could override its method, and {why}");
                    Refusal::new("unreadable", reason)
                })?;
                policy_request.overrides.extend(methods);
                return Ok(None);
            }
        };
        let withheld = withheld.filter(|_| content.is_ok());
        policy_request.content = Some(content.unwrap_or_else(Content::unreadable));
        Ok(withheld)
    }

    async fn calls(&self, headers: &HeaderMap, body: &mut Body) -> Result<Content, Unreadable> {
        let kind = plain_kind(headers)?;
        let mut reading = self.begin(body).await?;
        loop {
            if let Some(content) = Content::read(kind, &reading.held.bytes, reading.is_whole) {
                return Ok(content);
            }
            // Looking after each piece would let many small ones cost much.
            reading.fill((2 * reading.held.bytes.len()).clamp(1, BODY_LIMIT + 1)).await?;
        }
    }

    /// What is not read here is looked through as it passes.
    async fn overrides(
        &self,
        mut form: Form,
        headers: &HeaderMap,
        body: &mut Body,
    ) -> Result<Vec<String>, Unreadable> {
        // What states no length, and is not plainly a form, may be a stream that waits for answers.
        let is_stream =
            !plain_kind(headers)?.contains("form") && body.size_hint().exact().is_none();
        let mut reading = self.begin(body).await?;
        reading.fill(if is_stream { 0 } else { BODY_LIMIT }).await?;
        let methods = form.start(&reading.held.bytes, reading.is_whole);
        reading.body.form = Some(form);
        methods.ok_or("its field for that cannot be read")
    }

    /// `withheld` is kept only if the prompt was changed for it.
    async fn prompt(
        &self,
        headers: &mut HeaderMap,
        body: &mut Body,
        withheld: &mut Option<Refusal>,
    ) -> Result<Content, Unreadable> {
        let kind = kind(headers)?.to_owned();
        let coding = Coding::of(headers)?;
        let limit = Reader::Prompt.limit();
        let offline = withheld.is_some();
        let length = body.size_hint().exact().and_then(|own| usize::try_from(own).ok());
        if length.is_some_and(|length| length > limit) {
            return Err(prompt::TOO_LARGE);
        }
        let mut reading = self.begin(body).await?;
        reading.fill(BODY_LIMIT + 1).await?;
        // A prompt that is changed goes on unpacked.
        let may_grow = offline && coding != Coding::Identity;
        if may_grow || !reading.is_whole {
            let most = length.filter(|_| !may_grow).unwrap_or(limit);
            let memory = self.bytes.clone().acquire_many_owned(most.try_into().unwrap_or(u32::MAX));
            reading.held.memory = reading.in_time(memory).await?.ok();
            reading.held.bytes.reserve_exact(most.saturating_sub(reading.held.bytes.len()));
            reading.fill(limit + 1).await?;
        }
        if !reading.is_whole {
            return Err(prompt::TOO_LARGE);
        }
        let turn = reading.in_time(self.turn.clone().lock_owned()).await?;
        let mut held = std::mem::take(&mut reading.held);
        // On a thread of its own, so that other streams go on meanwhile.
        let read = tokio::task::spawn_blocking(move || {
            let read = prompt::read(&kind, coding, &mut held.bytes, offline);
            held.trim();
            drop(turn);
            (held, read)
        });
        let (held, read) = read.await.or(Err("the broker could not read it"))?;
        reading.held = held;
        let (content, is_changed) = read?;
        if is_changed {
            headers.remove(CONTENT_ENCODING);
            headers.insert(CONTENT_LENGTH, reading.held.bytes.len().into());
        } else {
            *withheld = None;
        }
        Ok(content)
    }

    async fn begin<'a>(&self, body: &'a mut Body) -> Result<Reading<'a>, Unreadable> {
        let is_whole = body.is_end_stream();
        let deadline = Instant::now() + READ_TIMEOUT;
        let mut reading =
            Reading { body, held: Held::default(), trailers: None, is_whole, deadline };
        reading.held._slot = reading.in_time(self.slots.clone().acquire_owned()).await?.ok();
        Ok(reading)
    }
}

impl Reading<'_> {
    /// Reads until it has `length` bytes, or all.
    async fn fill(&mut self, length: usize) -> Result<(), Unreadable> {
        while !self.is_whole && self.held.bytes.len() < length {
            let frame = timeout_at(self.deadline, self.body.frame()).await.or(Err(LATE))?;
            match frame.transpose().or(Err("it breaks off"))?.map(|own| own.into_data()) {
                Some(Ok(data)) => self.held.bytes.extend_from_slice(&data),
                Some(Err(last)) => self.trailers = last.into_trailers().ok(),
                None => self.is_whole = true,
            }
        }
        Ok(())
    }

    async fn in_time<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Unreadable> {
        timeout_at(self.deadline, work).await.or(Err(LATE))
    }
}

const LATE: Unreadable = "it has not come within 60 seconds";

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let held = std::mem::take(&mut self.held);
        let bytes = if held.bytes.is_empty() { Bytes::new() } else { Bytes::from_owner(held) };
        self.body.put_back(bytes, self.trailers.take());
    }
}

impl Held {
    /// Gives back the room that it has not needed.
    fn trim(&mut self) {
        if let Some(memory) = &mut self.memory {
            self.bytes.shrink_to_fit();
            drop(memory.split(memory.num_permits().saturating_sub(self.bytes.len())));
        }
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn plain_kind(headers: &HeaderMap) -> Result<&str, Unreadable> {
    let kind = kind(headers)?;
    (Coding::of(headers) == Ok(Coding::Identity)).then_some(kind).ok_or("it is compressed")
}

/// The `Content-Type`, unless a server could read the body in another way than that says.
fn kind(headers: &HeaderMap) -> Result<&str, Unreadable> {
    let mut kinds = headers.get_all(CONTENT_TYPE).iter();
    let kind = kinds.next().map_or(Ok(""), |own| own.to_str());
    let has_twin = headers.keys().any(|name| name.as_str().starts_with("content_"));
    let is_dropped = tokens(headers, "connection").any(|name| name.starts_with("content-"));
    if tokens(headers, "upgrade").any(|own| own == "websocket") {
        return Err("it would go on as a WebSocket");
    }
    let is_plain = kinds.next().is_none() && !has_twin && !is_dropped;
    kind.ok().filter(|_| is_plain).ok_or("its Content-Type is ambiguous")
}
