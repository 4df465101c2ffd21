//! Driver layers, with no GPU.

use std::fs;

use casemate_tests::{Running, User, busybox, cache, distribution_kernel, kernel_entry, setting};

/// Runs `casemate` with a cache of the user's own, so that no other test finds the layer.
fn casemate(user: &User, args: &str, last: &str) -> casemate_tests::Finished {
    let mut command = user.command(&Vec::from_iter(args.split(' ').chain([last])));
    Running::start(command.env("CASEMATE_CACHE", user.path("cache"))).finish()
}

#[test]
fn a_layer_from_a_directory_gives_any_user_its_modules_nodes_libraries_and_programs() {
    let user = User::new();
    user.own_cache(&[kernel_entry(), "programs/busybox"]);
    for part in ["modules", "firmware", "lib", "bin"] {
        fs::create_dir_all(user.path("layer").join(part)).unwrap();
    }
    let tree = cache()
        .guest_kernel(None)
        .unwrap()
        .original
        .with_file_name("../lib/modules")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    // It needs uio, which must come from the kernel's own modules.
    let module = tree
        .read_dir()
        .unwrap()
        .flatten()
        .find(|file| file.file_name().to_string_lossy().starts_with("uio_pci_generic.ko"));
    busybox(&[
        "cp",
        module.unwrap().path().to_str().unwrap(),
        user.path("layer/modules").to_str().unwrap(),
    ]);
    user.file("layer/firmware/blob", "firmware\n");
    user.file("layer/lib/libtoy.so.1.2", "library\n");
    std::os::unix::fs::symlink("libtoy.so.1.2", user.path("layer/lib/libtoy.so.1")).unwrap();
    user.file("layer/bin/toy-smi", "#!/bin/sh\necho program");
    user.file("layer/nodes", "\u{feff}toy other,mem 5\r\n\r\nunit mem /sys/module/uio/holders\r\n");

    let run = "run --gpu-driver toy -u 1000 sh -c";
    casemate(&user, run, "true").assert_failed("casemate gpu driver build toy");
    casemate(&user, "gpu driver build toy --from", "layer").text(0);
    let script =
        "ls /sys/module/uio/holders; cat $(cat /sys/module/firmware_class/parameters/path)/blob
        cat /usr/lib64/libtoy.so.1; toy-smi; head -c 2 /dev/toy | wc -c; ls /dev/unit*";
    assert_eq!(
        casemate(&user, run, script).text(0),
        "uio_pci_generic\nfirmware\nlibrary\nprogram\n2\n/dev/unit0\n"
    );
    assert!(user.events("run.start")[0]["driver"].as_str().unwrap().starts_with("sha256:"));

    let other = distribution_kernel().original;
    casemate(&user, &format!("run --gpu-driver toy --kernel {}", other.display()), "true")
        .assert_failed("built for another guest kernel. Run: casemate gpu driver build toy");
}

#[test]
#[ignore = "downloads NVIDIA's packages, and compiles for minutes"]
fn nvidias_modules_build_and_load_as_far_as_finding_no_gpu() {
    let user = User::new();
    user.casemate(&["gpu", "driver", "build"]).text(0);
    let flags = ["--gpu-driver", "nvidia", "--image", &setting("CASEMATE_TEST_IMAGE")];
    user.sh(&flags, "true").assert_failed("No NVIDIA GPU found");
}
