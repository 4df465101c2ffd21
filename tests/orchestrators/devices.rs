//! Podman on our VMM, with a device through VFIO. It binds one, so it runs only in the lab.

use std::fs;

use crate::node::{IMAGE, is_on_node, on_node};

/// One of those that `tools/xtask/src/lab.rs` gives the lab.
const NVME: &str = "0000:00:11.0";

#[test]
fn a_device_that_comes_after_the_pods_first_container_is_passed_through() {
    // The node has a `/run` of its own.
    assert!(is_on_node() || fs::exists("/run/lab/exchange").unwrap(), "this runs only in the lab");
    on_node(|node| {
        node.install_podman();
        node.user.casemate(&["gpu", "bind", NVME]).text(0);
        let group =
            node.output(&format!("basename $(readlink /sys/bus/pci/devices/{NVME}/iommu_group)"));
        // On cgroups v2, Podman 4.3 denies a pod's own cgroup every device, and runc fails there too.
        let infra = format!("--share-parent=false --infra-image {IMAGE} --infra-command /pause");
        node.output(&format!("mkdir volume; podman pod create --name pod --network none {infra}"));
        let first = node.output(&format!("podman run -d --pod pod {IMAGE}"));

        let script = "seq 50000 >/volume/sent; dd if=/volume/sent of=/dev/nvme0n1 bs=64k conv=fsync status=none
            dd if=/dev/nvme0n1 bs=64k count=1 iflag=direct status=none | cmp -n 65536 - /volume/sent && tty; exit 7";
        let run = format!(
            "podman run -t --pod pod -v ./volume:/volume --device /dev/vfio/{group} {IMAGE} sh -c '{script}'"
        );
        node.sh(&run).said("put the container that has them first");
        node.output(&format!("podman rm --force --time 0 {first}"));
        assert_eq!(node.sh(&run).text(7), "/dev/pts/0\r\n");
        assert!(node.read("volume/sent").ends_with("\n50000\n"));

        let second = node.output(
            "podman ps --latest --quiet --no-trunc; podman pod rm --force --time 0 pod >/dev/null",
        );
        assert_eq!(node.recorded(&first, "gpu.reset", "result"), [""; 0]);
        assert_eq!(node.recorded(&second, "gpu.reset", "result"), ["done", "done"]);
        assert_eq!(node.recorded(&second, "run.start", "engine"), ["kvm"]);
        node.user.casemate(&["verify", &first]).text(0);
        node.assert_over(&second);
        node.user.casemate(&["gpu", "release", NVME]).text(0);
    });
}
