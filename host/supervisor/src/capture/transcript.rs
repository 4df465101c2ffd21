//! What a process prints, within a limit. Its end is kept too, since results are printed last.

use std::collections::VecDeque;

use casemate_protocol::evidence::ITEM_LIMIT;

const HALF: usize = ITEM_LIMIT / 2;

#[derive(Default)]
pub(super) struct Transcript {
    start: Vec<u8>,
    end: VecDeque<u8>,
    has_gap: bool,
}

impl Transcript {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(HALF - self.start.len()));
        self.start.extend(first);
        self.end.extend(rest);
        let excess = self.end.len().saturating_sub(HALF);
        self.end.drain(..excess);
        self.has_gap |= excess > 0;
    }

    /// One piece, or the two on either side of a gap.
    pub(super) fn pieces(mut self) -> Vec<Vec<u8>> {
        if self.has_gap {
            return vec![self.start, self.end.into()];
        }
        self.start.extend(self.end);
        vec![self.start]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_middle_of_a_long_one_is_dropped() {
        let pieces = |length: usize| {
            let mut transcript = Transcript::default();
            [&b"a"[..], &vec![b'.'; length - 2], b"z"].iter().for_each(|own| transcript.add(own));
            let ends = |own: &Vec<u8>| (own[0], own.len(), own[own.len() - 1]);
            Vec::from_iter(transcript.pieces().iter().map(ends))
        };
        assert_eq!(pieces(ITEM_LIMIT), [(b'a', ITEM_LIMIT, b'z')]);
        assert_eq!(pieces(ITEM_LIMIT + 1), [(b'a', HALF, b'.'), (b'.', HALF, b'z')]);
    }
}
