//! ext4's on-disk structures, as in Linux's fs/ext4/ext4.h, up to the last field that we set.

use zerocopy::{FromZeros, Immutable, IntoBytes};

const _: () = assert!(cfg!(target_endian = "little"), "ext4 and EROFS are little-endian");

pub(crate) const SUPERBLOCK_OFFSET: u32 = 1024;
pub(crate) const EXT4_MIN_BLOCK_LOG_SIZE: u32 = 10;
pub(crate) const EXT4_SUPER_MAGIC: u16 = 0xef53;
pub(crate) const EXT4_VALID_FS: u16 = 1;
pub(crate) const EXT4_ERRORS_CONTINUE: u16 = 1;
pub(crate) const EXT4_DYNAMIC_REV: u32 = 1;
pub(crate) const DX_HASH_HALF_MD4: u8 = 1;
pub(crate) const EXT2_FLAGS_SIGNED_HASH: u32 = 1;
pub(crate) const EXT4_ROOT_INO: u32 = 2;
pub(crate) const EXT4_FT_DIR: u8 = 2;

pub(crate) const EXT4_BG_INODE_UNINIT: u16 = 1;
pub(crate) const EXT4_BG_BLOCK_UNINIT: u16 = 2;
pub(crate) const EXT4_BG_INODE_ZEROED: u16 = 4;

/// `struct ext4_super_block`.
#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct SuperBlock {
    pub s_inodes_count: u32,
    pub s_blocks_count_lo: u32,
    pub s_r_blocks_count_lo: u32,
    pub s_free_blocks_count_lo: u32,
    pub s_free_inodes_count: u32,
    pub s_first_data_block: u32,
    pub s_log_block_size: u32,
    pub s_log_cluster_size: u32,
    pub s_blocks_per_group: u32,
    pub s_clusters_per_group: u32,
    pub s_inodes_per_group: u32,
    pub unused_0x2c: [u8; 0x36 - 0x2c],
    pub s_max_mnt_count: i16,
    pub s_magic: u16,
    pub s_state: u16,
    pub s_errors: u16,
    pub unused_0x3e: [u8; 0x4c - 0x3e],
    pub s_rev_level: u32,
    pub unused_0x50: [u8; 0x54 - 0x50],
    pub s_first_ino: u32,
    pub s_inode_size: u16,
    pub s_block_group_nr: u16,
    pub s_feature_compat: u32,
    pub s_feature_incompat: u32,
    pub s_feature_ro_compat: u32,
    pub s_uuid: [u8; 16],
    pub unused_0x78: [u8; 0xfc - 0x78],
    pub s_def_hash_version: u8,
    pub unused_0xfd: [u8; 0x160 - 0xfd],
    pub s_flags: u32,
}

/// `struct ext4_group_desc`, without the `64bit` feature.
#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct GroupDesc {
    pub bg_block_bitmap_lo: u32,
    pub bg_inode_bitmap_lo: u32,
    pub bg_inode_table_lo: u32,
    pub bg_free_blocks_count_lo: u16,
    pub bg_free_inodes_count_lo: u16,
    pub bg_used_dirs_count_lo: u16,
    pub bg_flags: u16,
    pub unused_0x14: [u8; 0x1c - 0x14],
    pub bg_itable_unused_lo: u16,
    pub bg_checksum: u16,
}

/// `struct ext4_inode`.
#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Inode {
    pub i_mode: u16,
    pub i_uid: u16,
    pub i_size_lo: u32,
    pub unused_0x08: [u8; 0x1a - 0x08],
    pub i_links_count: u16,
    pub i_blocks_lo: u32,
    pub unused_0x20: [u8; 0x28 - 0x20],
    pub i_block: [u32; 1],
}

/// `struct ext4_dir_entry_2`. Its name follows.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct DirEntry {
    pub inode: u32,
    pub rec_len: u16,
    pub name_len: u8,
    pub file_type: u8,
}
