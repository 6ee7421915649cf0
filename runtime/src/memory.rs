//! Zeroed host memory: the mappings of arenas, and vectors whose allocation may fail.

use std::ops::Range;

use bytemuck::Zeroable;
use memmap2::{MmapMut, MmapRaw};

use crate::{Result, fail, machine};

const HUGE_PAGE: usize = 2 << 20;

/// A vector of zeros, or an error of the kind `OutOfMemory` where `vec!` would abort the process.
pub fn zeroed_vec<T: Zeroable>(count: usize) -> Result<Vec<T>> {
    let bytes = count.saturating_mul(size_of::<T>());
    check_limit(bytes)?;
    match bytemuck::allocation::try_zeroed_vec(count) {
        Ok(zeros) => Ok(zeros),
        Err(()) => fail!(OutOfMemory, "the program needs another {bytes} bytes, which the system refused"),
    }
}

/// The system may grant more than it has, and kill the process when the pages are touched.
fn check_limit(bytes: usize) -> Result {
    match machine::memory_bytes() {
        Some(limit) if bytes > limit => {
            fail!(OutOfMemory, "the program needs {bytes} bytes, but this machine has {limit} for the process")
        }
        _ => Ok(()),
    }
}

/// An anonymous mapping. Only the pages that have been written are resident.
pub(crate) struct Memory {
    map: MmapRaw,
    /// Where the arena starts in the mapping.
    start: usize,
    /// How many bytes from there on may be in huge pages.
    huge_bytes: usize,
}

impl Memory {
    /// So many zeros, in small pages.
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        check_limit(bytes)?;
        let huge_bytes = huge_bytes(bytes);
        // Huge pages must be aligned, and the system promises only the alignment of a small one.
        let slack = if huge_bytes > 0 { HUGE_PAGE } else { 0 };
        let map: MmapRaw = match MmapMut::map_anon(bytes.max(huge_bytes).max(1).saturating_add(slack)) {
            Ok(map) => map.into(),
            Err(error) => fail!(OutOfMemory, "the program needs {bytes} bytes, which the system refused: {error}"),
        };
        // Some systems give huge pages unasked. This is only advice, so a refusal changes no result.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        let start = if huge_bytes > 0 { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        Ok(Self { map, start, huge_bytes })
    }

    /// Asks for huge pages, which spare the TLB. Writing one byte then makes 2 MiB resident.
    pub(crate) fn prefer_huge_pages(&self) {
        if self.huge_bytes > 0 {
            #[cfg(target_os = "linux")]
            let _ = self.map.advise_range(memmap2::Advice::HugePage, self.start, self.huge_bytes);
        }
    }

    /// Gives the system back the whole pages within `range`.
    ///
    /// # Safety
    /// Nothing may use those bytes, now or later.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        /// A multiple of every system's page size.
        const PAGE: usize = 64 << 10;
        let base = self.map.as_ptr().addr();
        let first = self.at(range.start).addr().next_multiple_of(PAGE);
        let end = self.at(range.end).addr() / PAGE * PAGE;
        if first < end {
            // SAFETY: the pages lie within the range, whose contents the caller has given up.
            #[cfg(unix)]
            let _ = unsafe {
                self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, first - base, end - first)
            };
            #[cfg(not(unix))]
            let _ = base;
        }
    }

    /// The address of the byte at `offset`. At least the requested bytes follow offset 0.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start + offset)
    }
}

/// How much of an arena is worth huge pages. Its last part gets one only if that wastes at most a quarter of the arena.
fn huge_bytes(bytes: usize) -> usize {
    match bytes.checked_next_multiple_of(HUGE_PAGE) {
        Some(rounded_up) if rounded_up - bytes <= bytes / 4 => rounded_up,
        _ => bytes - bytes % HUGE_PAGE,
    }
}
