//! From planes of products to results.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

use super::fallback::{DirectSums, is_not_finite};
use super::line::Line;
use super::{Fallback, Form, Planes, Square, all, checked_pitch, results};
use crate::gemm::finish::{Finisher, Plain};
use crate::gemm::{Finish, Panel};

/// The rows and the columns that are finished at once.
const BLOCK: [usize; 2] = [16, 128];

/// Operands: as a [`Gemm`](crate::gemm::Gemm)'s, with the planes of products as A and the untransformed weights as B,
/// and then the source pixels.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collect {
    /// The shape of a patch.
    pub form: Form,
    /// The rows of the result that each row of a plane gives.
    pub squares: Vec<Square>,
    /// The columns of the result.
    pub width: usize,
    /// Where the planes lie.
    pub planes: Planes,
    /// What becomes of the results.
    pub finish: Finish,
    /// For the results that come out infinite or NaN.
    pub fallback: Fallback,
    /// The index of the source pixels among the operands.
    pub pixels_operand: usize,
}

/// What [`Collect::block`] has written.
struct Collected {
    rows: usize,
    /// If not, every result is finite.
    may_have_lost_results: bool,
}

impl Kernel for Collect {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let (mut finisher, mut rows) = (Finisher::new(cpu, &self.finish, operands)?, [0; BLOCK[0]]);
        let (sums, planes) = (operands.write::<f32>(0), operands.read::<f32>(1));
        let at_once = BLOCK[0] / self.form.results().iter().product::<usize>();
        for (block, squares) in self.squares.chunks(at_once).enumerate() {
            for column in (0..self.width).step_by(BLOCK[1]) {
                let panel = Panel { a: 0, b: 0, column, width: BLOCK[1].min(self.width - column) };
                let pitch = panel.width.next_multiple_of(cpu.target().lanes());
                let (planes, target, list) =
                    (&planes[block * at_once * self.planes.row_pitch + column..], &mut *sums, &mut rows);
                let collected = with_form!(self.form, |L, C| with_simd!(cpu, |simd| {
                    self.block::<_, L, C>(simd, squares, planes, pitch, target, list)
                }));
                if collected.may_have_lost_results {
                    let direct = DirectSums {
                        cpu,
                        form: self.form,
                        layout: &self.fallback,
                        pixels: operands.read(self.pixels_operand),
                        weights: operands.read(2),
                    };
                    direct.repair(squares, block * at_once, column, sums, pitch);
                }
                let (sums, rows) = (&*sums, &rows[..collected.rows]);
                match &mut finisher {
                    Finisher::Strips(strips) => strips.finish(sums, pitch, rows, &panel)?,
                    Finisher::Plain(plain) => with_simd!(cpu, |simd| finish(simd, plain, sums, pitch, rows, &panel)),
                }
            }
        }
        Ok(())
    }
}

impl Collect {
    /// The size of the first operand.
    pub const SCRATCH_BYTES: usize = BLOCK[0] * BLOCK[1] * size_of::<f32>();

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
        rows: &mut [usize; BLOCK[0]],
    ) -> Collected {
        let (mut count, sums) = (0, &mut sums[..BLOCK[0] * BLOCK[1]]);
        assert!(pitch <= BLOCK[1]);
        // The sum of all results is finite only if each is, and costs one addition for each vector.
        let mut checksum = simd.splat(0.0);
        for (index, square) in squares.iter().enumerate() {
            // A result that does not exist is written where the next one goes, and so before it.
            let mut slots = [[0; C]; L];
            for line in 0..results(L) {
                for column in 0..results(C) {
                    (rows[count], slots[line][column]) = (square.pixel(line, column), count * pitch);
                    count += usize::from(rows[count] < Square::MISSING as usize);
                }
            }
            for vector in 0..pitch / S::LANES {
                let (first, source) = (vector * S::LANES, &planes[index * self.planes.row_pitch + vector * S::LANES..]);
                let plane_pitch = checked_pitch::<S>(self.planes.pitch, L * C, source);
                let mut patch_sum = simd.splat(-0.0);
                both_axes!(simd.moments::<L, C>(results), all => results, |line, column| {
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
        Collected { rows: count, may_have_lost_results: simd.any(is_not_finite(simd, checksum)) }
    }
}

#[inline(always)]
fn finish<S: Simd>(simd: S, plain: &mut Plain<'_>, sums: &[f32], pitch: usize, rows: &[usize], panel: &Panel) {
    let mut first = 0;
    while first < panel.width {
        let width = if panel.width - first >= 4 * S::LANES { 4 * S::LANES } else { S::LANES.min(panel.width - first) };
        let part = Panel { column: panel.column + first, width, ..*panel };
        match width > S::LANES {
            true => plain.finish::<_, 4>(simd, &sums[first..], pitch, rows, &part),
            false => plain.finish::<_, 1>(simd, &sums[first..], pitch, rows, &part),
        }
        first += width;
    }
}
