use std::fs::{self, File};
use std::io::read_to_string;

use super::*;
use crate::Access;

fn text(file: File) -> String {
    read_to_string(file).unwrap()
}

#[test]
fn a_lease_has_its_whole_group_once_and_no_bridge() {
    let leases = Server::bound().lease(&[AUDIO, GPU]).unwrap();
    assert_eq!(leases.len(), 1);
    assert_eq!(
        leases[0].devices().iter().map(|d| d.address).collect::<Vec<_>>(),
        [GPU, AUDIO].map(at)
    );
}

#[test]
fn a_leases_bars_are_those_of_all_its_functions_and_not_of_their_virtual_ones() {
    let server = Server::bound();
    let line = |first: u64, size: u64| {
        format!("{first:#018x} {:#018x} 0x0000000000140204\n", (first + size).saturating_sub(1))
    };
    // Six BARs, of which these take two each, then the ROM, and then a BAR for virtual functions.
    let sizes = [16 << 20, 0, 128 << 30, 0, 32 << 20, 0, 0, 256 << 30];
    server.set(GPU, "resource", &sizes.map(|size| line(size, size)).concat());
    server.set(AUDIO, "resource", &line(1 << 30, 16 << 10));
    assert_eq!(server.take().bar_bytes(), (128 << 30) + (48 << 20) + (16 << 10));
}

#[test]
fn a_failed_lease_keeps_nothing() {
    let server = Server::bound();
    fails(server.lease(&[GPU, NVME]), "bound to nvme");
    server.lease(&["8"]).unwrap();
}

#[test]
fn iommufd_is_preferred() {
    let server = Server::bound();
    let access = server.take().open().unwrap();
    assert_eq!(text(server.host.open_iommu(&access).unwrap()), "iommufd");
    let Access::Iommufd(files) = access else { panic!("{access:?}") };
    assert_eq!(files.into_iter().map(text).collect::<Vec<_>>(), ["0000:17:00.0", "0000:17:00.1"]);
}

#[test]
fn the_group_is_opened_if_any_part_of_iommufd_is_missing() {
    for missing in ["dev/iommu", "dev/vfio/devices/vfio171"] {
        let server = Server::bound();
        fs::remove_file(server.path(missing)).unwrap();
        let access = server.take().open().unwrap();
        assert_eq!(text(server.host.open_iommu(&access).unwrap()), "container");
        let Access::Group(file) = access else { panic!("{access:?}") };
        assert_eq!(text(file), "group");
    }
}
