//! The output transform, from planes of products to results.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

use super::fallback::{DirectSums, is_not_finite};
use super::line::Line;
use super::{Fallback, Form, Planes, Square, all, checked_pitch, results};
use crate::gemm::epilogue::{FixedWriter, Writer};
use crate::gemm::{Epilogue, Panel};

/// The results go to the epilogue in blocks of this size.
const BLOCK_ROWS: usize = 16;
const BLOCK_COLUMNS: usize = 128;

/// Operands: as a [`Gemm`](crate::gemm::Gemm)'s, with the planes of products as A and the untransformed weights as B,
/// and then the source pixels.
#[derive(Debug, Serialize, Deserialize)]
pub struct OutputTransform {
    /// The shape of a patch.
    pub form: Form,
    /// The rows of the result that each row of a plane gives.
    pub squares: Vec<Square>,
    /// The columns of the result.
    pub width: usize,
    /// Where the planes lie.
    pub planes: Planes,
    /// What becomes of the results.
    pub epilogue: Epilogue,
    /// For the results that come out infinite or NaN.
    pub fallback: Fallback,
    /// The index of the source pixels among the operands.
    pub pixels_operand: usize,
}

/// What [`OutputTransform::block`] has written.
struct Transformed {
    rows: usize,
    /// If not, every result is finite.
    may_have_lost_results: bool,
}

impl Kernel for OutputTransform {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let mut writer = Writer::new(cpu, &self.epilogue, operands)?;
        let mut rows = [0; BLOCK_ROWS];
        let sums = operands.write::<f32>(0);
        let planes = operands.read::<f32>(1);
        let at_once = BLOCK_ROWS / self.form.results().iter().product::<usize>();
        for (block, squares) in self.squares.chunks(at_once).enumerate() {
            for column in (0..self.width).step_by(BLOCK_COLUMNS) {
                let panel = Panel { a: 0, b: 0, column, width: BLOCK_COLUMNS.min(self.width - column) };
                let pitch = panel.width.next_multiple_of(cpu.target().lanes());
                let planes = &planes[block * at_once * self.planes.row_pitch + column..];
                let target = &mut *sums;
                let list = &mut rows;
                let transformed = with_form!(self.form, |L, C| with_simd!(cpu, |simd| {
                    self.block::<_, L, C>(simd, squares, planes, pitch, target, list)
                }));
                if transformed.may_have_lost_results {
                    let direct = DirectSums {
                        cpu,
                        form: self.form,
                        layout: &self.fallback,
                        pixels: operands.read(self.pixels_operand),
                        weights: operands.read(2),
                    };
                    direct.repair(squares, block * at_once, column, sums, pitch);
                }
                let sums = &*sums;
                let rows = &rows[..transformed.rows];
                match &mut writer {
                    Writer::Expression(expression) => expression.write(sums, pitch, rows, &panel)?,
                    Writer::Fixed(fixed) => with_simd!(cpu, |simd| write_fixed(simd, fixed, sums, pitch, rows, &panel)),
                }
                if column + panel.width == self.width {
                    writer.finish(cpu, rows);
                }
            }
        }
        Ok(())
    }
}

impl OutputTransform {
    /// The size of the first operand.
    pub const SCRATCH_BYTES: usize = BLOCK_ROWS * BLOCK_COLUMNS * size_of::<f32>();

    /// Writes some columns of the squares' results to `sums`, and their rows to `rows`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn block<S: Simd, const L: usize, const C: usize>(
        &self,
        simd: S,
        squares: &[Square],
        planes: &[f32],
        pitch: usize,
        sums: &mut [f32],
        rows: &mut [usize; BLOCK_ROWS],
    ) -> Transformed {
        let mut count = 0;
        let sums = &mut sums[..BLOCK_ROWS * BLOCK_COLUMNS];
        assert!(pitch <= BLOCK_COLUMNS);
        // The sum of all results is finite only if each is, and costs one addition for each vector.
        let mut checksum = simd.splat(0.0);
        for (index, square) in squares.iter().enumerate() {
            // A result beyond the edge gets the slot of the next result, which then overwrites it.
            let mut slots = [[0; C]; L];
            for line in 0..results(L) {
                for column in 0..results(C) {
                    rows[count] = square.pixel(line, column);
                    slots[line][column] = count * pitch;
                    count += usize::from(rows[count] < Square::MISSING as usize);
                }
            }
            for vector in 0..pitch / S::LANES {
                let first = vector * S::LANES;
                let source = &planes[index * self.planes.row_pitch + vector * S::LANES..];
                let plane_pitch = checked_pitch::<S>(self.planes.pitch, L * C, source);
                let mut patch_sum = simd.splat(-0.0);
                both_axes!(simd.evaluate_transposed::<L, C>(results), all => results, |line, column| {
                    let start = (C * line + column) * plane_pitch;
                    // SAFETY: `checked_pitch` found a vector in each plane.
                    simd.load(unsafe { source.get_unchecked(start..start + S::LANES) })
                }, |line, column, result| {
                    patch_sum = simd.add(patch_sum, result);
                    let start = slots[line][column] + first;
                    // SAFETY: `sums` has a row of `pitch` for each element of `rows`, and a slot is such a row.
                    simd.store(result, unsafe { sums.get_unchecked_mut(start..start + S::LANES) })
                });
                checksum = simd.add(checksum, patch_sum);
            }
        }
        Transformed { rows: count, may_have_lost_results: simd.any(is_not_finite(simd, checksum)) }
    }
}

/// Cuts `panel` into the widths that a [`FixedWriter`] is compiled for.
#[inline(always)]
fn write_fixed<S: Simd>(
    simd: S,
    fixed: &mut FixedWriter<'_>,
    sums: &[f32],
    pitch: usize,
    rows: &[usize],
    panel: &Panel,
) {
    let mut first = 0;
    while first < panel.width {
        let width = if panel.width - first >= 4 * S::LANES { 4 * S::LANES } else { S::LANES.min(panel.width - first) };
        let part = Panel { column: panel.column + first, width, ..*panel };
        match width > S::LANES {
            true => fixed.write::<_, 4>(simd, &sums[first..], pitch, rows, &part),
            false => fixed.write::<_, 1>(simd, &sums[first..], pitch, rows, &part),
        }
        first += width;
    }
}
