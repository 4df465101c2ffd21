use std::fs::{self, File};
use std::io::read_to_string;

use super::server::Server;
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
