//! The programs of the orchestrators suite that would start as services if they were installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::setup::{Casemate, PYTHON};
use crate::test_image::{once, unpack_package};
use crate::{run_checked, say};

/// Those that are installed.
pub const PACKAGES: [&str; 10] = [
    "podman",
    "catatonit",
    "runc",
    "containernetworking-plugins",
    "iproute2",
    "iptables",
    "bsdutils",
    "curl",
    "zstd",
    "python3",
];
/// Debian has no kubelet, so this is conda-forge's.
const KUBERNETES: &str = "kubernetes-node-1.34.3-h6950dcc_0";
const KUBERNETES_SHA256: &str = "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16";

/// Gives the directory that holds containerd and the kubelet.
pub fn prepare(casemate: &Casemate) -> Result<PathBuf> {
    once(casemate, "orchestrators-1", |directory| {
        say("downloading containerd and a kubelet, once");
        let scratch = tempfile::tempdir_in(directory)?;
        unpack_package("containerd", scratch.path())?;
        fetch_kubelet(scratch.path())?;
        for path in
            ["usr/bin/containerd", "usr/bin/containerd-shim-runc-v2", "usr/bin/ctr", "bin/kubelet"]
        {
            fs::rename(
                scratch.path().join(path),
                directory.join(path.rsplit('/').next().unwrap_or(path)),
            )?;
        }
        Ok(())
    })
}

fn fetch_kubelet(directory: &Path) -> Result<()> {
    let script = format!(
        "curl --fail --silent --show-error --location --retry 3 --output package \
             https://conda.anaconda.org/conda-forge/linux-64/{KUBERNETES}.conda
         echo '{KUBERNETES_SHA256} package' | sha256sum --check --quiet
         {PYTHON} -m zipfile --extract package .
         tar --zstd --no-same-owner -xf pkg-{KUBERNETES}.tar.zst bin/kubelet"
    );
    run_checked(Command::new("sh").args(["-ec", &script]).current_dir(directory))
}
