//! Whether a device drives the host's screen.

use anyhow::{Result, ensure};

use crate::refusal::subject;
use crate::{Address, Host, sysfs};

impl Host {
    pub(crate) fn check_not_console(&self, function: Address, asked: Address) -> Result<()> {
        let path = self.function_path(function);
        let it = subject(function, asked);
        ensure!(
            sysfs::read(path.join("boot_vga")).as_deref() != Some("1"),
            "{it} drives the host's console. Choose another primary display in the firmware"
        );
        // Sysfs does not say which framebuffer the console is on, so any of them counts.
        if !self.descendants(function).iter().any(|directory| directory.ends_with("graphics")) {
            return Ok(());
        }
        let consoles = self.path("sys/class/vtconsole");
        for console in sysfs::names(&consoles) {
            let read = |name| sysfs::read(consoles.join(&console).join(name)).unwrap_or_default();
            ensure!(
                !(read("name").contains("frame buffer") && read("bind") == "1"),
                "{it} has a framebuffer, which the host's console may be on. \
                Run: echo 0 > /sys/class/vtconsole/{console}/bind"
            );
        }
        Ok(())
    }
}
