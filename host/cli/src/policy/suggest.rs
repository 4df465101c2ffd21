//! `casemate policy suggest`.

use std::collections::BTreeMap;

use anyhow::Result;
use casemate_policy::{Content, QUIET};
use casemate_policy_analysis::Suggestions;
use casemate_record::{BrokerEvent, Decision, Entry, Event};
use casemate_state::Home;
use serde_json::json;

use super::RunArgs;
use super::grants::Grants;
use super::url::Url;
use crate::{YES, note, say, say_json};

pub fn run(home: &Home, args: &RunArgs) -> Result<u8> {
    let Grants { directory, policy, .. } = Grants::read(home, &args.run, &args.keys)?;
    let mut rules = Suggestions::new(policy);
    let mut others = BTreeMap::<String, u64>::new();
    for entry in casemate_record::entries(&directory)? {
        let Entry { kind, event, .. } = entry?;
        let is_denied =
            matches!(event.decision(), Some(Decision::Deny { rule, .. }) if rule != QUIET);
        if is_denied && add(&mut rules, event).is_none() {
            *others.entry(kind).or_default() += 1;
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
fn add(rules: &mut Suggestions, event: Event) -> Option<()> {
    let Event::Broker(event) = event else { return None };
    match event {
        BrokerEvent::DnsQuery { host, .. } => rules.query(&host.parse().ok()?),
        BrokerEvent::NetConnect { host, port, address, .. } => {
            rules.connection(&host.parse().ok()?, port, address.map(|address| address.ip()));
        }
        BrokerEvent::HttpRequest { method, url, acts, .. } => {
            let content = (!acts.is_empty()).then(|| Content::from_acts(acts));
            rules.request(Url::parse(&url).ok()?.request(&method, content.as_ref())?);
        }
        BrokerEvent::Refuse { decision: Decision::Deny { remedy: Some(remedy), .. } } => {
            let (endpoint, _) = remedy.strip_prefix("pass --allow ")?.split_once("/tcp,")?;
            let Url { host, port, .. } = Url::parse(&format!("tcp://{endpoint}")).ok()?;
            rules.stream(&host, port);
        }
        _ => return None,
    }
    Some(())
}
