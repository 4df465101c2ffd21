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
    let fixture = Fixture::new();
    let status = fixture.import("one", "a").disk.path.metadata().unwrap();
    assert_eq!(status.mode() & 0o777, 0o644);
    assert_eq!(fixture.import("two", "a").disk.path.metadata().unwrap().ino(), status.ino());
    fixture.cache.remove_image(&name("one")).unwrap();
    assert!(fixture.cache.image(&name("one")).unwrap().is_none());
    assert!(fixture.cache.image(&name("two")).unwrap().is_some());
    fixture.import("two", "b");
    assert_eq!(fixture.count(DISKS), 1);
    fixture.cache.remove_image(&name("two")).unwrap();
    assert_eq!(fixture.count(DISKS), 0);
}

#[test]
fn a_disk_in_use_outlasts_its_name_and_is_freed_later() {
    let fixture = Fixture::new();
    fixture.import("one", "a");
    let image = fixture.cache.image(&name("one")).unwrap().unwrap();
    fixture.cache.remove_image(&name("one")).unwrap();
    let path = image.disk.path.clone();
    assert!(path.exists());
    // Another test's child may hold a copy of the descriptor, so closing it would not be enough.
    image._lock.unwrap().unlock().unwrap();
    fixture.import("two", "b");
    assert!(!path.exists());
}

#[test]
fn a_lost_or_cut_disk_is_reported_and_an_import_fixes_it() {
    let fixture = Fixture::new();
    fs::write(fixture.import("one", "a").disk.path, "cut").unwrap();
    assert_refused(fixture.cache.image(&name("one")), "is missing");
    fs::remove_file(fixture.import("one", "a").disk.path).unwrap();
    assert_refused(fixture.cache.image(&name("one")), "is missing");
}

#[test]
fn a_later_versions_tag_is_refused_and_keeps_its_disk() {
    let fixture = Fixture::new();
    let disk = fixture.import("one", "a").disk.path;
    fs::write(fixture.cache.store.tag_path(&name("one")), r#"{"version":2}"#).unwrap();
    assert_refused(fixture.cache.image(&name("one")), "use a newer Casemate");
    fixture.import("two", "b");
    assert!(disk.exists());
    assert_eq!(fixture.cache.images().unwrap().len(), 1);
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
    let fixture = Fixture::new();
    let first = fixture.cache.store.begin("slow", &NoProgress).unwrap();
    let (sender, notes) = mpsc::channel();
    thread::scope(|scope| {
        let store = &fixture.cache.store;
        let second =
            scope.spawn(move || store.begin("slow", &Notes(sender)).unwrap().directory().exists());
        assert!(notes.recv().unwrap().contains("waiting"));
        fixture.import("other", "a");
        assert!(first.directory().exists() && !second.is_finished());
        drop(first);
        assert!(second.join().unwrap());
    });
    assert_eq!(fixture.count(WORK), 0);
}

#[test]
fn what_a_killed_process_left_is_removed() {
    let fixture = Fixture::new();
    fixture.import("one", "a");
    let store = &fixture.cache.store.0;
    fs::create_dir_all(store.join(WORK).join("left/over")).unwrap();
    fs::write(store.join(DISKS).join("unnamed"), "").unwrap();
    fixture.import("one", "a");
    assert_eq!((fixture.count(WORK), fixture.count(DISKS)), (0, 1));
}
