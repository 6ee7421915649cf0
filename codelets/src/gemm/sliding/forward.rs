//! The forward pass, which with reversed taps is also the input's gradient.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result, View, with_simd};

use super::{Block, Lines, PIXELS, Slide, instance, prefetch_vectors};
use crate::gemm::epilogue::{RegisterWriter, Writer};
use crate::gemm::{Epilogue, Panel};

/// An activation or an expression takes the results of a few blocks at once: about so many, in up to so many pixels.
const BATCH_ELEMENTS: usize = 4096;
const MAX_BATCH_PIXELS: usize = 8 * PIXELS;

/// Operands: scratch, the source pixels, the weights, and then those of the [`Epilogue`]. The weights have a row for
/// each tap and each source channel of a group, and a column for each channel of the result.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sliding {
    /// What it computes.
    pub lines: Lines,
    /// What becomes of the sums. For an expression, the channels must fit a strip.
    pub epilogue: Epilogue,
}

/// Where a block's weights are, and where its sums go.
pub(super) struct Work<'a> {
    weights: View<'a, f32>,
    is_reversed: bool,
    writer: &'a RegisterWriter,
    /// The writer's row for the block's first result.
    row: usize,
    /// The results of the next block, if the output has no gaps.
    upcoming: Option<*const f32>,
}

/// # Safety
/// The block must come from `for_each_block` for these weights, and the writer must have its rows and channels.
type Routine = unsafe fn(Cpu, &Block<'_>, &Work<'_>);

pub(super) fn routine(slide: &Slide) -> Option<Routine> {
    instance!(slide, run)
}

impl Sliding {
    fn batch_pixels(channels: usize) -> usize {
        (BATCH_ELEMENTS / channels).clamp(PIXELS, MAX_BATCH_PIXELS)
    }

    /// The size of the first operand, for so many channels of the result.
    pub fn scratch_bytes(channels: usize) -> usize {
        Self::batch_pixels(channels) * channels * size_of::<f32>()
    }
}

impl Kernel for Sliding {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let routine = routine(&self.lines.slide).expect("the planner chose a window that is supported");
        let sums = operands.write::<f32>(0);
        let [sources, weights] = [1, 2].map(|operand| operands.view(operand).cast::<f32>());
        let width = weights.columns();
        let batch_pixels = Self::batch_pixels(width);
        let sums = &mut sums[..batch_pixels * width];
        let mut writer = Writer::new(cpu, &self.epilogue, operands)?;
        let finish = |writer: &mut Writer<'_>, sums: &[f32], rows: &[usize]| match writer {
            Writer::Expression(expression) => {
                expression.write(sums, width, rows, &Panel { a: 0, b: 0, column: 0, width })
            }
            Writer::Fixed(fixed) => {
                fixed.activate(cpu, rows);
                Ok(())
            }
        };
        let mut batch = [0; MAX_BATCH_PIXELS];
        let mut batched = 0;
        self.lines.for_each_block(sources, [weights.rows(), width], cpu.target().lanes(), |block| {
            if batched + block.count > batch_pixels {
                finish(&mut writer, sums, &batch[..std::mem::take(&mut batched)])?;
            }
            let (registers, row) = match &mut writer {
                Writer::Fixed(fixed) => (RegisterWriter::new(fixed, block.pixel + block.count, 0..width), block.pixel),
                Writer::Expression(_) => (RegisterWriter::plain(sums, width), batched),
            };
            let upcoming = registers.dense_row(row + PIXELS, width);
            let work = Work { weights, is_reversed: self.lines.slide.is_reversed, writer: &registers, row, upcoming };
            // SAFETY: `new` has checked the block's rows in the output, and the batch has room for them in `sums`.
            unsafe { routine(cpu, block, &work) };
            batch[batched..batched + block.count].iter_mut().zip(block.pixel..).for_each(|(row, pixel)| *row = pixel);
            batched += block.count;
            Ok(())
        })?;
        finish(&mut writer, sums, &batch[..batched])
    }
}

/// # Safety
/// As for a [`Routine`].
unsafe fn run<const TAPS: usize, const STRIDE: usize, const GROUPS: usize>(
    cpu: Cpu,
    block: &Block<'_>,
    work: &Work<'_>,
) {
    // SAFETY: the caller's promise.
    with_simd!(cpu, |simd| unsafe { each_vector::<_, TAPS, STRIDE, GROUPS>(simd, block, work) });
}

/// # Safety
/// As for a [`Routine`].
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
unsafe fn each_vector<S: Simd, const TAPS: usize, const STRIDE: usize, const GROUPS: usize>(
    simd: S,
    block: &Block<'_>,
    work: &Work<'_>,
) {
    // Results are written from the last to the first. One that does not exist goes to the first's row, and is overwritten.
    let mut targets = [work.row; PIXELS];
    for result in 0..block.count.min(PIXELS) {
        targets[PIXELS - 1 - result] += result;
    }
    for column in block.columns::<S>() {
        block.prefetch::<S, TAPS, STRIDE>(column);
        if let Some(upcoming) = work.upcoming {
            prefetch_vectors::<S>(upcoming.wrapping_add(column * PIXELS), PIXELS);
        }
        // SAFETY: the caller's promise, and the column is one of the block's.
        unsafe {
            let sums = match block.is_whole::<TAPS, STRIDE>() {
                true => sum::<S, TAPS, STRIDE, GROUPS, true>(simd, block, work, column),
                false => sum::<S, TAPS, STRIDE, GROUPS, false>(simd, block, work, column),
            };
            work.writer.write(simd, sums, &targets, column);
        }
    }
}

/// The sums of one vector of channels, from the last result to the first.
///
/// # Safety
/// As for a [`Routine`], and for [`Block::slide`].
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn sum<S: Simd, const TAPS: usize, const STRIDE: usize, const GROUPS: usize, const IS_WHOLE: bool>(
    simd: S,
    block: &Block<'_>,
    work: &Work<'_>,
    column: usize,
) -> [[S::Vector; 1]; PIXELS] {
    let summed = block.summed::<GROUPS>();
    let pitch = work.weights.stride();
    let tap_pitch = (summed * pitch) as isize;
    let (first, step) = if work.is_reversed { ((TAPS as isize - 1) * tap_pitch, -tap_pitch) } else { (0, tap_pitch) };
    let start = work.weights.start().wrapping_add(column).wrapping_offset(first);
    let mut sums = [[simd.splat(0.0)]; PIXELS];
    for line in block.taps {
        for channel in 0..summed {
            let at = start.wrapping_add((line.index * TAPS * summed + channel) * pitch);
            let mut weights = [simd.splat(0.0); TAPS];
            for tap in 0..TAPS {
                // SAFETY: `for_each_block` found this line of the kernel inside the weights.
                weights[tap] =
                    simd.load(unsafe { std::slice::from_raw_parts(at.offset(tap as isize * step), S::LANES) });
            }
            // SAFETY: the caller's promise.
            unsafe {
                block.slide::<S, TAPS, STRIDE, GROUPS, IS_WHOLE>(
                    simd,
                    line,
                    [column, channel],
                    #[inline(always)]
                    |result, tap, source| {
                        let [sum] = &mut sums[PIXELS - 1 - result];
                        *sum = simd.mul_add(source, weights[tap], *sum);
                    },
                );
            }
        }
    }
    sums
}
