//! Any changes to the files of a signed record.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use casemate_record::{Claim, EVENTS_FILE, KEY_FILE, Status, assess, changes, verify};
use rustix::fs::FileType;

use crate::snapshot;

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// One with evidence, and one that a collector has cosigned.
static RECORDS: LazyLock<[Files; 2]> = LazyLock::new(|| {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../host/cli/tests/fixtures");
    ["evidence-v1", "collector-v1/runs/58f0374517078d6e"].map(|name| {
        let all = snapshot(&fixtures.join(name)).into_iter();
        let files = all.filter(|(_, (mode, _))| FileType::from_raw_mode(*mode).is_file());
        files.map(|(path, (_, bytes))| (path, bytes)).collect()
    })
});

/// A record is whole only with its events and blobs as they were, and held only if it is whole.
pub fn run(data: &[u8]) {
    let input = &mut Unstructured::new(data);
    let original = input.choose(&*RECORDS).unwrap();
    let mut files = original.clone();
    // An edit can double a file. This is twice the longest line.
    let is_small = |files: &Files| files.values().map(Vec::len).sum::<usize>() < 2 << 20;
    while !input.is_empty() && is_small(&files) && edit(&mut files, input).is_ok() {}
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    fs::create_dir(directory.join("blobs")).unwrap();
    files.iter().for_each(|(path, bytes)| fs::write(directory.join(path), bytes).unwrap());

    let key = str::from_utf8(&original[Path::new(KEY_FILE)]).unwrap().parse().unwrap();
    let verification = verify(directory, Some(&key), false, None);
    let is_whole = verification.as_ref().is_ok_and(|own| own.status == Status::Whole);
    let mut signed =
        original.iter().filter(|own| own.0.starts_with("blobs") || own.0 == EVENTS_FILE);
    assert!(!is_whole || signed.all(|(path, bytes)| files.get(path) == Some(bytes)));
    assert!(is_whole || files != *original);
    let assessment = verification.ok().and_then(|own| assess(directory, &own).ok());
    assert!(is_whole || assessment.is_none_or(|own| own.claim != Claim::Held));
    let _ = changes(directory);
}

fn edit(files: &mut Files, input: &mut Unstructured) -> Result<()> {
    let names = Vec::from_iter(files.keys().cloned());
    let name = input.choose(&names)?;
    let other = files[input.choose(&names)?].clone();
    let bytes = files.get_mut(name).unwrap();
    let start = input.int_in_range(0..=bytes.len())?;
    let end = bytes.len().min(start + usize::from(input.arbitrary::<u8>()?));
    match input.int_in_range(0..=7)? {
        0 => drop(files.remove(name)),
        1 => bytes.truncate(start),
        2 => drop(files.insert(input.choose(&["conflict", "witnessed"])?.into(), other)),
        3 => {
            let mut lines = Vec::from_iter(bytes.split_inclusive(|byte| *byte == b'\n'));
            let line = *input.choose(&lines)?;
            match input.choose_index(2 * lines.len())? {
                at if at < lines.len() => lines.insert(at, line),
                at => drop(lines.remove(at - lines.len())),
            }
            *bytes = lines.concat();
        }
        _ => {
            let length = input.int_in_range(0..=32)?;
            bytes.splice(start..end, input.bytes(length)?.iter().copied());
        }
    }
    Ok(())
}
