//! Loads a driver layer, and shows it to containers.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::boot::load_modules;
use crate::devices::{character_device, make_node};

/// Where it is mounted, for init and in each container.
const LAYER: &str = "/usr/lib/casemate-driver";
/// Between them, the directories that each distribution's loader searches last, whatever else it is told.
const LINKS: [(&str, &str); 4] = [
    ("lib", "/usr/lib/x86_64-linux-gnu"),
    ("lib", "/usr/lib64"),
    ("lib", "/usr/lib"),
    ("bin", "/usr/bin"),
];

pub fn load(device: &str) -> Result<()> {
    mount(device).context("cannot mount the driver layer")?;
    // A kernel that cannot load firmware has no such file.
    let _ = fs::write("/sys/module/firmware_class/parameters/path", format!("{LAYER}/firmware"));
    load_modules(&Path::new(LAYER).join("modules")).map_err(|error| {
        anyhow::anyhow!("{error:#}. Its kernel said: {}", last_kernel_messages())
    })?;
    for line in fs::read_to_string(format!("{LAYER}/nodes")).unwrap_or_default().lines() {
        make_nodes(line).with_context(|| format!("cannot make the node of {line:?}"))?;
    }
    // The kernel makes these itself, for root alone.
    let made = fs::read_dir("/dev/dri").into_iter().flatten().flatten().map(|entry| entry.path());
    for node in made.chain(["/dev/kfd".into()]) {
        let _ = fs::set_permissions(node, fs::Permissions::from_mode(0o666));
    }
    Ok(())
}

/// In the container that this thread is in.
pub fn install(device: &str) -> io::Result<()> {
    mount(device)?;
    for (part, directory) in LINKS {
        for entry in fs::read_dir(Path::new(LAYER).join(part)).into_iter().flatten() {
            let entry = entry?;
            let link = Path::new(directory).join(entry.file_name());
            fs::create_dir_all(directory)?;
            let _ = fs::remove_file(&link);
            symlink(entry.path(), link)?;
        }
    }
    Ok(())
}

fn mount(device: &str) -> io::Result<()> {
    fs::create_dir_all(LAYER)?;
    Ok(rustix::mount::mount(device, LAYER, "erofs", MountFlags::RDONLY, None)?)
}

/// From one line of `nodes`.
fn make_nodes(line: &str) -> Result<()> {
    let (name, drivers, minor) =
        match Vec::from_iter(line.trim_start_matches('\u{feff}').split_whitespace())[..] {
            [] => return Ok(()),
            [name, drivers, minor] => (name, drivers, minor),
            _ => anyhow::bail!("it is not a name, a driver and a minor number"),
        };
    let table = fs::read_to_string("/proc/devices")?;
    let mut majors = table
        .lines()
        .take_while(|row| !row.is_empty())
        .filter_map(|row| row.trim().split_once(' '));
    let major =
        majors.find(|(_, registered)| drivers.split(',').any(|driver| driver == *registered));
    let major = major.context("no such driver has a major number")?.0.parse()?;
    let nodes = match minor.parse() {
        Ok(minor) => vec![(name.to_owned(), minor)],
        Err(_) => (0..).zip(fs::read_dir(minor)?).map(|(n, _)| (format!("{name}{n}"), n)).collect(),
    };
    for (name, minor) in nodes {
        let node = character_device(&name, (major, minor));
        let _ = fs::remove_file(&node.path);
        make_node(&node)?;
    }
    Ok(())
}

/// Each read gives one message, as `FIELDS;TEXT`.
fn last_kernel_messages() -> String {
    let mut messages = Vec::new();
    let mut buffer = [0; 8192];
    if let Ok(mut log) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")
    {
        while let Ok(length @ 1..) = log.read(&mut buffer) {
            let record = String::from_utf8_lossy(&buffer[..length]);
            let line = record.lines().next().unwrap_or_default();
            messages.extend(line.split_once(';').map(|(_, text)| text.to_owned()));
        }
    }
    messages[messages.len().saturating_sub(3)..].join(" | ")
}
