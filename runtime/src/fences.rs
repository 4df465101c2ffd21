//! The host's files that no share may give away.

use std::fs;
use std::path::{Path, PathBuf};

use casemate_policy::Source;
use casemate_policy::share::{Fence, Refusal};

use crate::policy::beneath;
use crate::{Home, Spec};

/// Records, keys and secrets are hidden. What decides this run or the next is read-only.
pub(crate) fn all(home: &Home, spec: &Spec) -> Vec<Fence> {
    let mut hidden = vec![home.state.clone(), home.cache_folder().into()];
    hidden.extend(spec.estate.state.clone());
    let mut protected = spec.policy_files.clone();
    for policy in spec.estate.policies.iter().chain([&spec.policy]) {
        let (named, collector) = (|path: &str| beneath(&policy.folder, path), policy.collector());
        protected.extend(policy.authorities().into_iter().map(named));
        protected.extend(collector.and_then(|own| own.ca.as_deref()).map(named));
        let sources = policy.credentials().values().filter_map(|own| own.from.as_ref());
        for source in sources.chain(collector.map(|own| &own.token)) {
            match source {
                Source::File(path) => hidden.push(named(path)),
                Source::Command(words) => {
                    protected
                        .extend(words.iter().map(|word| named(word)).filter(|path| path.is_file()));
                }
                Source::Env(_) => {}
            }
        }
    }
    let refusal = Refusal::new("casemate", "holds Casemate's own state, or a secret");
    let hide = |path: PathBuf| Fence::hide(&path, refusal.clone());
    let protected = protect(protected, "is part of the sandbox's policy");
    hidden.into_iter().flat_map(spellings).map(hide).chain(protected).collect()
}

/// `reason` is the rest of a sentence that starts with the path.
pub(crate) fn protect(paths: Vec<PathBuf>, reason: &str) -> impl Iterator<Item = Fence> {
    let all = paths.into_iter().flat_map(spellings);
    all.map(move |path| Fence::protect(&path, Refusal::new("casemate", reason)))
}

/// A path with more and more of its links followed, so that each of those is kept too.
fn spellings(path: PathBuf) -> Vec<PathBuf> {
    let spell =
        |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    let mut all: Vec<_> = path.ancestors().filter_map(spell).collect();
    all.dedup();
    all
}
