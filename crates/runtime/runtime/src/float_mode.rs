//! Puts a thread in the processor's standard floating-point mode while it does Ferrox's work.
//!
//! A caller may have subnormal numbers flushed to zero, as jaxlib 0.10 does while it compiles. A thread that is
//! started then would keep that mode for ever, and results would depend on which thread computed them.

#![expect(unsafe_code, reason = "sets the processor's control register")]

use std::arch::asm;

/// Keeps this thread in the standard mode, and gives the caller's back when it is dropped.
pub(crate) struct StandardMode(Control);

impl StandardMode {
    #[inline]
    pub fn enter() -> Self {
        let outer = control();
        if outer & FLUSHING != 0 {
            set_control(outer & !FLUSHING);
        }
        Self(outer)
    }
}

impl Drop for StandardMode {
    #[inline]
    fn drop(&mut self) {
        if self.0 & FLUSHING != 0 {
            set_control(self.0);
        }
    }
}

#[cfg(target_arch = "x86_64")]
type Control = u32;
#[cfg(not(target_arch = "x86_64"))]
type Control = u64;

/// The bits of MXCSR, or of FPCR, that flush operands or results.
const FLUSHING: Control = if cfg!(target_arch = "x86_64") { 1 << 15 | 1 << 6 } else { 1 << 24 };

#[inline]
fn control() -> Control {
    let mut bits: Control = 0;
    // SAFETY: each only copies the register into `bits`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) bits, options(nostack, preserves_flags));
    }
    bits
}

fn set_control(bits: Control) {
    // SAFETY: the value is the mode that Rust assumes, or the one that the caller came with.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) bits, options(nostack));
    }
}
