//! The devices on I/O ports: the serial console, and the ways to power off.

use std::io::{self, Stdout};
use std::ops::ControlFlow;

use anyhow::Result;
use kvm_ioctls::VmFd;
use vm_superio::{Serial, SerialState, Trigger, serial::NoEvents};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::layout::{RESET_PORT, SERIAL_IRQ, SERIAL_PORT, SLEEP_PORT};
use crate::state::{Reader, Writer};

/// SLP_EN in the sleep control register (ACPI 6.5, 4.8.3.7). The only sleep state is off.
const SLEEP_ENABLE: u8 = 1 << 5;

pub struct Ports {
    serial: Serial<Interrupt, NoEvents, Console>,
}

impl Ports {
    pub fn new(vm: &VmFd, state: Option<&mut Reader>) -> Result<Self> {
        let mut serial = SerialState::default();
        if let Some(state) = state {
            let saved: [u8; 9] = state.get()?;
            registers(&mut serial)
                .into_iter()
                .zip(saved)
                .for_each(|(register, saved)| *register = saved);
        }
        let interrupt = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        vm.register_irqfd(&interrupt, SERIAL_IRQ)?;
        let interrupt = Interrupt(interrupt);
        let console = Console(io::stdout());
        Ok(Self { serial: Serial::from_state(&serial, interrupt, NoEvents, console)? })
    }

    /// The console takes no input, so there is none to save.
    pub fn save(&self, state: &mut Writer) {
        state.put(&registers(&mut self.serial.state()).map(|register| *register));
    }

    pub fn read(&mut self, port: u16, data: &mut [u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = self.serial.read(register),
            (_, data) => data.fill(0xff),
        }
    }

    /// Breaks if the guest has asked to stop.
    pub fn write(&mut self, port: u16, data: &[u8]) -> ControlFlow<()> {
        match (port, serial_register(port), data) {
            // A console that nobody reads is no reason to stop the guest.
            (_, Some(register), [byte]) => drop(self.serial.write(register, *byte)),
            (SLEEP_PORT, _, [value]) if value & SLEEP_ENABLE != 0 => return ControlFlow::Break(()),
            (RESET_PORT, _, _) => return ControlFlow::Break(()),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn registers(serial: &mut SerialState) -> [&mut u8; 9] {
    [
        &mut serial.baud_divisor_low,
        &mut serial.baud_divisor_high,
        &mut serial.interrupt_enable,
        &mut serial.interrupt_identification,
        &mut serial.line_control,
        &mut serial.line_status,
        &mut serial.modem_control,
        &mut serial.modem_status,
        &mut serial.scratch,
    ]
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(SERIAL_PORT)?).ok().filter(|register| *register < 8)
}

/// Standard output, whose fixed buffer is written out by the line and not by the byte.
struct Console(Stdout);

impl io::Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}
