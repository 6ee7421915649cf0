//! The weights' gradient. Each block is summed from zero in registers, and then added to the totals.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result, View, with_simd};

use super::{Block, Lines, PIXELS, instance, prefetch_vectors};

/// Operands: scratch, the source pixels, the results' gradient, and the weights' gradient. That is laid out as the
/// weights of a [`Sliding`](super::Sliding) are.
#[derive(Debug, Serialize, Deserialize)]
pub struct SlidingWeights {
    /// The pixels that it sums over.
    pub lines: Lines,
}

/// # Safety
/// The block must come from `for_each_block`, and `seeds` must have its channels.
type Routine = unsafe fn(Cpu, &Block<'_>, seeds: View<'_, f32>, totals: &mut [f32]);

impl SlidingWeights {
    /// The size of the first operand, for a gradient of so many rows and columns.
    pub fn scratch_bytes([rows, columns]: [usize; 2], lanes: usize) -> usize {
        rows * columns.next_multiple_of(lanes) * size_of::<f32>()
    }
}

impl Kernel for SlidingWeights {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let slide = &self.lines.slide;
        let routine: Option<Routine> = instance!(slide, run);
        let routine = routine.expect("the planner chose a window that is supported");
        let lanes = cpu.target().lanes();
        let [sources, seeds] = [1, 2].map(|operand| operands.view(operand).cast::<f32>());
        let mut output = operands.output(3);
        let mut gradient = output.view_mut().cast::<f32>();
        let size @ [rows, width] = [gradient.rows(), seeds.columns()];
        // For each vector of channels, line of the kernel, source channel and tap, in that order.
        let totals = &mut operands.write::<f32>(0)[..rows * width.next_multiple_of(lanes)];
        totals.fill(0.0);
        self.lines.for_each_block(sources, size, lanes, |block| {
            // SAFETY: the block's width is that of the seeds.
            unsafe { routine(cpu, block, seeds.block(block.pixel..block.pixel + block.count, ..), totals) };
            Ok(())
        })?;
        for (vector, totals) in totals.chunks_exact(rows * lanes).enumerate() {
            let column = (vector * lanes).min(width - lanes);
            for (index, total) in totals.chunks_exact(lanes).enumerate() {
                let (line, channel) = (index / slide.taps / slide.summed, index / slide.taps % slide.summed);
                let tap = if slide.is_reversed { slide.taps - 1 - index % slide.taps } else { index % slide.taps };
                let row = gradient.row_mut((line * slide.taps + tap) * slide.summed + channel);
                row[column..column + lanes].copy_from_slice(total);
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for a [`Routine`].
unsafe fn run<const TAPS: usize, const STRIDE: usize, const GROUPS: usize>(
    cpu: Cpu,
    block: &Block<'_>,
    seeds: View<'_, f32>,
    totals: &mut [f32],
) {
    // SAFETY: the caller's promise.
    with_simd!(cpu, |simd| unsafe {
        match block.is_whole::<TAPS, STRIDE>() {
            true => add_block::<_, TAPS, STRIDE, GROUPS, true>(simd, block, seeds, totals),
            false => add_block::<_, TAPS, STRIDE, GROUPS, false>(simd, block, seeds, totals),
        }
    });
}

/// # Safety
/// As for a [`Routine`], and for [`Block::slide`].
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
unsafe fn add_block<S: Simd, const TAPS: usize, const STRIDE: usize, const GROUPS: usize, const IS_WHOLE: bool>(
    simd: S,
    block: &Block<'_>,
    seeds: View<'_, f32>,
    totals: &mut [f32],
) {
    let summed = block.summed::<GROUPS>();
    let count = if IS_WHOLE { PIXELS } else { seeds.rows() };
    assert!(count <= seeds.rows());
    let vector_totals = totals.len() / block.width.div_ceil(S::LANES);
    for (column, totals) in block.columns::<S>().zip(totals.chunks_exact_mut(vector_totals)) {
        block.prefetch::<S, TAPS, STRIDE>(column);
        if block.prefetches {
            prefetch_vectors::<S>(seeds.start().wrapping_add((seeds.stride() + column) * PIXELS), PIXELS);
        }
        let mut own = [simd.splat(0.0); PIXELS];
        for result in 0..PIXELS {
            if result < count {
                let at = seeds.start().wrapping_add(result * seeds.stride() + column);
                // SAFETY: the seeds have this row, and the block's channels.
                own[result] = simd.load(unsafe { std::slice::from_raw_parts(at, S::LANES) });
            }
        }
        for line in block.taps {
            for channel in 0..summed {
                let mut sums = [simd.splat(0.0); TAPS];
                // SAFETY: the caller's promise.
                unsafe {
                    block.slide::<S, TAPS, STRIDE, GROUPS, IS_WHOLE>(
                        simd,
                        line,
                        [column, channel],
                        #[inline(always)]
                        |result, tap, source| {
                            // A result that does not exist must not turn an infinite source into NaN.
                            if result < count {
                                sums[tap] = simd.mul_add(source, own[result], sums[tap]);
                            }
                        },
                    );
                }
                let totals = &mut totals[(line.index * summed + channel) * TAPS * S::LANES..][..TAPS * S::LANES];
                for tap in 0..TAPS {
                    let total = &mut totals[tap * S::LANES..][..S::LANES];
                    simd.store(simd.add(simd.load(total), sums[tap]), total);
                }
            }
        }
    }
}
