//! Prefetching from inside the micro-kernels, where the arithmetic hides the latency of memory.

use tilewright_runtime::simd::prefetch;
use tilewright_runtime::{ALIGNMENT, DType};

/// A matrix with the result's rows and columns.
#[derive(Clone, Copy, Default)]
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
#[derive(Clone, Copy, Default)]
pub(super) struct EpiloguePrefetcher {
    streams: [Stream; 3],
    count: usize,
}

impl EpiloguePrefetcher {
    /// Adds a matrix, unless there are enough already.
    pub(super) fn add(&mut self, stream: Stream) {
        if let Some(slot) = self.streams.get_mut(self.count) {
            *slot = stream;
            self.count += 1;
        }
    }

    /// The same matrices, from this element on.
    #[inline(always)]
    pub(super) fn from(mut self, row: usize, column: usize) -> Self {
        for Stream { start, pitch, element_bytes } in self.streams.iter_mut().take(self.count) {
            *start = start.wrapping_add(row.wrapping_mul(*pitch)).wrapping_add(column * *element_bytes);
        }
        self
    }

    /// Prefetches the first cache lines of some rows in each matrix.
    #[inline(always)]
    pub(super) fn prefetch(&self, rows: &[usize], lines: usize) {
        for Stream { start, pitch, .. } in self.streams.iter().take(self.count) {
            for row in rows {
                for line in 0..lines {
                    prefetch(start.wrapping_add(row.wrapping_mul(*pitch)).wrapping_add(line * ALIGNMENT));
                }
            }
        }
    }
}

/// Prefetches the part of B that comes next, a little with each step. Its first micro-tile would otherwise wait for all
/// of it, as the weights of most networks do not stay in the cache.
pub(super) struct PanelPrefetcher {
    at: *const u8,
    step: isize,
}

impl PanelPrefetcher {
    /// Covers `words` from `start` on in so many steps, but never more than a cache line in each.
    #[inline(always)]
    pub(super) fn new(start: *const f32, words: usize, steps: usize) -> Self {
        Self { at: start.cast(), step: (words * size_of::<f32>()).div_ceil(steps.max(1)).min(ALIGNMENT) as isize }
    }

    /// The same from its start downwards, for a sum that takes its terms from the last to the first.
    #[inline(always)]
    pub(super) fn downwards(self) -> Self {
        Self { step: -self.step, ..self }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        prefetch(self.at);
        self.at = self.at.wrapping_offset(self.step);
    }

    /// Whether [`Self::advance_four`] misses no cache line.
    #[inline(always)]
    pub(super) fn is_slow(&self) -> bool {
        2 * self.step.unsigned_abs() <= ALIGNMENT
    }

    /// Takes four steps in fewer instructions.
    #[inline(always)]
    pub(super) fn advance_four(&mut self) {
        prefetch(self.at);
        prefetch(self.at.wrapping_offset(2 * self.step));
        self.at = self.at.wrapping_offset(4 * self.step);
    }
}
