//! The scratch disk: an empty ext4 file system in a sparse file that has no name, and so cannot
//! outlive its sandbox. The host never reads it.
//!
//! The format is that of Linux's Documentation/filesystems/ext4. There is no journal and no backup,
//! and groups are marked as not yet initialised, so only a few blocks are written at any size.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

const BLOCK: u32 = 4096;
const GROUP: u32 = 8 * BLOCK;
const INODE: u32 = 256;
const DESCRIPTOR: u32 = 32;
const ROOT: u32 = 2;
/// The first inode that is not reserved, and the last that is in use.
const LOST_AND_FOUND: u32 = 11;

pub(crate) fn create(directory: &Path, mib: u32) -> Result<File> {
    let file = blank(directory, mib)?;
    Layout::new(mib * ((1 << 20) / BLOCK))
        .write(&file)
        .context("cannot format the scratch disk")?;
    Ok(file)
}

/// With no file system, to lie over a template's disk.
pub(crate) fn blank(directory: &Path, mib: u32) -> Result<File> {
    let make = || {
        let file = tempfile::tempfile_in(directory)?;
        file.set_len(u64::from(mib) << 20).map(|()| file)
    };
    make().with_context(|| format!("cannot make a scratch disk in {}", directory.display()))
}

/// Each group starts with its two bitmaps and its inodes. In the first, the superblock and the
/// group descriptors come before those, and a block for each of the two directories after.
struct Layout {
    blocks: u32,
    groups: u32,
    inodes_per_group: u32,
}

impl Layout {
    fn new(blocks: u32) -> Self {
        // A last group must have room for more than its own inodes.
        let blocks = if blocks % GROUP < 1024 { blocks / GROUP * GROUP } else { blocks };
        Self { blocks, groups: blocks.div_ceil(GROUP), inodes_per_group: blocks.min(GROUP) / 4 }
    }

    fn bitmaps(&self, group: u32) -> u32 {
        if group == 0 { 1 + (self.groups * DESCRIPTOR).div_ceil(BLOCK) } else { group * GROUP }
    }

    fn after_inodes(&self, group: u32) -> u32 {
        self.bitmaps(group) + 2 + self.inodes_per_group * INODE / BLOCK
    }

    /// How many of a group's blocks are in use, and how many it has.
    fn usage(&self, group: u32) -> (u32, u32) {
        let used = self.after_inodes(group) - group * GROUP + if group == 0 { 2 } else { 0 };
        (used, (self.blocks - group * GROUP).min(GROUP))
    }

    fn write(&self, file: &File) -> Result<()> {
        let put = |block: u32, offset: u32, bytes: &[u8]| {
            file.write_all_at(bytes, u64::from(block) * u64::from(BLOCK) + u64::from(offset))
        };
        put(0, 1024, &self.superblock())?;
        put(1, 0, &(0..self.groups).flat_map(|group| self.descriptor(group)).collect::<Vec<_>>())?;
        for group in [0, self.groups - 1] {
            let (used, size) = self.usage(group);
            put(self.bitmaps(group), 0, &bitmap(used, size))?;
        }
        put(self.bitmaps(0) + 1, 0, &bitmap(LOST_AND_FOUND, self.inodes_per_group))?;

        let directories: [(_, _, &[_]); 2] = [
            (ROOT, 3, &[(ROOT, "."), (ROOT, ".."), (LOST_AND_FOUND, "lost+found")]),
            (LOST_AND_FOUND, 2, &[(LOST_AND_FOUND, "."), (ROOT, "..")]),
        ];
        for ((inode, links, entries), block) in directories.into_iter().zip(self.after_inodes(0)..)
        {
            // The mode, size, links, sectors and first block.
            let fields = [
                (0, 0o040_700),
                (4, BLOCK),
                (0x18, links << 16),
                (0x1c, BLOCK / 512),
                (0x28, block),
            ];
            put(self.bitmaps(0) + 2, (inode - 1) * INODE, &words(INODE, &fields))?;
            put(block, 0, &directory(entries)?)?;
        }
        Ok(())
    }

    fn superblock(&self) -> Vec<u8> {
        let inodes = self.groups * self.inodes_per_group;
        let free = (0..self.groups).map(|group| self.usage(group)).map(|(used, size)| size - used);
        let fields = [
            (0x00, inodes),
            (0x04, self.blocks),
            (0x0c, free.sum()),
            (0x10, inodes - LOST_AND_FOUND),
            (0x18, BLOCK.ilog2() - 10), // The size of a block,
            (0x1c, BLOCK.ilog2() - 10), // and of a cluster.
            (0x20, GROUP),
            (0x24, GROUP),
            (0x28, self.inodes_per_group),
            (0x34, 0xffff << 16),     // No check is ever due.
            (0x38, 0xef53 | 1 << 16), // The magic number, and "clean".
            (0x3c, 1),                // Carry on after an error.
            (0x4c, 1),                // The revision.
            (0x54, LOST_AND_FOUND),
            (0x58, INODE),
            (0x5c, 0x228), // ext_attr, dir_index, sparse_super2.
            (0x60, 0x42),  // filetype, extent.
            (0x64, 0x7b), // sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize.
            (0xfc, 1),    // Names are hashed with half MD4,
            (0x160, 1),   // as signed characters.
        ];
        let mut superblock = words(1024, &fields);
        superblock[0x68..0x78].copy_from_slice(UUID);
        superblock
    }

    fn descriptor(&self, group: u32) -> Vec<u8> {
        const NO_INODES_YET: u32 = 1;
        const NO_BITMAP_YET: u32 = 2;
        const INODES_ZEROED: u32 = 4;
        let (directories, inodes, flags) = match group {
            0 => (2, LOST_AND_FOUND, 0),
            _ if group == self.groups - 1 => (0, 0, NO_INODES_YET),
            _ => (0, 0, NO_INODES_YET | NO_BITMAP_YET),
        };
        let start = self.bitmaps(group);
        let (used, size) = self.usage(group);
        let free_inodes = self.inodes_per_group - inodes;
        let fields = [
            (0x00, start),
            (0x04, start + 1),
            (0x08, start + 2),
            (0x0c, (size - used) | free_inodes << 16),
            (0x10, directories | (flags | INODES_ZEROED) << 16),
            (0x1c, free_inodes),
        ];
        let mut descriptor = words(DESCRIPTOR, &fields);
        let checksum = crc16(&[&UUID[..], &group.to_le_bytes(), &descriptor[..0x1e]].concat());
        descriptor[0x1e..].copy_from_slice(&checksum.to_le_bytes());
        descriptor
    }
}

/// No guest has two of these disks.
const UUID: &[u8; 16] = b"casemate scratch";

/// `length` bytes, with a 32-bit value at each offset.
fn words(length: u32, fields: &[(usize, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    for (offset, value) in fields {
        bytes[*offset..][..4].copy_from_slice(&value.to_le_bytes());
    }
    bytes
}

/// A block in which only the bits from `used` up to `size` are clear.
fn bitmap(used: u32, size: u32) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK as usize];
    (0..used).chain(size..GROUP).for_each(|bit| bytes[bit as usize / 8] |= 1 << (bit % 8));
    bytes
}

/// Entries that are all directories. The last takes up the rest of the block.
fn directory(entries: &[(u32, &str)]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (index, (inode, name)) in entries.iter().enumerate() {
        let start = bytes.len();
        let is_last = index + 1 == entries.len();
        let end = if is_last { BLOCK as usize } else { start + 8 + name.len().next_multiple_of(4) };
        bytes.extend(inode.to_le_bytes());
        bytes.extend(u16::try_from(end - start)?.to_le_bytes());
        bytes.extend([u8::try_from(name.len())?, 2]);
        bytes.extend(name.bytes());
        bytes.resize(end, 0);
    }
    Ok(bytes)
}

fn crc16(bytes: &[u8]) -> u16 {
    let shift = |crc: u16, _| if crc & 1 == 1 { crc >> 1 ^ 0xa001 } else { crc >> 1 };
    bytes.iter().fold(0xffff, |crc, byte| (0..8).fold(crc ^ u16::from(*byte), shift))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn e2fsck_finds_no_fault_at_any_size_and_the_file_stays_sparse() {
        let directory = tempfile::tempdir().unwrap();
        for mib in [16, 17, 128, 129, 131, 132, 1000, 8 << 10, 100 << 10] {
            let disk = create(directory.path(), mib).unwrap();
            assert!(disk.metadata().unwrap().blocks() * 512 < 256 << 10, "{mib}");
            let mut check = Command::new("e2fsck");
            check.env("PATH", "/usr/sbin:/sbin:/usr/bin").args(["-fn", "/dev/stdin"]).stdin(disk);
            let output = check.output().unwrap();
            let report = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && !report.contains("? no"), "{mib}: {report}");
        }
    }
}
