//! Answers a registry's challenge (distribution's spec/auth/token.md and oauth.md).
//!
//! oci-client can do this too, but has no identity tokens, would send a password to a token server
//! over plain HTTP, and panics on a token that is not fit for a header.

use anyhow::{Context, anyhow};
use http_auth::{ChallengeParser, ChallengeRef};
use oci_client::client::ClientProtocol;
use oci_client::secrets::RegistryAuth;
use oci_client::token_cache::RegistryTokenType;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use super::credentials::{Credentials, Secret};
use super::failure::{Failure, tls_error};
use super::transport::{Transport, document, is_loopback};

/// A way in to the registry.
pub(super) struct Session {
    /// For blobs.
    pub(super) client: Client,
    /// The API's root.
    root: Url,
    auth: RegistryAuth,
}

impl Session {
    pub(super) fn get(&self, transport: &Transport, path: &str) -> RequestBuilder {
        let request = transport.http.get(format!("{}{path}", self.root));
        match &self.auth {
            RegistryAuth::Anonymous => request,
            RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
            RegistryAuth::Bearer(token) => request.bearer_auth(token),
        }
    }
}

#[derive(Deserialize)]
struct Answer {
    token: Option<String>,
    access_token: Option<String>,
}

pub(super) async fn log_in(
    transport: &Transport,
    credentials: &Credentials,
    repository: &Reference,
) -> Result<Session, Failure> {
    let (root, response) = ping(transport).await?;
    let headers =
        response.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
    let challenges: Vec<_> =
        headers.flat_map(|text| ChallengeParser::new(text).flatten()).collect();
    let offered =
        |scheme| challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
    let protocol =
        if root.scheme() == "http" { ClientProtocol::Http } else { ClientProtocol::Https };
    let client = transport.oci_client(protocol)?;
    let auth = match (offered("Bearer"), offered("Basic"), &credentials.secret) {
        (Some(_), _, Secret::Access(token)) => bearer(Some(token.clone()))?,
        (Some(challenge), ..) => {
            bearer(token(transport, credentials, repository, challenge, &root).await?)?
        }
        (None, Some(_), Secret::Password { user, password }) => {
            let basic = RegistryTokenType::Basic(user.clone(), password.clone());
            client.tokens.insert(repository, RegistryOperation::Pull, basic).await;
            RegistryAuth::Basic(user.clone(), password.clone())
        }
        _ if response.status() == StatusCode::UNAUTHORIZED => return Err(Failure::Unauthorized),
        _ => RegistryAuth::Anonymous,
    };
    // Told to be anonymous, oci-client would ping the registry again before each request.
    if auth != RegistryAuth::Anonymous {
        client.store_auth_if_needed(repository.resolve_registry(), &auth).await;
    }
    Ok(Session { client, root, auth })
}

/// Asks for the API's root, which draws the challenge. Only loopback may do without TLS.
async fn ping(transport: &Transport) -> Result<(Url, Response), Failure> {
    let root = |scheme| {
        let url = Url::parse(&format!("{scheme}://{}/v2/", transport.host));
        url.context("the registry's address is not valid").map_err(Failure::Permanent)
    };
    let mut url = root("https")?;
    let sent = transport.http.get(url.clone()).send().await;
    let tls_error = sent.as_ref().err().and_then(|error| tls_error(error));
    let lacks_tls = matches!(tls_error, Some(rustls::Error::InvalidMessage(_)));
    let response = match sent.map_err(Failure::from) {
        Err(Failure::Transient(_)) if is_loopback(&url) => {
            url = root("http")?;
            transport.http.get(url.clone()).send().await?
        }
        Err(Failure::Transient(_)) if lacks_tls => {
            let why = anyhow!("it does not speak TLS, and plain HTTP is only for loopback");
            return Err(Failure::Permanent(why));
        }
        response => response?,
    };
    tracing::debug!(scheme = url.scheme(), host = transport.host, status = %response.status(), "the registry answered");
    match Failure::status(response.status()) {
        failure @ Failure::Transient(_) => Err(failure),
        _ => Ok((url, response)),
    }
}

async fn token(
    transport: &Transport,
    credentials: &Credentials,
    repository: &Reference,
    challenge: &ChallengeRef<'_>,
    registry: &Url,
) -> Result<Option<String>, Failure> {
    let parameter = |wanted| {
        let found = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.to_unescaped())
    };
    let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
    let realm =
        realm.filter(|url| url.scheme() == "https" || is_loopback(url) && is_loopback(registry));
    let realm =
        realm.context("its token server has no HTTPS address").map_err(Failure::Permanent)?;
    let mut fields = vec![("scope", format!("repository:{}:pull", repository.repository()))];
    fields.extend(parameter("service").map(|service| ("service", service)));
    let request = match &credentials.secret {
        Secret::Identity(token) => {
            let oauth = [
                ("grant_type", "refresh_token"),
                ("client_id", "casemate"),
                ("refresh_token", token),
            ];
            fields.extend(oauth.map(|(name, value)| (name, value.into())));
            transport.http.post(realm).form(&fields)
        }
        Secret::Password { user, password } => {
            transport.http.get(realm).query(&fields).basic_auth(user, Some(password))
        }
        Secret::None | Secret::Access(_) => transport.http.get(realm).query(&fields),
    };
    let response = request.send().await?;
    // This is how OAuth refuses a refresh token.
    if response.status() == StatusCode::BAD_REQUEST {
        return Err(Failure::Unauthorized);
    }
    let answer = serde_json::from_slice::<Answer>(&document(response).await?).ok();
    Ok(answer
        .and_then(|answer| answer.token.filter(|token| !token.is_empty()).or(answer.access_token)))
}

fn bearer(token: Option<String>) -> Result<RegistryAuth, Failure> {
    let token = token.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
    token
        .map(RegistryAuth::Bearer)
        .context("there is no usable token for it")
        .map_err(Failure::Permanent)
}
