//! The batch-reduce matrix product, under matmul and every pass of a convolution.
//!
//! Element `(row, column)` of the result is a sum over segments, and over the steps of each, of a word of A times a
//! word of B. A word is an `f32` or a pair of bf16. The order of the sum depends only on the list of segments,
//! and on whether its job is cut into spans.

mod ahead;
mod clock;
mod finish;
mod job;
#[allow(unsafe_code)]
mod micro;
mod row;
pub mod wide;
#[allow(unsafe_code)]
pub mod winograd;

use std::ops::Range;

use ahead::Streams;
pub use clock::cycle_seconds;
use finish::Finisher;
pub use finish::{Epilogue, EpilogueInput, Finish, OUTPUTS, Store};
pub use job::{Job, Panel, Segment};
pub(crate) use micro::{Matrix, multiply, multiply_before};
use micro::{Rows, Turn};
pub use row::{ROW_VECTORS, RowProduct};
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Isa, Kernel, Operands, Result, Target, with_simd};

/// The most rows in a micro-tile.
pub const TILE_ROWS: usize = 6;

/// The most rows that pass over one panel before the next panel is taken.
pub const MAX_BLOCK_ROWS: usize = 32 * TILE_ROWS;

/// The most vectors across a micro-tile, which is what the registers hold.
pub const fn max_vectors(target: Target) -> usize {
    if matches!(target.isa, Isa::Avx512) { 4 } else { 2 }
}

/// Up to so many rows leave room for [`WIDE_VECTORS`] on any CPU, and need them to hide the latency.
pub const WIDE_ROWS: usize = 2;
/// The vectors across a micro-tile of few rows, with [`Spread::Columns`].
pub const WIDE_VECTORS: usize = 4;

/// The panel at some place in the order of work. In a loop, those that were read last are still in the cache.
#[inline(always)]
fn in_turn(place: usize, count: usize, operands: &Operands<'_>) -> usize {
    if operands.iteration().is_multiple_of(2) { place } else { count - 1 - place }
}

/// What the lanes of a vector hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Spread {
    /// Columns of B, which all meet one word of A.
    Columns,
    /// Columns of both. This is a depthwise convolution.
    Channels,
    /// Terms of one sum, which suits a result with few columns. A step takes a vector of A, and one of each column.
    Terms,
}

/// How words of A meet words of B.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Product {
    /// What the lanes hold.
    pub spread: Spread,
    /// Whether a word is a pair of bf16, for `dpbf16`.
    pub pairs: bool,
}

/// Operands: scratch, A, B, the outputs as rows, the inputs of the finish, and an epilogue's scratch.
#[derive(Debug, Serialize, Deserialize)]
pub struct Gemm {
    /// Run in order.
    pub jobs: Vec<Job>,
    /// How words are multiplied.
    pub product: Product,
    /// At most [`MAX_BLOCK_ROWS`].
    pub block_rows: usize,
    /// The words across the widest panel, in whole vectors.
    pub panel_width: usize,
    /// What becomes of the sums.
    pub finish: Finish,
    /// If the sums go on from earlier ones: the operand that holds those as `f32`, and the distance between its rows.
    /// A job with spans adds those to them.
    pub earlier: Option<[usize; 2]>,
    /// How many panels have their sums side by side in the scratch memory. They take each depth block before any takes
    /// the next, and an epilogue takes them as one. With more than one, all panels but the last must be whole.
    pub open_panels: usize,
}

/// The size of the first operand of a [`Gemm`] whose rows of sums are `pitch` apart. Long sums have totals after those.
pub const fn scratch_bytes(block_rows: usize, pitch: usize, has_long_sums: bool) -> usize {
    block_rows * pitch * (size_of::<f32>() + if has_long_sums { size_of::<f64>() } else { 0 })
}

impl Gemm {
    /// From one row of sums to the next. A spare line keeps long rows out of one cache set.
    pub fn pitch(&self) -> usize {
        self.open_panels * self.panel_width + if self.open_panels > 1 { tilewright_runtime::simd::MAX_LANES } else { 0 }
    }

    /// The size of the first operand.
    pub fn scratch_bytes(&self) -> usize {
        scratch_bytes(self.block_rows, self.pitch(), self.jobs.iter().any(|job| !job.spans().is_empty()))
    }

    /// Sums all spans of `job` for the current rows and some open panels. The totals end up at the start of `scratch`.
    #[inline(never)]
    fn sum_spans(&self, cpu: Cpu, job: &Job, rows: &Rows<'_>, panels: Range<usize>, scratch: &mut [f32]) {
        let pitch = self.pitch();
        let (sums, totals) = scratch.split_at_mut(self.block_rows * pitch);
        let totals: &mut [f64] = bytemuck::cast_slice_mut(&mut totals[..2 * rows.targets().len() * pitch]);
        let streams = &Streams::default();
        match self.earlier {
            Some(_) => totals.iter_mut().zip(&*sums).for_each(|(total, &earlier)| *total = earlier.into()),
            None => totals.fill(0.0),
        }
        for span in job.spans() {
            for (slot, panel) in panels.clone().enumerate() {
                let next = match panel + 1 < panels.end {
                    true => job.start_in_b(panel + 1, span.start),
                    false => job.start_in_b(panels.start, span.end),
                };
                let turn = Turn { panel, depths: span.clone(), pitch, resumes: false, next, streams };
                rows.multiply(turn, &mut sums[slot * self.panel_width..], None);
            }
            let pairs = totals.iter_mut().zip(&*sums);
            let rounds = job.rounds_totals;
            with_simd!(cpu, |simd| for (total, &sum) in pairs {
                *total = if rounds { f64::from(*total as f32 + sum) } else { *total + f64::from(sum) };
            });
        }
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = *total as f32);
    }
}

impl Kernel for Gemm {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let (sums, pitch) = (operands.write::<f32>(0), self.pitch());
        let mut finisher = Finisher::new(cpu, &self.finish, operands)?;
        let Some(first) = self.jobs.first() else { return Ok(()) };
        let (b, streams) = (operands.read::<f32>(2), &finisher.streams());
        let mut rows = Rows::new(first, cpu, self.product, operands.read(1), b);
        for (index, job) in self.jobs.iter().enumerate() {
            rows.start(job);
            while rows.advance(self.block_rows) {
                let (count, depths) = (job.panels().len(), job.depth_blocks().len());
                let (groups, stride) =
                    (count.div_ceil(self.open_panels), if self.open_panels == 1 { depths } else { 1 });
                let first_of = |place: usize| in_turn(place, groups, operands) * self.open_panels;
                for place in 0..groups {
                    let first = first_of(place);
                    let open = &job.panels()[first..count.min(first + self.open_panels)];
                    let joined = Panel { width: open.iter().map(|panel| panel.width).sum(), ..open[0] };
                    if let Some([operand, step]) = self.earlier {
                        for (sums, row) in sums.chunks_mut(pitch).zip(rows.targets()) {
                            sums[..joined.width]
                                .copy_from_slice(&operands.read(operand)[row * step + joined.column..][..joined.width]);
                        }
                    }
                    let first_depth = job.spans().last().map_or(0, |span| span.end);
                    if first_depth > 0 {
                        self.sum_spans(cpu, job, &rows, first..first + open.len(), sums);
                    }
                    for depth in (first_depth..depths).step_by(stride) {
                        for slot in 0..open.len() {
                            let plain = if let Finisher::Plain(plain) = &mut finisher { Some(plain) } else { None };
                            let sums = &mut sums[slot * self.panel_width..];
                            let next = match self.jobs.get(index + 1) {
                                _ if slot + 1 < open.len() => job.start_in_b(first + slot + 1, depth),
                                _ if depth + stride < depths => job.start_in_b(first, depth + stride),
                                _ if place + 1 < groups => job.start_in_b(first_of(place + 1), 0),
                                _ if rows.has_more() => job.start_in_b(first_of(0), 0),
                                Some(job) => job.start_in_b(0, 0),
                                // Most often the thread goes on with the panels that follow.
                                None => b.len(),
                            };
                            let depths = depth..depths.min(depth + stride);
                            let resumes = depth > 0 || self.earlier.is_some();
                            let turn = Turn { panel: first + slot, depths, pitch, resumes, next, streams };
                            rows.multiply(turn, sums, plain);
                        }
                    }
                    if let Finisher::Strips(strips) = &mut finisher {
                        strips.finish(sums, pitch, rows.targets(), &joined)?;
                    }
                }
            }
        }
        Ok(())
    }
}
