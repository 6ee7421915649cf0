//! The micro-tile: a few rows times a few vectors, summed in registers.

use tilewright_runtime::simd::{Simd, is_common, opaque};

use crate::gemm::Segment;
use crate::gemm::kernel::{MultiplyAdd, Vector};
use crate::gemm::prefetch::PanelPrefetcher;

// A `VectorAxis`, as a const parameter.
pub(super) const COLUMNS: u8 = 0;
pub(super) const TERMS: u8 = 1;
pub(super) const CHANNELS: u8 = 2;
/// As `CHANNELS`, with a short last vector, beyond which nothing may be read.
pub(super) const RAGGED_CHANNELS: u8 = 3;

/// The arguments of a micro-tile.
pub(super) struct Tile<'a> {
    pub(super) a: *const f32,
    pub(super) b: *const f32,
    /// From there to the vectors beyond the first `SPLIT`.
    pub(super) second_half: usize,
    pub(super) segments: &'a [Segment],
    /// The panel's columns.
    pub(super) width: usize,
    /// Whether the sums go on from those in memory.
    pub(super) resume: bool,
    /// From one row of those to the next.
    pub(super) pitch: usize,
}

impl Tile<'_> {
    /// The sums of the rows that start at the offsets `sources` in A.
    ///
    /// # Safety
    /// Every term of the segments must lie inside A for each of `sources`, and inside B, at the width that is read.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    pub(super) unsafe fn run<
        M: MultiplyAdd,
        const AXIS: u8,
        const ROWS: usize,
        const VECTORS: usize,
        const SPLIT: usize,
    >(
        &self,
        instruction: M,
        sources: &[isize; ROWS],
        memory: &[f32],
        mut prefetcher: Option<&mut PanelPrefetcher>,
    ) -> [[Vector<M>; VECTORS]; ROWS] {
        let simd = instruction.simd();
        let lanes = M::Simd::LANES;
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        if self.resume {
            self.check::<ROWS>(VECTORS * lanes, memory);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    // SAFETY: `check` covers every row and vector.
                    sums[row][vector] =
                        unsafe { load(simd, memory.as_ptr().add(row * self.pitch + vector * lanes), lanes) };
                }
            }
        }
        let last_lanes = if AXIS == RAGGED_CHANNELS { self.width - (VECTORS - 1) * lanes } else { lanes };
        let filled = |vector: usize| if vector + 1 < VECTORS { lanes } else { last_lanes };
        let offset_in_b = |vector: usize| match AXIS == COLUMNS && vector >= SPLIT {
            true => self.second_half + (vector - SPLIT) * lanes,
            false => vector * lanes,
        };
        let sources = *sources;
        for segment in self.segments {
            let mut a = self.a.wrapping_offset(segment.a);
            let mut b = self.b.wrapping_add(segment.b);
            let mut left = segment.length;
            macro_rules! step {
                ($a_step:expr, $b_step:expr $(, $stepped:ident)*) => {{
                    let mut columns = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        // SAFETY: the caller found the last term, at this width, inside B.
                        columns[vector] = unsafe { load(simd, b.add(offset_in_b(vector)), filled(vector)) };
                    }
                    for row in 0..ROWS {
                        let a = a.wrapping_offset(sources[row]);
                        for vector in 0..VECTORS {
                            // SAFETY: the caller found the extremes of rows and terms inside A.
                            sums[row][vector] = unsafe {
                                let (b, sum) = (columns[vector], sums[row][vector]);
                                match AXIS {
                                    COLUMNS => instruction.multiply_word(*a, b, sum),
                                    TERMS => instruction.multiply_add(load(simd, a, lanes), b, sum),
                                    _ => instruction.multiply_add(load(simd, a.add(vector * lanes), filled(vector)), b, sum),
                                }
                            };
                        }
                    }
                    a = a.wrapping_offset($a_step);
                    b = b.wrapping_add($b_step);
                    $($stepped = opaque($stepped);)*
                }};
            }
            // The pointers that are listed last have steps that are not constants.
            macro_rules! in_fours {
                ($prefetcher:ident, $a_step:expr, $b_step:expr $(, $stepped:ident)*) => {
                    for _ in 0..left / 4 {
                        step!($a_step, $b_step $(, $stepped)*);
                        step!($a_step, $b_step $(, $stepped)*);
                        step!($a_step, $b_step $(, $stepped)*);
                        step!($a_step, $b_step $(, $stepped)*);
                        $prefetcher.advance_four();
                    }
                };
            }
            if const { M::BY_LANE && AXIS == COLUMNS && M::Simd::LANES == 4 } && segment.a_step == 1 {
                for _ in 0..left / 4 {
                    let mut words = [simd.splat(0.0); ROWS];
                    for row in 0..ROWS {
                        // SAFETY: these are the row's next four terms, which the caller found inside A.
                        words[row] = unsafe { load(simd, a.wrapping_offset(sources[row]), 4) };
                    }
                    macro_rules! lanes {
                        ($($lane:literal)*) => {$(
                            for vector in 0..VECTORS {
                                // SAFETY: the caller found the last term, at this width, inside B.
                                let column = unsafe { load(simd, b.add(offset_in_b(vector)), 4) };
                                for row in 0..ROWS {
                                    sums[row][vector] = instruction.multiply_lane::<$lane>(words[row], column, sums[row][vector]);
                                }
                            }
                            b = opaque(b.wrapping_add(segment.b_step));
                        )*};
                    }
                    lanes!(0 1 2 3);
                    a = opaque(a.wrapping_add(4));
                    if let Some(prefetcher) = &mut prefetcher {
                        prefetcher.advance_four();
                    }
                }
                left %= 4;
            }
            // With 16 registers, a step has so few multiply-adds that the loop's own instructions count. They slow it by up to
            // a fifth on a narrow core, or on one that another thread shares.
            if const { !M::BY_LANE && AXIS == COLUMNS && SPLIT == 2 && VECTORS == 2 && ROWS == 6 && is_common::<M::Simd>() }
                && let Some(prefetcher) = &mut prefetcher
                && prefetcher.is_slow()
            {
                // A step that is a constant becomes part of the addresses.
                match (segment.a_step, segment.b_step == VECTORS * lanes) {
                    (1, true) => in_fours!(prefetcher, 1, VECTORS * lanes),
                    (1, false) => in_fours!(prefetcher, 1, segment.b_step, b),
                    (_, true) => in_fours!(prefetcher, segment.a_step, VECTORS * lanes, a),
                    (_, false) => in_fours!(prefetcher, segment.a_step, segment.b_step, a, b),
                }
                left %= 4;
            }
            for _ in 0..left {
                step!(segment.a_step, segment.b_step);
                if let Some(prefetcher) = &mut prefetcher {
                    prefetcher.advance();
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn check<const ROWS: usize>(&self, width: usize, memory: &[f32]) {
        assert!(self.pitch <= usize::MAX / 8 && (ROWS - 1) * self.pitch + width <= memory.len());
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub(super) fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sums: [[S::Vector; VECTORS]; ROWS],
        memory: &mut [f32],
    ) {
        let lanes = S::LANES;
        self.check::<ROWS>(VECTORS * lanes, memory);
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: `check` covers every row and vector.
                let target =
                    unsafe { memory.get_unchecked_mut(row * self.pitch + vector * lanes..).get_unchecked_mut(..lanes) };
                simd.store(sums[row][vector], target);
            }
        }
    }
}

/// # Safety
/// `count` floats at `start` must be readable.
#[inline(always)]
unsafe fn load<S: Simd>(simd: S, start: *const f32, count: usize) -> S::Vector {
    // SAFETY: the caller's promise.
    simd.load(unsafe { std::slice::from_raw_parts(start, count) })
}
