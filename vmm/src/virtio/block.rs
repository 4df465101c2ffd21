//! virtio-blk (5.2) on a raw image. The image's contents are never interpreted.

use anyhow::{Result, ensure};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::buffers::Buffers;
use super::{Device, DriverError, Image, QUEUE_SIZE, Ring, Sink};

const SERIAL_LENGTH: usize = VIRTIO_BLK_ID_BYTES as usize;

/// `struct virtio_blk_outhdr`, which starts each request.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    type_: U32,
    ioprio: U32,
    sector: U64,
}

pub struct Block {
    image: Image,
    serial: [u8; SERIAL_LENGTH],
}

impl Block {
    pub fn new(image: Image, name: &str) -> Result<Self> {
        ensure!(name.len() <= SERIAL_LENGTH, "the disk's serial number {name:?} is too long");
        let mut serial = [0; SERIAL_LENGTH];
        serial[..name.len()].copy_from_slice(name.as_bytes());
        Ok(Self { image, serial })
    }

    /// Returns the request's status.
    fn serve(&mut self, header: &Header, outgoing: &mut Buffers, incoming: &mut Buffers) -> u32 {
        let sector = header.sector.get();
        let done = match header.type_.get() {
            VIRTIO_BLK_T_IN => self.image.read(sector, incoming),
            VIRTIO_BLK_T_OUT => self.image.write(sector, outgoing),
            VIRTIO_BLK_T_FLUSH => self.image.flush(),
            VIRTIO_BLK_T_GET_ID => incoming.write(&self.serial),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        if done.is_some() { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }
    }
}

impl Device for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn queues(&self) -> usize {
        1
    }

    fn features(&self) -> u64 {
        let access = if self.image.read_only { VIRTIO_BLK_F_RO } else { VIRTIO_BLK_F_FLUSH };
        1 << VIRTIO_BLK_F_SEG_MAX | 1 << access
    }

    /// `capacity`, `size_max` and `seg_max`. The header and the status take a descriptor each.
    fn config(&self) -> Vec<u8> {
        let segments = u32::from(QUEUE_SIZE) - 2;
        [&self.image.sectors.to_le_bytes()[..], &[0; 4], &segments.to_le_bytes()].concat()
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<(), DriverError> {
        let [ring] = rings else { return Err(DriverError) };
        while let Some(mut request) = ring.pop()? {
            let mut header = Header::new_zeroed();
            request.readable.read(header.as_mut_bytes()).ok_or(DriverError)?;
            let room = request.writable.len().checked_sub(1).ok_or(DriverError)?;
            let mut incoming = request.writable.take(room).ok_or(DriverError)?;
            let status = self.serve(&header, &mut request.readable, &mut incoming);
            request.writable.write(&status.to_le_bytes()[..1]).ok_or(DriverError)?;
            ring.complete(request, room - incoming.len() + 1)?;
        }
        Ok(())
    }

    fn contents(&self, sink: Sink) -> Result<()> {
        if self.image.read_only { Ok(()) } else { self.image.contents(sink) }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use tempfile::NamedTempFile;
    use virtio_queue::QueueT;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::virtio::driver::Driver;

    const OK: u8 = 0;
    const IO_ERROR: u8 = 1;
    const UNSUPPORTED: u8 = 2;

    fn disk(writable: bool) -> (NamedTempFile, Block) {
        let image = NamedTempFile::new().unwrap();
        fs::write(&image, [7; 2048]).unwrap();
        let file = File::options().read(true).write(writable).open(&image).unwrap();
        (image, Block::new(Image::new(file, None).unwrap(), "root").unwrap())
    }

    /// What the device wrote, which ends in the status.
    fn ask(block: &mut Block, kind: u32, sector: u64, data: &[&[u8]], room: &[u32]) -> Vec<u8> {
        let header = [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat();
        let mut driver = Driver::new(1);
        driver.add(0, &[&[&header[..]], data].concat(), room);
        driver.kick(block).unwrap();
        driver.used(0).remove(0)
    }

    #[test]
    fn what_is_written_is_read_back_however_it_is_split() {
        let (_image, mut block) = disk(true);
        assert_eq!(ask(&mut block, VIRTIO_BLK_T_OUT, 3, &[&[1; 100], &[2; 412]], &[1]), [OK]);
        assert_eq!(ask(&mut block, VIRTIO_BLK_T_FLUSH, 0, &[], &[1]), [OK]);
        let expected = [&[7; 512][..], &[1; 100], &[2; 412], &[OK]].concat();
        assert_eq!(ask(&mut block, VIRTIO_BLK_T_IN, 2, &[], &[1000, 25]), expected);
    }

    #[test]
    fn a_write_past_the_end_fails_and_does_not_grow_the_image() {
        let (image, mut block) = disk(true);
        for sector in [3, 4, u64::MAX, 1 << 55] {
            assert_eq!(ask(&mut block, VIRTIO_BLK_T_OUT, sector, &[&[1; 1024]], &[1]), [IO_ERROR]);
        }
        assert_eq!(fs::read(&image).unwrap(), [7; 2048]);
    }

    #[test]
    fn a_read_only_disk_refuses_writes() {
        let (image, mut block) = disk(false);
        assert_ne!(block.features() & 1 << VIRTIO_BLK_F_RO, 0);
        assert_eq!(ask(&mut block, VIRTIO_BLK_T_OUT, 0, &[&[1; 512]], &[1]), [IO_ERROR]);
        assert_eq!(fs::read(&image).unwrap(), [7; 2048]);
    }

    #[test]
    fn a_head_that_is_offered_twice_is_served_twice() {
        let (_image, mut block) = disk(true);
        let mut driver = Driver::new(1);
        driver.add(0, &[&[0; 16]], &[512, 1]);
        driver.offer(0, 0);
        driver.kick(&mut block).unwrap();
        // The flags and the count, and then each head with its length.
        let used: [u32; 5] =
            driver.memory.read_obj(GuestAddress(driver.queues[0].used_ring())).unwrap();
        assert_eq!(used, [2 << 16, 0, 513, 0, 513]);
    }

    #[test]
    fn a_qcow2_header_that_the_guest_writes_is_only_bytes_to_the_next() {
        let (image, mut block) = disk(true);
        let mut header = vec![0; 512];
        let backing = b"/etc/passwd";
        let fields = [0x5146_49fb, 2, 0, 72, 11, 9, 0, 1 << 20u32];
        header[..32].copy_from_slice(fields.map(u32::to_be_bytes).as_flattened());
        header[72..83].copy_from_slice(backing);
        assert_eq!(ask(&mut block, VIRTIO_BLK_T_OUT, 0, &[&header], &[1]), [OK]);
        let mut next = Block::new(Image::new(image.reopen().unwrap(), None).unwrap(), "").unwrap();
        let expected = [&header[..], &[7; 1536], &[OK]].concat();
        assert_eq!(ask(&mut next, VIRTIO_BLK_T_IN, 0, &[], &[2048, 1]), expected);
    }

    #[test]
    fn it_gives_its_serial_number_and_declines_the_unknown() {
        let (_image, mut block) = disk(false);
        assert!(ask(&mut block, VIRTIO_BLK_T_GET_ID, 0, &[], &[20, 1]).starts_with(b"root\0"));
        assert_eq!(ask(&mut block, 99, 0, &[], &[1]), [UNSUPPORTED]);
    }
}
