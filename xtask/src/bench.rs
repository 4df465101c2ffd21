//! Whether the size of a cached image matters to how fast it starts, on each engine.

use std::ffi::OsString;
use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::setup::{Casemate, build};
use crate::{must, say};

/// Each image, and how many files it has beside its program.
const IMAGES: [(&str, usize); 2] =
    [("casemate-bench/small:10m", 128), ("casemate-bench/large:1g", 16384)];
const FILE_SIZE: usize = 64 << 10;

pub fn run(casemate: &Casemate) -> Result<()> {
    let args = "build --release --package casemate --package casemate-tests \
                --features casemate-tests/vm --bench image_start";
    let timer = build(&args.split_whitespace().collect::<Vec<_>>(), "image_start")?;
    let names = IMAGES.map(|(name, _)| name);
    let on = |engine: &str| {
        let start =
            ["env".into(), format!("CASEMATE_ENGINE={engine}").into(), timer.clone().into()];
        let rest = [casemate.program.clone().into()].into_iter().chain(names.map(OsString::from));
        start.into_iter().chain(rest).collect::<Vec<OsString>>()
    };
    let measure = || {
        IMAGES.iter().try_for_each(|(name, files)| import(casemate, name, *files))?;
        say("on the emulated engine");
        must(Command::new("env").args(on("emulated")))?;
        if casemate.check("engine.kvm").is_ok() {
            say("on our VMM");
            return must(Command::new("env").args(on("kvm")));
        }
        say("on our VMM in the lab, where a millisecond is a million instructions");
        ensure!(
            Lab::start(casemate, &on("kvm"), true)?.finish()? == 0,
            "the benchmark failed in the lab"
        );
        Ok(())
    };
    let measured = measure();
    measured.and(must(
        Command::new(&casemate.program).args(["image", "rm"]).args(names).stdout(Stdio::null()),
    ))
}

fn import(casemate: &Casemate, name: &str, files: usize) -> Result<()> {
    let root = tempfile::tempdir_in(&casemate.cache_folder)?;
    fs::copy(casemate.cache().busybox()?, root.path().join("echo"))?;
    for file in 0..files {
        let folder = root.path().join((file / 128).to_string());
        fs::create_dir_all(&folder)?;
        let word = (file as u64 + 1).to_le_bytes();
        fs::write(folder.join(file.to_string()), word.repeat(FILE_SIZE / word.len()))?;
    }
    let mut import = Command::new(&casemate.program);
    must(import.args(["image", "import", "--tag", name]).arg(root.path()).stdout(Stdio::null()))
}
