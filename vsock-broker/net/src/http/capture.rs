//! The start of a response's body, for a run that keeps its evidence.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use casemate_policy::{Host, Policy};
use casemate_protocol::evidence::{self, Evidence, ITEM_LIMIT, Omission, RUN_LIMIT, Subject};
use hyper::Method;
use hyper::http::request::Parts;

/// The bytes that all captures hold or have handed in. Its limit bounds their memory too.
#[derive(Clone, Default)]
pub struct CaptureBudget(Arc<AtomicUsize>);

pub struct BodyCapture {
    budget: CaptureBudget,
    host: Host,
    method: Method,
    path: String,
    content: Result<Vec<u8>, Omission>,
    truncated: bool,
}

impl BodyCapture {
    pub fn new(budget: CaptureBudget, host: Host, head: &Parts) -> Self {
        let method = head.method.clone();
        let path = head.uri.path().into();
        Self { budget, host, method, path, content: Ok(Vec::new()), truncated: false }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        let (Ok(content), false) = (&mut self.content, self.truncated) else { return };
        let room = RUN_LIMIT - self.budget.0.load(Ordering::Relaxed);
        let taken = &bytes[..bytes.len().min(ITEM_LIMIT - content.len()).min(room)];
        self.budget.0.fetch_add(taken.len(), Ordering::Relaxed);
        content.extend(taken);
        self.truncated = taken.len() < bytes.len();
        if evidence::is_binary(content) {
            self.omit(Omission::Binary);
        } else if content.is_empty() && self.truncated {
            self.omit(Omission::Full);
        }
    }

    pub fn finish(mut self, request: u64, policy: &Policy) -> Evidence {
        let Self { host, method, path, .. } = &self;
        let body = self.content.as_deref();
        let is_model = policy.capture.as_ref().is_some_and(|capture| {
            capture.is_model_reply(host, method.as_str(), path, body.unwrap_or_default())
        });
        if is_model {
            self.omit(Omission::Model);
        }
        let Self { content, truncated, .. } = self;
        Evidence { subject: Subject::Response(request), content, truncated }
    }

    fn omit(&mut self, why: Omission) {
        let held = std::mem::replace(&mut self.content, Err(why)).unwrap_or_default();
        self.budget.0.fetch_sub(held.len(), Ordering::Relaxed);
        self.truncated = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_is_bounded_and_what_is_left_out_is_free() {
        let policy = Policy::parse("p", b"version = 1\nevidence.capture = 'bodies'").unwrap();
        let budget = CaptureBudget::default();
        let clip = |path: &str, byte: u8| {
            let head = hyper::Request::post(path).body(()).unwrap().into_parts().0;
            let mut capture = BodyCapture::new(budget.clone(), "a.test".parse().unwrap(), &head);
            (0..3).for_each(|_| capture.add(&vec![byte; ITEM_LIMIT / 2]));
            let Evidence { content, truncated, .. } = capture.finish(0, &policy);
            content.map(|content| (content.len(), truncated))
        };
        assert_eq!(clip("/", 0), Err(Omission::Binary));
        assert_eq!(clip("/v1/chat/completions", b'a'), Err(Omission::Model));
        for _ in 0..RUN_LIMIT / ITEM_LIMIT {
            assert_eq!(clip("/", b'a'), Ok((ITEM_LIMIT, true)));
        }
        assert_eq!(clip("/", b'a'), Err(Omission::Full));
    }
}
