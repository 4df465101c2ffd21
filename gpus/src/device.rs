//! What there is to know of each device, and why one cannot be passed through.

use anyhow::{Context, Result};
use serde::Serialize;

use crate::{Address, Host, Terms, VFIO, linked, names, text};

const BRIDGES: u32 = 0x0604;
/// The drivers that do no DMA of their own, and so may share a group with a guest.
const HARMLESS: [&str; 3] = [VFIO, "pci-stub", "pcieport"];
/// ASPEED and Matrox, whose display controllers are a server's console.
const CONSOLE_VENDORS: [u16; 2] = [0x1a03, 0x102b];
const MODEL_LISTS: [&str; 2] = ["usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids"];
/// For a host that has no such list.
const MODELS: [(u16, u16, &str); 7] = [
    (0x10de, 0x20b0, "NVIDIA A100 SXM4 40GB"),
    (0x10de, 0x20b2, "NVIDIA A100 SXM4 80GB"),
    (0x10de, 0x2330, "NVIDIA H100 SXM"),
    (0x10de, 0x2331, "NVIDIA H100 PCIe"),
    (0x10de, 0x2335, "NVIDIA H200"),
    (0x10de, 0x2901, "NVIDIA B200"),
    (0x1002, 0x74a1, "AMD Instinct MI300X"),
];

/// One PCI function.
#[derive(Clone, Debug, Serialize)]
pub struct Device {
    /// Where it is.
    pub address: Address,
    /// Who made it.
    pub vendor_id: u16,
    /// Their number for it.
    pub device_id: u16,
    /// Its class, subclass and programming interface.
    pub class: u32,
    /// Its name, or else its two ids.
    pub model: String,
    /// Whether it is a display controller or an accelerator, and no server's console.
    pub is_gpu: bool,
    /// Its IOMMU group.
    pub iommu_group: Option<u32>,
    /// The driver that holds it.
    pub driver: Option<String>,
    /// Its NUMA node.
    pub numa_node: Option<u32>,
    /// The ways in which the kernel would try to reset it.
    pub reset_methods: Vec<String>,
    /// The run that has leased it.
    pub holder: Option<String>,
    /// Why it is kept from tenants.
    pub quarantine: Option<String>,
    /// Why a run cannot have it now, and how to mend that.
    pub unusable: Option<String>,
}

impl Host {
    /// Every function but bridges, in order.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let mut all = self.survey()?;
        for device in &mut all {
            device.holder = self.holder(device.address);
        }
        let verdicts: Vec<_> =
            all.iter().map(|own| self.objection(own, &all, &Terms::default())).collect();
        all.iter_mut().zip(verdicts).for_each(|(device, verdict)| device.unusable = verdict);
        Ok(all)
    }

    /// The same, without `holder` and `unusable`.
    pub(crate) fn survey(&self) -> Result<Vec<Device>> {
        let list = MODEL_LISTS
            .iter()
            .map(|path| text(&self.root.join(path)))
            .find(|list| !list.is_empty());
        let addresses =
            names(&self.root.join("sys/bus/pci/devices")).into_iter().flat_map(|name| name.parse());
        let all =
            addresses.map(|address| self.device(address, list.as_deref().unwrap_or_default()));
        all.filter(|own| !own.as_ref().is_ok_and(|own| own.class >> 8 == BRIDGES)).collect()
    }

    /// Why a device cannot be leased on these terms. `all` has the rest of its group.
    pub(crate) fn objection(
        &self,
        device: &Device,
        all: &[Device],
        terms: &Terms,
    ) -> Option<String> {
        let address = device.address;
        let Some(number) = device.iommu_group.filter(|number| self.is_real_group(*number)) else {
            return Some(
                "no IOMMU covers it. Turn it on in the firmware, and boot with intel_iommu=on"
                    .into(),
            );
        };
        if let Some(objection) = self.interrupt_objection() {
            return Some(objection);
        }
        let bind = format!("Run: casemate gpu bind {address}");
        let group = || [device].into_iter().chain(group(all, device));
        let with = |other: &Device, what: String| match other.address == address {
            true => what,
            false => format!("it shares IOMMU group {number} with {}, and {what}", other.address),
        };
        let unbound = |own: &Device| match own.driver.as_deref() {
            Some(VFIO) => None,
            Some(driver) if own.address != address && HARMLESS.contains(&driver) => None,
            Some(driver) => Some(format!("the host's {driver} driver holds it. {bind}")),
            None => (own.address == address).then(|| format!("it is not bound to {VFIO}. {bind}")),
        };
        let held = |own: &Device| Some(format!("run {} holds it", own.holder.as_ref()?));
        let quarantined = |own: &Device| {
            let reason = own.quarantine.as_ref().filter(|_| !terms.allow_quarantined)?;
            Some(format!("it is quarantined ({reason}). Run: casemate gpu check {address}"))
        };
        let unresettable = |own: &Device| {
            (own.is_bound() && own.reset_methods.is_empty() && !terms.allow_no_reset).then(|| {
                "it has no reset method, so it keeps its last tenant's state. To take it so, pass --gpu-allow-no-reset".into()
            })
        };
        let tests: [&dyn Fn(&Device) -> Option<String>; 4] =
            [&unbound, &held, &quarantined, &unresettable];
        tests.iter().find_map(|test| group().find_map(|own| Some(with(own, test(own)?))))
    }

    /// VFIO's no-IOMMU mode makes groups too.
    pub(crate) fn is_real_group(&self, number: u32) -> bool {
        text(&self.root.join(format!("sys/kernel/iommu_groups/{number}/name"))) != "vfio-noiommu"
    }

    /// Without remapping, a device can raise any of the host's interrupts. Where that cannot be seen
    /// here, VFIO itself refuses, unless it has been told not to.
    fn interrupt_objection(&self) -> Option<String> {
        for module in ["vfio_iommu_type1", "iommufd"] {
            let switch = format!("sys/module/{module}/parameters/allow_unsafe_interrupts");
            if text(&self.root.join(&switch)) == "Y" {
                return Some(format!(
                    "VFIO would not insist on interrupt remapping. Write N to /{switch}"
                ));
            }
        }
        // Linux puts `IR-` before the name of each interrupt chip whose interrupts are remapped.
        let interrupts = text(&self.root.join("proc/interrupts"));
        (interrupts.contains("PCI-MSI") && !interrupts.contains("IR-"))
            .then(|| "the host has no interrupt remapping. Turn it on in the firmware, and boot without intremap=off".into())
    }

    fn device(&self, address: Address, models: &str) -> Result<Device> {
        let folder = self.sysfs(address);
        let hex = |name| {
            u32::from_str_radix(text(&folder.join(name)).trim_start_matches("0x"), 16)
                .with_context(|| format!("cannot read the {name} of {address}"))
        };
        let (vendor_id, device_id, class) =
            (hex("vendor")?.try_into()?, hex("device")?.try_into()?, hex("class")?);
        let methods = match folder.join("reset_method") {
            file if file.exists() => text(&file),
            // Linux before 5.15 does not say which.
            _ => if folder.join("reset").exists() { "reset" } else { "" }.into(),
        };
        Ok(Device {
            address,
            vendor_id,
            device_id,
            class,
            model: model(models, vendor_id, device_id),
            is_gpu: matches!(class >> 16, 0x03 | 0x12) && !CONSOLE_VENDORS.contains(&vendor_id),
            iommu_group: linked(&folder.join("iommu_group")).and_then(|name| name.parse().ok()),
            driver: linked(&folder.join("driver")),
            numa_node: text(&folder.join("numa_node")).parse().ok(),
            reset_methods: methods.split_whitespace().map(String::from).collect(),
            holder: None,
            quarantine: self.state(address).quarantine,
            unusable: None,
        })
    }
}

impl Device {
    pub(crate) fn is_bound(&self) -> bool {
        self.driver.as_deref() == Some(VFIO)
    }
}

/// The functions of a device's IOMMU group, itself among them.
pub(crate) fn group<'a>(
    all: &'a [Device],
    device: &Device,
) -> impl Iterator<Item = &'a Device> + use<'a> {
    let (address, number) = (device.address, device.iommu_group);
    all.iter()
        .filter(move |own| own.address == address || number.is_some() && own.iommu_group == number)
}

pub(crate) fn find(all: &[Device], address: Address) -> Result<&Device> {
    let found = all.iter().find(|device| device.address == address);
    found.with_context(|| {
        format!("{address} is no device here, or is a bridge. See: casemate gpu ls --all")
    })
}

/// `list` is in the form of pci.ids: a line for each vendor, and beneath it an indented one for each device.
fn model(list: &str, vendor: u16, device: u16) -> String {
    let listed = || {
        let (_, rest) = list.split_once(&format!("\n{vendor:04x}  "))?;
        let (maker, wanted) = (rest.split([' ', ',', '\n']).next()?, format!("\t{device:04x}  "));
        let mut lines = rest.lines().skip(1).take_while(|line| line.starts_with(['\t', '#']));
        Some(format!("{maker} {}", lines.find_map(|line| line.strip_prefix(&wanted))?))
    };
    let known =
        MODELS.iter().find(|own| (own.0, own.1) == (vendor, device)).map(|own| own.2.into());
    known.or_else(listed).unwrap_or_else(|| format!("{vendor:04x}:{device:04x}"))
}
