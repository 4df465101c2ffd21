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
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;

use super::credentials::{Credentials, Secret};
use super::failure::Failure;
use super::transport::{Transport, is_loopback};

/// The longest answer from a token server.
const ANSWER_LIMIT: usize = 1 << 20;

/// A client that has whatever the registry asked for.
pub(super) struct Session {
    pub(super) client: Client,
    pub(super) auth: RegistryAuth,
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
    let (protocol, greeting) = greet(transport).await?;
    let headers =
        greeting.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
    let challenges: Vec<_> =
        headers.flat_map(|text| ChallengeParser::new(text).flatten()).collect();
    let offered = |scheme| challenges.iter().find(|own| own.scheme.eq_ignore_ascii_case(scheme));
    let client = transport.oci_client(protocol)?;
    let auth = match (offered("Bearer"), offered("Basic"), &credentials.secret) {
        (Some(_), _, Secret::Access(token)) => bearer(Some(token.clone()))?,
        (Some(challenge), ..) => {
            bearer(token(transport, credentials, repository, challenge, greeting.url()).await?)?
        }
        (None, Some(_), Secret::Password { user, password }) => {
            let basic = RegistryTokenType::Basic(user.clone(), password.clone());
            client.tokens.insert(repository, RegistryOperation::Pull, basic).await;
            RegistryAuth::Anonymous
        }
        _ if greeting.status() == StatusCode::UNAUTHORIZED => return Err(Failure::Unauthorized),
        _ => RegistryAuth::Anonymous,
    };
    client.store_auth_if_needed(repository.resolve_registry(), &auth).await;
    Ok(Session { client, auth })
}

/// Asks for the API's root, which draws the challenge. Only loopback may do without TLS.
async fn greet(transport: &Transport) -> Result<(ClientProtocol, Response), Failure> {
    let mut url = Url::parse(&format!("https://{}/v2/", transport.host))
        .map_err(|error| Failure::Lasting(error.into()))?;
    let (protocol, greeting) =
        match transport.http.get(url.clone()).send().await.map_err(Failure::from) {
            Err(Failure::Passing(_)) if is_loopback(&url) => {
                url = Url::parse(&format!("http://{}/v2/", transport.host)).unwrap_or(url);
                (ClientProtocol::Http, transport.http.get(url).send().await?)
            }
            Err(Failure::Passing(why))
                if why.root_cause().to_string().contains("corrupt message") =>
            {
                let why = anyhow!("it does not speak TLS, and plain HTTP is only for loopback");
                return Err(Failure::Lasting(why));
            }
            greeting => (ClientProtocol::Https, greeting?),
        };
    match Failure::status(greeting.status()) {
        failure @ Failure::Passing(_) => Err(failure),
        _ => Ok((protocol, greeting)),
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
    let realm = realm.context("its token server has no HTTPS address").map_err(Failure::Lasting)?;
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
    let (mut response, mut body) = (request.send().await?, Vec::new());
    match response.status() {
        StatusCode::OK => (),
        // This is how OAuth refuses a refresh token.
        StatusCode::BAD_REQUEST => return Err(Failure::Unauthorized),
        status => return Err(Failure::status(status)),
    }
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > ANSWER_LIMIT {
            return Err(Failure::Lasting(anyhow!("its token server's answer is too long")));
        }
    }
    let answer = serde_json::from_slice::<Answer>(&body).ok();
    Ok(answer
        .and_then(|answer| answer.token.filter(|token| !token.is_empty()).or(answer.access_token)))
}

fn bearer(token: Option<String>) -> Result<RegistryAuth, Failure> {
    let token = token.filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
    token
        .map(RegistryAuth::Bearer)
        .context("there is no usable token for it")
        .map_err(Failure::Lasting)
}
