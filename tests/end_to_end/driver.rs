//! Driver layers, with no GPU.

use std::fs;

use casemate_tests::{User, cache, distribution_kernel, kernel_entry, setting, words};

#[test]
fn a_layer_from_a_directory_gives_any_user_its_modules_nodes_libraries_and_programs() {
    // So that no other test finds the layer.
    let user = User::with_cache(&[kernel_entry()]);
    let modules = cache().guest_kernel(None).unwrap().original.with_file_name("../lib/modules");
    let tree = modules.read_dir().unwrap().next().unwrap().unwrap().path();
    // It needs uio, which must come from the kernel's own modules.
    let mut names =
        tree.read_dir().unwrap().flatten().flat_map(|own| own.file_name().into_string());
    let name = names.find(|name| name.starts_with("uio_pci_generic.ko")).unwrap();
    user.file(&format!("layer/modules/{name}"), fs::read(tree.join(&name)).unwrap());
    user.file("layer/firmware/blob", "firmware\n");
    user.file("layer/lib/libtoy.so.1.2", "library\n");
    std::os::unix::fs::symlink("libtoy.so.1.2", user.path("layer/lib/libtoy.so.1")).unwrap();
    user.file("layer/bin/toy-smi", "#!/bin/sh\necho program");
    user.file("layer/nodes", "\u{feff}toy other,mem 5\r\n\r\nunit mem /sys/module/uio/holders\r\n");

    let flags = ["--gpu-driver", "toy", "-u", "1000"];
    user.sh(&flags, "true").assert_failed("casemate gpu driver build toy");
    user.casemate(&words("gpu driver build toy --from layer")).text(0);
    let script =
        "ls /sys/module/uio/holders; cat $(cat /sys/module/firmware_class/parameters/path)/blob
        cat /usr/lib64/libtoy.so.1; toy-smi; head -c 2 /dev/toy | wc -c; ls /dev/unit*";
    let expected = "uio_pci_generic\nfirmware\nlibrary\nprogram\n2\n/dev/unit0\n";
    assert_eq!(user.sh(&flags, script).text(0), expected);
    assert!(user.events("run.start")[0]["driver"].as_str().unwrap().starts_with("sha256:"));

    let other = distribution_kernel().original;
    user.sh(&["--gpu-driver", "toy", "--kernel", other.to_str().unwrap()], "true")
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
