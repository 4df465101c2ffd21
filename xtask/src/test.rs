//! The unit tests, the registry suite, and then the end-to-end suite on each engine.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::setup::{Casemate, build, cargo};
use crate::{checkout, lab, must, say, test_image};

/// The programs that only the tests need.
pub const TOOLS: &[&str] = &["mmdebstrap", "openssl", "skopeo", "umoci"];

pub fn run(casemate: &Casemate, filter: Option<&str>) -> Result<()> {
    if filter.is_none() {
        must(cargo().args(["test", "--workspace", "--locked"]))?;
    }
    // With the command's package named too, all that they share has the same features, and is built.
    let args = "test --release --no-run --package casemate --package casemate-tests \
                --features casemate-tests/vm --test registry --test end_to_end";
    let args: Vec<_> = args.split_whitespace().collect();
    let (registry_suite, suite) = (build(&args, "registry")?, build(&args, "end_to_end")?);
    let assign = |name: &str, value: &OsStr| OsString::from_iter([name.as_ref(), value]);
    let command = |suite: &Path, settings: &[OsString]| {
        let mut command = vec![
            "env".into(),
            assign("CASEMATE_TEST_PROGRAM=", casemate.program.as_ref()),
            assign("CASEMATE_CACHE=", casemate.cache_folder.as_ref()),
        ];
        command.extend_from_slice(settings);
        command.push(suite.into());
        command.extend(filter.map(OsString::from));
        command
    };
    let here = |command: Vec<OsString>| {
        must(Command::new(&command[0]).args(&command[1..]).current_dir(checkout()))
    };

    say("the registry suite");
    let registry = test_image::registry_program(casemate)?;
    here(command(&registry_suite, &[assign("CASEMATE_TEST_REGISTRY=", registry.as_ref())]))?;

    let image = assign("CASEMATE_TEST_IMAGE=", test_image::prepare(casemate)?.as_ref());
    let on = |engine: &str| {
        command(&suite, &[image.clone(), assign("CASEMATE_ENGINE=", engine.as_ref())])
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
