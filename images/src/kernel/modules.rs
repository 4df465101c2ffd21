//! Finds kernel modules, and the order in which they load. A package has no `modules.dep`, so
//! each module's own list is read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};

use super::format;

/// A module's name, and its unpacked bytes.
pub(crate) type Module = (String, Vec<u8>);

/// Each of `wanted` and all that they need, each after what it needs. One that is not among `files`
/// is taken to be built in.
pub(super) fn in_load_order(
    mut files: BTreeMap<String, PathBuf>,
    wanted: &[impl AsRef<str>],
) -> Result<Vec<Module>> {
    let mut found = Vec::new();
    wanted.iter().try_for_each(|name| add(name.as_ref(), &mut files, &mut found))?;
    Ok(found)
}

pub(super) fn check_release((name, bytes): &Module, release: &str) -> Result<()> {
    let built_for = fields(bytes, "vermagic=")?.concat();
    let built_for = built_for.split(' ').next().unwrap_or_default();
    ensure!(built_for == release, "{name} is for Linux {built_for}, and the guest's is {release}");
    Ok(())
}

/// Every module beneath `directory`, by name.
pub(super) fn index(directory: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in
        fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?
    {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            files.extend(index(&entry.path())?);
        } else if let Some(name) = name(&entry.path()) {
            files.insert(name, entry.path());
        }
    }
    Ok(files)
}

/// The name of the module in a file, if it holds one.
pub(super) fn name(path: &Path) -> Option<String> {
    let (name, packing) = path.file_name()?.to_str()?.rsplit_once(".ko")?;
    ["", ".xz", ".zst", ".gz"].contains(&packing).then(|| name.replace('-', "_"))
}

/// A module is taken out of `files`, so that it is added only once.
fn add(name: &str, files: &mut BTreeMap<String, PathBuf>, found: &mut Vec<Module>) -> Result<()> {
    let Some((name, path)) = files.remove_entry(&name.replace('-', "_")) else { return Ok(()) };
    let read = || {
        let bytes = format::decompress(&fs::read(&path)?)?;
        anyhow::Ok((fields(&bytes, "depends=")?.join(","), bytes))
    };
    let (needs, bytes) = read().with_context(|| format!("cannot read {}", path.display()))?;
    needs.split(',').try_for_each(|need| add(need, files, found))?;
    found.push((name, bytes));
    Ok(())
}

fn fields(module: &[u8], prefix: &str) -> Result<Vec<String>> {
    let elf = object::File::parse(module)?;
    let info = elf.section_by_name(".modinfo").context("it has no .modinfo")?.data()?;
    let info = String::from_utf8_lossy(info);
    Ok(info.split('\0').filter_map(|field| field.strip_prefix(prefix)).map(String::from).collect())
}
