//! `casemate gpu check`: boots guests with a device, and says how far it works.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use casemate_gpus::{Address, Device, DeviceRequest};
use casemate_state::Home;
use casemate_supervisor::{GpuRequest, Gpus, Guest, Spec, with_guest};
use serde::Serialize;

/// How long one stage may take in the guest.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// Prints how many interrupts came, on how many vectors. NVIDIA's driver has them only while a GPU is open.
const INTERRUPTS: &str = "[ ! -e /dev/nvidia0 ] || exec 3</dev/nvidia0; set -- $(ls msi_irqs); \
    for line; do sed -n \"s/^ *$line: *\\([0-9]*\\).*/\\1/p\" /proc/interrupts; done; echo $# vectors";

/// One step of a check.
#[derive(Serialize)]
pub struct Stage {
    /// What was tried.
    pub name: &'static str,
    /// Whether it worked. `None` if it does not apply to this device.
    pub ok: Option<bool>,
    /// How long it took.
    pub seconds: f64,
    /// What was seen, or what is wrong.
    pub detail: String,
}

struct Check<'a> {
    report: &'a mut (dyn FnMut(Stage) + Send),
    since: Instant,
}

/// The stage that failed, and why.
struct Failed(&'static str, anyhow::Error);

/// Reports each stage as it ends, up to the first that fails. If none does, a quarantine is lifted.
/// `spec` gives the guests.
pub fn check_gpu(
    home: &Home,
    address: Address,
    spec: &Spec,
    report: &mut (dyn FnMut(Stage) + Send),
) -> bool {
    let mut check = Check { report, since: Instant::now() };
    let result = check.run(home, address, spec);
    result
        .map_err(|Failed(name, error)| check.tell(name, Some(false), format!("{error:#}")))
        .is_ok()
}

impl Check<'_> {
    fn run(&mut self, home: &Home, address: Address, spec: &Spec) -> Result<(), Failed> {
        let request =
            GpuRequest { wants: vec![DeviceRequest::Device(address)], ..spec.gpus.clone() };
        let leased = Gpus::lease(&request, "gpu check", true).and_then(|gpus| {
            let (device, path) = locate(&gpus, address).context("it is a bridge")?;
            Ok((device.model.clone(), (gpus, device, path)))
        });
        let (mut gpus, device, path) = self.stage("lease", leased)?;

        // A driver that fails ends its guest, so the BARs get one without it.
        let bare = Spec { driver: None, ..spec.clone() };
        self.in_guest(home, bare, &mut gpus, &device, |check, guest| {
            let seen = guest.sh(
                &format!("od -An -v -w24 -tx4 -j16 -N24 {path}/config; cat {path}/resource"),
                TIME_LIMIT,
            );
            check.stage(
                "BARs",
                seen.and_then(|seen| compare_bars(address, &seen.1)).map(|text| (text, ())),
            )
        })?;
        let driver = spec.driver.clone().or_else(|| gpus.driver());
        self.in_guest(
            home,
            Spec { driver, ..spec.clone() },
            &mut gpus,
            &device,
            |check, guest| check.try_driver(guest, &device, &path),
        )?;
        let lifted = gpus.leases.iter_mut().try_for_each(|lease| Ok(lease.lift_quarantine()?));
        let detail =
            if device.quarantine.is_some() { "its quarantine is lifted" } else { "it is free" };
        self.stage("release", lifted.map(|()| (detail.into(), ())))
    }

    fn in_guest(
        &mut self,
        home: &Home,
        spec: Spec,
        gpus: &mut Gpus,
        device: &Device,
        work: impl FnOnce(&mut Self, &Guest) -> Result<(), Failed> + Send,
    ) -> Result<(), Failed> {
        let id = Home::new_id().map_err(|error| Failed("boot", error.into()))?;
        let mut worked = None;
        let ended = with_guest(home, spec, id.clone(), gpus, |guest| {
            self.tell("boot", Some(true), format!("run {id}"));
            worked = Some(work(self, guest));
            Ok(())
        });
        match (worked, ended, &device.reset_methods[..]) {
            (None, ended, _) => self.stage("boot", ended.map(|()| (id, ()))),
            // The sandbox knows why its client lost it.
            (Some(Err(Failed(name, lost))), Err(cause), _)
                if lost.is::<casemate_control::Error>() =>
            {
                Err(Failed(name, cause))
            }
            (Some(Err(failed)), ..) => Err(failed),
            (_, Ok(()), []) => {
                self.tell("reset", None, "it has no reset method".into());
                Ok(())
            }
            (_, ended, methods) => self.stage("reset", ended.map(|()| (methods.join(", "), ()))),
        }
    }

    fn try_driver(&mut self, guest: &Guest, device: &Device, path: &str) -> Result<(), Failed> {
        let sh = |script: &str| guest.sh(&format!("cd {path} && {{ {script}; }}"), TIME_LIMIT);
        // A driver that is built in may still be probing.
        let found = sh("for try in 1 2 3; do readlink driver && exit; sleep 1; done; exit 1");
        let found = found.map(|(code, link)| {
            (code == 0).then(|| link.trim().rsplit('/').next().unwrap_or_default().to_owned())
        });
        if matches!(found, Ok(None)) && !device.is_gpu {
            self.tell(
                "driver",
                None,
                "the guest has none for it, so its interrupts were not tried".into(),
            );
            return Ok(());
        }
        let found = found
            .and_then(|name| name.context("none took it. See: casemate gpu driver build --help"));
        let driver = self.stage("driver", found.map(|name| (name.clone(), name)))?;
        self.stage("interrupts", sh(INTERRUPTS).and_then(|(_, text)| count_interrupts(&text)))?;
        if driver != "nvidia" {
            self.tell("nvidia-smi", None, "it is not NVIDIA's".into());
            return Ok(());
        }
        let listed = sh("nvidia-smi --list-gpus").and_then(|(code, text)| match code {
            0 => Ok((text.trim().into(), ())),
            126 | 127 => {
                bail!("it does not run in this image: give one that has glibc, with --image")
            }
            _ => bail!("it exited with {code}: {:.500}", text.trim()),
        });
        self.stage("nvidia-smi", listed)
    }

    fn stage<T>(&mut self, name: &'static str, result: Result<(String, T)>) -> Result<T, Failed> {
        let (detail, value) = result.map_err(|error| Failed(name, error))?;
        self.tell(name, Some(true), detail);
        Ok(value)
    }

    fn tell(&mut self, name: &'static str, ok: Option<bool>, detail: String) {
        let since = std::mem::replace(&mut self.since, Instant::now());
        (self.report)(Stage { name, ok, seconds: since.elapsed().as_secs_f64(), detail });
    }
}

/// The device, and its directory in the guest's sysfs.
fn locate(gpus: &Gpus, address: Address) -> Option<(Device, String)> {
    let devices = gpus.leases.first()?.devices();
    (1..).zip(devices.chunk_by(|a, b| a.address.same_slot(b.address))).find_map(|(bus, slot)| {
        let function = slot.iter().position(|device| device.address == address)?;
        Some((slot[function].clone(), format!("/sys/bus/pci/devices/0000:{bus:02x}:00.{function}")))
    })
}

/// `guest` has the six registers on one line, and then what the guest's kernel made of them.
fn compare_bars(address: Address, guest: &str) -> Result<String> {
    let host =
        bar_sizes(&std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/resource"))?);
    let shown = |sizes: &[(usize, u64)]| {
        let shown = |(index, size): &(usize, u64)| match size.trailing_zeros() / 10 {
            0 => format!("{index}: {size} B"),
            power => format!(
                "{index}: {} {}iB",
                size >> (10 * power),
                b" KMGTPE"[power as usize] as char
            ),
        };
        Vec::from_iter(sizes.iter().map(shown)).join(", ")
    };
    let (registers, guest) = guest.split_once('\n').unwrap_or_default();
    for (index, (register, line)) in registers.split_whitespace().zip(guest.lines()).enumerate() {
        // The low half of its address, but for the digit that the register's flags take.
        let agrees = bar_sizes(line).is_empty() || line.get(10..17) == register.get(..7);
        ensure!(agrees, "the guest's kernel looks for BAR {index} where it is not");
    }
    let guest = bar_sizes(guest);
    ensure!(guest == host, "the guest has [{}], and the host [{}]", shown(&guest), shown(&host));
    Ok(shown(&guest))
}

/// The index and size of each BAR of memory that has an address, from a `resource` file of sysfs.
fn bar_sizes(resource: &str) -> Vec<(usize, u64)> {
    const MEMORY: u64 = 0x200;
    let bar = |(index, line): (usize, &str)| {
        let mut numbers =
            line.split(' ').map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let start = numbers.next()??;
        let last = numbers.next()??;
        let flags = numbers.next()??;
        (start != 0 && flags & MEMORY != 0)
            .then_some((index, last.checked_sub(start)?.checked_add(1)?))
    };
    resource.lines().take(6).enumerate().filter_map(bar).collect()
}

fn count_interrupts(text: &str) -> Result<(String, ())> {
    let count =
        text.lines().filter_map(|line| line.parse::<u32>().ok()).map(u64::from).sum::<u64>();
    let vectors = text.lines().find(|line| line.ends_with(" vectors")).unwrap_or("no vectors");
    ensure!(count > 0, "none came, on {vectors:.40}");
    Ok((format!("{count} came, on {vectors:.40}"), ()))
}
