//! What one layer does to those below it.

use tar::EntryType;

use super::{disk, stack, words};
use crate::testing::{entry, header};

#[track_caller]
fn expect(layers: &[&str], tree: &str) {
    assert_eq!(words(&stack(layers).unwrap()), tree);
}

#[test]
fn a_whiteout_removes_a_file_or_a_whole_directory() {
    expect(&["a b d/e/f", ".wh.a .wh.d .wh.never no/.wh.such no/.wh..wh..opq"], "b");
}

#[test]
fn a_whiteout_spares_its_own_layer_in_either_order() {
    for layer in [".wh.a .wh.d a=new d/e/new", "a=new d/e/new .wh.a .wh.d"] {
        expect(&["a=old d/old d/e/old", layer], "a=new d/ d/e/ d/e/new");
    }
}

#[test]
fn an_opaque_directory_keeps_only_its_own_layer_in_either_order() {
    for layer in ["d/.wh..wh..opq d/e/new", "d/e/new d/.wh..wh..opq"] {
        expect(&["beside d/old d/e/old", layer], "beside d/ d/e/ d/e/new");
    }
    expect(&["a", "b .wh..wh..opq", "c .wh..wh..opq"], "c");
}

#[test]
fn a_whiteout_of_a_link_leaves_its_target() {
    expect(&["d/a l->d", ".wh.l"], "d/ d/a");
}

#[test]
fn the_device_that_an_overlay_takes_for_a_whiteout_is_one() {
    let mut root = stack(&["name other"]).unwrap();
    root.apply(&entry(header(EntryType::Char, 0), &[], b"")[..], &|_| ()).unwrap();
    assert_eq!(words(&root), "other");
}

#[test]
fn files_and_directories_replace_each_other_and_directories_merge() {
    expect(&["a/x b c/x d l->c", "a=file b/ c/ c/y d/y l/"], "a=file b/ c/ c/x c/y d/ d/y l/");
}

#[test]
fn a_hard_link_keeps_the_file_that_it_was_made_to() {
    let root = stack(&["a=one", "b=>a c=>./b", "a=two"]).unwrap();
    assert_eq!(words(&root), "a=two b=one c=one");
    assert_eq!(root.tree.resolve(b"b"), root.tree.resolve(b"c"));
}

#[test]
fn links_above_an_entry_are_followed_inside_the_image() {
    let base = "usr/lib/old lib->usr/lib usr/up->../../../etc usr/top->/usr/lib";
    expect(
        &[base, "lib/a usr/up/b usr/top/c lib/.wh.old"],
        "etc/ etc/b lib->usr/lib usr/ usr/lib/ usr/lib/a usr/lib/c usr/top->/usr/lib usr/up->../../../etc",
    );
}

#[test]
fn a_file_replaces_a_link_and_not_its_target() {
    expect(&["a=kept l->a", "l=new"], "a=kept l=new");
}

#[test]
fn the_disk_depends_only_on_the_tree_and_holds_nothing_deleted() {
    let large = "x".repeat(9000);
    let layered = stack(&[&format!("secret=hunter2 z={large} a=old"), ".wh.secret d/e a=new"]);
    let flat = stack(&[&format!("./a=new /d//e z={large}")]);
    assert!(disk(&layered.unwrap()) == disk(&flat.unwrap()));
}
