//! The unit tests, and then the end-to-end suite on each engine.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::setup::{Casemate, build, cargo};
use crate::{checkout, lab, must, say};

pub fn run(casemate: &Casemate, filter: Option<&str>) -> Result<()> {
    if filter.is_none() {
        must(cargo().args(["test", "--workspace", "--locked"]))?;
    }
    let args = ["test", "--release", "--no-run", "--package", "casemate-tests", "--features", "vm"];
    let suite = build(&args, "end_to_end")?;
    let on = |engine: &str| {
        let assign = |name: &str, value: &OsStr| OsString::from_iter([name.as_ref(), value]);
        let mut command = vec![
            "env".into(),
            assign("CASEMATE_TEST_PROGRAM=", casemate.program.as_ref()),
            assign("CASEMATE_CACHE=", casemate.cache_folder.as_ref()),
            assign("CASEMATE_ENGINE=", engine.as_ref()),
            suite.clone().into(),
        ];
        command.extend(filter.map(OsString::from));
        command
    };
    let here = |command: Vec<OsString>| {
        must(Command::new(&command[0]).args(&command[1..]).current_dir(checkout()))
    };

    say("the end-to-end suite, on the emulated engine");
    casemate.check("jail.qemu").context("jails do not work here")?;
    here(on("emulated"))?;
    if casemate.check("engine.kvm").is_ok() {
        say("the end-to-end suite, on our VMM");
        return here(on("kvm"));
    }
    say("the end-to-end suite, on our VMM in the lab");
    ensure!(lab::run(casemate, &on("kvm"), false)? == 0, "the suite failed in the lab");
    Ok(())
}
