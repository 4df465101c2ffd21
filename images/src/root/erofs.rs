//! Writes a tree as an uncompressed EROFS image (Linux's fs/erofs/erofs_fs.h), with no optional
//! feature. The bytes depend only on the tree, and not on the layers that led to it.
//!
//! After the superblock come the inodes, a directory's children side by side. Each has its extended
//! attributes behind it, and its data too if all fits in a block. Other data follows in whole blocks.

use std::fs::File;
use std::io::{self, Read};

use anyhow::Result;
use sha2::{Digest as _, Sha256};

use super::node::{Kind, Metadata};
use super::spool::{self, CHUNK, Spool};
use super::tree::{ROOT, Tree};
use crate::digest::Digest;

const BLOCK_BITS: u8 = 12;
const BLOCK: u64 = 1 << BLOCK_BITS;
const MAGIC: u32 = 0xe0f5_e1e2;
const SUPERBLOCK_AT: u64 = 1024;
const SUPERBLOCK: usize = 128;
/// An extended inode, which has 32-bit owners, a 64-bit size and its own time.
const INODE: usize = 64;
/// An inode's number is its address in these units.
const SLOT: u64 = 32;
/// Bits of an inode's format.
const EXTENDED: u16 = 1;
const INLINE: u16 = 2 << 1;
const XATTR_HEADER: usize = 12;
const DIRECTORY_ENTRY: usize = 12;

pub(super) fn write(
    tree: &Tree,
    spool: &Spool,
    file: &File,
    meter: &dyn Fn(u64),
) -> Result<Digest> {
    let layout = Layout::new(tree, spool)?;
    let mut disk = Output::new(file, meter);
    disk.put(SUPERBLOCK_AT, &layout.superblock()?[..])?;
    for (serial, &node) in layout.order.iter().enumerate() {
        let place = &layout.places[node];
        let inode = layout.inode(node, u32::try_from(serial + 1)?)?;
        disk.put(place.inode, &inode[..])?;
        if place.block.is_none() {
            disk.put(place.inode + inode.len() as u64, layout.data(node)?.1)?;
        }
    }
    for &node in &layout.order {
        if let Some(block) = layout.places[node].block {
            disk.put(block * BLOCK, layout.data(node)?.1)?;
        }
    }
    Ok(disk.finish(layout.blocks * BLOCK)?)
}

struct Layout<'a> {
    tree: &'a Tree,
    spool: &'a Spool,
    /// The nodes that have a name, breadth first.
    order: Vec<usize>,
    /// By node.
    places: Vec<Place>,
    blocks: u64,
}

#[derive(Clone, Default)]
struct Place {
    parent: usize,
    links: u32,
    /// The inode's address.
    inode: u64,
    size: u64,
    /// Where the data starts, unless it is behind the inode.
    block: Option<u64>,
}

impl<'a> Layout<'a> {
    fn new(tree: &'a Tree, spool: &'a Spool) -> Result<Self> {
        let places = vec![Place::default(); tree.len()];
        let mut layout = Self { tree, spool, order: vec![ROOT], places, blocks: 0 };
        layout.count_links();
        let mut end = SUPERBLOCK_AT + SUPERBLOCK as u64;
        let mut blocks = 0;
        for index in 0..layout.order.len() {
            let node = layout.order[index];
            let (size, _) = layout.data(node)?;
            let place = &mut layout.places[node];
            let mut length = (INODE + xattrs(&tree.node(node).metadata)?.len()) as u64;
            if size == 0 || length + size <= BLOCK {
                length += size;
            } else {
                place.block = Some(blocks);
                blocks += size.div_ceil(BLOCK);
            }
            // Data behind an inode may not cross into another block.
            let start = end.next_multiple_of(if end % BLOCK + length > BLOCK { BLOCK } else { 1 });
            (place.inode, place.size) = (start, size);
            end = (start + length).next_multiple_of(SLOT);
        }
        let first = end.div_ceil(BLOCK);
        let starts = layout.places.iter_mut().filter_map(|place| place.block.as_mut());
        starts.for_each(|block| *block += first);
        layout.blocks = first + blocks;
        Ok(layout)
    }

    fn count_links(&mut self) {
        self.places[ROOT].links = 2;
        let mut next = 0;
        while let Some(&parent) = self.order.get(next) {
            for (_, child) in self.tree.children(parent) {
                if self.places[child].links == 0 {
                    self.order.push(child);
                }
                self.places[child].links += 1;
                if let Kind::Directory(_) = self.tree.node(child).kind {
                    // Its `.` and its `..`.
                    self.places[child].links += 1;
                    self.places[parent].links += 1;
                    self.places[child].parent = parent;
                }
            }
            next += 1;
        }
    }

    fn superblock(&self) -> Result<[u8; SUPERBLOCK]> {
        let mut bytes = [0; SUPERBLOCK];
        put(&mut bytes, 0, MAGIC.to_le_bytes());
        put(&mut bytes, 12, [BLOCK_BITS]);
        put(&mut bytes, 14, u16::try_from(self.places[ROOT].inode / SLOT)?.to_le_bytes());
        put(&mut bytes, 16, (self.order.len() as u64).to_le_bytes());
        put(&mut bytes, 36, u32::try_from(self.blocks)?.to_le_bytes());
        Ok(bytes)
    }

    /// With its extended attributes.
    fn inode(&self, node: usize, serial: u32) -> Result<Vec<u8>> {
        let place = &self.places[node];
        let node = self.tree.node(node);
        let metadata = &node.metadata;
        let xattrs = xattrs(&node.metadata)?;
        let format = EXTENDED | if place.block.is_none() && place.size > 0 { INLINE } else { 0 };
        let xattr_words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |size| size / 4 + 1);
        let address = match node.kind {
            Kind::Character(device) | Kind::Block(device) => device,
            _ => u32::try_from(place.block.unwrap_or(0))?,
        };
        let mut bytes = vec![0; INODE];
        put(&mut bytes, 0, format.to_le_bytes());
        put(&mut bytes, 2, u16::try_from(xattr_words)?.to_le_bytes());
        put(&mut bytes, 4, (codes(&node.kind).0 | metadata.mode).to_le_bytes());
        put(&mut bytes, 8, place.size.to_le_bytes());
        put(&mut bytes, 16, address.to_le_bytes());
        put(&mut bytes, 20, serial.to_le_bytes());
        put(&mut bytes, 24, metadata.uid.to_le_bytes());
        put(&mut bytes, 28, metadata.gid.to_le_bytes());
        put(&mut bytes, 32, metadata.mtime.0.to_le_bytes());
        put(&mut bytes, 40, metadata.mtime.1.to_le_bytes());
        put(&mut bytes, 44, place.links.to_le_bytes());
        bytes.extend(xattrs);
        Ok(bytes)
    }

    fn data(&self, node: usize) -> Result<(u64, Box<dyn Read + 'a>)> {
        let bytes = match &self.tree.node(node).kind {
            Kind::File(extent) => return Ok((extent.size, Box::new(self.spool.read(*extent)))),
            Kind::Directory(_) => self.directory(node)?,
            Kind::Link(target) => target.to_vec(),
            Kind::Character(_) | Kind::Block(_) | Kind::Fifo => Vec::new(),
        };
        Ok((bytes.len() as u64, Box::new(io::Cursor::new(bytes))))
    }

    /// Each block has its entries and then their names. The kernel bisects, so all are in order.
    fn directory(&self, own: usize) -> Result<Vec<u8>> {
        let mut entries: Vec<_> = self.tree.children(own).collect();
        entries.extend([(&b"."[..], own), (b"..", self.places[own].parent)]);
        entries.sort();

        let mut data = Vec::new();
        let mut rest = &entries[..];
        let block_size = 1 << BLOCK_BITS;
        while !rest.is_empty() {
            let mut used = 0;
            let fitting = rest.iter().take_while(|(name, _)| {
                used += DIRECTORY_ENTRY + name.len();
                used <= block_size
            });
            let block;
            (block, rest) = rest.split_at(fitting.count());
            data.resize(data.len().next_multiple_of(block_size), 0);
            let mut name_offset = block.len() * DIRECTORY_ENTRY;
            for (name, node) in block {
                data.extend((self.places[*node].inode / SLOT).to_le_bytes());
                data.extend(u16::try_from(name_offset)?.to_le_bytes());
                data.extend([codes(&self.tree.node(*node).kind).1, 0]);
                name_offset += name.len();
            }
            data.extend(block.iter().flat_map(|(name, _)| *name));
        }
        Ok(data)
    }
}

/// The type in an inode's mode, and in a directory entry.
fn codes(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Directory(_) => (0o040_000, 2),
        Kind::Character(_) => (0o020_000, 3),
        Kind::Block(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Link(_) => (0o120_000, 7),
    }
}

fn xattrs(metadata: &Metadata) -> Result<Vec<u8>> {
    let mut bytes = vec![0; if metadata.xattrs.is_empty() { 0 } else { XATTR_HEADER }];
    for xattr in &metadata.xattrs {
        bytes.extend([u8::try_from(xattr.rest.len())?, xattr.prefix]);
        bytes.extend(u16::try_from(xattr.value.len())?.to_le_bytes());
        bytes.extend(xattr.rest.iter().chain(&xattr.value));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

fn put<const N: usize>(bytes: &mut [u8], at: usize, field: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&field);
}

/// Writes a file from start to end, and takes its digest on the way.
struct Output<'a> {
    file: &'a File,
    meter: &'a dyn Fn(u64),
    hasher: Sha256,
    written: u64,
    buffer: Vec<u8>,
    filled: usize,
}

impl<'a> Output<'a> {
    fn new(file: &'a File, meter: &'a dyn Fn(u64)) -> Self {
        Self { file, meter, hasher: Sha256::new(), written: 0, buffer: vec![0; CHUNK], filled: 0 }
    }

    /// Zeros up to `at`, and then `data`.
    fn put(&mut self, at: u64, data: impl Read) -> io::Result<()> {
        let mut data = io::repeat(0).take(at - self.written - self.filled as u64).chain(data);
        loop {
            match data.read(&mut self.buffer[self.filled..])? {
                0 => return Ok(()),
                length => self.filled += length,
            }
            if self.filled == CHUNK {
                self.flush()?;
            }
        }
    }

    fn finish(mut self, size: u64) -> io::Result<Digest> {
        self.put(size, io::empty())?;
        self.flush()?;
        self.file.set_len(size)?;
        Ok(self.hasher.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = &self.buffer[..std::mem::take(&mut self.filled)];
        self.hasher.update(chunk);
        spool::write_sparse(self.file, chunk, self.written)?;
        self.written += chunk.len() as u64;
        (self.meter)(self.written);
        Ok(())
    }
}
