//! Runs `casemate-oci` by itself, and under Podman, containerd and a kubelet. It needs root, and
//! `cargo xtask test --all` sets it up.
#![allow(clippy::unwrap_used)]

mod bundle;
mod containerd;
mod devices;
mod kubelet;
mod life;
mod node;
mod podman;
mod pods;
mod refusals;
