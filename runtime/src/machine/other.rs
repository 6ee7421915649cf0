//! A system that says nothing of itself, as WebAssembly.

use std::num::NonZeroUsize;

pub fn physical_cores() -> Option<NonZeroUsize> {
    None
}

pub fn cache_bytes(_level: u8) -> Option<usize> {
    None
}

/// On 32 bits, the addresses are the limit.
pub fn memory_bytes() -> Option<usize> {
    (usize::BITS < 64).then_some(usize::MAX)
}
