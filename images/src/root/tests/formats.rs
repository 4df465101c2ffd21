//! The ways in which archives are written and compressed.

use std::fs;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::symlink;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tar::EntryType;

use super::{empty, unpack, words};
use crate::digest::Digest;
use crate::testing::{archive, assert_refused, entry, file, gzip, header};

fn zstd(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

#[test]
fn compressed_streams_may_have_many_members() {
    let plain = archive("a=one b=two");
    let (start, end) = plain.split_at(1700);
    let skipped = b"\x50\x2a\x4d\x18\x02\0\0\0hi".to_vec();
    for packed in [
        [gzip(start), gzip(b""), gzip(end)].concat(),
        [zstd(start), zstd(b""), zstd(end)].concat(),
        [skipped.clone(), zstd(start), skipped.clone(), zstd(end), skipped].concat(),
    ] {
        let mut root = empty();
        assert_eq!(root.apply(&packed[..], &|_| ()).unwrap(), Digest::of(&plain));
        assert_eq!(words(&root), "a=one b=two");
    }
}

#[test]
fn a_wrong_checksum_after_the_last_entry_is_noticed() {
    for mut packed in [gzip(&archive("a")), zstd(&archive("a"))] {
        *packed.last_mut().unwrap() ^= 1;
        assert!(unpack(&packed).is_err());
    }
}

#[test]
fn an_archive_may_lack_its_end_but_no_data() {
    let whole = file("a", "four");
    assert_eq!(words(&unpack(&whole[..whole.len() - 508]).unwrap()), "a=four");
    assert_refused(unpack(&whole[..whole.len() - 509]), "cannot read all of its data");
    assert_refused(unpack(&whole[..700]), "cut short");
    assert_refused(unpack(&[b'x'; 4096]), "not a valid tar archive");
}

#[test]
fn pax_records_carry_binary_values_and_wide_numbers() {
    let value = b"\x01\n14 path=other\n";
    let pax = [
        ("SCHILY.xattr.security.capability", &value[..]),
        ("path", b"\xff"),
        ("uid", b"4000000000"),
        ("mtime", b"-1.25"),
    ];
    let root = unpack(&entry(header(EntryType::Regular, 0), &pax, b"")).unwrap();
    assert_eq!(words(&root), r"\xff");
    let metadata = &root.tree.node(root.tree.resolve(b"\xff").unwrap()).metadata;
    assert_eq!((metadata.uid, metadata.mtime), (4_000_000_000, (-2, 750_000_000)));
    assert_eq!(*metadata.xattrs[0].value, *value);
}

#[test]
fn a_sparse_file_has_zeros_in_its_holes() {
    let mut source = tempfile::tempfile().unwrap();
    for at in (1..=30).map(|piece| piece << 16) {
        source.seek(SeekFrom::Start(at)).and_then(|_| source.write_all(b"data")).unwrap();
    }
    source.set_len(2 << 20).and_then(|()| source.rewind()).unwrap();
    let mut expected = Vec::new();
    source.read_to_end(&mut expected).and_then(|_| source.rewind()).unwrap();
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_file("sparse", &mut source).unwrap();

    let root = unpack(&[builder.get_ref().clone(), archive("after=1")].concat()).unwrap();
    let mut actual = Vec::new();
    root.open("sparse").unwrap().1.read_to_end(&mut actual).unwrap();
    assert!(actual == expected && root.open("after").is_some());
}

#[test]
fn a_directory_is_copied_with_its_links_and_none_is_followed() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    fs::create_dir(path("d")).and_then(|()| fs::write(path("d/.wh.a"), "one")).unwrap();
    fs::hard_link(path("d/.wh.a"), path("b")).and_then(|()| symlink("/etc", path("l"))).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(path("socket")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, path("fifo"), 0o600.into()).unwrap();
    let mut root = empty();
    root.copy(directory.path(), &|_| ()).unwrap();
    assert_eq!(words(&root), "b=one d/ d/.wh.a=one fifo l->/etc");
    assert_eq!(root.tree.resolve(b"b"), root.tree.resolve(b"d/.wh.a"));
}
