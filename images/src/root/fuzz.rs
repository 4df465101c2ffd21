//! What `tests/fuzz/` calls.
#![allow(clippy::unwrap_used)]

use super::{Kind, Root, tree};
use crate::digest::Digest;

/// Panics unless the layers are refused, or make a tree of plain names and a disk of it.
pub fn fuzz_layers(layers: &[Vec<u8>]) {
    let mut root = Root::new(&std::env::temp_dir()).unwrap();
    // A few bytes can stand for all that the limits allow, which takes minutes.
    [&mut root.unpacked, &mut root.spool.budget]
        .into_iter()
        .for_each(|budget| budget.leave(1 << 20));
    if layers.iter().any(|layer| root.apply(&layer[..], &|_| ()).is_err()) {
        return;
    }
    let mut pending = vec![tree::ROOT];
    let mut directories = 0;
    while let Some(directory) = pending.pop() {
        directories += 1;
        assert!(directories <= root.tree.len(), "a directory is within itself");
        for (name, node) in root.tree.children(directory) {
            assert!(!matches!(name, b"" | b"." | b"..") && name.len() <= 255, "{name:?}");
            assert!(!name.contains(&b'/') && !name.contains(&0), "{name:?}");
            pending.extend(matches!(root.tree.node(node).kind, Kind::Directory(_)).then_some(node));
        }
    }
    let disk = tempfile::NamedTempFile::new().unwrap();
    let digest = root.write(disk.path(), &|_| ()).unwrap();
    assert_eq!(digest, Digest::of(&std::fs::read(&disk).unwrap()));
}
