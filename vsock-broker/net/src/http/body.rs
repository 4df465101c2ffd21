//! Bodies, passed on piece by piece as they are asked for.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use casemate_policy::Form;
use hyper::HeaderMap;
use hyper::body::{Frame, Incoming, SizeHint};
use tokio::sync::oneshot;

use super::response_record::{Direction, ResponseRecord};
use crate::canaries::BodySearch;
use crate::credentials::Filter;

type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

#[derive(Default)]
pub struct Body {
    /// Until it has ended.
    source: Option<Incoming>,
    /// What has come from the source and has yet to go through the filter.
    pending: Bytes,
    trailers: Option<HeaderMap>,
    filter: Option<Filter>,
    record: Option<(Arc<ResponseRecord>, Direction)>,
    pub search: Option<BodySearch>,
    /// Looks through what has yet to come from the source.
    pub form: Option<Form>,
    /// Dropped with the body.
    pub watcher: Option<oneshot::Sender<()>>,
}

impl Body {
    pub fn text(text: String) -> Self {
        let mut body = Self::default();
        body.pending = text.into();
        body
    }

    pub fn new(source: Incoming) -> Self {
        let mut body = Self::default();
        body.source = Some(source);
        body
    }

    /// From here on it is counted, and passes only while its request's authorization stands.
    pub fn relayed(
        mut self,
        record: Arc<ResponseRecord>,
        direction: Direction,
        filter: Option<Filter>,
    ) -> Self {
        self.record = Some((record, direction));
        self.filter = filter;
        self
    }

    /// Has it give again all that it has given.
    pub fn put_back(&mut self, data: Bytes, trailers: Option<HeaderMap>) {
        self.pending = data;
        self.trailers = trailers.or(self.trailers.take());
    }

    pub fn has_begun(&self) -> bool {
        !self.pending.is_empty()
    }

    fn next(&mut self, context: &mut Context) -> Polled {
        if let Some((record, _)) = &self.record {
            record.authorization.poll_revoked(context)?;
        }
        loop {
            let data = match (&mut self.filter, &mut self.source) {
                (Some(filter), _) if !self.pending.is_empty() => {
                    filter.step(&mut self.pending)?.into()
                }
                (None, _) if !self.pending.is_empty() => std::mem::take(&mut self.pending),
                (_, Some(source)) => {
                    let frame = ready!(hyper::body::Body::poll_frame(Pin::new(source), context));
                    match frame.transpose().map_err(io::Error::other)?.map(Frame::into_data) {
                        Some(Ok(data)) => {
                            if self.form.as_mut().is_some_and(|form| form.has_field(&data)) {
                                let why = "the body overrides the method after its first MiB, or in a stream";
                                return Poll::Ready(Some(Err(io::Error::other(why))));
                            }
                            self.pending = data;
                        }
                        last => {
                            self.trailers =
                                last.and_then(|frame| frame.err()?.into_trailers().ok());
                            self.source = None;
                        }
                    }
                    continue;
                }
                (Some(filter), None) => {
                    self.trailers = self.trailers.take().and_then(|own| filter.trailers(own));
                    let rest = filter.finish()?;
                    self.filter = None;
                    rest.into()
                }
                (None, None) => {
                    return Poll::Ready(self.trailers.take().map(Frame::trailers).map(Ok));
                }
            };
            if !data.is_empty() {
                return self.pass(data);
            }
        }
    }

    fn pass(&mut self, data: Bytes) -> Polled {
        self.search.iter_mut().try_for_each(|search| search.feed(&data))?;
        self.record.iter().for_each(|(record, direction)| record.note_bytes(*direction, &data));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let frame = ready!(self.next(context));
        if let (Some(Err(error)), Some((record, _))) = (&frame, &self.record) {
            // It can quote the server.
            let text = super::upstream::explain(error).into_bytes();
            let clean =
                self.filter.as_ref().map(|filter| filter.redactor.replacements.redact(&text));
            record.note_error(&String::from_utf8_lossy(&clean.unwrap_or(text)));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let is_drained =
            self.pending.is_empty() && self.trailers.is_none() && self.filter.is_none();
        is_drained && self.source.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.source.as_ref().map_or(Some(0), |source| source.size_hint().exact());
        let rest = rest.filter(|_| self.filter.is_none());
        let whole = rest.and_then(|rest| rest.checked_add(self.pending.len() as u64));
        whole.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let is_cut =
            self.source.as_ref().is_some_and(|source| !hyper::body::Body::is_end_stream(source));
        if let (Some((record, Direction::In)), true) = (&self.record, is_cut) {
            record.note_error("the guest did not take all of the answer");
        }
    }
}
