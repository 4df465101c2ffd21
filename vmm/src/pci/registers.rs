//! A configuration space, bit by bit: which bits the VMM emulates, and which of those the guest may set.

pub const SIZE: usize = 4096;

pub struct Registers {
    value: [u8; SIZE],
    emulated: [u8; SIZE],
    writable: [u8; SIZE],
}

impl Registers {
    /// With no bit emulated.
    pub fn transparent() -> Self {
        Self { value: [0; SIZE], emulated: [0; SIZE], writable: [0; SIZE] }
    }

    /// With every bit emulated, and zero.
    pub fn blank() -> Self {
        Self { emulated: [0xff; SIZE], ..Self::transparent() }
    }

    /// Emulates `bits` of the 32 that start at byte `at`.
    pub fn emulate(&mut self, at: usize, bits: u32, value: u32, writable: u32) {
        let fields = [bits, value & bits, writable & bits].map(u32::to_le_bytes);
        for (byte, at) in (at..SIZE).take(4).enumerate() {
            let [bits, value, writable] = fields.map(|field| field[byte]);
            self.emulated[at] |= bits;
            self.value[at] = self.value[at] & !bits | value;
            self.writable[at] = self.writable[at] & !bits | writable;
        }
    }

    /// Emulates all 32.
    pub fn set(&mut self, at: usize, value: u32, writable: u32) {
        self.emulate(at, u32::MAX, value, writable);
    }

    pub fn get(&self, at: usize) -> u32 {
        dword(&self.value, at)
    }

    /// Whether the device has no say in these bytes.
    pub fn is_emulated(&self, at: usize, length: usize) -> bool {
        self.emulated[at..][..length].iter().all(|bits| *bits == 0xff)
    }

    /// Puts the emulated bits into `data`.
    pub fn read(&self, at: usize, data: &mut [u8]) {
        for (byte, at) in data.iter_mut().zip(at..SIZE) {
            *byte = *byte & !self.emulated[at] | self.value[at];
        }
    }

    pub fn write(&mut self, at: usize, data: &[u8]) {
        for (byte, at) in data.iter().zip(at..SIZE) {
            self.value[at] = self.value[at] & !self.writable[at] | byte & self.writable[at];
        }
    }

    /// Puts the device's bits of `data` into `current`, which is then what the device is to get.
    pub fn pass(&self, at: usize, data: &[u8], current: &mut [u8]) {
        for ((current, byte), emulated) in current.iter_mut().zip(data).zip(&self.emulated[at..]) {
            *current = *current & emulated | byte & !emulated;
        }
    }
}

/// Zero past the end.
pub fn dword(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_le_bytes(*bytes))
}

/// The low and the high half.
pub fn halves(value: u64) -> [u32; 2] {
    [0, 4].map(|at| dword(&value.to_le_bytes(), at))
}
