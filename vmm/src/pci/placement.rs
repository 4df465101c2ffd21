//! Gives BARs their addresses.

use std::ops::Range;

use anyhow::{Context, Result};

use super::config::{Bar, PAGE, without};

/// A bridge's windows are counted in these.
const WINDOW_ALIGNMENT: u64 = 1 << 20;

/// Addresses that are still to be had, in order.
pub struct AddressAllocator(pub Vec<Range<u64>>);

impl AddressAllocator {
    /// Places BARs side by side, each at a multiple of its size and on pages of its own. Returns the
    /// window that holds them, which is empty if there are none.
    pub fn place<'a>(&mut self, bars: impl Iterator<Item = &'a mut Bar>) -> Result<Range<u64>> {
        let mut bars: Vec<_> = bars.collect();
        bars.sort_by_key(|bar| std::cmp::Reverse(bar.size));
        let Some(alignment) = bars.first().map(|bar| bar.size.max(WINDOW_ALIGNMENT)) else {
            return Ok(0..0);
        };
        let size = bars
            .iter()
            .map(|bar| bar.size.max(PAGE))
            .sum::<u64>()
            .next_multiple_of(WINDOW_ALIGNMENT);
        let fit = |free: &Range<u64>| {
            let start = free.start.checked_next_multiple_of(alignment)?;
            Some(start..start.checked_add(size).filter(|end| *end <= free.end)?)
        };
        let window = self.0.iter().find_map(fit).with_context(|| {
            format!(
                "its BARs need {} MiB of addresses, which the CPU or the IOMMU cannot reach",
                size >> 20
            )
        })?;
        self.0 = without(&self.0, &window);
        bars.into_iter().fold(window.start, |next, bar| {
            bar.address = next;
            next + bar.size.max(PAGE)
        });
        Ok(window)
    }

    /// Keeps only what is also in `allowed`.
    pub fn restrict(&mut self, allowed: &[Range<u64>]) {
        let common = |free: &Range<u64>| {
            Vec::from_iter(
                allowed.iter().map(|other| free.start.max(other.start)..free.end.min(other.end)),
            )
        };
        self.0 = self.0.iter().flat_map(common).filter(|range| !range.is_empty()).collect();
    }
}
