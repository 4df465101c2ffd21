//! What a guest boots from: a kernel, an initramfs and a root disk, each made once and cached.
#![forbid(unsafe_code)]

mod busybox;
mod cache;
mod erofs;
mod initramfs;
mod kernel;
mod packages;

pub use cache::{Artifact, Cache};
pub use initramfs::Initramfs;
pub use kernel::{Flavor, Kernel};
