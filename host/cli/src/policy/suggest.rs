//! `casemate policy suggest`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;
use casemate_policy::{Content, QUIET, Suggestions};
use casemate_state::Home;
use serde_json::{Value, json};

use super::RunArgs;
use super::standing::Standing;
use super::url::Url;
use crate::events::text::plain;
use crate::{YES, note, say, say_json};

pub fn run(home: &Home, args: &RunArgs) -> Result<u8> {
    let Standing { directory, policy, .. } = Standing::read(home, &args.run, &args.keys)?;
    let mut rules = Suggestions::new(&policy);
    let mut others = BTreeMap::<String, u64>::new();
    for event in casemate_record::entries(&directory)? {
        let event = event?;
        if event["decision"] == "deny"
            && event["rule"] != QUIET
            && add(&mut rules, &event).is_none()
        {
            *others.entry(plain(&event["kind"])).or_default() += 1;
        }
    }
    let other = |(kind, count)| format!("{count} of the kind {kind}: see `casemate events`");
    let left_out = rules.left_out().map(String::from).chain(others.into_iter().map(other));
    let left_out = Vec::from_iter(left_out);
    let text = rules.to_string();
    if args.json {
        say_json(&json!({ "policy": text, "left_out": left_out }).to_string())?;
    } else {
        text.lines().try_for_each(say)?;
        left_out.iter().for_each(|what| note(&format!("no rule for {what}")));
    }
    Ok(YES)
}

/// None if it is no denial that an egress rule decides.
fn add(rules: &mut Suggestions, event: &Value) -> Option<()> {
    let text = |name: &str| event[name].as_str();
    let host = || text("host")?.parse().ok();
    match text("kind")? {
        "dns.query" => rules.query(&host()?),
        "net.connect" => {
            let address = text("address").and_then(|own| own.parse::<SocketAddr>().ok());
            let port = event["port"].as_u64()?.try_into().ok()?;
            rules.connection(&host()?, port, address.map(|own| own.ip()));
        }
        "http.request" => {
            let acts = event["acts"].as_array().map(|all| all.iter().map(plain).collect());
            let content = acts.map(Content::from_acts);
            rules.request(
                Url::parse(text("url")?).ok()?.request(text("method")?, content.as_ref())?,
            );
        }
        "broker.refuse" => {
            let (endpoint, _) =
                text("remedy")?.strip_prefix("pass --allow ")?.split_once("/tcp,")?;
            let Url { host, port, .. } = Url::parse(&format!("tcp://{endpoint}")).ok()?;
            rules.stream(&host, port);
        }
        _ => return None,
    }
    Some(())
}
