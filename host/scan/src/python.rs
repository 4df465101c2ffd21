//! Finds the names by which a file could pass itself off to Python as one of its modules.
//!
//! With `-m` or `-c`, Python looks in the working directory before anywhere else. A hook runs at the top
//! of the work tree, where the guest makes files all the time, so only those names are kept from it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use casemate_shares::folded;

use crate::{Scanner, entries, key};

/// What the standard library tries to import, and Linux lacks.
const OPTIONAL: [&str; 8] =
    ["nt", "msvcrt", "winreg", "_winapi", "_wmi", "_scproxy", "org", "java"];
/// Some packages install these by mistake, and nothing imports them.
const UNUSED: [&str; 5] = ["test", "tests", "docs", "examples", "scripts"];

impl Scanner<'_> {
    /// `interpreters` are the absolute paths that the commands name. `module` is that of `-m`.
    pub(crate) fn keep_modules(
        &mut self,
        base: &Path,
        interpreters: &[PathBuf],
        module: Option<&str>,
    ) {
        if !base.starts_with(&self.share.host) {
            return;
        }
        let in_path = std::env::var_os("PATH").unwrap_or_default();
        let mut in_path =
            std::env::split_paths(&in_path).map(|directory| directory.join("python3"));
        let in_path = in_path.find(|path| path.is_file());
        let programs =
            interpreters.iter().cloned().chain(in_path).chain(["/usr/bin/python3".into()]);
        // A virtual environment's is a link to the one that has the standard library.
        let programs = programs.flat_map(|own| own.canonicalize().into_iter().chain([own]));
        let prefixes = programs.filter_map(|program| Some(program.parent()?.parent()?.join("lib")));
        let libraries = BTreeSet::from_iter(prefixes).into_iter().flat_map(|lib| entries(&lib));
        let libraries = libraries.filter(|own| name(own).starts_with("python3"));
        let directories = libraries.flat_map(|own| {
            ["", "lib-dynload", "site-packages", "dist-packages"].map(|rest| own.path().join(rest))
        });
        let mut names =
            BTreeSet::from_iter(directories.flat_map(|own| entries(&own)).map(|own| name(&own)));
        let package = module.and_then(|module| module.split('.').next());
        names.extend(OPTIONAL.into_iter().chain(package).map(str::to_lowercase));
        // What the project has already is there to be worked on.
        let own = BTreeSet::from_iter(entries(base).map(|entry| name(&entry)));
        names.retain(|name| {
            !name.is_empty()
                && !name.contains('-')
                && !own.contains(name)
                && !UNUSED.contains(&&**name)
        });
        self.findings.scan.modules.entry(key(base)).or_default().extend(names);
    }
}

/// Up to the first dot.
fn name(entry: &std::fs::DirEntry) -> String {
    let name = folded(entry.file_name().as_encoded_bytes());
    name.split('.').next().unwrap_or_default().into()
}
