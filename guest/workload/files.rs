//! Steps on the files of a directory.

use std::fs::{self, File};
use std::path::Path;

use anyhow::ensure;
use rustix::fs::{Advice, fadvise};

use crate::pattern::Pattern;
use crate::{Outcome, timed};

const LARGE: &str = "large";

/// Writes one file, and syncs it. Casemate's root passes over `fsync`, so there it must sync `all`.
pub fn write(directory: &Path, mib: u64, all: bool) -> Outcome {
    let pattern = Pattern::new();
    let file = File::create(directory.join(LARGE))?;
    timed(|| {
        pattern.write(&file, mib)?;
        file.sync_all()?;
        if all {
            rustix::fs::sync();
        }
        Ok(file.metadata()?.len() >> 20)
    })
}

/// Reads what `write` left, once this kernel has dropped it from its cache, and removes it.
pub fn read(directory: &Path, mib: u64) -> Outcome {
    let mut pattern = Pattern::new();
    let file = File::open(directory.join(LARGE))?;
    fadvise(&file, 0, None, Advice::DontNeed)?;
    let outcome = timed(|| Ok(pattern.read(&file, mib).map(|()| mib)?));
    fs::remove_file(directory.join(LARGE))?;
    outcome
}

/// Writes small files, reads each back, and removes them.
pub fn small(directory: &Path, count: u64) -> Outcome {
    let paths = || (0..count).map(|index| (directory.join(format!("small-{index}")), index));
    let text = |index: u64| format!("{index:1024}");
    timed(|| {
        paths().try_for_each(|(path, index)| fs::write(path, text(index)))?;
        for (path, index) in paths() {
            ensure!(fs::read_to_string(&path)? == text(index), "{} changed", path.display());
        }
        paths().try_for_each(|(path, _)| fs::remove_file(path))?;
        Ok(count)
    })
}
