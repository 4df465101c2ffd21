//! Looks for canaries in what the guest asks for.

use std::io;
use std::sync::Arc;

use casemate_policy::{Canary, Host, Policy, Response};
use casemate_record::{BrokerEvent, CanaryLocation};
use hyper::http::request::Parts;
use memchr::memmem::Finder;

use crate::credentials::login;
use crate::refusal::Refusal;
use crate::shared::Shared;

pub struct Canaries {
    /// Each with a search for its token, unless it is a decoy host.
    all: Vec<(Canary, Option<Finder<'static>>)>,
    shared: Arc<Shared>,
}

/// The search of one request's body, across its pieces.
pub struct BodySearch {
    canaries: Arc<Canaries>,
    request: u64,
    /// The end of what has passed, where a token could have begun.
    tail: Vec<u8>,
    found: Vec<usize>,
}

impl Canaries {
    pub fn new(policy: &Policy, tokens: &[String], shared: Arc<Shared>) -> Self {
        let finder = |token: &String| (!token.is_empty()).then(|| Finder::new(token).into_owned());
        let all = policy.canaries.iter().cloned().zip(tokens.iter().map(finder)).collect();
        Self { all, shared }
    }

    /// Records each canary that a host is or holds. Gives a refusal if one calls for more than that.
    pub async fn check_host(&self, host: &Host) -> io::Result<Option<Refusal>> {
        let name = host.to_string();
        let touched = self.select(|canary, token| canary.is_host(host) || holds(token, &name));
        self.record(&touched, CanaryLocation::Host, &name).await
    }

    /// The same for a request's target and headers.
    pub async fn check_head(&self, request: u64, head: &Parts) -> io::Result<Option<Refusal>> {
        let touched = self.select(|_, token| {
            let in_value =
                |value| holds(token, value) || login(value).is_some_and(|own| holds(token, own));
            head.uri.path_and_query().is_some_and(|target| holds(token, target.as_str()))
                || head.headers.iter().any(|(name, value)| holds(token, name) || in_value(value))
        });
        self.record(&touched, CanaryLocation::Head, &format!("request {request}")).await
    }

    /// None if there is no token to look for.
    pub fn body_search(self: &Arc<Self>, request: u64) -> Option<BodySearch> {
        (self.longest() > 0).then(|| BodySearch {
            canaries: self.clone(),
            request,
            tail: Vec::new(),
            found: Vec::new(),
        })
    }

    fn longest(&self) -> usize {
        let tokens = self.all.iter().flat_map(|(_, token)| token);
        tokens.map(|token| token.needle().len()).max().unwrap_or(0)
    }

    fn select(&self, is_touched: impl Fn(&Canary, &Option<Finder>) -> bool) -> Vec<usize> {
        (0..self.all.len()).filter(|n| is_touched(&self.all[*n].0, &self.all[*n].1)).collect()
    }

    async fn record(
        &self,
        touched: &[usize],
        seen_in: CanaryLocation,
        place: &str,
    ) -> io::Result<Option<Refusal>> {
        for &canary in touched {
            let touch = BrokerEvent::CanaryTouch { canary, seen_in, place: place.into() };
            self.shared.recorder.submit(touch, self.refusal(&[canary]).is_some()).await?;
        }
        Ok(self.refusal(touched))
    }

    fn refusal(&self, touched: &[usize]) -> Option<Refusal> {
        let is_fatal =
            touched.iter().any(|number| self.all[*number].0.response != Response::Record);
        is_fatal.then(|| Refusal::new("contained", "the sandbox is being contained"))
    }
}

impl BodySearch {
    /// An error means that this piece must not be sent.
    pub fn feed(&mut self, piece: &[u8]) -> io::Result<()> {
        let canaries = &self.canaries;
        let overlap = self.canaries.longest() - 1;
        self.tail.extend(&piece[..piece.len().min(overlap)]);
        let mut touched =
            canaries.select(|_, token| holds(token, &self.tail) || holds(token, piece));
        if piece.len() > overlap {
            self.tail = piece[piece.len() - overlap..].into();
        }
        self.tail.drain(..self.tail.len().saturating_sub(overlap));
        touched.retain(|number| !self.found.contains(number));
        for &canary in &touched {
            let own = canaries.clone();
            let place = format!("request {}", self.request);
            let record = async move { own.record(&[canary], CanaryLocation::Body, &place).await };
            canaries.shared.spawn(record);
        }
        self.found.extend(touched);
        canaries.refusal(&self.found).map_or(Ok(()), |refusal| Err(io::Error::other(refusal)))
    }
}

fn holds(token: &Option<Finder>, text: impl AsRef<[u8]>) -> bool {
    token.as_ref().is_some_and(|token| token.find(text.as_ref()).is_some())
}
