//! The state of a machine's vCPUs and devices, as bytes.
//!
//! It is a magic number, [`VERSION`], and each part's values in a fixed order, as they lie in memory.
//! A list has its length before it. KVM's structures are its ABI, and do not change. A VMM that its
//! guest has taken over could write anything here, so nothing in it is trusted further than a guest.

use anyhow::{Context, Result, ensure};
use casemate_protocol::snapshot::VERSION;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"casemate";
const DAMAGED: &str = "the snapshot is damaged";

pub struct Writer(Vec<u8>);

impl Writer {
    pub fn new() -> Self {
        let mut writer = Self(MAGIC.into());
        writer.put(&VERSION);
        writer
    }

    pub fn put(&mut self, value: &(impl IntoBytes + Immutable)) {
        self.0.extend(value.as_bytes());
    }

    pub fn put_list(&mut self, values: &[impl IntoBytes + Immutable]) {
        self.put(&(values.len() as u64));
        self.0.extend(values.as_bytes());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Self(bytes.strip_prefix(&MAGIC).context(DAMAGED)?);
        let version: u32 = reader.get()?;
        ensure!(version == VERSION, "the snapshot has version {version}, and not {VERSION}");
        Ok(reader)
    }

    pub fn get<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok().context(DAMAGED)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn get_list<T: FromBytes>(&mut self) -> Result<Vec<T>> {
        (0..self.get::<u64>()?).map(|_| self.get()).collect()
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.0.is_empty(), DAMAGED);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<u16>> {
        let mut reader = Reader::new(bytes)?;
        let list = reader.get_list()?;
        reader.finish().map(|()| list)
    }

    #[test]
    fn only_a_whole_state_of_this_version_is_read() {
        let mut writer = Writer::new();
        writer.put_list(&[7u16, 8]);
        let mut bytes = writer.bytes().to_vec();
        assert_eq!(read(&bytes).unwrap(), [7, 8]);
        assert!((0..bytes.len()).all(|length| read(&bytes[..length]).is_err()));
        assert!(read(&[&bytes[..], &[0]].concat()).is_err());
        bytes[12..20].fill(0xff);
        assert!(read(&bytes).is_err());
        bytes[8] = 2;
        assert!(read(&bytes).unwrap_err().to_string().contains("version 2"));
    }
}
