//! What a guest boots from: a kernel, an initramfs and a root disk, each made once and cached.
#![forbid(unsafe_code)]

mod busybox;
mod cache;
mod digest;
mod driver;
mod environment;
mod host;
mod image;
mod import;
mod initramfs;
mod kernel;
mod limits;
mod name;
mod oci;
mod packages;
mod progress;
#[cfg(feature = "registry")]
mod registry;
mod root;
mod store;
#[cfg(test)]
mod testing;

pub use cache::{Artifact, Cache};
pub use environment::{pull_settings, variable};
pub use host::{SEARCH_PATHS, distrust, find_program, host_command, passes_through, spellings};
pub use image::{Image, ImageConfig};
pub use initramfs::Initramfs;
pub use kernel::{Flavor, KERNEL_BUILD_PACKAGES, Kernel, KernelBuild, SmallKernel};
pub use name::Name;
pub use progress::{Meter, Progress};
#[cfg(feature = "fuzzing")]
pub use root::fuzz::fuzz_layers;
pub use store::Tag;
