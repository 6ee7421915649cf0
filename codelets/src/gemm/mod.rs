//! The batch-reduce matrix product, under matmul and every pass of a convolution.
//!
//! Element `(row, column)` of the result is a sum over segments, and over the steps of each, of a word of A times a
//! word of B. A word is 32 bits in the micro-kernel's [`Format`]. The order of the sum depends only on the list of
//! segments, and on whether its job is cut into spans.
//!
//! A is read where it lies, through an offset for each row. B is packed into *panels*: a few vectors of columns, with
//! the steps one after another. The loop nest of one vertex is:
//!
//! ```text
//! for each job                             rows that share their segments         Gemm::run
//!   for each block of rows                 its part of A stays in L2
//!     for each panel of B
//!       for each depth block               this part of the panel stays in cache  micro::sweep
//!         for each micro-tile of rows
//!           sums = 0, or those of the depth block before                          micro::Tile::run
//!           for each segment, and each of its steps
//!             sums[rows][vectors] += A[row][step] × B[step][vectors]              in registers
//!           store the sums; after the last depth block, through the epilogue      epilogue/
//!
//!       depth block             panel
//!        ┌─────┬─────┐     ┌───┬───┬───┐               ┌───┬───┬───┐
//! block  │█████│     │     │   │███│   │ depth         │   │███│   │ ◄ micro-tile
//! of rows│░░░░░│     │     │   │███│   │ block         │   │░░░│   │
//!        ├─────┼─────┤  ×  ├───┼───┼───┤          =    ├───┼───┼───┤
//!        │     │     │     │   │   │   │               │   │   │   │
//!        └─────┴─────┘     └───┴───┴───┘               └───┴───┴───┘
//!              A                 B                        result
//! ```
//!
//! With several [open panels](Gemm::open_panels), the loop over depth blocks is outside the loop over those panels.
//! [`MicroKernel`] describes the loops from the depth block inwards, and `isa/` has one for each instruction set.

mod clock;
mod epilogue;
pub mod integer;
mod isa;
mod job;
mod kernel;
#[allow(unsafe_code)]
mod micro;
pub mod narrow;
pub mod pack;
mod prefetch;
mod row;
#[allow(unsafe_code)]
pub mod sliding;
pub mod wide;
#[allow(unsafe_code)]
pub mod winograd;

use std::ops::Range;

pub use clock::cycle_seconds;
use epilogue::Writer;
pub use epilogue::{Activation, Epilogue, EpilogueInput, FIRST_OUTPUT};
pub use job::{Job, Panel, Segment};
pub use kernel::{Format, MicroKernel, TileShape, VectorAxis};
pub(crate) use micro::{DenseProduct, Matrix};
use micro::{PanelPass, RowBlock};
use prefetch::EpiloguePrefetcher;
pub use row::RowProduct;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

/// The most rows that pass over one panel before the next panel is taken.
pub const MAX_BLOCK_ROWS: usize = 192;

/// The index that comes at `position` in an order that reverses with each iteration of the enclosing loop. An iteration
/// then starts with the panels that the one before left in the cache.
#[inline(always)]
fn alternating(position: usize, count: usize, operands: &Operands<'_>) -> usize {
    if operands.iteration().is_multiple_of(2) { position } else { count - 1 - position }
}

/// Operands: scratch, A, B, and then those of the [`Epilogue`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Gemm {
    /// Run in order.
    pub jobs: Vec<Job>,
    /// What multiplies the words.
    pub kernel: &'static MicroKernel,
    /// What the lanes hold.
    pub axis: VectorAxis,
    /// At most [`MAX_BLOCK_ROWS`].
    pub block_rows: usize,
    /// The words across the widest panel, in whole vectors.
    pub panel_width: usize,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
    /// What the sums start from, if not from zero. A job with spans adds its spans to them.
    pub initial: Option<InitialSums>,
    /// How many panels have their sums side by side in the scratch memory. All take a depth block before any takes the
    /// next, and an expression epilogue sees them as one wide panel. With more than one, only the last may be narrow.
    pub open_panels: usize,
}

/// A matrix of `f32` from which the sums of a [`Gemm`] go on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InitialSums {
    /// Its index among the operands.
    pub operand: usize,
    /// In elements.
    pub row_stride: usize,
}

/// The size of the first operand of a [`Gemm`] whose rows of sums are `pitch` apart. Long sums add totals in `f64`.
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
    fn sum_spans(&self, cpu: Cpu, job: &Job, rows: &RowBlock<'_>, panels: Range<usize>, scratch: &mut [f32]) {
        let pitch = self.pitch();
        let (sums, totals) = scratch.split_at_mut(self.block_rows * pitch);
        let totals: &mut [f64] = bytemuck::cast_slice_mut(&mut totals[..2 * rows.targets().len() * pitch]);
        let prefetcher = &EpiloguePrefetcher::default();
        match self.initial {
            Some(_) => totals.iter_mut().zip(&*sums).for_each(|(total, &initial)| *total = initial.into()),
            None => totals.fill(0.0),
        }
        for span in job.spans() {
            for (slot, panel) in panels.clone().enumerate() {
                let next = match panel + 1 < panels.end {
                    true => job.start_in_b(panel + 1, span.start),
                    false => job.start_in_b(panels.start, span.end),
                };
                let pass = PanelPass { panel, depths: span.clone(), pitch, resumes: false, next, prefetcher };
                rows.multiply(pass, &mut sums[slot * self.panel_width..], None);
            }
            let totals_and_sums = totals.iter_mut().zip(&*sums);
            let rounds = job.rounds_totals;
            with_simd!(cpu, |simd| for (total, &sum) in totals_and_sums {
                *total = if rounds { f64::from(*total as f32 + sum) } else { *total + f64::from(sum) };
            });
        }
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = *total as f32);
    }
}

impl Kernel for Gemm {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let sums = operands.write::<f32>(0);
        let pitch = self.pitch();
        let mut writer = Writer::new(cpu, &self.epilogue, operands)?;
        let Some(first_job) = self.jobs.first() else { return Ok(()) };
        let b = operands.read::<f32>(2);
        let prefetcher = &writer.prefetcher(first_job.prefetches);
        let mut rows = RowBlock::new(first_job, cpu, self.kernel, self.axis, operands.read(1), b);
        for (index, job) in self.jobs.iter().enumerate() {
            rows.start(job);
            let panel_count = job.panels().len();
            let depth_count = job.depth_blocks().len();
            let groups = panel_count.div_ceil(self.open_panels);
            let depths_at_once = if self.open_panels == 1 { depth_count } else { 1 };
            let first_of = |group: usize| alternating(group, groups, operands) * self.open_panels;
            while rows.advance(self.block_rows) {
                for group in 0..groups {
                    let first = first_of(group);
                    let open = &job.panels()[first..panel_count.min(first + self.open_panels)];
                    let joined = Panel { width: open.iter().map(|panel| panel.width).sum(), ..open[0] };
                    if let Some(InitialSums { operand, row_stride }) = self.initial {
                        for (sums, row) in sums.chunks_mut(pitch).zip(rows.targets()) {
                            sums[..joined.width].copy_from_slice(
                                &operands.read(operand)[row * row_stride + joined.column..][..joined.width],
                            );
                        }
                    }
                    let first_depth = job.spans().last().map_or(0, |span| span.end);
                    if first_depth > 0 {
                        self.sum_spans(cpu, job, &rows, first..first + open.len(), sums);
                    }
                    for depth in (first_depth..depth_count).step_by(depths_at_once) {
                        for slot in 0..open.len() {
                            let fixed = if let Writer::Fixed(fixed) = &mut writer { Some(fixed) } else { None };
                            let sums = &mut sums[slot * self.panel_width..];
                            // The part of B that the next pass reads, which this one prefetches.
                            let next = match self.jobs.get(index + 1) {
                                _ if slot + 1 < open.len() => job.start_in_b(first + slot + 1, depth),
                                _ if depth + depths_at_once < depth_count => {
                                    job.start_in_b(first, depth + depths_at_once)
                                }
                                _ if group + 1 < groups => job.start_in_b(first_of(group + 1), 0),
                                _ if rows.has_more() => job.start_in_b(first_of(0), 0),
                                Some(job) => job.start_in_b(0, 0),
                                // Most often the thread goes on with the panels that follow.
                                None => b.len(),
                            };
                            let depths = depth..depth_count.min(depth + depths_at_once);
                            let resumes = depth > 0 || self.initial.is_some();
                            let pass = PanelPass { panel: first + slot, depths, pitch, resumes, next, prefetcher };
                            rows.multiply(pass, sums, fixed);
                        }
                    }
                    if let Writer::Expression(expression) = &mut writer {
                        expression.write(sums, pitch, rows.targets(), &joined)?;
                    }
                }
                writer.finish(cpu, rows.targets());
            }
        }
        Ok(())
    }
}
