//! Finds kernel modules, and the order in which they load. A package has no `modules.dep`, so
//! each module's own list is read.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};

use super::format;

/// The name and unpacked bytes of each of `wanted` and of all that they need, each after what it
/// needs. One that is not there is taken to be built in.
pub(super) fn in_load_order(directory: &Path, wanted: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
    let mut search = Search { files: index(directory)?, seen: HashSet::new(), found: Vec::new() };
    wanted.iter().try_for_each(|name| search.add(name))?;
    Ok(search.found)
}

/// The same for all that are in `directory`, which must be for this `release`. `kernel_modules` has the kernel's.
pub(super) fn added(
    directory: &Path,
    kernel_modules: Option<&Path>,
    release: &str,
) -> Result<Vec<(String, Vec<u8>)>> {
    let added = index(directory)?;
    let mut files = kernel_modules.map(index).transpose()?.unwrap_or_default();
    ensure!(!added.is_empty(), "there is no module in {}", directory.display());
    let wanted = BTreeSet::from_iter(added.keys().cloned());
    files.extend(added);
    let mut search = Search { files, seen: HashSet::new(), found: Vec::new() };
    wanted.iter().try_for_each(|name| search.add(name))?;
    for (name, bytes) in &search.found {
        let built_for = fields(bytes, "vermagic=")?.concat();
        let built_for = built_for.split(' ').next().unwrap_or_default();
        ensure!(
            built_for == release,
            "{name} is for Linux {built_for}, and the guest's is {release}"
        );
    }
    Ok(search.found)
}

/// Every module beneath `directory`, by name.
pub(super) fn index(directory: &Path) -> Result<HashMap<String, PathBuf>> {
    let mut files = HashMap::new();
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

struct Search {
    files: HashMap<String, PathBuf>,
    seen: HashSet<String>,
    found: Vec<(String, Vec<u8>)>,
}

impl Search {
    fn add(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let Some(path) = self.files.get(&name).filter(|_| self.seen.insert(name.clone())) else {
            return Ok(());
        };
        let read = || {
            let bytes = format::decompress(&fs::read(path)?)?;
            anyhow::Ok((dependencies(&bytes)?, bytes))
        };
        let (needs, bytes) = read().with_context(|| format!("cannot read {}", path.display()))?;
        needs.iter().try_for_each(|need| self.add(need))?;
        self.found.push((name, bytes));
        Ok(())
    }
}

fn dependencies(module: &[u8]) -> Result<Vec<String>> {
    let lists = fields(module, "depends=")?;
    Ok(lists.iter().flat_map(|list| list.split_terminator(',')).map(String::from).collect())
}

fn fields(module: &[u8], prefix: &str) -> Result<Vec<String>> {
    let elf = object::File::parse(module)?;
    let info = elf.section_by_name(".modinfo").context("it has no .modinfo")?.data()?;
    let info = String::from_utf8_lossy(info);
    Ok(info.split('\0').filter_map(|field| field.strip_prefix(prefix)).map(String::from).collect())
}
