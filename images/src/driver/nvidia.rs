//! NVIDIA's open modules, with the firmware and libraries of the same release.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::apt::Apt;
use crate::cache::Cache;
use crate::host::host_command;
use crate::kernel::Kernel;
use crate::packages::{output, untar};

const PACKAGES: [&str; 7] = [
    "nvidia-open-kernel-source",
    "firmware-nvidia-gsp",
    "libcuda1",
    "libnvidia-ml1",
    "libnvidia-ptxjitcompiler1",
    "libnvidia-nvvm4",
    "nvidia-smi",
];
const MODULES: [&str; 2] = ["nvidia", "nvidia-uvm"];
/// Each library, and the version by which programs ask for it. CUDA needs the first two.
const LIBRARIES: [(&str, &str); 6] = [
    ("libcuda", "1"),
    ("libnvidia-ml", "1"),
    ("libnvidia-ptxjitcompiler", "1"),
    ("libnvidia-nvvm", "4"),
    ("libnvidia-gpucomp", ""),
    ("libnvidia-pkcs11-openssl3", ""),
];
/// Releases differ in what they call the GPUs' major number.
const NODES: &str = "\
nvidiactl nvidiactl,nvidia-frontend 255
nvidia nvidia,nvidia-frontend /proc/driver/nvidia/gpus
nvidia-uvm nvidia-uvm 0
nvidia-uvm-tools nvidia-uvm 1
";

/// Whether it is what `NVIDIA-Linux-x86_64-*.run --extract-only` leaves.
pub(super) fn is_installer(directory: &Path) -> bool {
    directory.join("kernel-open/Kbuild").exists()
}

/// Fills `into` as a user would fill a directory for any other vendor.
pub(super) fn build(
    cache: &Cache,
    kernel: &Kernel,
    installer: Option<&Path>,
    work: &Path,
    into: &Path,
) -> Result<()> {
    for tool in ["make", "gcc"] {
        output(host_command(tool).arg("--version"))
            .context("it needs a compiler. Run: sudo apt-get install build-essential")?;
    }
    let packages = work.join("packages");
    let source = work.join("source");
    let mut apt = None;
    if let Some(installer) = installer {
        output(host_command("cp").arg("-RL").arg(installer.join("kernel-open")).arg(&source))?;
    } else {
        cache.announce("downloading NVIDIA's packages, which come under NVIDIA's licence");
        download(apt.insert(Apt::new(work.join("apt"))?), &packages, &source)?;
    }
    gather(installer.unwrap_or(&packages), into)?;

    let release = &kernel.release()?;
    let installed = Path::new("/lib/modules").join(release).join("build");
    let unpacked = work.join("headers");
    // The kernel's source and build directories.
    let headers = if let Some(archive) = &kernel.headers {
        output(&mut untar(archive, &unpacked, 0)?)?;
        [unpacked.clone(), unpacked]
    } else if installed.exists() {
        let source = installed.with_file_name("source");
        [if source.exists() { source } else { installed.clone() }, installed]
    } else {
        headers(&apt.map_or_else(|| Apt::new(work.join("apt")), Ok)?, release, &unpacked)?
    };
    cache.announce(&format!("compiling the modules for Linux {release}, which takes minutes"));
    adapt(&source, &headers[0])?;
    compile(&source, release, &headers)?;
    fs::create_dir(into.join("modules"))?;
    for module in MODULES.map(|name| format!("{name}.ko")) {
        let mut strip = host_command("strip");
        strip.args(["--strip-debug", "-o"]).arg(into.join("modules").join(&module));
        output(strip.arg(source.join(&module)))?;
    }
    Ok(fs::write(into.join("nodes"), NODES)?)
}

/// The newest release of which Debian has every part.
fn download(apt: &Apt, packages: &Path, source: &Path) -> Result<()> {
    let versions = PACKAGES.iter().map(|name| apt.versions(name)).collect::<Result<Vec<_>>>()?;
    let chosen = matching(&versions)
        .context("Debian has no release with all of its parts: pass --from DIR")?;
    for (name, version) in PACKAGES.iter().zip(chosen) {
        apt.unpack(&format!("{name}={version}"), packages)?;
    }
    let archive = packages.join("usr/src/nvidia-open-kernel.tar.xz");
    output(&mut untar(&archive, source, 2)?).map(drop)
}

/// A version from each list, all of one release.
fn matching(versions: &[Vec<String>]) -> Option<Vec<&String>> {
    let release = |version: &str| version.split('-').next().map(String::from);
    versions.first()?.iter().find_map(|wanted| {
        versions
            .iter()
            .map(|list| list.iter().find(|version| release(version) == release(wanted)))
            .collect()
    })
}

/// Takes the firmware, libraries and `nvidia-smi` from wherever they are beneath `from`.
fn gather(from: &Path, into: &Path) -> Result<()> {
    let files = index(from)?;
    let release = files
        .keys()
        .find_map(|name| name.strip_prefix("libcuda.so."))
        .context("it has no libcuda")?;
    let firmware = into.join("firmware/nvidia").join(release);
    let lib = into.join("lib");
    let bin = into.join("bin");
    [&firmware, &lib, &bin].into_iter().try_for_each(fs::create_dir_all)?;
    let take = |name: &str, directory: &Path| {
        let file = files.get(name).with_context(|| format!("it has no {name}"))?;
        anyhow::Ok(fs::copy(file, directory.join(name)).map(drop)?)
    };
    let mut images =
        files.keys().filter(|name| name.starts_with("gsp") && name.ends_with(".bin")).peekable();
    ensure!(images.peek().is_some(), "it has no GSP firmware");
    images.try_for_each(|name| take(name, &firmware))?;
    for (index, (name, version)) in LIBRARIES.iter().enumerate() {
        let file = format!("{name}.so.{release}");
        if index < 2 || files.contains_key(&file) {
            take(&file, &lib)?;
            if !version.is_empty() {
                symlink(&file, lib.join(format!("{name}.so.{version}")))?;
                symlink(&file, lib.join(format!("{name}.so")))?;
            }
        }
    }
    take("nvidia-smi", &bin)
}

/// The regular files beneath a directory, by name. An installer's directory `32` has libraries for i386.
fn index(directory: &Path) -> Result<HashMap<String, PathBuf>> {
    let mut files = HashMap::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            files.insert(entry.file_name().to_string_lossy().into(), entry.path());
        } else if entry.file_type()?.is_dir() && entry.file_name() != "32" {
            files.extend(index(&entry.path())?);
        }
    }
    Ok(files)
}

/// The kernel's source and build directories, from Debian's packages.
fn headers(apt: &Apt, kernel: &str, into: &Path) -> Result<[PathBuf; 2]> {
    let package = format!("linux-headers-{kernel}");
    let mut parts = apt.dependencies(&package).unwrap_or_default();
    parts.retain(|name| name.starts_with("linux-headers-") || name.starts_with("linux-kbuild-"));
    let common = parts.iter().find(|name| name.ends_with("-common")).with_context(|| {
        format!(
            "there are no headers for Linux {kernel}. If Debian has replaced it, remove the cache's \
            v1/kernels/cloud to get the newer one"
        )
    })?;
    parts.iter().chain([&package]).try_for_each(|name| apt.unpack(name, into))?;
    let [source, build] = [common, &package].map(|name| into.join("usr/src").join(name));
    // It names the place where it would be installed. Without vmlinux, no BTF is made, nor pahole needed.
    fs::write(build.join("Makefile"), format!("include {}/Makefile\n", source.display()))?;
    let _ = fs::remove_file(build.join("vmlinux"));
    Ok([source, build])
}

/// Later releases of Linux 6.12 gave a function one more argument, which older drivers do not pass. The
/// call is never made, as our VMM hides resizable BARs.
fn adapt(source: &Path, headers: &Path) -> Result<()> {
    const CALL: &str = "pci_resize_resource(pci_dev, NV_GPU_BAR1, requested_size";
    let file = source.join("nvidia/nv-pci.c");
    let text = fs::read_to_string(&file)?;
    if fs::read_to_string(headers.join("include/linux/pci.h"))?.contains("exclude_bars") {
        fs::write(file, text.replace(&format!("{CALL})"), &format!("{CALL}, 0)")))?;
    }
    Ok(())
}

fn compile(source: &Path, kernel: &str, [headers, build]: &[PathBuf; 2]) -> Result<()> {
    let mut make = host_command("make");
    let jobs = std::thread::available_parallelism()?;
    make.args([&format!("--jobs={jobs}"), "--keep-going", "modules"]);
    make.arg(format!("KERNEL_UNAME={kernel}"));
    make.arg(format!("NV_KERNEL_MODULES={}", MODULES.join(" ")));
    make.args([format!("SYSSRC={}", headers.display()), format!("SYSOUT={}", build.display())]);
    let made = make.current_dir(source).output().context("cannot run make")?;
    let said = String::from_utf8_lossy(&made.stderr);
    let errors = said.lines().filter(|line| line.to_lowercase().contains("error"));
    let errors =
        Vec::from_iter(errors.take(20).map(|line| line.replace(&*source.to_string_lossy(), ".")));
    ensure!(made.status.success(), "its modules do not compile:\n{}", errors.join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_refused;

    #[test]
    fn all_parts_are_of_one_release_though_some_have_a_newer() {
        let lists =
            |lists: [&str; 2]| lists.map(|list| Vec::from_iter(list.split(' ').map(String::from)));
        assert_eq!(
            matching(&lists(["3.0-1 2.0-1", "4.0-1 2.0-0+deb12u1"])).unwrap(),
            ["2.0-1", "2.0-0+deb12u1"]
        );
        assert_eq!(matching(&lists(["3.0-1", "3.01-1"])), None);
    }

    #[test]
    fn an_installers_files_go_where_the_kernel_and_the_loader_look() {
        let from = tempfile::tempdir().unwrap();
        let into = tempfile::tempdir().unwrap();
        let put = |name: &str| {
            fs::create_dir_all(from.path().join(name).parent().unwrap()).unwrap();
            fs::write(from.path().join(name), name).unwrap();
        };
        ["libcuda.so.570.1", "32/libcuda.so.570.1", "firmware/gsp_ga10x.bin", "nvidia-smi"]
            .into_iter()
            .for_each(put);
        put("libnvidia-ml.so.560.9");
        assert_refused(gather(from.path(), &into.path().join("mixed")), "ml.so.570.1");
        put("libnvidia-ml.so.570.1");
        gather(from.path(), into.path()).unwrap();
        assert_eq!(fs::read(into.path().join("lib/libcuda.so.1")).unwrap(), b"libcuda.so.570.1");
        assert!(into.path().join("firmware/nvidia/570.1/gsp_ga10x.bin").exists());
    }
}
