//! The batch-reduce matrix product, under matmul and every pass of a convolution.
//!
//! Element `(row, column)` of the result is a sum over segments, and over the steps of each, of a word of A times a
//! word of B. A word is an `f32` or a pair of bf16. The order of the sum depends only on the list of segments.

mod finish;
#[allow(unsafe_code)]
mod micro;

use std::sync::Arc;

use finish::Finisher;
pub use finish::{Epilogue, EpilogueInput, Finish};
pub use micro::{Job, Panel, Product, Segment, TILE_ROWS};
use tilewright_runtime::{Cpu, Isa, Kernel, Operands, Result, Target};

/// The most rows that pass over one panel before the next panel is taken.
pub const MAX_BLOCK_ROWS: usize = 32 * TILE_ROWS;

/// The most vectors across a micro-tile, which is what the registers hold.
pub const fn max_vectors(target: Target) -> usize {
    if matches!(target.isa, Isa::Avx512) { 4 } else { 2 }
}

/// Operands: scratch, A, B, the outputs as rows, then the inputs of the finish.
#[derive(Debug)]
pub struct Gemm {
    /// Run in order.
    pub jobs: Arc<[Job]>,
    /// How words are multiplied.
    pub product: Product,
    /// At most [`MAX_BLOCK_ROWS`].
    pub block_rows: usize,
    /// At least the width of any panel, in whole vectors.
    pub panel_width: usize,
    /// What becomes of the sums.
    pub finish: Finish,
}

impl Gemm {
    fn sum_bytes(&self) -> usize {
        (self.block_rows * self.panel_width * size_of::<f32>()).next_multiple_of(tilewright_runtime::ALIGNMENT)
    }

    /// The size of the scratch operand.
    pub fn scratch_bytes(&self) -> usize {
        self.sum_bytes() + self.finish.scratch_bytes()
    }
}

impl Kernel for Gemm {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let (sums, scratch) = operands.write::<u8>(0).split_at_mut(self.sum_bytes());
        let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
        let mut finisher = Finisher::new(cpu, &self.finish, operands, scratch, self.panel_width)?;
        let finish_rows = finisher.rows_at_once();
        for job in self.jobs.iter() {
            let mut rows = job.rows(cpu, self.product, operands.read(1), operands.read(2));
            while rows.advance(self.block_rows) {
                let count = rows.targets().len();
                for panel in 0..job.panels().len() {
                    for depth in 0..job.depth_blocks() {
                        let (mut start, mut finished) = (0, 0);
                        while start < count {
                            // Two middling tiles beat a full one and a thin one.
                            let left = count - start;
                            let end = start + if left > TILE_ROWS { TILE_ROWS.min(left.div_ceil(2)) } else { left };
                            // Sums that nothing resumes take the same few cache lines each time.
                            let base = if job.depth_blocks() == 1 { finished } else { 0 };
                            let tile = &mut sums[(start - base) * self.panel_width..];
                            rows.multiply(start..end, panel, depth, tile, self.panel_width);
                            if depth + 1 == job.depth_blocks()
                                && (end == count || end - finished + TILE_ROWS > finish_rows)
                            {
                                let sums = &sums[(finished - base) * self.panel_width..];
                                finisher.finish(sums, &rows.targets()[finished..end], &job.panels()[panel])?;
                                finished = end;
                            }
                            start = end;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
