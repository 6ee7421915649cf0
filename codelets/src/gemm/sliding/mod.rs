//! Convolutions whose groups have too few channels for a matrix product, such as depthwise ones.
//!
//! The lanes of a vector are channels of the result, from one group or from several. No word is shared between
//! vectors, so what saves loads is that neighbouring windows overlap: a *block* is [`PIXELS`] results along the last
//! axis, and each source pixel is loaded once for all that it meets.
//!
//! ```text
//! for each line of the result, and each block of it        sources  s0 s1 s2 s3 … s9
//!   for each vector of channels                                     └──┬──┘
//!     for each line of the kernel, and each channel of a group         │└──┬──┘
//!       load that line's weights                           results    r0  r1  …  r7
//!       for each source pixel that is not padding
//!         add its products to the results that it meets    in registers
//! ```
//!
//! Channels that do not fill the last vector make it overlap the one before.

mod forward;
mod weights;

use std::ops::Range;

pub use forward::Sliding;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, first_lanes, prefetch};
use tilewright_runtime::{ALIGNMENT, Result, View};
pub use weights::SlidingWeights;

use crate::rows::{Tap, Windows};

/// The results of a block. So many sums hide the latency of a multiply-add, and leave registers for seven weights.
pub const PIXELS: usize = 8;

/// The window along the last axis, and how channels meet lanes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slide {
    /// The size of the kernel.
    pub taps: usize,
    /// From one result's window to the next.
    pub stride: usize,
    /// The first source of the first result. It is negative in the padding.
    pub first: isize,
    /// Whether that source meets the last tap, and not the first.
    pub is_reversed: bool,
    /// The pixels in a line of the sources.
    pub sources: usize,
    /// The pixels in a line of the result.
    pub results: usize,
    /// The source channels in a group.
    pub summed: usize,
    /// How many groups share a vector, or [`DEPTHWISE`].
    pub groups: usize,
}

/// As [`Slide::groups`]: each lane is a group with one source channel.
pub const DEPTHWISE: usize = 0;

/// The instance of `$function` for a slide's taps, stride and groups, if there is one.
macro_rules! instance {
    ($slide:expr, $function:ident) => {
        instance!($slide, $function, [2 2 0] [3 1 0] [3 2 0] [5 1 0] [5 2 0] [7 1 0] [7 2 0]
            [3 1 1] [3 2 1] [3 1 2] [3 2 2] [3 1 4] [3 2 4])
    };
    ($slide:expr, $function:ident, $([$taps:literal $stride:literal $groups:literal])*) => {
        match ($slide.taps, $slide.stride, $slide.groups) {
            $(($taps, $stride, $groups) => Some($function::<$taps, $stride, $groups>),)*
            _ => None,
        }
    };
}
use instance;

impl Slide {
    /// Whether the kernels have been compiled for it.
    pub fn is_supported(&self) -> bool {
        forward::routine(self).is_some()
    }

    /// The source channels that so many channels of the result take.
    pub fn source_channels(&self, channels: usize, lanes: usize) -> usize {
        if self.groups == DEPTHWISE { channels } else { channels * self.groups / lanes * self.summed }
    }
}

/// The pixels that a vertex takes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lines {
    /// Along the last axis.
    pub slide: Slide,
    /// Along the other axes, where each row is a whole line.
    pub windows: Windows,
    /// The pixels of the result, counted from the start of the first line.
    pub pixels: Range<usize>,
    /// The pixels of the first source line that come before the operand.
    pub skipped: usize,
}

/// Some results in a line, whose sources are known to be in bounds.
struct Block<'a> {
    /// Where the first window would start in the line from which the taps count.
    sources: *const f32,
    /// From one source pixel to the next, and from one line to the next.
    pitch: usize,
    line_pitch: isize,
    /// The lines of the kernel that meet data.
    taps: &'a [Tap],
    /// The highest of their offsets.
    newest_line: isize,
    /// A bit for each source pixel of its windows that is not padding.
    present: u32,
    summed: usize,
    /// The channels of the result. They fill at least one vector.
    width: usize,
    /// Its first pixel among the vertex's, and how many it has.
    pixel: usize,
    count: usize,
    /// Whether the sources have no gaps, so that what follows a block in memory is needed next.
    prefetches: bool,
}

impl Lines {
    /// Calls `visit` with each block. The weights have `weight_rows`: one for each tap and each source channel of a group.
    fn for_each_block(
        &self,
        sources: View<'_, f32>,
        [weight_rows, width]: [usize; 2],
        lanes: usize,
        mut visit: impl FnMut(&Block<'_>) -> Result,
    ) -> Result {
        const BOUNDS: &str = "a sliding window reads beyond its operands";
        let slide = &self.slide;
        let has_whole_groups = match slide.groups {
            DEPTHWISE => slide.summed == 1,
            groups => width.is_multiple_of(lanes / groups) && (1..1 << 16).contains(&slide.summed),
        };
        assert!(width >= lanes && has_whole_groups, "{BOUNDS}");
        assert!(sources.rows() == 0 || slide.source_channels(width, lanes) <= sources.columns(), "{BOUNDS}");
        let pitch = sources.stride();
        for class in &self.windows.0 {
            let kernel_lines = weight_rows / (slide.taps * slide.summed);
            assert!(class.taps.iter().all(|tap| tap.index < kernel_lines), "{BOUNDS}");
            let newest_line = class.taps.iter().map(|tap| tap.offset).max().unwrap_or(0);
            for (anchor, line) in class.runs.iter().flat_map(|run| run.rows()) {
                let start = line * slide.results;
                let results = self.pixels.start.saturating_sub(start)..slide.results.min(self.pixels.end - start);
                // The sources within a line that some results meet, and the first of their windows.
                let window = |results: &Range<usize>| {
                    let first = slide.first as i128 + results.start as i128 * slide.stride as i128;
                    let end = first + (results.len() as i128 - 1) * slide.stride as i128 + slide.taps as i128;
                    (first.max(0)..end.min(slide.sources as i128), first)
                };
                let origin =
                    |offset: isize| (anchor as i128 + offset as i128) * slide.sources as i128 - self.skipped as i128;
                let (met, _) = window(&results);
                let is_inside = |tap: &Tap| {
                    origin(tap.offset) + met.start >= 0 && origin(tap.offset) + met.end <= sources.rows() as i128
                };
                assert!(met.is_empty() || class.taps.iter().all(is_inside), "{BOUNDS}");
                for result in results.clone().step_by(PIXELS) {
                    let count = PIXELS.min(results.end - result);
                    let (met, first) = window(&(result..result + count));
                    let below = |source: i128| (1u32 << (source - first)) - 1;
                    let offset = ((origin(0) + first) as isize).wrapping_mul(pitch as isize);
                    visit(&Block {
                        sources: sources.start().wrapping_offset(offset),
                        pitch,
                        line_pitch: (slide.sources * pitch) as isize,
                        taps: &class.taps,
                        newest_line,
                        present: if met.is_empty() { 0 } else { below(met.end) - below(met.start) },
                        summed: slide.summed,
                        width,
                        pixel: start + result - self.pixels.start,
                        count,
                        prefetches: pitch == sources.columns(),
                    })?;
                }
            }
        }
        Ok(())
    }
}

/// The source pixels of a whole block.
const fn span(taps: usize, stride: usize) -> usize {
    (PIXELS - 1) * stride + taps
}

impl Block<'_> {
    /// Whether all its results exist, and their windows meet no padding.
    #[inline(always)]
    fn is_whole<const TAPS: usize, const STRIDE: usize>(&self) -> bool {
        self.present == (1 << span(TAPS, STRIDE)) - 1 && self.count == PIXELS
    }

    /// The source channels in a group, as a constant where there is one.
    #[inline(always)]
    fn summed<const GROUPS: usize>(&self) -> usize {
        if GROUPS == DEPTHWISE { 1 } else { self.summed }
    }

    /// The first channel of each vector.
    #[inline(always)]
    fn columns<S: Simd>(&self) -> impl Iterator<Item = usize> {
        let last = self.width - S::LANES;
        (0..self.width.div_ceil(S::LANES)).map(move |vector| last.min(vector * S::LANES))
    }

    /// Calls `meet` with the result, the tap and the source of each product in one line of the kernel, in the order of
    /// the sources. With `IS_WHOLE`, none is checked for being padding.
    ///
    /// # Safety
    /// `tap` must be one of the block's, `column` one of its [columns](Self::columns), and `channel` below `summed`.
    /// `GROUPS` must be its slide's, and with `IS_WHOLE` it must [be whole](Self::is_whole).
    #[inline(always)]
    unsafe fn slide<S: Simd, const TAPS: usize, const STRIDE: usize, const GROUPS: usize, const IS_WHOLE: bool>(
        &self,
        simd: S,
        tap: &Tap,
        [column, channel]: [usize; 2],
        mut meet: impl FnMut(usize, usize, S::Vector),
    ) {
        let first = if GROUPS == DEPTHWISE { column } else { column * GROUPS / S::LANES * self.summed + channel };
        let mut at = self.sources.wrapping_offset(tap.offset * self.line_pitch).wrapping_add(first);
        // A loop this long would not be unrolled, and its sums would then leave the registers.
        macro_rules! sources {
            ($($source:literal)*) => {$(
                if const { $source < span(TAPS, STRIDE) } {
                    if IS_WHOLE || self.present & (1 << $source) != 0 {
                        // SAFETY: `for_each_block` found the line, the pixel and the channels inside the sources.
                        let vector = unsafe { self.load::<S, GROUPS>(simd, at) };
                        for tap in 0..TAPS.min($source + 1) {
                            if ($source - tap) % STRIDE == 0 && ($source - tap) / STRIDE < PIXELS {
                                meet(($source - tap) / STRIDE, tap, vector);
                            }
                        }
                    }
                    at = at.wrapping_add(self.pitch);
                }
            )*};
        }
        sources!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
        let _ = at;
    }

    /// A vector in which each lane has the source channel of its own group.
    ///
    /// # Safety
    /// Those channels must be readable, with the first at `at`.
    #[inline(always)]
    unsafe fn load<S: Simd, const GROUPS: usize>(&self, simd: S, at: *const f32) -> S::Vector {
        if GROUPS == DEPTHWISE {
            // SAFETY: the caller's promise.
            return simd.load(unsafe { std::slice::from_raw_parts(at, S::LANES) });
        }
        // SAFETY: the caller's promise.
        let mut vector = simd.splat(unsafe { *at });
        for group in 1..GROUPS {
            // SAFETY: the caller's promise.
            let own = simd.splat(unsafe { *at.add(group * self.summed) });
            vector = simd.select(first_lanes(simd, group * S::LANES / GROUPS), vector, own);
        }
        vector
    }

    /// Prefetches one vector's share of the sources that the next block is the first to read.
    #[inline(always)]
    fn prefetch<S: Simd, const TAPS: usize, const STRIDE: usize>(&self, column: usize) {
        let next = self.sources.wrapping_add(span(TAPS, STRIDE) * self.pitch + column * PIXELS * STRIDE);
        for line in 0..if self.prefetches { STRIDE.min(self.taps.len()) } else { 0 } {
            let offset = (self.newest_line - line as isize) * self.line_pitch;
            prefetch_vectors::<S>(next.wrapping_offset(offset), PIXELS * STRIDE);
        }
    }
}

#[inline(always)]
fn prefetch_vectors<S: Simd>(start: *const f32, vectors: usize) {
    for line in 0..vectors * S::LANES * size_of::<f32>() / ALIGNMENT {
        prefetch(start.wrapping_byte_add(line * ALIGNMENT));
    }
}
