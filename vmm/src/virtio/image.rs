//! A raw disk image, which may lie over another that is never written.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use casemate_protocol::snapshot::PIECE_LIMIT;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Sink;
use super::buffers::Buffers;

const SECTOR: u64 = 512;

pub struct Image {
    file: File,
    pub sectors: u64,
    pub read_only: bool,
    base: Option<Base>,
}

struct Base {
    file: File,
    /// A bit for each sector that has been written, and so is no longer read from here.
    covered: Vec<u8>,
}

impl Image {
    /// The descriptor's own mode decides whether the guest can write, so the kernel enforces it.
    pub fn new(mut file: File, base: Option<File>) -> Result<Self> {
        let read_only = !rustix::fs::fcntl_getfl(&file)?.contains(OFlags::RDWR);
        let sectors = file.seek(SeekFrom::End(0))? / SECTOR;
        let beneath = |file: File| {
            ensure!(file.metadata()?.len() / SECTOR == sectors, "a disk's base has another size");
            Ok(Base { file, covered: vec![0; sectors.div_ceil(8).try_into()?] })
        };
        Ok(Self { file, sectors, read_only, base: base.map(beneath).transpose()? })
    }

    pub fn read(&self, sector: u64, data: &mut Buffers) -> Option<()> {
        let mut left = self.span(sector, data)?;
        while !left.is_empty() {
            let (file, end) = self.source(&left);
            let mut offset = left.start * SECTOR;
            let count = ((end - left.start) * SECTOR).try_into().ok()?;
            let mut part = data.take(count)?;
            while !part.is_empty() {
                offset += progress(part.fill_from(file, Some(offset.try_into().ok()?)))?;
            }
            left.start = end;
        }
        Some(())
    }

    pub fn write(&mut self, sector: u64, data: &mut Buffers) -> Option<()> {
        let span = self.span(sector, data)?;
        let mut offset = sector * SECTOR;
        while !data.is_empty() {
            offset += progress(data.drain_to(&self.file, Some(offset.try_into().ok()?)))?;
        }
        if let Some(base) = &mut self.base {
            span.map(place).for_each(|(byte, bit)| base.covered[byte] |= bit);
        }
        Some(())
    }

    pub fn flush(&self) -> Option<()> {
        if self.read_only { Some(()) } else { self.file.sync_data().ok() }
    }

    /// What the guest would read, wherever either file has more than a hole.
    pub fn contents(&self, sink: Sink) -> Result<()> {
        let mut buffer = vec![0; PIECE_LIMIT];
        for file in self.base.iter().map(|base| &base.file).chain([&self.file]) {
            let mut offset = 0;
            loop {
                offset = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
                    Err(Errno::NXIO) => break,
                    found => found? / SECTOR * SECTOR,
                };
                let left = (self.sectors * SECTOR).saturating_sub(offset);
                let bytes = &mut buffer[..PIECE_LIMIT.min(left.try_into()?)];
                if bytes.is_empty() {
                    break;
                }
                let mut data = Buffers::default();
                data.push((&mut *bytes).into());
                self.read(offset / SECTOR, &mut data).context("cannot read the disk")?;
                drop(data);
                sink(offset, bytes)?;
                offset += bytes.len() as u64;
            }
        }
        Ok(())
    }

    /// The sectors that a transfer takes, if they are whole and exist.
    fn span(&self, sector: u64, data: &Buffers) -> Option<Range<u64>> {
        let length = data.len() as u64;
        let end = sector.checked_add(length / SECTOR)?;
        (length.is_multiple_of(SECTOR) && end <= self.sectors).then_some(sector..end)
    }

    /// The file that has the first of these sectors, and where its run of them ends.
    fn source(&self, span: &Range<u64>) -> (&File, u64) {
        let Some(base) = &self.base else { return (&self.file, span.end) };
        let is_covered = |sector| {
            let (byte, bit) = place(sector);
            base.covered[byte] & bit != 0
        };
        let first = is_covered(span.start);
        let end = span.clone().find(|sector| is_covered(*sector) != first).unwrap_or(span.end);
        (if first { &self.file } else { &base.file }, end)
    }
}

fn place(sector: u64) -> (usize, u8) {
    (usize::try_from(sector / 8).unwrap_or(usize::MAX), 1 << (sector % 8))
}

fn progress(transfer: std::io::Result<usize>) -> Option<u64> {
    transfer.ok().filter(|done| *done > 0).map(|done| done as u64)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;

    use super::*;

    const SIZE: usize = 600 * 512;

    fn buffers(bytes: &mut [u8]) -> Buffers<'_> {
        let mut data = Buffers::default();
        data.push(bytes.into());
        data
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn a_disk_over_a_base_reads_and_is_saved_as_a_plain_one_and_leaves_the_base_alone(
            writes in prop::collection::vec((0..590usize, 0..10usize, 0..3u8), 0..40),
        ) {
            let [overlay, base] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            [&overlay, &base].iter().for_each(|file| file.set_len(SIZE as u64).unwrap());
            let mut original = vec![0; SIZE];
            original[8192..200_000].fill(7);
            base.write_all_at(&original[8192..200_000], 8192).unwrap();
            let mut image = Image::new(overlay, Some(base.try_clone().unwrap())).unwrap();
            let mut expected = original.clone();
            for (sector, count, byte) in writes {
                let bytes = &mut expected[sector * 512..][..count * 512];
                bytes.fill(byte);
                image.write(sector as u64, &mut buffers(bytes)).unwrap();
            }
            let mut found = vec![9; SIZE];
            let mut saved = vec![0; SIZE];
            image.read(0, &mut buffers(&mut found)).unwrap();
            image.contents(&mut |offset, bytes| {
                saved[usize::try_from(offset)?..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }).unwrap();
            prop_assert!(found == expected && saved == expected);
            base.read_exact_at(&mut found, 0).unwrap();
            prop_assert!(found == original);
        }
    }
}
