//! `casemate template`.

use anyhow::{Context, Result};
use casemate_control::Client;
use casemate_state::{Home, Manifest};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{YES, remove_each, say, say_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a running sandbox, with its memory, files and processes. It then goes on
    #[command(after_help = "Example:
  casemate run --image python:3.12 --allow preset:pypi -d --name base -- sleep infinity
  casemate exec base -- pip install numpy
  casemate template create base warm
  casemate run --from warm -- python -c 'import numpy'")]
    Create {
        /// The sandbox's name or id
        run: String,
        /// The template's name
        name: String,
        /// Print the template as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the templates
    #[command(
        visible_alias = "list",
        after_help = "Example:
  casemate template ls --json | jq -r '.[].name'"
    )]
    Ls {
        /// Print the list as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove templates. Their clones go on running
    #[command(after_help = "Example:
  casemate template rm warm")]
    Rm {
        /// The templates' names
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        /// Print the names that were removed as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(home: &Home, command: Command) -> Result<u8> {
    match command {
        Command::Create { run, name, json } => create(home, &run, &name, json),
        Command::Ls { json } => list(home, json),
        Command::Rm { names, json } => remove_each(&names, json, |name| {
            home.remove_template(name)?;
            Ok(name.into())
        }),
    }
}

fn create(home: &Home, run: &str, name: &str, json: bool) -> Result<u8> {
    let client = Client::connect(&home.find(Some(run))?)?;
    let client = client.with_context(|| format!("the sandbox {run:?} is not running"))?;
    client
        .perform(casemate_control::Request::Template { name: name.into() })
        .with_context(|| format!("cannot make a template of {run:?}"))?;
    if json {
        let made = home.templates()?.into_iter().find(|own| own.0 == name);
        say_json(&report(&made.context("the template has been removed")?).to_string())?;
    } else {
        say(name)?;
    }
    Ok(YES)
}

fn list(home: &Home, json: bool) -> Result<u8> {
    let templates = home.templates()?;
    if json {
        say_json(&Value::from_iter(templates.iter().map(report)).to_string())?;
        return Ok(YES);
    }
    let width = templates.iter().map(|own| own.0.len()).max().unwrap_or(0).max("TEMPLATE".len());
    let row = |[name, run, cpus, memory, size, created, image]: [&str; 7]| {
        say(&format!(
            "{name:width$}  {run:16}  {cpus:>4}  {memory:>7}  {size:>11}  {created:20}  {image}"
        ))
    };
    row(["TEMPLATE", "FROM RUN", "CPUS", "MEMORY", "SIZE", "CREATED", "IMAGE"])?;
    for (name, manifest, size) in &templates {
        let size = HumanBytes(*size).to_string();
        match manifest {
            Ok(own) => {
                let cpus = own.cpus.to_string();
                let memory = format!("{}M", own.memory_mib);
                let image = own.image_reference.as_deref().unwrap_or("built-in");
                row([name, &own.lineage.run, &cpus, &memory, &size, &own.created, image])?;
            }
            Err(error) => row([name, "", "", "", &size, "", &format!("{error:#}")])?,
        }
    }
    Ok(YES)
}

fn report(
    (name, manifest, size): &(String, Result<Manifest, casemate_state::Error>, u64),
) -> Value {
    match manifest {
        Ok(own) => json!({
            "name": name, "size": size, "id": own.lineage.id, "run": own.lineage.run,
            "created": own.created, "casemate": own.casemate, "cpu": own.cpu, "cpus": own.cpus,
            "memory_mib": own.memory_mib, "disk_mib": own.disk_mib, "image": own.image_reference,
        }),
        Err(error) => json!({ "name": name, "size": size, "error": format!("{error:#}") }),
    }
}
