//! The answers that the broker gives itself.

use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::{Response, StatusCode};

use super::body::Body;
use crate::dial::UpstreamError;

pub fn error_response(error: UpstreamError) -> Response<Body> {
    let refusal = match error {
        UpstreamError::Denied(refusal) => refusal,
        UpstreamError::Failed(reason) => return answer(StatusCode::BAD_GATEWAY, &reason, ""),
    };
    let status = match &*refusal.rule {
        // What the clients that can do without a WebSocket take as their cue.
        _ if refusal.has_fallback => StatusCode::UPGRADE_REQUIRED,
        "malformed" => StatusCode::BAD_REQUEST,
        "rate" => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::FORBIDDEN,
    };
    let remedy = refusal
        .remedy
        .map(|remedy| format!("To allow it, the sandbox's owner can {remedy:.500}\n"));
    let mut response = answer(status, &refusal.reason, &remedy.unwrap_or_default());
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    response
}

/// The reason is in the status line too, because many clients show only that.
fn answer(status: StatusCode, reason: &str, more: &str) -> Response<Body> {
    let reason = reason.replace(|c: char| !(' '..='~').contains(&c), "?");
    let mut response = Response::new(Body::text(format!("casemate: {reason:.500}\n{more}")));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    let phrase =
        format!("{} (casemate: {reason:.300})", status.canonical_reason().unwrap_or_default());
    ReasonPhrase::try_from(phrase).map(|phrase| response.extensions_mut().insert(phrase)).ok();
    response
}
