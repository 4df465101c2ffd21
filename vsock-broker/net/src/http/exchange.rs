//! One request: decided, recorded, given its secrets, sent, and answered.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use casemate_record::BrokerEvent;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use tokio::sync::oneshot;

use super::admission::{Admission, Loans, lent};
use super::body::Body;
use super::clipping::Clipping;
use super::head::{self, METHOD_LIMIT, TARGET_LIMIT};
use super::ledger::{Ledger, Way};
use super::refusal::{failed, refused};
use super::{Link, Tasks, Web, websocket};
use crate::canaries::BodySearch;
use crate::credentials::{Disguises, Filter, Scrubber};
use crate::egress::Stop;
use crate::recorder::Recorded;
use crate::traffic::{Refusal, allow};

/// How long the body of a refused request is read for. A client that is still sending when the
/// connection closes may never read why.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// How long a request counts as on its way once its last byte has been handed over.
const SETTLING: Duration = Duration::from_secs(1);
/// How long an answer has to start once the client has closed. It may only have half-closed.
const HALF_CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// The most of a URL that is recorded. The longest target fits, with any scheme, host and port.
const URL_LIMIT: usize = TARGET_LIMIT + 300;

impl Web {
    pub(super) async fn exchange(
        self: &Arc<Self>,
        link: &Link,
        request: Request<Incoming>,
    ) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let traffic = &self.dialer.traffic;
        let request = self.requests.fetch_add(1, Ordering::Relaxed);
        let sending = traffic.sending();
        let mut question = match self.dialer.canaries.check_head(request, &head).await {
            Ok(contained) => contained.map_or_else(|| link.question(&head), Err),
            Err(error) => return failed(&error.to_string()),
        };
        let mut body = Body::new(body);
        if let Ok(asked) = &mut question {
            let policy = traffic.policy.get();
            let headers = &mut head.headers;
            match self.inspector.inspect(&policy, asked, headers, &mut body).await {
                Ok(None) => {}
                Ok(Some(part)) => {
                    traffic.record_soon(BrokerEvent::Refuse { decision: part.decision() })
                }
                Err(refusal) => question = Err(refusal),
            }
        }
        let content = question.as_ref().ok().and_then(|own| own.content.as_ref());
        let acts = content.map_or(Vec::new(), |own| own.acts().into());
        let policy = traffic.policy.get();
        let admitted = question.and_then(|question| self.admit(&policy, question, &head, &body));
        let admitted = admitted.map_err(|refusal| link.qualify(refusal, &policy, &head));
        let search = self.dialer.canaries.body_search(request);
        let brief = |text: &str, limit| text[..text.floor_char_boundary(limit)].to_owned();
        let event = BrokerEvent::HttpRequest {
            request,
            method: brief(head.method.as_str(), METHOD_LIMIT),
            url: brief(&link.url(&head), URL_LIMIT),
            credentials: admitted.as_ref().map(|own| lent(&own.loans.asked)).unwrap_or_default(),
            acts,
            decision: admitted.as_ref().map_or_else(Refusal::decision, |own| allow(own.rule)),
        };
        let response = match (traffic.recorder.permit(head, event).await, admitted) {
            (Err(error), _) => failed(&error.to_string()),
            (Ok(head), Err(refusal)) => {
                drop(sending);
                drain(head.get(), body, search).await;
                refused(&refusal)
            }
            (Ok(head), Ok(Admission { loans, warrant, place, .. })) => {
                let ledger = Arc::new(Ledger::new(traffic.clone(), request, warrant, place));
                if policy.capture().is_some() {
                    ledger.clip(Clipping::new(self.album.clone(), link.host.clone(), head.get()));
                }
                let mut body = body.relayed(ledger.clone(), Way::Out, None);
                let (watcher, body_gone) = oneshot::channel();
                (body.watcher, body.search) = (Some(watcher), search);
                let settle = async {
                    let _ = body_gone.await;
                    tokio::time::sleep(SETTLING).await;
                    drop(sending);
                    std::future::pending().await
                };
                let result = tokio::select! {
                    biased;
                    error = ledger.warrant.revoked() => Err(Stop::Denied(Refusal::new("changed", error.to_string()))),
                    result = self.relay(link, (request, loans), head, body, &ledger) => result,
                    never = settle => never,
                    () = link.abandoned() => Err(Stop::Failed("the client closed its connection".into())),
                };
                result.inspect_err(|stop| ledger.note_error(&stop.to_string())).unwrap_or_else(
                    |stop| match stop {
                        Stop::Denied(refusal) => refused(&refusal),
                        Stop::Failed(reason) => failed(&reason),
                    },
                )
            }
        };
        link.heads.expect_another();
        response
    }

    async fn relay(
        self: &Arc<Self>,
        link: &Link,
        (request, Loans { asked, may_echo }): (u64, Loans<'_>),
        head: Recorded<Parts>,
        body: Body,
        ledger: &Arc<Ledger>,
    ) -> Result<Response<Body>, Stop> {
        let fail = |error: &dyn std::error::Error| Stop::Failed(error.to_string());
        let mut head = head.into_inner();
        let is_http2 = head.version == Version::HTTP_2;
        let upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| head::is_websocket(&head.headers));
        link.forward(&mut head, upgrade.is_some(), !body.is_end_stream())
            .map_err(|error| fail(&error))?;

        // A placeholder that may not be swapped goes on as the harmless text that it is.
        let mut sent = Disguises::default();
        for (credential, bound) in asked {
            let decision = bound.as_ref().map_or_else(Refusal::decision, |(rule, _)| allow(rule));
            let event = BrokerEvent::CredentialUse {
                request,
                credential: credential.name().into(),
                decision,
            };
            let credential = self
                .dialer
                .traffic
                .recorder
                .permit(credential, event)
                .await
                .map_err(|error| fail(&error))?;
            if let Ok((_, terms)) = bound {
                self.vault
                    .lend(&credential, terms, &mut head.headers, &mut sent)
                    .await
                    .map_err(|error| fail(&error))?;
            }
        }
        let is_searched = !self.vault.is_empty();
        let is_captured = self.dialer.traffic.policy.get().capture().is_some();
        // Part of a compressed body could not be unpacked.
        let asks_gzip = !may_echo
            && !is_captured
            && head.method != Method::HEAD
            && !head.headers.contains_key(header::RANGE)
            && head::tokens(&head.headers, "accept-encoding").any(|own| own.starts_with("gzip"));
        if is_searched || is_captured {
            let coding = if asks_gzip { "gzip" } else { "identity" };
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(coding));
        }
        if is_searched {
            head.headers.remove("grpc-accept-encoding");
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        }
        let response = self.upstream.send(Request::from_parts(head, body), is_http2).await;
        match (response, self.vault.scrubber(sent, may_echo)) {
            (Ok(response), scrubber) => {
                let keeps_archives = !may_echo && !asks_gzip;
                self.answer(response, upgrade, scrubber, keeps_archives, ledger)
                    .map_err(|error| fail(&error))
            }
            // An error can quote the server.
            (Err(Stop::Failed(reason)), Some(scrubber)) => Err(Stop::Failed(
                String::from_utf8_lossy(&scrubber.disguises.scrub(reason.as_bytes())).into(),
            )),
            (Err(stop), _) => Err(stop),
        }
    }

    fn answer(
        &self,
        response: Response<Incoming>,
        upgrade: Option<OnUpgrade>,
        scrubber: Option<Scrubber>,
        keeps_archives: bool,
        ledger: &Arc<Ledger>,
    ) -> std::io::Result<Response<Body>> {
        let (mut head, body) = response.into_parts();
        ledger.note_status(head.status);
        head.version = Version::HTTP_11;
        let mut filter = None;
        if let Some(scrubber) = &scrubber {
            let has_body = !body.is_end_stream();
            filter =
                Some(Filter::new(scrubber.clone(), keeps_archives, &mut head.headers, has_body)?)
                    .filter(|_| has_body);
            scrubber.disguises.scrub_headers(&mut head.headers);
            head.extensions.remove::<ReasonPhrase>();
        }
        let is_switching = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if is_switching {
            let ends = upgrade
                .zip(head.extensions.remove::<OnUpgrade>())
                .filter(|_| head::is_websocket(&head.headers));
            let ends = ends.ok_or_else(|| {
                std::io::Error::other("the server switched to a protocol that was not asked for")
            })?;
            let tunnel = websocket::tunnel(ends, scrubber, ledger.clone());
            hyper::rt::Executor::execute(&Tasks(self.dialer.traffic.clone()), tunnel);
        }
        head::strip_hop_by_hop(&mut head.headers, is_switching);
        Ok(Response::from_parts(head, Body::new(body).relayed(ledger.clone(), Way::In, filter)))
    }
}

impl Link {
    async fn abandoned(&self) {
        let _ = self.guest_sending.clone().changed().await;
        tokio::time::sleep(HALF_CLOSE_LIMIT).await;
    }
}

/// HTTP/2 needs none of this, nor does a client that waits to be told to send. Their bodies are
/// read only to look for canaries, and briefly, since such a stream may never end.
async fn drain(head: &Parts, mut body: Body, mut search: Option<BodySearch>) {
    let is_waiting = head.headers.contains_key(header::EXPECT) && !body.has_begun();
    let is_needed = head.version != Version::HTTP_2 && !is_waiting;
    if is_needed || search.is_some() {
        let read = async {
            while let Some(Ok(frame)) = body.frame().await {
                let _ = frame.data_ref().zip(search.as_mut()).map(|(data, own)| own.feed(data));
            }
        };
        let _ =
            tokio::time::timeout(if is_needed { DRAIN_LIMIT } else { DRAIN_LIMIT / 5 }, read).await;
    }
}
