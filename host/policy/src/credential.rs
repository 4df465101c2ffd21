//! Compares the credentials of two policies.

use std::collections::HashSet;

use casemate_policy::{Credential, Policy, Source};

use crate::Locate;

/// Whether both come from one place. Only an environment variable means the same in any directory.
pub(crate) fn has_same_source(
    a: (&Policy, &Credential),
    b: (&Policy, &Credential),
    locate: Locate,
) -> bool {
    let are_one = |own, other| locate(&a.0.directory, own) == locate(&b.0.directory, other);
    match (&a.1.from, &b.1.from) {
        (Some(Source::File(own)), Some(Source::File(other))) => are_one(own, other),
        (Some(Source::Command(_)), _) if !are_one(".", ".") => false,
        (own, other) => own == other,
    }
}

/// A place in a request where `own` may go, and `other` may not.
pub(crate) fn place_beyond<'a>(own: &'a Credential, other: &Credential) -> Option<&'a str> {
    let theirs = HashSet::<_>::from_iter(other.header_names());
    let header = own.header_names().into_iter().find(|name| !theirs.contains(name));
    header.or((own.basic_user && !other.basic_user).then_some("the user of a Basic login"))
}
