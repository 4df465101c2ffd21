//! The guest's end of the wire, as linux/fuse.h has it.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use casemate_protocol::{frame, fuse::Owner};
use casemate_record::FileEvent;
use rustix::io::{Errno, Result};

use crate::host::Record;

pub const ROOT: u64 = 1;
pub const READ: u32 = 0;
pub const WRITE: u32 = 2;
pub const TRUNCATE: u32 = 0o1000;
pub const EXCHANGE: u32 = 2;
pub const DENIED: Option<Errno> = Some(Errno::ACCESS);

/// A node's number, or a path to look up.
pub trait Node: Copy {
    fn node(self, guest: &Guest) -> Result<u64>;
}

impl Node for u64 {
    fn node(self, _: &Guest) -> Result<u64> {
        Ok(self)
    }
}

impl Node for &str {
    fn node(self, guest: &Guest) -> Result<u64> {
        let mut names = self.split('/').filter(|name| !name.is_empty());
        names.try_fold(ROOT, |directory, name| guest.lookup((directory, name)))
    }
}

/// A directory's node with any bytes as a name, or a path.
pub trait Name: Copy {
    fn name(self, guest: &Guest) -> Result<(u64, Vec<u8>)>;
}

impl<B: AsRef<[u8]> + Copy> Name for (u64, B) {
    fn name(self, _: &Guest) -> Result<(u64, Vec<u8>)> {
        Ok((self.0, [self.1.as_ref(), &[0]].concat()))
    }
}

impl Name for &str {
    fn name(self, guest: &Guest) -> Result<(u64, Vec<u8>)> {
        let (directory, name) = self.rsplit_once('/').unwrap_or(("", self));
        (directory.node(guest)?, name).name(guest)
    }
}

pub struct Guest {
    pub stream: UnixStream,
    pub record: Arc<Mutex<Record>>,
    /// Every byte of every reply.
    pub received: RefCell<Vec<u8>>,
    /// The nodes whose cache it has been told to drop.
    pub invalidated: RefCell<Vec<u64>>,
    server: Cell<Option<JoinHandle<io::Result<()>>>>,
    unique: Cell<u64>,
}

impl Guest {
    pub fn new(
        stream: UnixStream,
        server: JoinHandle<io::Result<()>>,
        record: Arc<Mutex<Record>>,
    ) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        frame::write(&stream, &Owner { uid: 0, gid: 0 }).unwrap();
        let guest = Self {
            stream,
            record,
            received: RefCell::default(),
            invalidated: RefCell::default(),
            server: Cell::new(Some(server)),
            unique: Cell::new(0),
        };
        guest.call(26, 0, &[&words(&[7, 31, 0, u32::MAX])]).unwrap();
        guest
    }

    /// Returns the request's number.
    pub fn send(&self, opcode: u32, node: u64, body: &[&[u8]]) -> u64 {
        let body = body.concat();
        let unique = self.unique.get() + 1;
        self.unique.set(unique);
        let start = words(&[u32::try_from(40 + body.len()).unwrap(), opcode]);
        let message = [start, longs(&[unique, node, 0, 0]), body].concat();
        (&self.stream).write_all(&message).unwrap();
        unique
    }

    /// The next reply, with its request's number. `ENOTCONN` if the server has hung up.
    pub fn receive(&self) -> (u64, Result<Vec<u8>>) {
        let mut header = [0; 16];
        if let Err(error) = (&self.stream).read_exact(&mut header) {
            assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
            return (self.unique.get(), Err(Errno::NOTCONN));
        }
        let mut body = vec![0; word(&header, 0) as usize - 16];
        (&self.stream).read_exact(&mut body).unwrap();
        if long(&header, 8) == 0 {
            self.invalidated.borrow_mut().push(long(&body, 0));
            return self.receive();
        }
        self.received.borrow_mut().extend(&body);
        let error = -word(&header, 4).cast_signed();
        (long(&header, 8), if error == 0 { Ok(body) } else { Err(Errno::from_raw_os_error(error)) })
    }

    pub fn call(&self, opcode: u32, node: u64, body: &[&[u8]]) -> Result<Vec<u8>> {
        let sent = self.send(opcode, node, body);
        let (answered, result) = self.receive();
        assert_eq!(answered, sent);
        result
    }

    pub fn lookup(&self, name: impl Name) -> Result<u64> {
        Some(self.entry(1, name, &[], &[])?).filter(|node| *node != 0).ok_or(Errno::NOENT)
    }

    pub fn forget(&self, node: u64) {
        self.send(2, node, &[&longs(&[u64::MAX])]);
    }

    /// `fuse_attr`.
    pub fn stat(&self, node: impl Node) -> Result<Vec<u8>> {
        Ok(self.call(3, node.node(self)?, &[&[0; 16]])?.split_off(16))
    }

    pub fn chmod(&self, node: impl Node, mode: u32) -> Result<()> {
        self.set(node, 1, 68, mode)
    }

    pub fn chown(&self, node: impl Node, user: u32) -> Result<()> {
        self.set(node, 1 << 1, 76, user)
    }

    pub fn truncate(&self, node: impl Node, size: u32) -> Result<()> {
        self.set(node, 1 << 3, 16, size)
    }

    pub fn touch(&self, node: impl Node) -> Result<()> {
        self.set(node, 1 << 5, 40, 1)
    }

    pub fn read_link(&self, node: impl Node) -> Result<Vec<u8>> {
        self.call(5, node.node(self)?, &[])
    }

    pub fn symlink(&self, name: impl Name, target: &str) -> Result<u64> {
        self.entry(6, name, &[], &[target.as_bytes(), &[0]].concat())
    }

    pub fn mknod(&self, name: impl Name, mode: u32) -> Result<u64> {
        self.entry(8, name, &words(&[mode, 0, 0, 0]), &[])
    }

    pub fn mkdir(&self, name: impl Name) -> Result<u64> {
        self.entry(9, name, &words(&[0o755, 0]), &[])
    }

    pub fn unlink(&self, name: impl Name) -> Result<()> {
        name.name(self).and_then(|(directory, name)| self.call(10, directory, &[&name])).map(drop)
    }

    pub fn rmdir(&self, name: impl Name) -> Result<()> {
        name.name(self).and_then(|(directory, name)| self.call(11, directory, &[&name])).map(drop)
    }

    pub fn rename(&self, from: impl Name, to: impl Name, flags: u32) -> Result<()> {
        let from = from.name(self)?;
        let to = to.name(self)?;
        self.call(45, from.0, &[&longs(&[to.0, flags.into()]), &from.1, &to.1]).map(drop)
    }

    pub fn link(&self, file: impl Node, name: impl Name) -> Result<u64> {
        self.entry(13, name, &longs(&[file.node(self)?]), &[])
    }

    pub fn open(&self, node: impl Node, flags: u32) -> Result<u64> {
        Ok(long(&self.call(14, node.node(self)?, &[&words(&[flags, 0])])?, 0))
    }

    /// Returns the node, and a handle for writing.
    pub fn create(&self, name: impl Name, mode: u32) -> Result<(u64, u64)> {
        let (directory, name) = name.name(self)?;
        let reply = self.call(35, directory, &[&words(&[WRITE, mode, 0, 0]), &name])?;
        Ok((long(&reply, 0), long(&reply, 128)))
    }

    /// Makes a file, and closes it.
    pub fn put(&self, name: impl Name, content: impl AsRef<[u8]>) -> Result<u64> {
        let (node, handle) = self.create(name, 0o644)?;
        self.write(handle, content)?;
        self.release(handle);
        Ok(node)
    }

    /// Replaces the content of a file that exists, and closes it.
    pub fn overwrite(&self, node: impl Node, content: &str) -> Result<()> {
        self.truncate(node, 0)?;
        let handle = self.open(node, WRITE)?;
        self.write(handle, content).map(|()| self.release(handle))
    }

    pub fn cat(&self, node: impl Node) -> Result<String> {
        let handle = self.open(node, READ)?;
        let text = String::from_utf8(self.read(handle)?).unwrap();
        self.release(handle);
        Ok(text)
    }

    /// The names in a directory, in order.
    pub fn ls(&self, node: impl Node) -> String {
        let page = self.list(self.open_directory(node).unwrap(), 0).unwrap();
        let mut names =
            Vec::from_iter(page.into_iter().map(|own| own.0).filter(|own| !own.ends_with('.')));
        names.sort();
        names.join(" ")
    }

    pub fn read(&self, handle: u64) -> Result<Vec<u8>> {
        self.call(15, 0, &[&longs(&[handle, 0, 4096, 0, 0])])
    }

    pub fn write(&self, handle: u64, content: impl AsRef<[u8]>) -> Result<()> {
        let content = content.as_ref();
        self.call(16, 0, &[&longs(&[handle, 0, content.len() as u64, 0, 0]), content]).map(drop)
    }

    pub fn allocate(&self, handle: u64, length: u64) -> Result<()> {
        self.call(43, 0, &[&longs(&[handle, 0, length, 0])]).map(drop)
    }

    pub fn release(&self, handle: u64) {
        self.call(18, 0, &[&longs(&[handle, 0, 0])]).unwrap();
    }

    pub fn open_directory(&self, node: impl Node) -> Result<u64> {
        Ok(long(&self.call(27, node.node(self)?, &[&[0; 8]])?, 0))
    }

    /// A page of names, each with the offset that follows it.
    pub fn list(&self, handle: u64, offset: u64) -> Result<Vec<(String, u64)>> {
        let page = self.call(44, 0, &[&longs(&[handle, offset, 4096, 0, 0])])?;
        let mut rest = &page[..];
        let mut names = Vec::new();
        while !rest.is_empty() {
            let end = 152 + word(rest, 144) as usize;
            names.push((casemate_shares::text(&rest[152..end]), long(rest, 136)));
            rest = &rest[end.next_multiple_of(8)..];
        }
        Ok(names)
    }

    /// Every way to change a file must fail with `errno`.
    #[track_caller]
    pub fn cannot_change(&self, path: &str, errno: Errno) {
        let results = [
            self.open(path, WRITE).map(drop),
            self.open(path, READ | TRUNCATE).map(drop),
            self.truncate(path, 0),
            self.chmod(path, 0o700),
            self.touch(path),
            self.link(path, "another-name").map(drop),
        ];
        assert_eq!(results, [Err(errno); 6], "{path}");
    }

    /// Takes the events so far, each as its values for `keys`.
    pub fn events(&self, keys: &str) -> Vec<String> {
        let line = |event: FileEvent| {
            let event = serde_json::to_value(event).unwrap();
            let values = keys.split(' ').map(|key| &event[key]).filter(|value| !value.is_null());
            Vec::from_iter(values.map(|own| own.as_str().map_or(own.to_string(), Into::into)))
                .join(" ")
        };
        self.record.lock().unwrap().events.drain(..).map(line).collect()
    }

    /// Hangs up, and waits for the server. Its panic is the test's.
    pub fn end(&self) -> io::Result<()> {
        let _ = self.stream.shutdown(Shutdown::Write);
        self.server.take().map_or(Ok(()), |server| server.join().unwrap())
    }

    /// Ends, and gives the list of changes in order.
    pub fn changes(&self, keys: &str) -> Vec<String> {
        self.events("");
        self.end().unwrap();
        let last = self.record.lock().unwrap().events.pop();
        assert!(matches!(last, Some(FileEvent::End { .. })));
        self.record.lock().unwrap().events.retain(|own| matches!(own, FileEvent::Changed { .. }));
        let mut changes = self.events(keys);
        changes.sort();
        changes
    }

    fn entry(&self, opcode: u32, name: impl Name, before: &[u8], after: &[u8]) -> Result<u64> {
        let (directory, name) = name.name(self)?;
        Ok(long(&self.call(opcode, directory, &[before, &name, after])?, 0))
    }

    /// Sets the field of `fuse_setattr_in` that is `at` that offset.
    fn set(&self, node: impl Node, valid: u32, at: usize, value: u32) -> Result<()> {
        let mut fields = [0; 22];
        fields[0] = valid;
        fields[at / 4] = value;
        self.call(4, node.node(self)?, &[&words(&fields)]).map(drop)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.end().unwrap();
        }
    }
}

pub fn words(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

pub fn longs(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

pub fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

pub fn long(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}
