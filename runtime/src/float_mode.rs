//! The floating-point mode of a thread: its rounding direction, whether it flushes subnormal numbers, and its traps.
//!
//! Audio hosts and libraries built with `-ffast-math` change it, and a new thread inherits it from its parent. All
//! of Tilewright's arithmetic is done in IEEE 754's default mode, so that no result depends on which thread computed it.

use std::marker::PhantomData;

/// Keeps the current thread in the default floating-point mode. Dropping it restores the mode that the thread had.
#[must_use = "the previous mode returns as soon as this is dropped"]
pub struct DefaultFloatMode {
    /// The control register as it was found, unless that was the default already.
    previous: Option<u64>,
    /// The register belongs to one thread.
    not_send: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// Switches to the default mode. In the usual case, this only reads a register.
    #[inline]
    pub fn enter() -> Self {
        let found = register::read();
        let is_default = found & !register::STATUS_FLAGS == register::DEFAULT;
        if !is_default {
            // SAFETY: this is the mode that Rust assumes.
            unsafe { register::write(register::DEFAULT) };
        }
        Self { previous: (!is_default).then_some(found), not_send: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: the value was read from this thread's register, where the caller had put it.
            unsafe { register::write(previous) };
        }
    }
}

// No `asm!` below is `nomem`, so the compiler moves no load or store of a computation across a change of mode.

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// Rounds to nearest, keeps subnormal numbers, and masks every exception.
    pub const DEFAULT: u64 = 0x1f80;
    /// These record past exceptions, and do not affect arithmetic.
    pub const STATUS_FLAGS: u64 = 0x3f;

    #[inline]
    pub fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: every x86-64 CPU has the instruction, which writes only these four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut value, options(nostack, preserves_flags)) };
        value.into()
    }

    /// # Safety
    /// `value` must be the default, or a mode that the code which runs next expects.
    #[inline]
    pub unsafe fn write(value: u64) {
        // SAFETY: the instruction reads only these four bytes, and the caller answers for the mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(value as u32), options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// Rounds to nearest, keeps subnormal numbers and the payloads of NaNs, and has no traps.
    pub const DEFAULT: u64 = 0;
    /// Past exceptions are recorded in another register.
    pub const STATUS_FLAGS: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let value;
        // SAFETY: user code may read this register, and that has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    /// # Safety
    /// `value` must be the default, or a mode that the code which runs next expects.
    #[inline]
    pub unsafe fn write(value: u64) {
        // SAFETY: user code may write this register, and the caller answers for the mode.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack, preserves_flags)) };
    }
}

/// On other architectures the mode is left alone. WebAssembly has only the default one.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEFAULT: u64 = 0;
    pub const STATUS_FLAGS: u64 = 0;

    pub fn read() -> u64 {
        DEFAULT
    }

    pub unsafe fn write(_: u64) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::*;

    const FLUSH_TO_ZERO: u64 = if cfg!(target_arch = "x86_64") { 1 << 15 } else { 1 << 24 };

    #[inline(never)]
    fn keeps_subnormals() -> bool {
        black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits() != 0
    }

    #[test]
    fn the_default_mode_lasts_until_the_outermost_guard_is_dropped() {
        // SAFETY: this test has its own thread, and expects the mode.
        unsafe { register::write(register::DEFAULT | FLUSH_TO_ZERO) };
        assert!(!keeps_subnormals());
        let outer = DefaultFloatMode::enter();
        drop(DefaultFloatMode::enter());
        assert!(keeps_subnormals());
        drop(outer);
        assert!(!keeps_subnormals());
        // SAFETY: this is the default.
        unsafe { register::write(register::DEFAULT) };
    }
}
