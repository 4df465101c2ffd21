//! A server with eight H100s on two nodes, as sysfs shows it.

use std::os::unix::fs::symlink;

use super::*;

const GPUS: [&str; 8] = ["18", "2a", "3a", "5d", "9a", "ab", "ba", "db"];
/// A workstation's card, which shares group 20 with its sound.
const CARD: [&str; 2] = ["0000:e1:00.0", "0000:e1:00.1"];

struct Server {
    host: Host,
    _root: tempfile::TempDir,
}

impl Server {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let server = Self { host: Host { root: root.path().into(), tell: kernel }, _root: root };
        for (group, bus) in (0..).zip(GPUS) {
            server.add(&format!("0000:{bus}:00.0"), [0x10de, 0x2330, 0x03_0200], group, VFIO);
        }
        server.add("0000:02:00.0", [0x1a03, 0x2000, 0x03_0000], 10, "ast");
        server.add("0000:e0:01.0", [0x8086, 0x352a, 0x06_0400], 20, "pcieport");
        server.add(CARD[0], [0x10de, 0x2684, 0x03_0000], 20, "nvidia");
        server.add(CARD[1], [0x10de, 0x22ba, 0x04_0300], 20, "snd_hda_intel");
        server.write("proc/interrupts", "24: 0 IR-PCI-MSIX-0000:01:00.0 nvme0q0");
        server
    }

    fn add(&self, address: &str, [vendor, device, class]: [u32; 3], group: u32, driver: &str) {
        let folder = format!("sys/bus/pci/devices/{address}");
        for (name, value) in [("vendor", vendor), ("device", device), ("class", class)] {
            self.write(&format!("{folder}/{name}"), &format!("{value:#x}\n"));
        }
        self.write(&format!("{folder}/numa_node"), if group < 4 { "0\n" } else { "1\n" });
        self.write(&format!("{folder}/reset_method"), "flr bus\n");
        self.write(&format!("sys/bus/pci/drivers/{driver}/bind"), "");
        self.write(&format!("dev/vfio/{group}"), "");
        let folder = self.host.root.join(folder);
        symlink(format!("../iommu_groups/{group}"), folder.join("iommu_group")).unwrap();
        symlink(format!("../drivers/{driver}"), folder.join("driver")).unwrap();
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.host.root.join(path).parent().unwrap()).unwrap();
        fs::write(self.host.root.join(path), text).unwrap();
    }

    fn lease(&self, wants: &str) -> anyhow::Result<Vec<Lease>> {
        let wants = Vec::from_iter(wants.split(' ').map(|want| want.parse().unwrap()));
        self.host.lease(&wants, &Terms { holder: "abc".into(), ..Terms::default() })
    }

    #[track_caller]
    fn refuses(&self, wants: &str, reason: &str) {
        refused(self.lease(wants), reason);
    }

    fn card_drivers(&self) -> [String; 2] {
        CARD.map(|address| linked(&self.host.sysfs(at(address)).join("driver")).unwrap_or_default())
    }
}

/// Binds and unbinds. A device with a file named `refuses-DRIVER` is not taken by that driver.
fn kernel(path: &Path, text: &str) -> io::Result<()> {
    let driver = path.parent().unwrap().file_name().unwrap().to_str().unwrap();
    let device = path.ancestors().nth(3).unwrap().join("devices").join(text);
    match path.file_name().unwrap().to_str().unwrap() {
        "unbind" => fs::remove_file(device.join("driver")),
        "bind" if device.join(format!("refuses-{driver}")).exists() => {
            Err(io::ErrorKind::InvalidInput.into())
        }
        "bind" => symlink(driver, device.join("driver")),
        _ => fs::write(path, text),
    }
}

fn at(address: &str) -> Address {
    address.parse().unwrap()
}

#[track_caller]
fn refused<T>(result: anyhow::Result<T>, reason: &str) {
    let error = format!("{:#}", result.err().unwrap());
    assert!(error.contains(reason), "{error}");
}

fn buses(leases: &[Lease]) -> String {
    Vec::from_iter(
        leases.iter().map(|lease| lease.devices()[0].address.to_string()[5..7].to_owned()),
    )
    .join(" ")
}

#[test]
fn an_address_is_read_as_lspci_and_nvidia_smi_print_it() {
    for text in ["2a:00.0", "0000:2A:00.0", "00000000:2A:00.0"] {
        assert_eq!(at(text).to_string(), "0000:2a:00.0");
    }
    for bad in ["0", "all", "2a:00", "2a:20.0", "2a:00.8", "+2a:00.0", "../2a:00.0"] {
        assert!(bad.parse::<Want>().is_err(), "{bad}");
    }
}

#[test]
fn the_list_has_each_gpu_with_its_holder_and_why_it_cannot_be_used() {
    let server = Server::new();
    server.write(
        "usr/share/misc/pci.ids",
        "#\n10de  NVIDIA Corporation\n\t2684  AD102\n10df  Emulex\n\t22ba  Other\n",
    );
    server.write("sys/devices/system/node/node1/cpulist", "2-4,9\n");
    let _lease = server.lease("2a:00.0").unwrap();
    let all = server.host.devices().unwrap();
    assert_eq!((all.len(), all.iter().filter(|own| own.is_gpu).count()), (11, 9));
    assert_eq!(
        [1, 9, 10].map(|n| &*all[n].model),
        ["NVIDIA H100 SXM", "NVIDIA AD102", "10de:22ba"]
    );
    assert_eq!(
        (all[1].unusable.as_deref(), all[2].unusable.as_deref()),
        (None, Some("run abc holds it"))
    );
    assert_eq!((all[8].numa_node, server.host.node_cpus(1)), (Some(1), vec![2, 3, 4, 9]));
}

#[test]
fn gpus_come_from_one_node_where_they_can_and_to_one_run_at_a_time() {
    let server = Server::new();
    let first = server.lease("9a:00.0").unwrap();
    let (three, four) = (server.lease("3").unwrap(), server.lease("2 2").unwrap());
    assert_eq!((buses(&three), buses(&four)), ("ab ba db".into(), "18 2a 3a 5d".into()));
    server.refuses("9a:00.0", "run abc holds it");
    drop(first);
    server.refuses("2", "cannot lease 2 GPUs: 1 can be had");
    assert_eq!(buses(&server.lease("1").unwrap()), "9a");
}

#[test]
fn of_many_that_race_for_a_gpu_while_others_list_it_exactly_one_wins() {
    let server = Server::new();
    for _ in 0..10 {
        let leases = std::thread::scope(|scope| {
            let race = || server.host.devices().and_then(|_| server.lease("18:00.0"));
            [(); 4].map(|()| scope.spawn(race)).map(|racer| racer.join().unwrap())
        });
        assert_eq!(leases.iter().flatten().count(), 1);
    }
}

#[test]
fn an_unsafe_host_or_device_is_refused_with_the_reason() {
    for (path, text, reason) in [
        ("sys/kernel/iommu_groups/0/name", "vfio-noiommu", "no IOMMU covers it"),
        ("proc/interrupts", "24: 0 PCI-MSIX-0000:01:00.0 nvme0q0", "no interrupt remapping"),
        ("sys/module/iommufd/parameters/allow_unsafe_interrupts", "Y", "would not insist"),
        ("sys/bus/pci/devices/0000:18:00.0/reset_method", "", "--gpu-allow-no-reset"),
        (
            "var/lib/casemate/gpus/0000:18:00.0",
            r#"{"version":2,"scrubbed":true}"#,
            "cannot be read",
        ),
        (
            "var/lib/casemate/gpus/0000:18:00.0",
            include_str!("../fixtures/state-v1.json"),
            "(its scrub failed)",
        ),
    ] {
        let server = Server::new();
        server.write(path, text);
        server.refuses("18:00.0", reason);
    }
    let server = Server::new();
    fs::remove_file(server.host.sysfs(at("18:00.0")).join("iommu_group")).unwrap();
    server.refuses("18:00.0", "no IOMMU covers it");
    server.refuses("e0:01.0", "or is a bridge");
    server.refuses(CARD[0], "the host's nvidia driver holds it");
    kernel(&server.host.root.join("sys/bus/pci/drivers/nvidia/unbind"), CARD[0]).unwrap();
    kernel(&server.host.root.join("sys/bus/pci/drivers/vfio-pci/bind"), CARD[0]).unwrap();
    server
        .refuses(CARD[0], "shares IOMMU group 20 with 0000:e1:00.1, and the host's snd_hda_intel");
}

#[test]
fn what_became_of_a_device_outlasts_its_lease() {
    let server = Server::new();
    let after = |step: fn(&mut Lease) -> anyhow::Result<()>| {
        step(&mut server.lease("18:00.0").unwrap()[0]).unwrap();
        server
            .lease("18:00.0")
            .map(|own| (own[0].history().abandoned, own[0].history().scrubbed))
            .ok()
    };
    assert_eq!(after(Lease::mark_scrubbed), Some((false, true)));
    assert_eq!(after(Lease::begin), Some((true, false)));
    assert_eq!(after(Lease::finish), Some((false, false)));
    assert_eq!(after(|lease| lease.quarantine(&"\"\u{1b}x".repeat(999))), None);
}

#[test]
fn iommufd_is_used_only_where_the_host_has_all_of_it() {
    let server = Server::new();
    let lease = server.lease("18:00.0").unwrap().remove(0);
    for path in [
        "sys/bus/pci/devices/0000:18:00.0/vfio-dev/vfio3/dev",
        "dev/iommu",
        "dev/vfio/devices/vfio3",
    ] {
        assert!(matches!(lease.open(), Ok(Access::Group(_))));
        server.write(path, "");
    }
    assert!(matches!(lease.open(), Ok(Access::Iommufd(files)) if files.len() == 1));
}

#[test]
fn a_group_moves_whole_or_not_at_all_and_not_while_it_is_leased() {
    let (server, blocker) = (Server::new(), "sys/bus/pci/devices/0000:e1:00.1/refuses-vfio-pci");
    server.write(blocker, "");
    refused(server.host.bind(at(CARD[0]), None), "nothing was changed");
    assert_eq!(server.card_drivers(), ["nvidia", "snd_hda_intel"]);
    fs::remove_file(server.host.root.join(blocker)).unwrap();

    for _ in 0..2 {
        assert_eq!(server.host.bind(at(CARD[0]), None).unwrap(), CARD.map(at));
    }
    let lease = server.lease(&CARD.join(" ")).unwrap();
    assert_eq!((lease.len(), lease[0].devices().len()), (1, 2));
    refused(server.host.release(at(CARD[1])), "run abc holds it");
    drop(lease);
    server.host.release(at(CARD[1])).unwrap();
    assert_eq!(server.card_drivers(), ["nvidia", "snd_hda_intel"]);
}

#[test]
fn a_device_that_the_host_is_using_is_not_bound() {
    for (path, text, reason) in [
        ("sys/bus/pci/devices/0000:e1:00.0/boot_vga", "1", "drives the console"),
        ("sys/bus/pci/devices/0000:e1:00.0/graphics/fb0/name", "", "drives the console"),
        ("sys/bus/pci/devices/0000:e1:00.1/net/eth0/uevent", "INTERFACE=eth0", "eth0 is up"),
        (
            "sys/bus/pci/devices/0000:e1:00.0/drm/card1/uevent",
            "DEVNAME=dri/card1",
            "process 7 (train)",
        ),
        (
            "proc/driver/nvidia/gpus/0000:e1:00.0/information",
            "Device Minor: \t 3",
            "/dev/nvidia3 open",
        ),
    ] {
        let server = Server::new();
        server.write("sys/class/vtconsole/vtcon1/name", "(M) frame buffer device");
        server.write("sys/class/vtconsole/vtcon1/bind", "1");
        server.write("sys/bus/pci/devices/0000:e1:00.1/net/eth0/flags", "0x1003");
        server.write("proc/7/comm", "train");
        server.write("proc/7/fd/0", "");
        symlink("/dev/dri/card1", server.host.root.join("proc/7/fd/3")).unwrap();
        symlink("/dev/nvidia3", server.host.root.join("proc/7/fd/4")).unwrap();
        server.write(path, text);
        refused(server.host.bind(at(CARD[0]), None), reason);
        assert_eq!(server.card_drivers(), ["nvidia", "snd_hda_intel"]);
    }
}
