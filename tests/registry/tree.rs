//! The tree that Linux finds on a disk, against the one that umoci unpacks. GNU tar reads both.

use std::io::Read;
use std::process::Command;

use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

use crate::guest;
use crate::layout::{Layout, digest, noise};
use crate::registry::Registry;
use crate::user::{User, must};

/// The root's own metadata is the overlay's, so the walk starts beneath it.
const TAR: &str = "--create --format=posix --sort=name --numeric-owner --xattrs --xattrs-include='*' \
                   --pax-option=delete=atime,delete=ctime bin data etc lib usr";
/// `cap_dac_override` and `cap_fowner`, whose bits are a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// `user::rwx user:10:r-x group::r-x mask::r-x other::r-x`.
const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x05\0\n\0\0\0\x04\0\x05\0\xff\xff\xff\xff\
                     \x10\0\x05\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

struct Layer(tar::Builder<Vec<u8>>);

impl Layer {
    fn new(directories: &str) -> Self {
        let mut layer = Self(tar::Builder::new(Vec::new()));
        directories
            .split(' ')
            .for_each(|directory| layer.add(Directory, directory, 0o755, &[], b""));
        layer
    }

    fn add(
        &mut self,
        kind: EntryType,
        path: impl AsRef<[u8]>,
        mode: u32,
        pax: &[(&str, &[u8])],
        data: &[u8],
    ) {
        let mut header = tar::Header::new_ustar();
        header.set_path("name").unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(data.len() as u64);
        header.set_mtime(1_700_000_000 + self.0.get_ref().len() as u64);
        header.set_device_major(259).and_then(|()| header.set_device_minor(70_000)).unwrap();
        header.set_cksum();
        self.0
            .append_pax_extensions([("path", path.as_ref())].into_iter().chain(pax.iter().copied()))
            .unwrap();
        self.0.append(&header, data).unwrap();
    }

    /// Each holds its own name.
    fn files(&mut self, paths: &str) {
        paths.split(' ').for_each(|path| self.add(Regular, path, 0o644, &[], path.as_bytes()));
    }

    fn whiteouts(&mut self, paths: &str) {
        paths.split(' ').for_each(|path| self.add(Regular, path, 0, &[], b""));
    }

    fn link(&mut self, kind: EntryType, path: &str, target: &str) {
        self.add(kind, path, 0o777, &[("linkpath", target.as_bytes())], b"");
    }
}

fn base() -> Layer {
    let mut layer = Layer::new(
        "./ bin etc usr usr/lib data data/many data/gone data/gone/deep data/opaque data/opaque/both \
         data/late data/to-file data/empty",
    );
    layer.files(
        "etc/kept etc/gone etc/changed etc/again etc/linked data/gone/deep/a data/opaque/old",
    );
    layer.files("data/opaque/both/old data/late/old data/to-file/a data/to-directory usr/lib/old");
    layer.link(Symlink, "lib", "usr/lib");
    layer.link(Symlink, "etc/absolute", "/usr/lib");
    layer.link(Symlink, "etc/climbing", "../../../usr");
    layer.link(Symlink, "etc/long", &"t/".repeat(2047));
    layer.link(Link, "etc/second", "etc/linked");
    let owner =
        [("uid", &b"2000000000"[..]), ("gid", b"70000"), ("mtime", b"5000000000.123456789")];
    layer.add(Regular, "bin/setuid", 0o6711, &owner, b"x");
    layer.add(
        Regular,
        "bin/capable",
        0o755,
        &[("SCHILY.xattr.security.capability", CAPABILITY)],
        b"x",
    );
    let acls = [
        ("SCHILY.xattr.system.posix_acl_access", ACL),
        ("SCHILY.xattr.system.posix_acl_default", ACL),
    ];
    layer.add(Directory, "data/acl", 0o1755, &acls, b"");
    for (kind, path) in [(Char, "data/character"), (Block, "data/block"), (Fifo, "data/fifo")] {
        layer.add(kind, path, 0o640, &[], b"");
    }
    layer.add(Regular, b"data/\xff\n !", 0o400, &[("mtime", b"-86400")], b"");
    layer.files(&format!("data/{} data/+ data/-", "n".repeat(255)));
    // Inodes, attributes and data meet the ends of blocks in many ways, and the directory has many blocks.
    for size in (0..9000).step_by(29).chain([4031, 4032, 4033, 4095, 4096, 4097, 600_000]) {
        let path = format!("data/many/{size:0width$}", width = size % 90);
        let value = noise("", size % 3000 + 1);
        let xattrs = [("SCHILY.xattr.user.a", &value[..]), ("SCHILY.xattr.trusted.bc", b"d")];
        layer.add(Regular, &path, 0o644, &xattrs[..size % 3], &noise(&path, size));
    }
    layer.add(Regular, "data/zeros", 0o644, &[], &[0; 600_000]);
    layer
}

fn changes() -> Layer {
    let mut layer = Layer::new("data/opaque data/late data/to-directory");
    layer.add(
        Directory,
        "etc",
        0o750,
        &[("uid", b"5"), ("SCHILY.xattr.user.directory", b"1")],
        b"",
    );
    layer
        .whiteouts("etc/.wh.gone data/.wh.gone etc/.wh.again data/opaque/.wh..wh..opq lib/.wh.old");
    layer.add(Directory, "data/opaque/both", 0o700, &[], b"");
    layer.files(
        "etc/changed etc/again data/opaque/both/new data/late/new data/to-file data/to-directory/a",
    );
    layer.whiteouts("data/late/.wh..wh..opq");
    layer.files("lib/through etc/absolute/through-too etc/climbing/inside");
    layer.link(Link, "bin/third", "etc/linked");
    layer.link(Link, "bin/link-to-link", "etc/absolute");
    layer
}

fn last() -> Layer {
    let mut layer = Layer::new("bin");
    layer.files("etc/linked");
    layer.link(Link, "bin/capable-too", "bin/capable");
    layer
}

/// A line for each header, with its pax records in order and the digest of its data.
fn describe(archive: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(archive);
    let lines = archive.entries().unwrap().raw(true).map(|entry| {
        let mut entry = entry.unwrap();
        let mut data = Vec::new();
        entry.read_to_end(&mut data).unwrap();
        if !entry.header().entry_type().is_pax_local_extensions() {
            let header = entry.header().as_bytes().escape_ascii().to_string();
            return format!("{} {}", header.replace(r"\x00", " ").trim_end(), digest(&data));
        }
        let records = tar_core::PaxExtensions::new(&data).map(Result::unwrap);
        let mut records: Vec<_> = records
            .map(|record| {
                format!("{}={}", record.key().unwrap(), record.value_bytes().escape_ascii())
            })
            .collect();
        records.retain(|record| !record.contains("security.selinux"));
        records.sort();
        records.join(" ")
    });
    lines.collect()
}

/// Runs a script as root, which umoci must be to make devices and to give files away.
fn as_root(user: &User, script: &str) -> Vec<u8> {
    let mut command = Command::new(if casemate_tests::is_root() { "env" } else { "sudo" });
    must(command.args(["env", "LC_ALL=C", "sh", "-ec", script]).current_dir(user.path("")))
}

#[test]
fn a_layered_image_has_the_tree_that_umoci_unpacks() {
    let layout =
        Layout::of(&[base(), changes(), last()].map(|layer| layer.0.into_inner().unwrap()));
    let registry = Registry::empty();
    let user = User::new();
    let pulled = user.pull(&registry.push(&layout, &[], "layered"));
    let script = format!(
        "trap 'rm -rf unpacked cache' EXIT
         umoci raw unpack --image '{}:test' unpacked
         tar -C unpacked {TAR}
         CASEMATE_CACHE=cache '{}' image import unpacked --tag directory --json >imported",
        layout.path().display(),
        casemate_tests::setting("CASEMATE_TEST_PROGRAM"),
    );
    let expected = describe(&as_root(&user, &script));
    let actual = describe(&guest::run(&user.disk(&pulled), &format!("gnu_tar {TAR}")));
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual, expected);
    }
    assert_eq!(actual.len(), expected.len());
    for sign in ["security.capability=", "posix_acl_default=", "trusted.bc=d", "uid=2000000000"] {
        assert!(actual.iter().any(|line| line.contains(sign)), "tar did not show {sign}");
    }
    // So a directory is read as faithfully as layers are.
    let imported: serde_json::Value =
        serde_json::from_slice(&std::fs::read(user.path("imported")).unwrap()).unwrap();
    assert_eq!(imported["disk"], pulled["disk"]);
}

#[test]
fn each_of_gnu_tars_sparse_formats_gives_the_same_file() {
    let user = User::new();
    user.start("for n in 1 2 3 4 5 6 7 8 9; do truncate -s ${n}M file; echo $n >>file; done; touch -d @9 file").text();
    let disk = |flags: &str| {
        user.start(&format!("tar -cf root.tar {flags} file")).text();
        user.import("root.tar")["disk"].clone()
    };
    let plain = disk("");
    assert_eq!(disk("--sparse --format=gnu"), plain);
    for version in ["0.0", "0.1", "1.0"] {
        assert_eq!(disk(&format!("--format=posix --sparse-version={version}")), plain, "{version}");
    }
}

#[test]
fn a_file_may_be_larger_than_4_gib() {
    let user = User::new();
    let files = "truncate -s 4G large && echo end >>large && seq 9999 >next";
    user.start(&format!("{files} && tar --sparse -cf root.tar large next")).text();
    let disk = user.disk(&user.import("root.tar"));
    let output = guest::run(&disk, "stat -c %s large; dd if=large bs=1M skip=4096; tail -n 1 next");
    assert_eq!(String::from_utf8_lossy(&output).trim_end_matches('\0'), "4294967300\nend\n9999\n");
}
