//! `casemate policy show`.

use std::path::Path;

use anyhow::Result;
use casemate_policy::{Policy, Term};
use casemate_state::{Home, is_running, read_policy};
use serde_json::{Value, json};

use super::RunArgs;
use super::standing::{Standing, as_run};
use crate::events::text::{detail, plain};
use crate::{YES, say, say_json};

pub fn run(home: &Home, args: &RunArgs) -> Result<u8> {
    let path = Path::new(&args.run);
    let is_file = !path.is_dir() && (path.exists() || args.run.ends_with(".toml"));
    if is_file && as_run(home, path).is_none() {
        return show_file(&read_policy(path)?, args.json).map(|()| YES);
    }
    let standing = Standing::read(home, &args.run, &args.keys)?;
    let Standing { policy, start, changes, .. } = &standing;
    let terms = terms(&standing);
    let is_live = is_running(&standing.directory);
    let ceiling = policy.ceiling();
    let who = who_can_change(&standing, is_live);
    let digest = &changes.last().unwrap_or(start)["policy"];
    let directory = policy.directory.to_string_lossy();
    if args.json {
        let changes = changes.iter().map(|own| {
            let fields = ["seq", "time", "policy", "file", "uid", "wider"];
            Value::from_iter(fields.map(|name| (name, own[name].clone())))
        });
        let shown = json!({
            "run": start["run"],
            "running": is_live,
            "policy": digest,
            "folder": directory,
            "terms": terms,
            "ceiling": ceiling.map(|own| json!({ "file": own.file(), "terms": bounds(own) })),
            "changes": Vec::from_iter(changes),
            "who_can_change": who,
        });
        return Ok(say_json(&shown.to_string()).map(|()| YES)?);
    }
    let state = if is_live { "running" } else { "ended" };
    say(&format!("Run {} ({state}) has the policy {}", plain(&start["run"]), plain(digest)))?;
    say_grants(policy, &terms)?;
    if let Some(ceiling) = ceiling {
        say("")?;
        let file = ceiling.file().unwrap_or_default();
        say(&format!(
            "It is proved to lie within the ceiling {file}, which grants nothing itself:"
        ))?;
        say_terms(&bounds(ceiling))?;
    }
    say("")?;
    for change in changes {
        say(&format!("Changed at {}: {}", plain(&change["time"]), detail(change)))?;
    }
    Ok(say(&format!("Who can change it: {who}")).map(|()| YES)?)
}

fn show_file(policy: &Policy, json: bool) -> Result<()> {
    let directory = policy.directory.to_string_lossy();
    let terms = policy.terms();
    if !json {
        return say_grants(policy, &terms);
    }
    Ok(say_json(
        &json!({ "file": policy.file(), "folder": directory, "terms": terms }).to_string(),
    )?)
}

fn say_grants(policy: &Policy, terms: &[Term]) -> Result<()> {
    let directory = policy.directory.display();
    say(&format!("All that is not listed is denied. Relative paths start at {directory}."))?;
    say_terms(terms)
}

fn say_terms(terms: &[Term]) -> Result<()> {
    for Term { kind, source, subject, details } in terms {
        say(&format!("  {kind:11}{subject}  ({source})"))?;
        details.iter().try_for_each(|line| say(&format!("{:15}{line}", "")))?;
    }
    Ok(())
}

fn bounds(ceiling: &Policy) -> Vec<Term> {
    Vec::from_iter(
        ceiling
            .terms()
            .into_iter()
            .filter(|own| !["monitor", "evidence", "quiet"].contains(&own.kind)),
    )
}

/// Those of the policy, and then what was granted besides.
fn terms(Standing { policy, start, shares, others, .. }: &Standing) -> Vec<Term> {
    let mut all = policy.terms();
    for event in shares.values() {
        let [source, host, guest] =
            ["rule", "host_path", "guest_path"].map(|name| plain(&event[name]));
        let access = if event["writable"] == true { "read-write" } else { "read-only" };
        let start = |own: &Term| own.subject.ends_with(&format!(" at {guest}, {access}"));
        let subject = format!("{host} at {guest}, {access}");
        match all.iter_mut().find(|own| own.kind == "share" && own.source == source && start(own)) {
            // The record has where its path led.
            Some(own) => own.subject = subject,
            None => {
                let says = (event["all_owners"] == true).then(|| "acts as any owner".into());
                all.push(Term::new("share", &source, subject, Vec::from_iter(says)));
            }
        }
    }
    for own in start["published"].as_array().into_iter().flatten() {
        let subject = format!("{} leads to port {}", plain(&own["address"]), own["port"]);
        all.push(Term::new("ingress", "--publish", subject, Vec::new()));
    }
    for event in others {
        let (kind, source) = match event["kind"].as_str() {
            Some("gpu.lease") => ("device", format!("event {}", event["seq"])),
            Some("net.listen") => ("ingress", "the pod's ports".into()),
            _ => ("contained", plain(&event["by"])),
        };
        let effect = match event["action"].as_str() {
            Some("restrict") => Some("no credential is lent, and no share can be changed"),
            Some(_) => Some("nothing above is allowed any more"),
            None => None,
        };
        all.push(Term::new(kind, &source, detail(event), Vec::from_iter(effect.map(Into::into))));
    }
    all
}

fn who_can_change(Standing { policy, host, others, .. }: &Standing, is_live: bool) -> String {
    if !is_live {
        return "nobody, as the run has ended.".into();
    }
    let has = |action: &str| others.iter().any(|own| own["action"] == action);
    if has("isolate") || has("terminate") {
        return "nobody, as the sandbox is isolated.".into();
    }
    let user = host["uid"].as_u64().filter(|uid| *uid != 0);
    let users = user.map_or("root".into(), |uid| format!("root and user {uid}"));
    let bound = match policy.ceiling() {
        _ if has("restrict") => "They can only narrow its rules, as it is contained",
        Some(_) => "They can widen it up to the ceiling",
        None => "No ceiling bounds them",
    };
    let place = plain(&host["hostname"]);
    format!(
        "{users} on {place}, with `casemate policy set` and `casemate share`. {bound}. The guest cannot."
    )
}
