//! The Merkle tree of RFC 6962, section 2.1, in logarithmic memory.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) type Hash = [u8; 32];

pub(crate) fn leaf(line: &[u8]) -> Hash {
    Sha256::new().chain_update([0]).chain_update(line).finalize().into()
}

fn node(left: &Hash, right: &Hash) -> Hash {
    Sha256::new().chain_update([1]).chain_update(left).chain_update(right).finalize().into()
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tree {
    size: u64,
    /// The roots of the perfect subtrees, one for each bit set in `size`, the largest first.
    peaks: Vec<Hash>,
}

impl Tree {
    pub(crate) fn push(&mut self, leaf: Hash) {
        let merged = self.peaks.len() - self.size.trailing_ones() as usize;
        let peak = self.peaks.drain(merged..).rfold(leaf, |right, left| node(&left, &right));
        self.peaks.push(peak);
        self.size += 1;
    }

    /// Whether its peaks fit its size. Those of one that was read from a file may not.
    pub(crate) fn is_sound(&self) -> bool {
        self.peaks.len() == self.size.count_ones() as usize
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn root(&self) -> Hash {
        let peaks = self.peaks.iter().rev().copied();
        peaks.reduce(|right, left| node(&left, &right)).unwrap_or_else(|| Sha256::digest([]).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The recursive definition in the RFC.
    fn by_definition(leaves: &[Hash]) -> Hash {
        match leaves {
            [] => Sha256::digest([]).into(),
            [only] => *only,
            _ => {
                let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
                node(&by_definition(left), &by_definition(right))
            }
        }
    }

    #[test]
    fn every_size_has_the_root_that_the_rfc_defines() {
        let mut tree = Tree::default();
        let mut leaves = Vec::new();
        for byte in 0..=130 {
            assert_eq!(tree.root(), by_definition(&leaves), "size {byte}");
            leaves.push(leaf(&[byte]));
            tree.push(leaf(&[byte]));
        }
    }

    #[test]
    fn two_leaves_have_the_root_that_certificate_transparency_publishes() {
        let mut tree = Tree::default();
        tree.push(leaf(b""));
        tree.push(leaf(b"\0"));
        let expected = "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125";
        assert_eq!(hex::encode(tree.root()), expected);
    }
}
