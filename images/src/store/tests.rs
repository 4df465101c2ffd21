use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;
use std::thread;

use super::{DISKS, WORK};
use crate::testing::{NoProgress, archive, assert_refused};
use crate::{Cache, Image, Meter, Name, Progress};

struct Fixture {
    directory: tempfile::TempDir,
    cache: Cache,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { cache: Cache::new(directory.path(), |_| ()), directory }
    }

    fn import(&self, tag: &str, words: &str) -> Image {
        let path = self.directory.path().join(tag);
        fs::write(&path, archive(words)).unwrap();
        self.cache.import(&path, &name(tag), &NoProgress).unwrap()
    }

    fn count(&self, directory: &str) -> usize {
        self.cache.store.list(directory).unwrap().len()
    }
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

#[test]
fn a_disk_is_shared_and_goes_with_its_last_name() {
    let shelf = Fixture::new();
    let status = shelf.import("one", "a").disk.path.metadata().unwrap();
    assert_eq!(status.mode() & 0o777, 0o644);
    assert_eq!(shelf.import("two", "a").disk.path.metadata().unwrap().ino(), status.ino());
    shelf.cache.remove_image(&name("one")).unwrap();
    assert!(shelf.cache.image(&name("one")).unwrap().is_none());
    assert!(shelf.cache.image(&name("two")).unwrap().is_some());
    shelf.import("two", "b");
    assert_eq!(shelf.count(DISKS), 1);
    shelf.cache.remove_image(&name("two")).unwrap();
    assert_eq!(shelf.count(DISKS), 0);
}

#[test]
fn a_disk_in_use_outlasts_its_name_and_is_freed_later() {
    let shelf = Fixture::new();
    shelf.import("one", "a");
    let image = shelf.cache.image(&name("one")).unwrap().unwrap();
    shelf.cache.remove_image(&name("one")).unwrap();
    let path = image.disk.path.clone();
    assert!(path.exists());
    // Another test's child may hold a copy of the descriptor, so closing it would not be enough.
    image._lock.unwrap().unlock().unwrap();
    shelf.import("two", "b");
    assert!(!path.exists());
}

#[test]
fn a_lost_or_cut_disk_is_reported_and_an_import_mends_it() {
    let shelf = Fixture::new();
    fs::write(shelf.import("one", "a").disk.path, "cut").unwrap();
    assert_refused(shelf.cache.image(&name("one")), "is missing");
    fs::remove_file(shelf.import("one", "a").disk.path).unwrap();
    assert_refused(shelf.cache.image(&name("one")), "is missing");
}

#[test]
fn a_later_versions_tag_is_refused_and_keeps_its_disk() {
    let shelf = Fixture::new();
    let disk = shelf.import("one", "a").disk.path;
    fs::write(shelf.cache.store.tag_path(&name("one")), r#"{"version":2}"#).unwrap();
    assert_refused(shelf.cache.image(&name("one")), "use a newer Casemate");
    shelf.import("two", "b");
    assert!(disk.exists());
    assert_eq!(shelf.cache.images().unwrap().len(), 1);
}

struct Notes(mpsc::Sender<String>);

impl Progress for Notes {
    fn step(&self, label: &str, bytes: Option<u64>) -> Meter {
        NoProgress.step(label, bytes)
    }

    fn note(&self, text: &str) {
        self.0.send(text.into()).unwrap();
    }
}

#[test]
fn work_holds_up_only_work_on_the_same_image() {
    let shelf = Fixture::new();
    let first = shelf.cache.store.begin("slow", &NoProgress).unwrap();
    let (sender, notes) = mpsc::channel();
    thread::scope(|scope| {
        let store = &shelf.cache.store;
        let second =
            scope.spawn(move || store.begin("slow", &Notes(sender)).unwrap().directory().exists());
        assert!(notes.recv().unwrap().contains("waiting"));
        shelf.import("other", "a");
        assert!(first.directory().exists() && !second.is_finished());
        drop(first);
        assert!(second.join().unwrap());
    });
    assert_eq!(shelf.count(WORK), 0);
}

#[test]
fn what_a_killed_process_left_is_swept() {
    let shelf = Fixture::new();
    shelf.import("one", "a");
    let store = &shelf.cache.store.0;
    fs::create_dir_all(store.join(WORK).join("left/over")).unwrap();
    fs::write(store.join(DISKS).join("unnamed"), "").unwrap();
    shelf.import("one", "a");
    assert_eq!((shelf.count(WORK), shelf.count(DISKS)), (0, 1));
}
