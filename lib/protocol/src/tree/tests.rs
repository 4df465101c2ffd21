use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use super::*;

/// A destination `in`, beside a directory `outside` that holds `secret`.
struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        ["in", "outside"].iter().for_each(|name| fs::create_dir(host.path(name)).unwrap());
        fs::write(host.path("outside/secret"), "kept").unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Receives, and checks that nothing outside changed.
    fn take(&self, stream: &[u8], path: &str, name: Option<&str>) -> Result<Totals, String> {
        let path = self.path(path);
        let mut totals = Totals::default();
        let to =
            Destination { path: &path, name: name.map(OsStr::new), trust: Trust::Guest(1 << 20) };
        let result = receive(stream, &to, &mut Open, &mut totals);
        assert_eq!(fs::read_dir(self.0.path()).unwrap().count(), 2);
        assert_eq!(fs::read_dir(self.path("outside")).unwrap().count(), 1);
        assert_eq!(fs::read(self.path("outside/secret")).unwrap(), b"kept");
        result.map(|()| totals).map_err(|error| error.to_string())
    }
}

fn header(name: impl AsRef<OsStr>) -> Header {
    Header { name: name.as_ref().into(), mode: 0o6755, modified: (0, 0) }
}

fn file(name: impl AsRef<OsStr>) -> Vec<u8> {
    [frame::encode(&Entry::File(header(name), 4)).unwrap(), b"evil".into()].concat()
}

fn link(name: &str, target: PathBuf) -> Vec<u8> {
    frame::encode(&Entry::Link(name.into(), target.into())).unwrap()
}

fn directory(name: &str, entries: &[Vec<u8>]) -> Vec<u8> {
    let [start, end] =
        [Entry::Directory(header(name)), Entry::End].map(|e| frame::encode(&e).unwrap());
    [start, entries.concat(), end].concat()
}

#[test]
fn a_tree_arrives_with_its_names_modes_times_and_links() {
    let source = tempfile::tempdir().unwrap();
    let host = Host::new();
    let odd = OsStr::from_bytes(b"\xff\n");
    fs::create_dir(source.path().join("sub")).unwrap();
    fs::write(source.path().join("sub").join(odd), "text").unwrap();
    fs::set_permissions(source.path().join("sub").join(odd), PermissionsExt::from_mode(0o500))
        .unwrap();
    symlink("/nowhere", source.path().join("link")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(source.path().join("socket")).unwrap();

    let mut stream = Vec::new();
    let mut sent = Totals::default();
    send(source.path(), &mut stream, &mut sent).unwrap();
    assert_eq!(sent, Totals { entries: 4, bytes: 4, skipped: 1 });
    assert_eq!(host.take(&stream, "in", Some("top")), Ok(sent));
    let facts = |root: &Path| {
        let file = root.join("sub").join(odd);
        let facts = file.metadata().unwrap();
        (fs::read(&file).unwrap(), facts.mode(), facts.modified().unwrap())
    };
    assert_eq!(facts(&host.path("in/top")), facts(source.path()));
    assert_eq!(fs::read_link(host.path("in/top/link")).unwrap(), Path::new("/nowhere"));
}

#[test]
fn the_destination_follows_the_rules_of_cp() {
    let host = Host::new();
    let tree = directory("ignored", &[file("f")]);
    host.take(&file("../ignored"), "in", Some("a")).unwrap();
    host.take(&file(""), "in/b", Some("a")).unwrap();
    host.take(&tree, "in/c", Some("a")).unwrap();
    host.take(&tree, "in/c", Some("d")).unwrap();
    host.take(&tree, "in", None).unwrap();
    for name in ["a", "b", "c/f", "c/d/f", "f"] {
        assert!(host.path("in").join(name).is_file(), "{name}");
    }
    for (stream, path) in [(&tree, "in/a"), (&file(""), "in/new/"), (&tree, "in/no/parent")] {
        assert!(host.take(stream, path, Some("x")).is_err(), "{path}");
    }
}

#[test]
fn a_name_cannot_be_a_path() {
    let host = Host::new();
    let climbs = [
        file("../outside/secret"),
        file(host.path("outside/new")),
        directory("..", &[file("new")]),
    ];
    for entry in climbs {
        let error = host.take(&directory("", &[entry]), "in", None).unwrap_err();
        assert!(error.contains("cannot be the name"), "{error}");
    }
}

#[test]
fn nothing_is_written_through_a_link() {
    let host = Host::new();
    let through =
        directory("", &[link("a", host.path("outside")), directory("a", &[file("secret")])]);
    assert!(host.take(&through, "in", None).unwrap_err().contains("cannot replace"));
    // Nor through one that an earlier copy left.
    for path in ["in/a", "in/a/", "in/a/.", "in/a/secret", "in/a/../outside"] {
        assert!(host.take(&file(""), path, Some("secret")).unwrap_err().contains("symbolic link"));
    }
    assert!(host.take(&link("", host.path("outside")), "in/top", None).is_err());

    fs::hard_link(host.path("outside/secret"), host.path("in/hard")).unwrap();
    let over = directory("", &[link("b", host.path("outside/secret")), file("b"), file("hard")]);
    host.take(&over, "in", None).unwrap();
    assert_eq!(fs::read(host.path("in/b")).unwrap(), b"evil");
}

#[test]
fn the_users_own_link_is_followed_and_a_file_with_a_false_size_arrives_whole() {
    let host = Host::new();
    let mut stream = Vec::new();
    fs::write(host.path("in/target"), "old").unwrap();
    symlink("target", host.path("in/own")).unwrap();
    send(Path::new("/proc/version"), &mut stream, &mut Totals::default()).unwrap();
    host.take(&stream, "in/own", None).unwrap();
    assert_eq!(fs::read(host.path("in/target")).unwrap(), fs::read("/proc/version").unwrap());
}

#[test]
fn a_guest_sets_no_set_id_bit() {
    let host = Host::new();
    host.take(&directory("", &[file("f")]), "in", Some("d")).unwrap();
    for name in ["in/d", "in/d/f"] {
        assert_eq!(host.path(name).metadata().unwrap().mode() & 0o7700, 0o700);
    }
}

#[test]
fn a_copy_that_is_cut_off_leaves_the_old_file_and_no_other() {
    let host = Host::new();
    let stream = file("");
    fs::write(host.path("in/f"), "old").unwrap();
    assert!(host.take(&stream[..stream.len() - 1], "in/f", None).unwrap_err().contains("cut off"));
    assert_eq!(fs::read(host.path("in/f")).unwrap(), b"old");
    assert_eq!(fs::read_dir(host.path("in")).unwrap().count(), 1);
}

#[test]
fn size_and_depth_have_limits() {
    let host = Host::new();
    let files = |count| directory("", &vec![file("f"); count]);
    host.take(&files(256), "in", None).unwrap();
    let huge = frame::encode(&Entry::File(header(""), u64::MAX)).unwrap();
    for past in [files(257), huge] {
        assert!(host.take(&past, "in", Some("g")).unwrap_err().contains("limit of 1048576"));
    }
    let nest = |depth| (0..depth).fold(Vec::new(), |inner, _| directory("d", &[inner]));
    host.take(&nest(DEPTH_LIMIT), "in", None).unwrap();
    assert!(host.take(&nest(DEPTH_LIMIT + 1), "in", None).unwrap_err().contains("deep"));
}

#[test]
fn the_senders_failure_reaches_the_receiver() {
    let mut stream = Vec::new();
    assert!(send(Path::new("/no/such"), &mut stream, &mut Totals::default()).is_err());
    assert!(Host::new().take(&stream, "in", None).unwrap_err().contains("No such file"));
}

#[test]
fn a_file_that_gives_no_size_is_read_only_up_to_a_limit() {
    // It has eight bytes for each page of the address space.
    let sent = send("/proc/self/pagemap".as_ref(), Vec::new(), &mut Totals::default());
    assert!(sent.unwrap_err().to_string().contains("more than 16 MiB"));
}
