use super::*;
use crate::Lease;

/// The places in `GPUS` of those that were leased.
fn places(leases: &[Lease]) -> Vec<usize> {
    let devices = leases.iter().flat_map(Lease::devices);
    devices.filter_map(|d| GPUS.iter().position(|gpu| at(gpu) == d.address)).collect()
}

#[test]
fn a_count_is_placed_by_numa_node() {
    for (rule, held, asked, expected) in [
        ("on one node if it can", &GPUS[..2], &["3"][..], &[4, 5, 6][..]),
        ("the emptier node is left for a larger run", &[GPUS[4]], &["2"], &[5, 6]),
        ("across nodes if it must", &[], &["5", "3"], &[0, 1, 2, 3, 4, 5, 6, 7]),
        ("near a named device", &GPUS[..2], &["1", GPUS[4]], &[4, 5]),
    ] {
        let server = Server::bound();
        let _held = server.lease(held).unwrap();
        assert_eq!(places(&server.lease(asked).unwrap()), expected, "{rule}");
    }
}

#[test]
fn a_count_never_takes_more_than_was_asked() {
    let server = Server::bound();
    server.join(GPUS[1], 14);
    assert_eq!(places(&server.lease(&["1"]).unwrap()), [2]);
    let _held = server.lease(&GPUS[2..]).unwrap();
    fails(server.lease(&["1"]), "no set of whole groups");
    assert_eq!(places(&server.lease(&["2"]).unwrap()), [0, 1]);
}

#[test]
fn a_count_takes_only_gpus_and_an_address_takes_anything() {
    let server = Server::bound();
    server.rebind(BMC, Some("vfio-pci"));
    fails(server.lease(&["9"]), "the host has 8");
    server.lease(&[BMC]).unwrap();
}

#[test]
fn too_few_gpus_gives_the_reason_for_each_of_the_rest() {
    let server = Server::bound();
    server.take().quarantine("smoke").unwrap();
    let message = fails(server.lease(&["8"]), "cannot lease 8 GPUs: the host has 7 free");
    assert!(message.ends_with(&server.listed(GPU).unusable.unwrap()));
}
