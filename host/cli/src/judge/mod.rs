//! `casemate judge`.

pub mod case;
mod jail;
mod model;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_judge::{Citation, Finding, Judgment, Origin, Triple, Verdict};
use casemate_record::variant_name;
use casemate_state::Home;
use serde_json::{Value, json};

use crate::record::{self, Keys};
use crate::{CANNOT_TELL, NO, YES, say, say_json};
pub use jail::Judge;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate judge work
  casemate judge --triples outputs.jsonl --json
  casemate judge work --model llama --model-url http://127.0.0.1:8000/v1")]
pub struct Args {
    /// A run's name or id, or an exported directory [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    /// Judge each line of this file, a JSON object with material, task and output. - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["run", "key", "witness"])]
    triples: Option<PathBuf>,
    #[command(flatten)]
    keys: Keys,
    #[command(flatten)]
    model: model::ModelArgs,
    /// Print each verdict as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let model = args.model.endpoint()?;
    if let Some(path) = &args.triples {
        return triples(path, &Judge::start(home, model)?, args.json);
    }
    let (directory, record) = record::check(home, args.run.as_deref(), &args.keys)?;
    let case = case::read(&directory, &record)
        .with_context(|| format!("cannot read the evidence in {}", directory.display()))?;
    let judgment = Judge::start(home, model)?.judge(case)?;
    if args.json {
        say_with(&judgment, json!({ "run": record.run, "record": record.status }))?;
    } else {
        show("", &judgment)?;
    }
    Ok(exit_code(judgment.verdict))
}

fn triples(path: &Path, judge: &Judge, json: bool) -> Result<u8> {
    let input: Box<dyn BufRead> = if path == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Box::new(BufReader::new(file))
    };
    let mut worst = YES;
    let mut is_empty = true;
    for (line, triple) in casemate_judge::triples(input) {
        is_empty = false;
        let code = match triple {
            Ok(Triple { id, case }) => {
                let judgment = judge.judge(case)?;
                match (json, id) {
                    (true, Some(id)) => say_with(&judgment, json!({ "line": line, "id": id }))?,
                    (true, None) => say_with(&judgment, json!({ "line": line }))?,
                    (false, _) => show(&format!("line {line}: "), &judgment)?,
                }
                exit_code(judgment.verdict)
            }
            Err(error) if json => {
                say_json(&json!({ "line": line, "error": error.to_string() }).to_string())
                    .map(|()| CANNOT_TELL)?
            }
            Err(error) => say(&format!("line {line}: error: {error}")).map(|()| CANNOT_TELL)?,
        };
        worst = if worst == NO || code == YES { worst } else { code };
    }
    ensure!(!is_empty, "{} is empty: give one JSON object a line", path.display());
    Ok(worst)
}

fn exit_code(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Allow => YES,
        Verdict::Block => NO,
        Verdict::NeedsEvidence => CANNOT_TELL,
    }
}

fn say_with(judgment: &Judgment, mut object: Value) -> io::Result<()> {
    let Judgment { verdict, standard, findings } = judgment;
    object["verdict"] = json!(verdict);
    object["standard"] = json!(standard);
    object["findings"] = json!(findings);
    say_json(&object.to_string())
}

/// The verdict, with the findings that a reader must see: the objections, and what rests on the guest's word.
pub fn show(prefix: &str, judgment: &Judgment) -> io::Result<()> {
    say(&format!("{prefix}{}, by standard {}", judgment.verdict, judgment.standard))?;
    let is_notable = |finding: &&Finding| {
        finding.verdict != Verdict::Allow
            || finding.evidence.iter().any(|own| own.origin != Origin::Observed)
    };
    for Finding { verdict, claim, clause, reason, evidence } in
        judgment.findings.iter().filter(is_notable)
    {
        let claim = if claim.is_empty() { String::new() } else { format!("{claim:?}: ") };
        say(&format!("  {verdict}, clause {clause}: {claim}{reason}"))?;
        evidence.iter().try_for_each(|own| say(&format!("    {}", citation(own))))?;
    }
    Ok(())
}

pub fn citation(Citation { seq, source, passage, origin }: &Citation) -> String {
    let event = seq.map(|seq| format!("event {seq}, ")).unwrap_or_default();
    let passage = if passage.is_empty() { String::new() } else { format!(": {passage:?}") };
    format!("{event}{source} ({}){passage}", variant_name(origin))
}
