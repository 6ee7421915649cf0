//! One zeroed mapping that holds the shared arena and every worker's local arena.

use memmap2::{MmapMut, MmapRaw};

use crate::{Result, fail, machine};

const HUGE_PAGE: usize = 2 << 20;
/// Below this size the TLB copes with small pages, and a huge one would mostly be waste.
const HUGE_PAGE_THRESHOLD: usize = 256 << 10;

pub(crate) struct Memory {
    map: MmapRaw,
    start: usize,
}

impl Memory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        if let Some(limit) = machine::memory_bytes().filter(|&limit| bytes > limit) {
            fail!(OutOfMemory, "the program needs {bytes} bytes, but this machine has {limit}");
        }
        let huge = bytes >= HUGE_PAGE_THRESHOLD;
        let length = if huge { bytes.saturating_add(2 * HUGE_PAGE) } else { bytes.max(1) };
        let map: MmapRaw = match MmapMut::map_anon(length) {
            Ok(map) => map.into(),
            Err(error) => fail!(OutOfMemory, "the program needs {bytes} bytes, which the system refused: {error}"),
        };
        #[cfg(target_os = "linux")]
        if huge {
            // Only advice: without huge pages the program is slower and still right.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        let start = if huge { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        Ok(Self { map, start })
    }

    /// The address of the byte at `offset`. At least the requested bytes follow offset 0.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start + offset)
    }
}
