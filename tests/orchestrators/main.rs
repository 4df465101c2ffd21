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
#[allow(dead_code)]
#[path = "../end_to_end/servers.rs"]
mod servers;
#[allow(dead_code)]
#[path = "../end_to_end/user.rs"]
mod user;
