//! Writes a small tree as an uncompressed EROFS image (Linux's fs/erofs/erofs_fs.h). The same tree
//! always gives the same bytes. Everything belongs to root.
//!
//! Block 0 holds the superblock, the inodes follow, and then each one's data in whole blocks.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

const BLOCK_BITS: u8 = 12;
const BLOCK: usize = 1 << BLOCK_BITS;
const SUPERBLOCK: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// A compact inode. An inode's number is its address in these units.
const INODE: usize = 32;
const FIRST_INODE: usize = BLOCK / INODE;
const DIRECTORY_ENTRY: usize = 12;

/// The root is the first node.
pub(crate) struct Tree(Vec<Node>);

struct Node {
    parent: usize,
    permissions: u16,
    kind: Kind,
}

pub(crate) enum Kind {
    File(Vec<u8>),
    Link(String),
    Folder(BTreeMap<String, usize>),
}

impl Kind {
    pub(crate) fn folder() -> Self {
        Self::Folder(BTreeMap::new())
    }

    /// Its type in an inode's mode, and in a directory entry.
    fn codes(&self) -> (u16, u8) {
        match self {
            Self::File(_) => (0o100_000, 1),
            Self::Folder(_) => (0o040_000, 2),
            Self::Link(_) => (0o120_000, 7),
        }
    }
}

impl Default for Tree {
    fn default() -> Self {
        Self(vec![Node { parent: 0, permissions: 0o755, kind: Kind::folder() }])
    }
}

impl Tree {
    /// Adds or replaces a node, making the folders above it.
    pub(crate) fn insert(&mut self, path: &str, permissions: u16, kind: Kind) -> Result<()> {
        let mut at = 0;
        for name in path.split('/') {
            let (parent, next) = (at, self.0.len());
            let Kind::Folder(children) = &mut self.0[parent].kind else {
                bail!("{path} is not in a folder");
            };
            at = *children.entry(name.into()).or_insert(next);
            if at == next {
                self.0.push(Node { parent, permissions: 0o755, kind: Kind::folder() });
            }
        }
        (self.0[at].permissions, self.0[at].kind) = (permissions, kind);
        Ok(())
    }

    pub(crate) fn write(&self) -> Result<Vec<u8>> {
        let mut image = vec![0; (BLOCK + self.0.len() * INODE).next_multiple_of(BLOCK)];
        for (index, node) in self.0.iter().enumerate() {
            let (data, links) = match &node.kind {
                Kind::File(bytes) => (bytes.clone(), 1),
                Kind::Link(target) => (target.clone().into_bytes(), 1),
                Kind::Folder(children) => {
                    let folders = children
                        .values()
                        .filter(|child| matches!(self.0[**child].kind, Kind::Folder(_)));
                    (self.directory(index, children)?, u16::try_from(2 + folders.count())?)
                }
            };
            // The first four bytes stay zero: a compact inode, plain data, no attributes.
            let (inode, first_block) =
                ((FIRST_INODE + index) * INODE, u32::try_from(image.len() / BLOCK)?);
            put(&mut image, inode + 4, (node.kind.codes().0 | node.permissions).to_le_bytes());
            put(&mut image, inode + 6, links.to_le_bytes());
            put(&mut image, inode + 8, u32::try_from(data.len())?.to_le_bytes());
            put(&mut image, inode + 16, first_block.to_le_bytes());
            put(&mut image, inode + 20, u32::try_from(index + 1)?.to_le_bytes());
            image.extend(data);
            image.resize(image.len().next_multiple_of(BLOCK), 0);
        }
        let blocks = u32::try_from(image.len() / BLOCK)?;
        put(&mut image, SUPERBLOCK, MAGIC.to_le_bytes());
        put(&mut image, SUPERBLOCK + 12, [BLOCK_BITS]);
        put(&mut image, SUPERBLOCK + 14, u16::try_from(FIRST_INODE)?.to_le_bytes());
        put(&mut image, SUPERBLOCK + 16, (self.0.len() as u64).to_le_bytes());
        put(&mut image, SUPERBLOCK + 36, blocks.to_le_bytes());
        Ok(image)
    }

    /// Each block has its entries and then their names. The kernel bisects, so all are in order.
    fn directory(&self, own: usize, children: &BTreeMap<String, usize>) -> Result<Vec<u8>> {
        let mut entries: Vec<_> =
            children.iter().map(|(name, child)| (name.as_str(), *child)).collect();
        entries.extend([(".", own), ("..", self.0[own].parent)]);
        entries.sort_unstable();

        let (mut data, mut rest) = (Vec::new(), &entries[..]);
        while !rest.is_empty() {
            let mut used = 0;
            let fitting = rest.iter().take_while(|(name, _)| {
                used += DIRECTORY_ENTRY + name.len();
                used <= BLOCK
            });
            let count =
                Some(fitting.count()).filter(|count| *count > 0).context("a name is too long")?;
            let block;
            (block, rest) = rest.split_at(count);
            data.resize(data.len().next_multiple_of(BLOCK), 0);
            let mut name_offset = count * DIRECTORY_ENTRY;
            for (name, node) in block {
                data.extend(((FIRST_INODE + node) as u64).to_le_bytes());
                data.extend(u16::try_from(name_offset)?.to_le_bytes());
                data.extend([self.0[*node].kind.codes().1, 0]);
                name_offset += name.len();
            }
            data.extend(block.iter().flat_map(|(name, _)| name.bytes()));
        }
        Ok(data)
    }
}

fn put<const N: usize>(image: &mut [u8], at: usize, bytes: [u8; N]) {
    image[at..at + N].copy_from_slice(&bytes);
}
