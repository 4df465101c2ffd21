//! The work that a proof may take. It is counted, not timed, so that any machine gives one answer.
//!
//! A step is about one transition tried, or one byte kept. Whatever can grow faster than the
//! policies do is paid for.

use std::cell::Cell;

/// For one search, and apart from that for building its automata.
const SEARCH_STEPS: usize = 20_000_000;
/// For one whole comparison.
const TOTAL_STEPS: usize = 200_000_000;
/// The most credentials in either policy. Each is held against all of the other's.
pub(super) const CREDENTIAL_LIMIT: usize = 256;

/// The work that is left.
pub(super) struct Budget(Cell<usize>);

/// Why there is no answer.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Limit {
    #[error("its patterns take more work than a proof may")]
    Work,
    #[error("it may differ, but only in requests that could not be spelled out")]
    Spelling,
    #[error("a proof covers at most {CREDENTIAL_LIMIT} credentials in each policy")]
    Credentials,
}

impl Budget {
    pub(super) fn new() -> Self {
        Self(Cell::new(TOTAL_STEPS))
    }

    /// Once it has failed, it always does.
    pub(super) fn spend(&self, steps: usize) -> Result<(), Limit> {
        self.0.set(self.0.get().saturating_sub(steps));
        if self.0.get() == 0 { Err(Limit::Work) } else { Ok(()) }
    }

    /// Pays for automata before they are built, unless they are too large for one search.
    pub(super) fn afford(&self, size: usize) -> Result<(), Limit> {
        if size > SEARCH_STEPS { Err(Limit::Work) } else { self.spend(size) }
    }

    /// Gives one search a part of it, so that a hard one leaves enough for the others.
    pub(super) fn with_part<T>(
        &self,
        search: impl FnOnce(&Self) -> Result<T, Limit>,
    ) -> Result<T, Limit> {
        let part = self.0.get().min(SEARCH_STEPS);
        let share = Self(Cell::new(part));
        let answer = search(&share);
        self.0.set(self.0.get() - (part - share.0.get()));
        answer
    }
}

/// The steps that building an automaton takes. Any state may follow each wildcard.
pub(super) fn size(states: usize, wildcards: usize) -> usize {
    states * (64 + 8 * wildcards)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_searches_end_one_by_one_and_then_altogether() {
        let budget = Budget::new();
        let done = Cell::new(0);
        let endless = |share: &Budget| loop {
            share.spend(1000)?;
            done.set(done.get() + 1000);
        };
        assert_eq!(budget.with_part(endless), Err::<(), _>(Limit::Work));
        assert!(done.get() <= SEARCH_STEPS && budget.spend(1).is_ok());
        (0..100).for_each(|_| assert!(budget.with_part(endless).is_err()));
        assert!(done.get() <= TOTAL_STEPS && budget.spend(0).is_err());
    }
}
