//! What the host's kernel knows of a sandbox's processes.

use std::fs;

use anyhow::{Context, Result};

/// KVM has a directory here for each VM, named `PID-DESCRIPTOR`.
const KVM_STATISTICS: &str = "/sys/kernel/debug/kvm";

/// Memory in KiB, with the guest's RAM apart.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Memory {
    pub(crate) resident: u64,
    pub(crate) proportional: u64,
    /// The proportional size of the guest's RAM, if that is mapped.
    pub(crate) guest: Option<u64>,
}

/// A process and all below it.
pub(crate) struct ProcessTree(Vec<u32>);

impl ProcessTree {
    pub(crate) fn of(root: u32) -> Result<Self> {
        let numbers = fs::read_dir("/proc")?.flatten();
        let numbers = numbers.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents = Vec::from_iter(numbers.filter_map(|pid| Some((pid, parent(pid)?))));
        let mut members = vec![root];
        let mut next = 0;
        while let Some(&member) = members.get(next) {
            members.extend(parents.iter().filter(|pair| pair.1 == member).map(|pair| pair.0));
            next += 1;
        }
        Ok(Self(members))
    }

    pub(crate) fn memory(&self, guest_mib: Option<u32>) -> Result<Memory> {
        let mut sum = Memory::default();
        for pid in &self.0 {
            let path = format!("/proc/{pid}/smaps");
            let text = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
            let own = memory(&String::from_utf8_lossy(&text), guest_mib);
            sum.resident += own.resident;
            sum.proportional += own.proportional;
            sum.guest = own.guest.map(|guest| guest + sum.guest.unwrap_or(0)).or(sum.guest);
        }
        Ok(sum)
    }

    /// The nanoseconds that its threads have run, in a guest or not.
    pub(crate) fn processor_time(&self) -> Result<u64> {
        let mut sum = 0;
        for pid in &self.0 {
            for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
                let text = fs::read_to_string(thread?.path().join("schedstat"))
                    .context("the kernel keeps no schedstat")?;
                sum += text.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(sum)
    }
}

/// The exits so far of the VMs of `root` and all below it, if it has any and KVM shows them.
pub(crate) fn vm_exits(root: u32) -> Option<u64> {
    let is_ours = |pid| std::iter::successors(Some(pid), |pid| parent(*pid)).any(|pid| pid == root);
    let counts = fs::read_dir(KVM_STATISTICS).ok()?.flatten().filter_map(|entry| {
        // It is named for the thread that made the VM.
        let thread: u32 = entry.file_name().to_str()?.split_once('-')?.0.parse().ok()?;
        let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
        let pid = kib(&status, "Tgid:").try_into().ok()?;
        is_ours(pid).then(|| fs::read_to_string(entry.path().join("exits")).ok())?
    });
    counts.filter_map(|count| count.trim().parse::<u64>().ok()).reduce(|sum, count| sum + count)
}

/// The number after the first `name` in a file such as `/proc/meminfo`.
pub(crate) fn kib(text: &str, name: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    value.and_then(|value| value.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}

struct Mapping {
    start: u64,
    end: u64,
    is_data: bool,
    resident: u64,
    proportional: u64,
}

/// The guest's RAM is the fewest adjoining mappings of data that have just its size.
fn memory(smaps: &str, guest_mib: Option<u32>) -> Memory {
    let all = mappings(smaps);
    let size = guest_mib.map(|mib| u64::from(mib) << 20);
    let ram = (0..all.len()).filter_map(|first| {
        let mut end = all[first].start;
        let adjoining = all[first..]
            .iter()
            .take_while(|next| next.is_data && std::mem::replace(&mut end, next.end) == next.start);
        let mut sizes = adjoining.map(|last| last.end - all[first].start);
        Some(&all[first..=first + sizes.position(|sum| Some(sum) == size)?])
    });
    let ram = ram.min_by_key(|run| run.len());
    let sum = |run: &[Mapping], part: fn(&Mapping) -> u64| run.iter().map(part).sum::<u64>();
    let beside = |part| sum(&all, part) - sum(ram.unwrap_or_default(), part);
    Memory {
        resident: beside(|mapping| mapping.resident),
        proportional: beside(|mapping| mapping.proportional),
        guest: ram.map(|run| sum(run, |mapping| mapping.proportional)),
    }
}

fn mappings(smaps: &str) -> Vec<Mapping> {
    let mut all = Vec::new();
    for line in smaps.lines() {
        let heading = line.split_once(' ').and_then(|(range, rest)| {
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).ok());
            let is_data = rest.starts_with("rw-");
            Some(Mapping { start: start?, end: end?, is_data, resident: 0, proportional: 0 })
        });
        all.extend(heading);
        if let Some(mapping) = all.last_mut() {
            mapping.resident += kib(line, "Rss:");
            mapping.proportional += kib(line, "Pss:");
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Mappings in MiB, each with as many KiB resident, of which half are its own.
    fn smaps(mappings: &[(u64, u64, &str)]) -> String {
        String::from_iter(mappings.iter().map(|(start, end, access)| {
            let range = format!("{:x}-{:x}", start << 20, end << 20);
            let size = end - start;
            let half = size / 2;
            format!("{range} {access} 0 00:00 0\nRss: {size} kB\nPss: {half} kB\nPss_Dirty: 9 kB\n")
        }))
    }

    #[test]
    fn guest_ram_is_left_out_even_in_pieces() {
        let text =
            smaps(&[(0, 10, "rw-p"), (10, 12, "rw-p"), (12, 138, "rw-p"), (200, 204, "r-xp")]);
        let expected = Memory { resident: 14, proportional: 7, guest: Some(64) };
        assert_eq!(memory(&text, Some(128)), expected);
    }

    #[test]
    fn code_and_scattered_data_are_not_taken_for_guest_ram() {
        let text = smaps(&[(0, 128, "rwxp"), (200, 264, "rw-p"), (266, 328, "rw-p")]);
        let expected = Memory { resident: 254, proportional: 127, guest: None };
        assert_eq!(memory(&text, Some(128)), expected);
    }
}
