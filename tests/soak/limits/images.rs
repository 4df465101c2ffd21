//! What an image may ask of the host.

use std::fs;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::process::ChildStdin;

use casemate_tests::{Running, Server, User};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::{GIB, MIB, Outcome, Trials, WORKS, around, ending, filler, padded, timed};

/// A command with a cache of its own.
fn start(user: &User, args: &[&str]) -> Running {
    Running::start(user.command(args).env("CASEMATE_CACHE", user.path("cache")))
}

/// A tar archive on its way to `image import`.
struct Archive(BufWriter<ChildStdin>);

impl Archive {
    /// The time includes making the archive, which ends once nobody reads it.
    fn import(write: impl FnOnce(&mut Self) -> io::Result<()>) -> Outcome {
        let user = User::new();
        timed(|| {
            let mut import = start(&user, &["image", "import", "-", "--tag", "edge"]);
            let _ = write(&mut Self(BufWriter::new(import.child.stdin.take().unwrap())));
            ending(import.finish())
        })
    }

    fn header(&mut self, kind: EntryType, name: &str, size: u64) -> io::Result<()> {
        let mut header = Header::new_ustar();
        header.set_path(name)?;
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.0.write_all(header.as_bytes())
    }

    /// An entry with no data, and with these pax records.
    fn entry(&mut self, kind: EntryType, records: &[(&str, &str)]) -> io::Result<()> {
        // Each starts with its own length, here always in eight digits.
        let record = |(key, value): &(&str, &str)| {
            format!("{:08} {key}={value}\n", key.len() + value.len() + 11)
        };
        let records = String::from_iter(records.iter().map(record));
        self.header(EntryType::XHeader, "pax", records.len() as u64)?;
        self.0.write_all(records.as_bytes())?;
        self.0.write_all(&[0; 512][..records.len().wrapping_neg() % 512])?;
        self.header(kind, "entry", 0)
    }

    fn file(&mut self, path: &str) -> io::Result<()> {
        self.entry(EntryType::Regular, &[("path", path)])
    }

    fn link(&mut self, path: &str, target: &str) -> io::Result<()> {
        self.entry(EntryType::Symlink, &[("path", path), ("linkpath", target)])
    }
}

/// A path of this many bytes, in short names.
fn path(length: u64) -> String {
    (1..=length).map(|at| if at % 100 == 0 && at < length { '/' } else { 'a' }).collect()
}

#[test]
fn of_an_entry() {
    let mut trials = Trials::default();
    let mut import = |name, cases, write: fn(&mut Archive, u64) -> io::Result<()>| {
        trials.on_host(name, cases, |size| Archive::import(|tar| write(tar, size)));
    };
    import("path bytes", around(4095, WORKS, "4095 bytes"), |tar, size| tar.file(&path(size)));
    import("name bytes", around(255, WORKS, "255 bytes"), |tar, size| tar.file(&filler(size)));
    import("target bytes", around(4095, WORKS, "4095 bytes"), |tar, size| {
        tar.link("link", &path(size))
    });
    import("links in a path", around(40, WORKS, "more than 40 links"), |tar, count| {
        (0..count).try_for_each(|own| tar.link(&own.to_string(), &(own + 1).to_string()))?;
        tar.file("0/file")
    });
    import("bytes of links in a path", around(4095, WORKS, "links in its path"), |tar, size| {
        // Two of them, or more if two cannot be so long.
        let count = size / 4000 + 1;
        for own in 0..count {
            let next = (own + 1).to_string();
            let length = (size + own) / count;
            tar.link(&own.to_string(), &format!("{next:/<0$}", usize::try_from(length).unwrap()))?;
        }
        tar.file("0/file")
    });
    import("attribute bytes", around(65_535, WORKS, "65535 bytes"), |tar, size| {
        tar.entry(EntryType::Regular, &[("SCHILY.xattr.user.a", &filler(size - 6))])
    });
    // The two headers take 1,024 bytes.
    let cases = around(MIB - 1024, WORKS, "limit");
    import("pax record bytes", cases, |tar, size| {
        tar.entry(EntryType::Regular, &[("comment", &filler(size - 18))])
    });
}

#[test]
fn of_all_entries() {
    let mut trials = Trials::default();
    trials.on_host("entries", around(2_000_000, WORKS, "2000000 entries"), |count| {
        // Each file implies 99 directories.
        let above = "/a".repeat(99);
        Archive::import(|tar| {
            (0..count / 100).try_for_each(|number| tar.file(&format!("{number}{above}")))?;
            (0..count % 100).try_for_each(|number| tar.file(&format!("last{number}")))
        })
    });
    trials.on_host("bytes of names", around(256 * MIB, WORKS, "256 MiB of names"), |size| {
        let target = path(4090);
        Archive::import(|tar| {
            (0..size / 4096).try_for_each(|number| tar.link(&format!("{number:06}"), &target))?;
            (0..size % 4096).try_for_each(|_| tar.file("a"))
        })
    });
    // No data follows, so a size that is accepted shows as data that is missing.
    let cases = around(128 * GIB, "cannot read all of its data", "limit of 128 GiB");
    trials.on_host("declared file bytes", cases, |size| {
        Archive::import(|tar| tar.header(EntryType::Regular, "file", size))
    });
    trials.on_host("file bytes", vec![(2 * GIB, WORKS)], |size| {
        let block = filler(MIB);
        Archive::import(|tar| {
            tar.header(EntryType::Regular, "file", size)?;
            (0..size / MIB).try_for_each(|_| tar.0.write_all(block.as_bytes()))
        })
    });
}

/// The least that is a layer: one empty file.
fn layer() -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = Header::new_ustar();
    header.set_size(0);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, "file", io::empty()).unwrap();
    archive.into_inner().unwrap()
}

#[test]
fn of_a_window() {
    let mut trials = Trials::default();
    let mut import = |name, cases, pack: fn(u64) -> Vec<u8>| {
        trials.on_host(name, cases, |mib| Archive::import(|tar| tar.0.write_all(&pack(mib))));
    };
    // The second of each is the next size that the format can name.
    let refused = "exit 2";
    import("zstd window MiB", vec![(128, WORKS), (144, refused), (1280, refused)], |mib| {
        // One raw block (RFC 8878, 3.1.1).
        let window = (u64::from(mib.ilog2()) + 10) << 3 | (mib >> (mib.ilog2() - 3) & 7);
        let start = [0x28, 0xb5, 0x2f, 0xfd, 0, u8::try_from(window).unwrap()];
        let layer = layer();
        [&start, &(layer.len() << 3 | 1).to_le_bytes()[..3], &layer].concat()
    });
    let refused = "xz window, whose limit is 128 MiB";
    import("xz window MiB", vec![(128, WORKS), (192, refused), (1536, refused)], |mib| {
        let user = User::new();
        let args = ["--stdout", &format!("--lzma2=dict={mib}MiB,mf=hc3"), &user.file("l", layer())];
        Running::start(&mut user.command_of("xz".as_ref(), &args)).finish().stdout
    });
}

/// An OCI layout. A length of 0 leaves that part as it comes.
#[derive(Default)]
struct Layout {
    layers: u64,
    declared_layer_bytes: u64,
    configuration_bytes: u64,
    manifest_bytes: u64,
    indexes: u64,
    index_bytes: u64,
}

impl Layout {
    fn import(self) -> Outcome {
        let user = User::new();
        fs::create_dir_all(user.path("oci/blobs/sha256")).unwrap();
        let blob = |kind: &str, bytes: &[u8]| {
            let digest = hex::encode(Sha256::digest(bytes));
            user.file(&format!("oci/blobs/sha256/{digest}"), bytes);
            let kind = format!("application/vnd.oci.image.{kind}");
            json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": bytes.len() })
        };
        let document = |kind, value: Value, length: u64| {
            let text = value.to_string();
            blob(kind, padded(&text, length.max(text.len() as u64)).as_bytes())
        };
        let mut layer = blob("layer.v1.tar", &layer());
        let count = self.layers.try_into().unwrap();
        if self.declared_layer_bytes > 0 {
            layer["size"] = self.declared_layer_bytes.into();
        }
        let rootfs = json!({ "rootfs": { "diff_ids": vec![&layer["digest"]; count] } });
        let config = document("config.v1+json", rootfs, self.configuration_bytes);
        let manifest =
            json!({ "schemaVersion": 2, "config": config, "layers": vec![layer; count] });
        let index = |below| json!({ "schemaVersion": 2, "manifests": [below] });
        let mut top = document("manifest.v1+json", manifest, self.manifest_bytes);
        for _ in 0..self.indexes {
            top = document("index.v1+json", index(top), self.index_bytes);
        }
        user.file("oci/index.json", index(top).to_string());
        user.file("oci/oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
        timed(|| ending(start(&user, &["image", "import", "oci", "--tag", "edge"]).finish()))
    }
}

#[test]
fn of_documents() {
    let mut trials = Trials::default();
    let mut import = |name, cases, change: fn(&mut Layout, u64)| {
        trials.on_host(name, cases, |size| {
            let mut layout = Layout { layers: 1, indexes: 1, ..Layout::default() };
            change(&mut layout, size);
            layout.import()
        });
    };
    let document = || around(4 * MIB, WORKS, "limit of 4 MiB");
    import("layers", around(256, WORKS, "256 layers"), |own, count| own.layers = count);
    import("indexes", around(4, WORKS, "more than 4 deep"), |own, count| own.indexes = count);
    import("index bytes", document(), |own, size| own.index_bytes = size);
    import("manifest bytes", document(), |own, size| own.manifest_bytes = size);
    import("configuration bytes", document(), |own, size| own.configuration_bytes = size);
    // The layer is far shorter, so a size that is accepted shows as damage.
    let cases = around(128 * GIB, "it is damaged", "limit of 128 GiB");
    import("declared layer bytes", cases, |own, size| own.declared_layer_bytes = size);
}

#[test]
fn of_a_token_servers_answer() {
    // The registry has no image, and says so only to a client with the token.
    let cases = around(4 * MIB, "does not have it", "answer is too long");
    Trials::default().on_host("token answer bytes", cases, |size| {
        let tokens = Server::http(padded(r#"{"token": "open"}"#, size));
        let challenge = format!("Bearer realm=\"http://127.0.0.1:{}/\"", tokens.port);
        let registry = Server::tcp(move |mut client| {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let status = if head.contains("Bearer open") { 404 } else { 401 };
            let fields = "Connection: close\r\nContent-Length: 0\r\nWWW-Authenticate";
            let _ = write!(client, "HTTP/1.1 {status} X\r\n{fields}: {challenge}\r\n\r\n");
        });
        let user = User::new();
        let name = format!("127.0.0.1:{}/edge", registry.port);
        timed(|| ending(start(&user, &["image", "pull", &name]).finish()))
    });
}
