//! Prefetching from inside the micro-kernels, where the arithmetic hides the latency of memory.

use tilewright_runtime::simd::prefetch;
use tilewright_runtime::{ALIGNMENT, DType};

use super::Panel;

/// A matrix with the result's rows and columns.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    start: *const u8,
    /// In bytes.
    pitch: usize,
    element_bytes: usize,
}

impl Stream {
    pub(super) fn new(start: *const u8, pitch: usize, dtype: DType) -> Self {
        Self { start, pitch, element_bytes: dtype.bytes() }
    }
}

/// Prefetches the first few matrices that an epilogue touches. A core cannot have many more cache misses in flight.
#[derive(Default)]
pub(super) struct EpiloguePrefetcher([Option<Stream>; 3]);

impl EpiloguePrefetcher {
    /// Adds a matrix, unless there are enough already.
    pub(super) fn add(&mut self, stream: Stream) {
        if let Some(slot) = self.0.iter_mut().find(|slot| slot.is_none()) {
            *slot = Some(stream);
        }
    }

    /// Prefetches the panel's columns in some rows of each matrix.
    #[inline(always)]
    pub(super) fn prefetch(&self, rows: &[usize], panel: &Panel) {
        for Stream { start, pitch, element_bytes } in self.0.iter().map_while(|&stream| stream) {
            for byte in (0..panel.width * element_bytes).step_by(ALIGNMENT) {
                let start = start.wrapping_add(panel.column * element_bytes + byte);
                rows.iter().for_each(|row| prefetch(start.wrapping_add(row.wrapping_mul(pitch))));
            }
        }
    }
}

/// Prefetches the part of B that comes next, a little with each step. Its first micro-tile would otherwise wait for all
/// of it, as the weights of most networks do not stay in the cache.
pub(super) struct PanelPrefetcher {
    at: *const u8,
    step: usize,
}

impl PanelPrefetcher {
    /// Covers `words` from `start` on in so many steps, but never more than a cache line in each.
    #[inline(always)]
    pub(super) fn new(start: *const f32, words: usize, steps: usize) -> Self {
        Self { at: start.cast(), step: (words * size_of::<f32>()).div_ceil(steps.max(1)).min(ALIGNMENT) }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        prefetch(self.at);
        self.at = self.at.wrapping_add(self.step);
    }
}
