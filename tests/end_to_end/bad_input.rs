//! Kernels and sizes that cannot work.

use std::fs;

use casemate_tests::{User, distribution_kernel};

/// An ELF kernel with a PVH entry, whose whole code is `cli; hlt`.
fn kernel_that_halts() -> Vec<u8> {
    const LOAD: u64 = 16 << 20;
    let words: [&[u64]; 5] = [
        &[0x01_0102_464c_457f, 0, 0x1_003e_0002, LOAD, 64, 0, 0x38_0040_0000_0000, 2], // The header.
        &[0x7_0000_0001, 200, LOAD, LOAD, 8, 8, 8], // The code's segment.
        &[4, 176, 0, 0, 24, 24, 4],                 // The note's.
        &[0x8_0000_0004, 0x6e_6558_0000_0012, LOAD], // The note.
        &[0xfdeb_f4fa],
    ];
    words.concat().into_iter().flat_map(u64::to_le_bytes).chain([0; 8192]).collect()
}

#[test]
fn a_guest_that_never_comes_up_is_given_up_on() {
    let user = User::with_cache(&[]);
    let kernel = user.file("halts", kernel_that_halts());
    user.sh(&["--kernel", &kernel, "--boot-timeout", "2s"], "true")
        .assert_failed("did not come up within 2s");
    user.assert_ended("failed");
}

#[test]
fn a_file_that_is_no_kernel_is_refused_before_anything_starts() {
    let user = User::new();
    let cut = user.file("cut", &fs::read(distribution_kernel().original).unwrap()[..1 << 20]);
    for (path, expected) in [
        ("missing", "No such file"),
        ("/dev/zero", "not a file"),
        ("/etc/passwd", "neither an ELF kernel"),
        ("/bin/sh", "a program, not a kernel"),
        (&cut, "cut short"),
    ] {
        user.sh(&["--kernel", path], "true").assert_failed(expected);
    }
    assert!(!user.path("home/runs").exists());
}

#[test]
fn a_kernel_without_its_drivers_says_what_it_lacks() {
    let user = User::with_cache(&[]);
    let mut image = fs::read(distribution_kernel().original).unwrap();
    // Another release's name, so that no modules are found for it.
    let release = 0x200 + usize::from(u16::from_le_bytes([image[0x20e], image[0x20f]]));
    image[release] = b'0';
    user.sh(&["--kernel", &user.file("bare", image)], "true").assert_failed("virtio-vsock");
    user.assert_ended("failed");
}

#[test]
fn the_emulated_engine_takes_no_template_and_its_sandbox_goes_on() {
    let user = User::with_sandbox(&["--engine", "emulated"]);
    user.casemate(&["template", "create", "box", "warm"]).said("kvm engine").text(2);
    assert_eq!(user.exec(&[], "echo alive").text(0), "alive\n");
}

#[test]
fn too_little_memory_for_the_kernel_is_named() {
    // The small kernel boots in that much.
    let large = distribution_kernel().original;
    let flags = ["--memory", "32M", "--kernel", large.to_str().unwrap()];
    User::new().sh(&flags, "true").assert_failed("memory");
}
