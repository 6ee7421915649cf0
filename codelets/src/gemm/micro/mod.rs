//! The loops inside a micro-kernel, generic over its instruction and its tile's shape.
//!
//! Micro-tiles read without bounds checks. [`RowBlock`] and [`dense`] check whole operands beforehand.

mod dense;
mod sweep;
mod tile;

use std::ops::Range;

pub(super) use dense::dense;
pub(crate) use dense::{DenseProduct, Matrix};
pub(super) use sweep::{Sweep, full_height, sweep};
use tilewright_runtime::Cpu;

use super::epilogue::FixedWriter;
use super::prefetch::EpiloguePrefetcher;
use super::{Job, MAX_BLOCK_ROWS, MicroKernel, TileShape, VectorAxis};

/// The tallest micro-tile that a kernel may have.
pub(super) const MAX_TILE_ROWS: usize = 8;

/// The micro-tile for very few rows, which [`sweep`] has on every instruction set.
pub(super) const FLAT_TILE: TileShape = TileShape { rows: 2, vectors: 4 };

/// The micro-tile for three vectors, where the largest has two. It holds as many sums as that.
pub(super) const ODD_TILE: TileShape = TileShape { rows: 4, vectors: 3 };

/// A block of a job's rows, whose reads are known to be in bounds.
pub(super) struct RowBlock<'a> {
    job: &'a Job,
    cpu: Cpu,
    kernel: &'static MicroKernel,
    axis: VectorAxis,
    a: &'a [f32],
    b: &'a [f32],
    /// The run in which the next block starts.
    next_run: usize,
    /// The rows of that run that have been taken.
    taken: usize,
    count: usize,
    /// Above every target.
    row_limit: usize,
    /// The offset of each row in A.
    sources: [isize; MAX_BLOCK_ROWS],
    /// The index of each row in the outputs.
    targets: [usize; MAX_BLOCK_ROWS],
}

impl<'a> RowBlock<'a> {
    /// An empty block before the first row of `job`.
    pub(super) fn new(
        job: &'a Job,
        cpu: Cpu,
        kernel: &'static MicroKernel,
        axis: VectorAxis,
        a: &'a [f32],
        b: &'a [f32],
    ) -> Self {
        let mut rows = Self {
            job,
            cpu,
            kernel,
            axis,
            a,
            b,
            next_run: 0,
            taken: 0,
            count: 0,
            row_limit: 0,
            sources: [0; _],
            targets: [0; _],
        };
        rows.start(job);
        rows
    }

    /// Moves on to another job, after checking that it stays inside the operands.
    pub(super) fn start(&mut self, job: &'a Job) {
        let lanes = self.kernel.lanes;
        let widest = self.kernel.tile.vectors * lanes;
        for (panel, reach) in job.panels().iter().filter_map(|panel| Some((panel, job.reach()?))) {
            let (a_width, b_width) = match self.axis {
                VectorAxis::Columns if panel.width > widest => {
                    // The second half ends last, unless the two overlap.
                    let second = job.panel_pitch.saturating_add(panel.width.next_multiple_of(lanes) - widest);
                    (1, second.max(widest))
                }
                VectorAxis::Columns => (1, panel.width.next_multiple_of(lanes)),
                VectorAxis::Channels => (panel.width, panel.width),
                VectorAxis::Terms => (lanes, panel.width.saturating_mul(lanes)),
            };
            let end = |start: usize, last: usize, width: usize| start.saturating_add(last).saturating_add(width);
            let inside =
                end(panel.a, reach.a, a_width) <= self.a.len() && end(panel.b, reach.b, b_width) <= self.b.len();
            assert!(inside, "a job reads beyond its operands");
        }
        self.job = job;
        self.next_run = 0;
        self.taken = 0;
        self.count = 0;
    }

    /// Moves on to the next `limit` rows. Returns false at the end.
    pub(super) fn advance(&mut self, limit: usize) -> bool {
        self.count = 0;
        while let Some(run) = self.job.runs().get(self.next_run).filter(|_| self.count < limit) {
            let end = run.count.min(self.taken + limit - self.count);
            for index in self.taken..end {
                self.sources[self.count] = run.source + index as isize * run.source_step;
                self.targets[self.count] = run.row + index * run.row_step;
                self.count += 1;
            }
            let last_row = run.row.saturating_add(run.row_step.saturating_mul(end.saturating_sub(1)));
            self.row_limit = self.row_limit.max(last_row.saturating_add(1));
            (self.next_run, self.taken) = if end == run.count { (self.next_run + 1, 0) } else { (self.next_run, end) };
        }
        self.count > 0
    }

    /// The output row of each row of the block.
    pub(super) fn targets(&self) -> &[usize] {
        &self.targets[..self.count]
    }

    /// How far on the sources and the targets of the next block are likely to be, if its rows are spaced as these are.
    #[inline(always)]
    fn distance_to_next(&self) -> [isize; 2] {
        let (sources, targets) = (&self.sources[..self.count], self.targets());
        let (second, last) = (self.count.min(2) - 1, self.count - 1);
        [sources[last] + sources[second] - 2 * sources[0], targets[last].wrapping_sub(targets[0]) as isize + 1]
    }

    /// Whether the job has rows after this block.
    pub(super) fn has_more(&self) -> bool {
        self.next_run < self.job.runs().len()
    }

    /// Sums some depth blocks of one panel into `sums`. After the job's last depth block, `fixed` writes them if given.
    pub(super) fn multiply(&self, pass: PanelPass<'_>, sums: &mut [f32], fixed: Option<&mut FixedWriter<'_>>) {
        (self.kernel.routines().sweep)(self.cpu, Sweep::new(self, pass, sums, fixed));
    }
}

/// One pass of a block of rows over part of a panel.
pub(super) struct PanelPass<'a> {
    /// The panel's index in the job.
    pub panel: usize,
    /// The indices of the depth blocks.
    pub depths: Range<usize>,
    /// From one row of sums to the next.
    pub pitch: usize,
    /// Whether the first of those blocks goes on from the sums in memory, and not from zero.
    pub resumes: bool,
    /// Where in B the next pass is likely to start.
    pub next: usize,
    pub prefetcher: &'a EpiloguePrefetcher,
}
