//! Which of the free groups a count of GPUs takes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A free group.
pub struct Candidate {
    pub gpus: usize,
    pub node: Option<u32>,
}

/// The indices of candidates that have exactly `count` GPUs between them.
///
/// One node is best: `near` if it will do, or else the one with the fewest to spare, which leaves
/// room for a larger run. Failing that, the nodes with the most go first, so that few are spanned.
pub fn choose(candidates: &[Candidate], count: usize, near: Option<u32>) -> Option<Vec<usize>> {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (index, candidate) in candidates.iter().enumerate() {
        by_node.entry(candidate.node).or_default().push(index);
    }
    let gpus =
        |indices: &[usize]| indices.iter().map(|&index| candidates[index].gpus).sum::<usize>();
    let mut nodes: Vec<_> = by_node.into_iter().collect();
    nodes.sort_by_key(|(node, indices)| (near.is_none() || *node != near, gpus(indices)));
    if let Some(chosen) = nodes.iter().find_map(|(_, indices)| exactly(candidates, indices, count))
    {
        return Some(chosen);
    }
    nodes.sort_by_key(|(_, indices)| Reverse(gpus(indices)));
    let all: Vec<_> = nodes.into_iter().flat_map(|(_, indices)| indices).collect();
    exactly(candidates, &all, count)
}

/// A subset with that sum, from as early in `indices` as can be.
fn exactly(candidates: &[Candidate], indices: &[usize], count: usize) -> Option<Vec<usize>> {
    let mut by_sum = BTreeMap::from([(0, Vec::new())]);
    for &index in indices {
        for (sum, mut subset) in by_sum.clone() {
            subset.push(index);
            by_sum.entry(sum + candidates[index].gpus).or_insert(subset);
        }
    }
    by_sum.remove(&count)
}
