//! What went wrong with a request, and whether another try may help.
//!
//! No message holds a URL, since a redirect's is signed, or what a server said, which could repeat
//! the credentials that it was sent.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use anyhow::anyhow;
use oci_client::errors::{OciDistributionError, OciErrorCode};
use reqwest::StatusCode;

/// How often a request may be woken before it has its answer: see [`bounded`].
const MAX_POLLS: usize = 256;
const NOT_FOUND: &str = "the registry does not have it: check the name and the tag";

pub(super) enum Failure {
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
    Unauthorized,
}

/// oci-client reads the body of an error whole, with no limit. But the connection runs on the same
/// thread as this and hands over one buffer, of up to 408 KiB, at a time. So a limit on polls is a
/// limit on memory. A real answer takes a few dozen at most.
pub(super) async fn bounded<T>(
    request: impl Future<Output = Result<T, OciDistributionError>>,
) -> Result<T, Failure> {
    let mut request = pin!(request);
    let mut polls = 0;
    poll_fn(|context| {
        polls += 1;
        if polls > MAX_POLLS {
            return Poll::Ready(Err(Failure::Permanent(anyhow!(
                "the registry's answer is too long"
            ))));
        }
        request.as_mut().poll(context).map_err(Failure::from)
    })
    .await
}

impl Failure {
    pub(super) fn status(status: StatusCode) -> Self {
        let answered = anyhow!("the registry answered {status}");
        match status.as_u16() {
            401 | 403 => Self::Unauthorized,
            404 => Self::Permanent(anyhow!(NOT_FOUND)),
            429 => {
                Self::Transient(answered.context("it limits pulls: wait, or use `docker login`"))
            }
            408 | 500 | 502.. => Self::Transient(answered),
            _ => Self::Permanent(answered),
        }
    }

    /// The innermost error, which names no URL.
    pub(super) fn cause(mut error: &dyn Error) -> anyhow::Error {
        while let Some(source) = error.source() {
            error = source;
        }
        anyhow!("{:.300}", error.to_string())
    }
}

/// The TLS error among an error's sources, if there is one.
pub(super) fn tls_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // `io::Error::source` skips the error that it wraps.
    let source = match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
        None => error.source(),
    };
    error.downcast_ref().or_else(|| tls_error(source?))
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let host = error.url().and_then(|url| url.host_str()).unwrap_or("the registry").to_owned();
        let error = error.without_url();
        let cause = Self::cause(&error);
        if let Some(rustls::Error::InvalidCertificate(_)) = tls_error(&error) {
            return Self::Permanent(anyhow!(
                "cannot trust {host}: {cause}. If it has a private CA, put that in \
                 ~/.docker/certs.d/REGISTRY/ca.crt"
            ));
        }
        let cause = cause.context(format!("no answer from {host}"));
        if error.is_builder() || error.is_redirect() {
            Self::Permanent(cause)
        } else {
            Self::Transient(cause)
        }
    }
}

impl From<OciDistributionError> for Failure {
    fn from(error: OciDistributionError) -> Self {
        use {OciDistributionError as Oci, OciErrorCode as Code};
        let status = match error {
            Oci::RequestError(error) => return error.into(),
            Oci::UnauthorizedError { .. } => StatusCode::UNAUTHORIZED,
            Oci::ServerError { code, .. } => code.try_into().unwrap_or(StatusCode::BAD_GATEWAY),
            // For these, oci-client keeps the registry's own code and not the status.
            Oci::RegistryError { envelope, .. } => match envelope.errors.first().map(|e| &e.code) {
                Some(Code::Unauthorized | Code::Denied) => StatusCode::FORBIDDEN,
                Some(Code::Toomanyrequests) => StatusCode::TOO_MANY_REQUESTS,
                Some(
                    Code::ManifestUnknown | Code::NameUnknown | Code::BlobUnknown | Code::NotFound,
                ) => StatusCode::NOT_FOUND,
                _ => StatusCode::BAD_REQUEST,
            },
            error => return Self::Permanent(Self::cause(&error)),
        };
        Self::status(status)
    }
}
