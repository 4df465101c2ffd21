//! `casemate policy show`.

use std::path::Path;

use anyhow::Result;
use casemate_policy::Policy;
use casemate_policy_analysis::{Term, terms};
use casemate_record::{Containment, Entry, Event, Published};
use casemate_state::{Home, is_running, read_policy};
use serde_json::json;

use super::RunArgs;
use super::grants::{Grants, as_run};
use crate::events::text::detail;
use crate::{YES, say, say_json};

pub fn run(home: &Home, args: &RunArgs) -> Result<u8> {
    let path = Path::new(&args.run);
    let is_file = !path.is_dir() && (path.exists() || args.run.ends_with(".toml"));
    if is_file && as_run(home, path).is_none() {
        return show_file(&read_policy(path)?, args.json).map(|()| YES);
    }
    let grants = Grants::read(home, &args.run, &args.keys)?;
    let Grants { run, policy, digest, changes, .. } = &grants;
    let terms = granted(&grants);
    let is_live = is_running(&grants.directory);
    let ceiling = policy.ceiling.as_deref();
    let who = who_can_change(&grants, is_live);
    let directory = policy.directory.to_string_lossy();
    if args.json {
        let changes = changes.iter().filter_map(|Entry { seq, time, event, .. }| {
            let Event::PolicySet { policy, file, uid, wider, .. } = event else { return None };
            Some(json!({
                "seq": seq, "time": time, "policy": policy, "file": file, "uid": uid, "wider": wider,
            }))
        });
        let shown = json!({
            "run": run,
            "running": is_live,
            "policy": digest,
            "folder": directory,
            "terms": terms,
            "ceiling": ceiling.map(|own| json!({ "file": own.file, "terms": bounds(own) })),
            "changes": Vec::from_iter(changes),
            "who_can_change": who,
        });
        return Ok(say_json(&shown.to_string()).map(|()| YES)?);
    }
    let state = if is_live { "running" } else { "ended" };
    say(&format!("Run {run} ({state}) has the policy {digest}"))?;
    say_grants(policy, &terms)?;
    if let Some(ceiling) = ceiling {
        say("")?;
        let file = ceiling.file.as_deref().unwrap_or_default();
        say(&format!(
            "It is proved to lie within the ceiling {file}, which grants nothing itself:"
        ))?;
        say_terms(&bounds(ceiling))?;
    }
    say("")?;
    for change in changes {
        say(&format!("Changed at {}: {}", change.time, detail(&change.event)))?;
    }
    Ok(say(&format!("Who can change it: {who}")).map(|()| YES)?)
}

fn show_file(policy: &Policy, json: bool) -> Result<()> {
    let directory = policy.directory.to_string_lossy();
    let terms = terms(policy);
    if !json {
        return say_grants(policy, &terms);
    }
    let shown = json!({ "file": policy.file, "folder": directory, "terms": terms });
    Ok(say_json(&shown.to_string())?)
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
    let mut all = terms(ceiling);
    all.retain(|own| !["monitor", "evidence", "quiet"].contains(&own.kind));
    all
}

/// Those of the policy, and then what was granted besides.
fn granted(Grants { policy, published, shares, others, .. }: &Grants) -> Vec<Term> {
    let mut all = terms(policy);
    for event in shares.values() {
        let Event::ShareAdd { host_path, guest_path, writable, all_owners, decision, .. } = event
        else {
            continue;
        };
        let source = decision.rule();
        let access = if *writable { "read-write" } else { "read-only" };
        let end = format!(" at {guest_path}, {access}");
        let subject = format!("{host_path}{end}");
        let is_it =
            |own: &Term| own.kind == "share" && own.source == source && own.subject.ends_with(&end);
        match all.iter_mut().find(|own| is_it(own)) {
            // The record has where its path led.
            Some(own) => own.subject = subject,
            None => {
                let says = all_owners.then(|| "acts as any owner".into());
                all.push(Term::new("share", source, subject, Vec::from_iter(says)));
            }
        }
    }
    for Published { address, port } in published {
        let subject = format!("{address} leads to port {port}");
        all.push(Term::new("ingress", "--publish", subject, Vec::new()));
    }
    for Entry { seq, event, .. } in others {
        let subject = detail(event);
        all.push(match event {
            Event::RunContain { action, by } => {
                let effect = match action {
                    Containment::Restrict => {
                        "no credential can be used, and no share can be changed"
                    }
                    _ => "nothing above is allowed any more",
                };
                Term::new("contained", by, subject, vec![effect.into()])
            }
            Event::NetListen { .. } => Term::new("ingress", "the pod's ports", subject, Vec::new()),
            _ => Term::new("device", &format!("event {seq}"), subject, Vec::new()),
        });
    }
    all
}

fn who_can_change(Grants { policy, host, others, .. }: &Grants, is_live: bool) -> String {
    if !is_live {
        return "nobody, as the run has ended.".into();
    }
    let containment = others.iter().filter_map(|entry| match entry.event {
        Event::RunContain { action, .. } => Some(action),
        _ => None,
    });
    let containment = containment.max();
    if containment >= Some(Containment::Isolate) {
        return "nobody, as the sandbox is isolated.".into();
    }
    let user = host.as_ref().and_then(|host| host.uid).filter(|uid| *uid != 0);
    let users = user.map_or("root".into(), |uid| format!("root and user {uid}"));
    let bound = match policy.ceiling.as_deref() {
        _ if containment.is_some() => "They can only narrow its rules, as it is contained",
        Some(_) => "They can widen it up to the ceiling",
        None => "No ceiling bounds them",
    };
    let place = host.as_ref().map_or("", |host| &host.hostname);
    format!(
        "{users} on {place}, with `casemate policy set` and `casemate share`. {bound}. The guest cannot."
    )
}
