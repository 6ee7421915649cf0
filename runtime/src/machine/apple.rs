//! macOS answers through `sysctl`. On Apple's own CPUs, `perflevel0` is the performance cores.

use std::ffi::CStr;
use std::num::NonZeroUsize;
use std::ptr;

/// A positive number of 32 or 64 bits. Both of Apple's architectures are little-endian, so either can fill a `u64`.
fn number(name: &CStr) -> Option<usize> {
    let mut value = 0u64;
    let mut size = size_of::<u64>();
    // SAFETY: the name ends with a zero, and the call writes at most `size` bytes to `value`.
    let status = unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut size, ptr::null_mut(), 0) };
    usize::try_from(value).ok().filter(|&value| status == 0 && value > 0)
}

/// An efficiency core would keep the others waiting at the end of each phase.
pub fn physical_cores() -> Option<NonZeroUsize> {
    number(c"hw.perflevel0.physicalcpu").or_else(|| number(c"hw.physicalcpu")).and_then(NonZeroUsize::new)
}

pub fn cache_bytes(level: u8) -> Option<usize> {
    // The performance cores share their second level.
    let share = || Some(number(c"hw.perflevel0.l2cachesize")? / number(c"hw.perflevel0.cpusperl2")?);
    match level {
        1 => number(c"hw.perflevel0.l1dcachesize").or_else(|| number(c"hw.l1dcachesize")),
        2 => share().or_else(|| number(c"hw.l2cachesize")),
        _ => number(c"hw.l3cachesize"),
    }
}

/// Swap has no fixed size there, so it is not counted.
pub fn memory_bytes() -> Option<usize> {
    number(c"hw.memsize")
}
