//! Each reason for which a device is refused, and how to fix it.

use anyhow::Error;

use crate::Address;

/// A device that cannot be used. Its message gives the reason, and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{}", reason.message(*address))]
pub struct Refused {
    /// The device that was asked for.
    pub address: Address,
    /// Why it cannot be used.
    pub reason: Refusal,
}

/// Why a device cannot be used.
#[derive(Debug)]
#[expect(missing_docs, reason = "`message` describes each variant")]
pub enum Refusal {
    Missing,
    Bridge,
    NoIommu,
    NoIommuMode,
    NoRemapping,
    /// This module has `allow_unsafe_interrupts` set.
    UnsafeInterrupts(&'static str),
    /// The host drives a member of the group that vfio-pci cannot take.
    Immovable {
        group: u32,
        other: String,
        driver: String,
    },
    /// Another function of the group is not bound to vfio-pci.
    Shared {
        group: u32,
        other: Address,
        driver: Option<String>,
    },
    /// It has this driver instead of vfio-pci.
    NotBound(Option<String>),
    /// This uid may not open the group's nodes or its state.
    NoPermission(u32),
    /// It is leased to this run, or is being bound or released.
    Held(Option<String>),
    /// This member of the group is quarantined, for this reason.
    Quarantined(Address, String),
    /// This member of the group has no reset method.
    NoReset(Address),
    /// Its lock could not be taken.
    Failed(Error),
}

impl Refusal {
    /// The error of a lease of `address`.
    pub(crate) fn into_lease_error(self, address: Address) -> Error {
        self.into_error(address).context(format!("cannot pass {address} through"))
    }

    /// The error, for a caller who says what failed.
    pub(crate) fn into_error(self, address: Address) -> Error {
        match self {
            Self::Failed(error) => error,
            reason => Refused { address, reason }.into(),
        }
    }

    fn message(&self, address: Address) -> String {
        let bind = format!("Run: casemate gpu bind {address}");
        match self {
            Self::Missing => "the host has no such PCI device. Run: casemate gpu ls".into(),
            Self::Bridge => "it is a bridge. Run: casemate gpu ls".into(),
            Self::NoIommu => {
                "no IOMMU confines it. Turn on VT-d or AMD-Vi in the firmware, and on \
                Intel boot with intel_iommu=on"
                    .into()
            }
            Self::NoIommuMode => "VFIO has it in no-IOMMU mode, where it can reach all of the \
                host's memory. Turn on VT-d or AMD-Vi in the firmware, and boot without \
                vfio.enable_unsafe_noiommu_mode"
                .into(),
            Self::NoRemapping => {
                "the host does not remap interrupts, so a guest could forge them. \
                Turn on interrupt remapping in the firmware, and boot without intremap=off"
                    .into()
            }
            Self::UnsafeInterrupts(module) => format!(
                "{module} allows unsafe interrupts, so a guest might forge them. \
                Run: echo N > /sys/module/{module}/parameters/allow_unsafe_interrupts"
            ),
            Self::Immovable { group, other, driver } => format!(
                "it shares IOMMU group {group} with {other}, which {driver} holds and vfio-pci \
                cannot take. Move the card to another slot, or turn on ACS in the firmware"
            ),
            Self::Shared { group, other, driver: Some(driver) } => {
                format!("it shares IOMMU group {group} with {other}, which {driver} holds. {bind}")
            }
            Self::Shared { group, other, driver: None } => format!(
                "it shares IOMMU group {group} with {other}, which is not bound to vfio-pci. {bind}"
            ),
            Self::NotBound(Some(driver)) => {
                format!("it is bound to {driver}, not vfio-pci. {bind}")
            }
            Self::NotBound(None) => format!("it is not bound to vfio-pci. {bind}"),
            Self::NoPermission(uid) => format!(
                "user {uid} may not open its VFIO nodes or its state. \
                Run as root: casemate gpu bind {address} --user {uid}"
            ),
            Self::Held(Some(run)) => format!("run {run} holds it. Wait for that run, or stop it"),
            Self::Held(None) => "another process holds it. Try again when that has ended".into(),
            Self::Quarantined(member, reason) => format!(
                "{} is quarantined: {reason}. Run: casemate gpu check {address}",
                subject(*member, address)
            ),
            Self::NoReset(member) => format!(
                "{} has no reset method, so one run could leave something for the next. \
                To accept that, add --gpu-allow-no-reset",
                subject(*member, address)
            ),
            Self::Failed(error) => format!("{error:#}"),
        }
    }
}

/// How a message about `asked` names a member of its group.
pub fn subject(member: Address, asked: Address) -> String {
    if member == asked { "it".into() } else { format!("{member}, in its IOMMU group,") }
}
