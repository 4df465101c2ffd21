//! A group's nodes in `/dev`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use tracing::debug;

use crate::error::{Error, Result};
use crate::group::Group;
use crate::{Address, Host, sysfs};

const IOMMUFD: &str = "dev/iommu";
const CONTAINER: &str = "dev/vfio/vfio";

/// Open descriptors for a leased group.
#[derive(Debug)]
pub enum Access {
    /// Each function's `/dev/vfio/devices/vfioN`, in the order of `Lease::devices`.
    Iommufd(Vec<File>),
    /// `/dev/vfio/GROUP`, for the legacy container.
    Group(File),
}

impl Host {
    /// Opens what `like` attaches to: `/dev/iommu` or `/dev/vfio/vfio`.
    pub fn open_iommu(&self, like: &Access) -> Result<File> {
        let (path, module) = match like {
            Access::Iommufd(_) => (self.path(IOMMUFD), "iommufd"),
            Access::Group(_) => (self.path(CONTAINER), "vfio_iommu_type1"),
        };
        let name = path.display();
        open(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::Driver(format!("cannot open {name}: it is missing. Run: modprobe {module}"))
            }
            _ => Error::Io(format!("open {name}"), error),
        })
    }

    pub(crate) fn open_group(&self, group: &Group) -> Result<Access> {
        if open(&self.path(IOMMUFD)).is_ok()
            && let Some(files) = group.addresses().map(|a| open(&self.cdev(a)?).ok()).collect()
        {
            debug!(iommu_group = group.id, "opened the devices for iommufd");
            return Ok(Access::Iommufd(files));
        }
        self.open_group_node(group)
    }

    pub(crate) fn open_group_node(&self, group: &Group) -> Result<Access> {
        let path = self.group_node(group);
        debug!(?path, "opening the group for a VFIO container");
        let name = path.display();
        open(&path).map(Access::Group).map_err(|error| match error.kind() {
            io::ErrorKind::ResourceBusy => Error::InUse(format!(
                "cannot open {name}: another program has the group. To find it, run: fuser -v {name}"
            )),
            _ => Error::Io(format!("open {name}"), error),
        })
    }

    /// False if permissions rule out both iommufd and the group. It opens nothing: a group opens only once at a time.
    pub(crate) fn may_open(&self, group: &Group) -> bool {
        let both = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
        let access = |path: PathBuf| rustix::fs::accessat(CWD, path, both, AtFlags::EACCESS);
        let cdevs = || group.addresses().all(|a| self.cdev(a).is_some_and(|p| access(p).is_ok()));
        access(self.group_node(group)) != Err(Errno::ACCESS)
            || (access(self.path(IOMMUFD)).is_ok() && cdevs())
    }

    /// Those of the group's own nodes that exist.
    pub(crate) fn vfio_nodes(&self, group: &Group) -> Vec<PathBuf> {
        let cdevs = group.addresses().filter_map(|address| self.cdev(address));
        cdevs.chain([self.group_node(group)]).filter(|path| path.exists()).collect()
    }

    fn group_node(&self, group: &Group) -> PathBuf {
        self.path(format!("dev/vfio/{}", group.id))
    }

    /// Sysfs names it even where the kernel is built to make no such node.
    fn cdev(&self, address: Address) -> Option<PathBuf> {
        let name = sysfs::names(self.function_path(address).join("vfio-dev")).pop()?;
        Some(self.path("dev/vfio/devices").join(name))
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}
