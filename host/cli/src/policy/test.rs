//! `casemate policy test`.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use casemate_policy::{Denial, Policy, Reader, Request, Route, content_type};
use casemate_state::Home;
use serde::Serialize;
use serde_json::json;

use super::grants::policy_of;
use super::url::Url;
use crate::{NO, YES, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate policy test policy.toml GET https://api.github.com/repos/acme/widgets
  casemate policy test work tcp://db.example.com:5432 --address 10.0.0.7
  casemate policy test policy.toml POST https://mcp.example.com/mcp --body @call.json")]
pub struct Args {
    /// A policy file, or a run
    policy: PathBuf,
    /// The request [default METHOD: GET, or POST with a body]
    #[arg(value_name = "[METHOD] URL", num_args = 1..=2, required = true)]
    request: Vec<String>,
    /// Its body, or @FILE
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// What its host resolves to [default: a public address]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
enum Verdict<'a> {
    Allow { rule: &'a str, credentials: Vec<&'a str> },
    Deny { rule: String, reason: String, remedy: Option<String> },
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let policy = policy_of(home, &args.policy)?;
    let (url, method) = args.request.split_last().context("it needs a URL")?;
    let usual = if args.body.is_some() { "POST" } else { "GET" };
    let method = method.first().map_or(usual.into(), |own| own.to_ascii_uppercase());
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    ensure!(!method.is_empty() && method.bytes().all(is_token), "{method:?} is no HTTP method");
    let url = Url::parse(url)?;
    let body = body(args.body.as_deref().unwrap_or_default())?;
    let verdict = decide(&policy, &url, &method, &body, args.address).unwrap_or_else(|denial| {
        Verdict::Deny {
            rule: denial.rule().into(),
            reason: denial.to_string(),
            remedy: denial.remedy(),
        }
    });
    match &verdict {
        _ if args.json => say_json(&json!(verdict).to_string())?,
        Verdict::Allow { rule, credentials } => {
            say(&format!("allow, by {rule}"))?;
            let line = |name| say(&format!("It may carry the credential {name}."));
            credentials.iter().try_for_each(line)?;
        }
        Verdict::Deny { rule, reason, remedy } => {
            say(&format!("deny, by {rule}: {reason}"))?;
            remedy.iter().try_for_each(|remedy| say(&format!("To allow it, {remedy}")))?;
        }
    }
    Ok(if matches!(verdict, Verdict::Allow { .. }) { YES } else { NO })
}

fn body(body: &str) -> Result<Vec<u8>> {
    let Some(path) = body.strip_prefix('@') else { return Ok(body.into()) };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(Reader::Prompt.limit() as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path}"))?;
    Ok(bytes)
}

/// In the broker's order: the connection, the address, and then what goes over it.
fn decide<'a>(
    policy: &'a Policy,
    url: &'a Url,
    method: &str,
    body: &[u8],
    address: Option<IpAddr>,
) -> Result<Verdict<'a>, Denial> {
    let rule = match (policy.decide_connect(&url.host, url.port)?, address) {
        (Route::Direct(endpoint), _) => endpoint.rule(),
        (Route::Resolve(lookup), Some(ip)) => lookup.admit(ip)?.rule(),
        (Route::Resolve(lookup), None) => lookup.rule(),
    };
    if policy.is_opaque(&url.host, url.port) {
        return Ok(Verdict::Allow { rule, credentials: Vec::new() });
    }
    let Some(request) = url.request(method, None) else {
        let reason = format!("only HTTP may go to {}", url.host.with_port(url.port));
        let remedy = Some("give its rule protocol = \"tcp\"".into());
        return Ok(Verdict::Deny { rule: rule.into(), reason, remedy });
    };
    let content = policy.reader(request).and_then(|own| own.read(content_type(body), body, true));
    let kind = match body.trim_ascii_start() {
        [b'{' | b'[', ..] => "application/json",
        [b'-', b'-', ..] => "multipart/form-data",
        _ => "application/x-www-form-urlencoded",
    };
    let methods = policy.form(request, kind).and_then(|mut form| form.start(body, true));
    let request = Request { content: content.as_ref(), ..request };
    let grant = policy.decide_overridden(request, &methods.unwrap_or_default())?;
    let names = policy.credentials.keys().map(String::as_str);
    let credentials = names.filter(|name| grant.binds(name).is_some()).collect();
    Ok(Verdict::Allow { rule: grant.rule(), credentials })
}
