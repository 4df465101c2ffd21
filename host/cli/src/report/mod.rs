//! `casemate report`.

mod activity;
mod html;

use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_judge::Judgment;
use casemate_record::{Assessment, Changed, Claim, Kind, Status, Verification, variant_name};
use casemate_state::Home;
use serde_json::json;

use crate::record::{self, Keys};
use crate::{CANNOT_TELL, NO, YES, events, judge, say, say_json};
use activity::Activity;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate report work
  casemate report work --html report.html
  casemate report --json ./record --key runner.pub")]
pub struct Args {
    /// A run's name or id, or an exported directory [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    #[command(flatten)]
    keys: Keys,
    /// Also write it as one page, with a timeline, the denials and the policy
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

struct Report {
    record: Verification,
    assessment: Assessment,
    activity: Activity,
    /// If the run kept its evidence.
    judgment: Option<Judgment>,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let (directory, record) = record::check(home, args.run.as_deref(), &args.keys)?;
    let unreadable = || format!("cannot read the events in {}", directory.display());
    let (activity, assessment) = Activity::read(&directory, &record).with_context(unreadable)?;
    let case = activity.has_evidence.then(|| judge::case::read(&directory, &record));
    // The claim does not rest on the judge, so a host with no jails still gets it.
    let judgment = case.transpose().with_context(unreadable)?.and_then(|case| {
        let judgment = judge::Judge::start(home, None).and_then(|judge| judge.judge(case));
        judgment.inspect_err(|error| crate::note(&format!("no verdict: {error:#}"))).ok()
    });
    let report = Report { record, assessment, activity, judgment };
    if let Some(path) = &args.html {
        std::fs::write(path, html::page(&report))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if args.json { report.say_json() } else { report.say() }?;
    Ok(match report.assessment.claim {
        Claim::Held | Claim::Narrowed => YES,
        Claim::Breached => NO,
        Claim::Unknown => CANNOT_TELL,
    })
}

impl Report {
    fn say_json(&self) -> std::io::Result<()> {
        let Self { record, assessment, activity, judgment } = self;
        let report = json!({
            "run": record.run,
            "claim": assessment.claim,
            "statement": assessment.statement,
            "faults": assessment.faults,
            "assumptions": assessment.assumptions,
            "record": record.status,
            "witness": record.witness,
            "allowed": activity.allowed,
            "denied": activity.denials.count,
            "findings": activity.findings.json()?,
            "findings_count": activity.findings.count,
            "policy_changes": activity.policy_changes.json()?,
            "files": activity.changes.files,
            "files_complete": activity.changes.complete,
            "verdict": judgment.as_ref().map(|own| own.verdict),
            "judgment": judgment,
        });
        say_json(&report.to_string())
    }

    fn say(&self) -> std::io::Result<()> {
        const FINDING_LIMIT: usize = 20;
        let Self { record, assessment, activity, judgment } = self;
        say(&format!("{}: {}", variant_name(&assessment.claim), assessment.statement))?;
        for fault in &assessment.faults {
            let name = fault.assumption.name();
            let owner = variant_name(&fault.owner).replace('_', " ");
            let event = fault.seq.map(|seq| format!(" (event {seq})")).unwrap_or_default();
            let effect = variant_name(&fault.effect);
            say(&format!("  {effect:8} {name}, owned by the {owner}: {}{event}", fault.detail))?;
        }
        if record.status == Status::Broken {
            return Ok(());
        }
        say(&format!("run {}: {}", record.run.as_deref().unwrap_or_default(), record.message))?;
        say(&record::witness_line(&record.witness))?;
        let denied = activity.denials.count;
        say(&format!("Requests: {} allowed, {denied} denied.", activity.allowed))?;
        if let count @ 1.. = activity.findings.count {
            say(&format!("Touches of canaries, for review ({count}):"))?;
            let line = |event| say(&format!("  {}", activity.finding(event)));
            activity.findings.first.iter().take(FINDING_LIMIT).try_for_each(line)?;
        }
        for entry in &activity.policy_changes.first {
            say(&format!("Policy changed: {}", events::text::detail(&entry.event)))?;
        }
        for event in &activity.containment {
            say(&format!("Contained: {}", events::text::detail(event)))?;
        }
        judgment.iter().try_for_each(|own| judge::show("Its output: ", own))?;
        say(self.files_heading())?;
        activity.changes.files.iter().try_for_each(|file| say(&row(file)))
    }

    fn files_heading(&self) -> &'static str {
        match (self.activity.changes.complete, self.activity.changes.files.is_empty()) {
            (true, true) => "It changed no file of the host.",
            (true, false) => "It changed these files of the host:",
            (false, true) => {
                "It is still running or was cut off, and has not asked to change a file."
            }
            (false, false) => {
                "It is still running or was cut off. It may have changed these files:"
            }
        }
    }
}

fn row(file: &Changed) -> String {
    let change = change(file);
    let mark = match file.kind {
        Some(Kind::Directory) => "/",
        Some(Kind::Symlink) => "@",
        _ => "",
    };
    let digest = file.digest.as_deref().map_or("-", |digest| digest.get(..23).unwrap_or(digest));
    let size = file.size.map_or("-".into(), |size| size.to_string());
    format!("  {change:8} {digest:23} {size:>10}  {}{mark}", file.path)
}

fn change(file: &Changed) -> String {
    file.change.as_ref().map_or("unknown".into(), variant_name)
}
