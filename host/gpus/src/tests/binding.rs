use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::kernel::Fault;
use super::*;

const ON_HOST: [&str; 2] = ["nvidia (null)", "snd_hda_intel (null)"];
const ON_VFIO: [&str; 2] = ["vfio-pci vfio-pci"; 2];
/// An override, an unbind and a bind for each of two functions.
const WRITES: usize = 6;

#[test]
fn a_whole_group_moves_there_and_back_and_repeating_does_nothing() {
    let server = Server::new();
    for _ in 0..2 {
        assert_eq!(server.host.bind(at(AUDIO), None).unwrap(), [GPU, AUDIO].map(at));
        assert_eq!(server.drivers(), ON_VFIO);
    }
    for _ in 0..2 {
        assert_eq!(server.host.release(at(GPU)).unwrap(), [GPU, AUDIO].map(at));
        assert_eq!(server.drivers(), ON_HOST);
    }
    assert_eq!(server.kernel.writes(), 2 * WRITES);
}

#[test]
fn release_restores_an_override_and_the_lack_of_a_driver() {
    let server = Server::new();
    server.write("sys/bus/pci/drivers/pci-stub/bind", "");
    server.set(GPU, "driver_override", "pci-stub");
    server.rebind(GPU, Some("pci-stub"));
    server.rebind(AUDIO, None);
    server.host.bind(at(GPU), None).unwrap();
    server.host.release(at(GPU)).unwrap();
    assert_eq!(server.drivers(), ["pci-stub pci-stub", "- (null)"]);
}

#[test]
fn a_failure_at_any_write_is_rolled_back() {
    let server = Server::new();
    for (fault, after) in (0..WRITES).flat_map(|n| [(Fault::Error, n), (Fault::Ignore, n)]) {
        server.kernel.inject(after, fault);
        fails(server.host.bind(at(GPU), None), "cannot bind 0000:17:00.0");
        assert_eq!(server.drivers(), ON_HOST);
        server.host.bind(at(GPU), None).unwrap();
        server.kernel.inject(after, fault);
        fails(server.host.release(at(GPU)), "cannot release 0000:17:00.0");
        assert_eq!(server.drivers(), ON_VFIO);
        server.host.release(at(GPU)).unwrap();
    }
}

#[test]
fn a_failed_rollback_is_reported_and_release_fixes_it() {
    let server = Server::new();
    server.kernel.inject(2, Fault::Error);
    server.kernel.inject(3, Fault::Error);
    fails(server.host.bind(at(GPU), None), "Run: casemate gpu release 0000:17:00.0");
    server.host.release(at(GPU)).unwrap();
    assert_eq!(server.drivers(), ON_HOST);
}

#[test]
fn the_earlier_drivers_survive_a_crash_at_any_write() {
    for (after, binds_again) in (0..WRITES).flat_map(|n| [(n, false), (n, true)]) {
        let server = Server::new();
        // The kernel would not pick this again by itself.
        server.set(GPU, "driver_override", "nvme");
        server.rebind(GPU, Some("nvme"));
        server.kernel.inject(after, Fault::Crash);
        catch_unwind(AssertUnwindSafe(|| server.host.bind(at(GPU), None))).unwrap_err();
        if binds_again {
            server.host.bind(at(GPU), None).unwrap();
        }
        server.host.release(at(GPU)).unwrap();
        assert_eq!(server.drivers(), ["nvme nvme", ON_HOST[1]]);
    }
}

#[test]
fn a_missing_module_is_named_before_anything_moves() {
    let server = Server::new();
    server.host.bind(at(GPU), None).unwrap();
    for driver in ["vfio-pci", "nvidia"] {
        fs::remove_dir_all(server.path("sys/bus/pci/drivers").join(driver)).unwrap();
    }
    fails(server.host.bind(at(NVME), None), "Run: modprobe vfio-pci");
    fails(server.host.release(at(GPU)), "Run: modprobe nvidia");
    assert_eq!(server.kernel.writes(), WRITES);
}

#[test]
fn the_kernel_picks_the_driver_of_a_group_that_another_tool_bound() {
    let server = Server::bound();
    server.set(AUDIO, "native", "vfio-pci");
    fails(server.host.release(at(GPU)), "vfio-pci took 0000:17:00.1 again");
    server.set(AUDIO, "native", "snd_hda_intel");
    server.host.release(at(GPU)).unwrap();
    assert_eq!(server.drivers(), ON_HOST);
}

#[test]
fn a_version_1_record_of_drivers_is_read() {
    let server = Server::bound();
    drop(server.take());
    let path = server.state_path(GPU, ".drivers.json");
    fs::write(&path, "{").unwrap();
    fails(server.host.release(at(GPU)), "Remove it");
    fs::write(&path, include_str!("../../fixtures/drivers-v1.json")).unwrap();
    server.write("sys/bus/pci/drivers/nouveau/bind", "");
    server.set(GPU, "native", "nouveau");
    server.host.release(at(GPU)).unwrap();
    assert_eq!(server.drivers()[0], "nouveau (null)");
    assert!(!path.exists());
}
