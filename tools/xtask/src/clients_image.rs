//! The image that the clients suite works in: the host's distribution, with every client in it.

use std::io;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::setup::{Casemate, PYTHON, cargo};
use crate::{run_checked, say, test_image};

/// Change the tag with anything below that goes into the image.
const NAME: &str = "casemate-test/clients:2";
const PACKAGES: &str = "apt,ca-certificates,curl,default-jre-headless,gcc,git,libc6-dev,make,\
                        mount,nodejs,npm,python3,python3-grpcio,python3-pip,python3-venv,\
                        python3-websockets";
const OPENAI: &str = "openai==3.76.1";
const PJDFSTEST: &str = "pjdfstest@0.2.2";

/// Leaves the image in the cache, and gives its name.
pub fn prepare(casemate: &Casemate) -> Result<&'static str> {
    test_image::import_once(casemate, NAME, build).map(|()| NAME)
}

fn build(root: &Path) -> Result<()> {
    say("building the clients' image with pip, Cargo and mmdebstrap, once");
    let scratch = tempfile::tempdir()?;
    let opt = scratch.path().join("opt");
    install_openai(&opt.join("openai"))?;
    install_pjdfstest(&opt.join("pjdfstest"))?;
    let copy = format!("--customize-hook=copy-in '{}' /", opt.display());
    // Java's package fails to install without it.
    let manuals = r#"--essential-hook=mkdir -p "$1/usr/share/man/man1""#.into();
    test_image::bootstrap(PACKAGES, &[manuals, copy], root)
}

/// The host's Python is the image's, so its wheels and bytecode fit.
fn install_openai(directory: &Path) -> Result<()> {
    let mut pip = Command::new(PYTHON);
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", OPENAI]);
    run_checked(
        pip.arg("--target")
            .arg(directory)
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .stdout(io::stderr()),
    )?;
    let compile = ["-m", "compileall", "-q", "--invalidation-mode=unchecked-hash"];
    run_checked(Command::new(PYTHON).args(compile).arg(directory))
}

/// The host's C library is the image's too. Its time goes to system calls, so it is not optimised.
fn install_pjdfstest(directory: &Path) -> Result<()> {
    let mut install = cargo();
    install.args(["install", "--quiet", "--locked", "--debug", "--config=profile.dev.debug=false"]);
    run_checked(install.args([PJDFSTEST, "--root"]).arg(directory))
}
