//! A model behind an endpoint of OpenAI's kind.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Client, Url};
use serde_json::{Map, Value};

/// The variable that holds the endpoint's key. A flag would show in the list of processes.
const KEY: &str = "CASEMATE_JUDGE_KEY";
const PATH: &str = "/chat/completions";
const ANSWER_LIMIT: usize = 1 << 20;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// Also ask this model about paraphrase and overstatement. It is sent the material
    #[arg(long, value_name = "NAME", requires = "model_url")]
    model: Option<String>,
    /// Its OpenAI-compatible API, such as http://127.0.0.1:8000/v1. A key goes in CASEMATE_JUDGE_KEY
    #[arg(long, value_name = "URL", requires = "model")]
    model_url: Option<String>,
    /// How long it has for each answer
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = crate::units::duration)]
    model_timeout: Duration,
}

pub struct Endpoint {
    name: String,
    url: Url,
    key: Option<String>,
    client: Client,
    runtime: tokio::runtime::Runtime,
}

impl ModelArgs {
    /// Nothing is sent yet.
    pub fn endpoint(&self) -> Result<Option<Endpoint>> {
        let Some((name, url)) = self.model.clone().zip(self.model_url.as_ref()) else {
            return Ok(None);
        };
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.context("--model-url must start with http:// or https://")?;
        let base = url.path().trim_end_matches('/').trim_end_matches(PATH);
        url.set_path(&format!("{base}{PATH}"));
        // This fails only if there is a provider already.
        let _ = casemate_uploader::provider().install_default();
        let client = Client::builder().redirect(reqwest::redirect::Policy::none());
        let key = std::env::var(KEY).ok().map(|key| key.trim().to_owned());
        Ok(Some(Endpoint {
            name,
            url,
            key: key.filter(|key| !key.is_empty()),
            client: client.timeout(self.model_timeout).build()?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        }))
    }
}

impl Endpoint {
    /// Sends a chat-completions request, and returns the body of the response.
    pub fn complete(&self, request: Map<String, Value>) -> Result<String> {
        self.runtime.block_on(self.post(request.into()))
    }

    async fn post(&self, mut body: Value) -> Result<String> {
        body["model"] = self.name.as_str().into();
        let mut request =
            self.client.post(self.url.clone()).header("content-type", "application/json");
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        // The URL may hold a password, and the body of a refusal the key.
        let sent = request.body(body.to_string()).send().await;
        let mut response = sent.map_err(reqwest::Error::without_url)?;
        let mut answer = Vec::new();
        ensure!(response.status().is_success(), "its endpoint answered {}", response.status());
        while let Some(piece) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            answer.extend(piece);
            ensure!(answer.len() <= ANSWER_LIMIT, "its answer is longer than 1 MiB");
        }
        Ok(String::from_utf8(answer)?)
    }
}
