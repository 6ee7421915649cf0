//! Direct sums in place of the results that Winograd's method leaves infinite or NaN.
//!
//! The transforms mix all pixels of a patch, and count on those outside a result's window to cancel. A NaN or an
//! infinity does not cancel, so it would reach results that do not depend on it, and infinities would turn into NaN.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored};
use tilewright_runtime::{Cpu, DType, with_float, with_simd};

use super::{Form, Square};
use crate::gemm::pack::rounded;

/// Where the terms of an [`OutputTransform`](super::OutputTransform)'s results are, before any transform.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fallback {
    /// The source pixels, with a square for each patch and layer.
    pub squares: Arc<[Square]>,
    /// The kernel's size along a third axis.
    pub layers: usize,
    /// The pixels' type, of 16 or 32 bits.
    pub dtype: DType,
    /// The type that they are rounded to.
    pub round: DType,
    /// The elements of a pixel.
    pub pixel_step: usize,
    /// The channels that are summed.
    pub channels: Range<usize>,
    /// The columns of a panel of the weights, in whole vectors.
    pub panel_width: usize,
}

/// A [`Fallback`] with its operands.
pub(super) struct DirectSums<'a> {
    pub cpu: Cpu,
    pub form: Form,
    pub layout: &'a Fallback,
    pub pixels: &'a [u8],
    /// As `[panels, layers, taps, channels, panel_width]`.
    pub weights: &'a [f32],
}

/// Which result of which patch.
#[derive(Clone, Copy)]
struct Position {
    patch: usize,
    line: usize,
    column: usize,
}

impl DirectSums<'_> {
    /// Replaces the elements of `sums` that are not finite. It has a row of `pitch` for each result of `squares` that
    /// exists, and starts at `first_patch` and `first_column`.
    #[cold]
    pub fn repair(&self, squares: &[Square], first_patch: usize, first_column: usize, sums: &mut [f32], pitch: usize) {
        let [lines, columns] = self.form.results();
        let mut rows = sums.chunks_mut(pitch);
        for (patch, square) in (first_patch..).zip(squares) {
            let all = (0..lines * columns).map(|at| Position { patch, line: at / columns, column: at % columns });
            let existing = all.filter(|at| square.pixel(at.line, at.column) < Square::MISSING as usize);
            for (position, row) in existing.zip(&mut rows) {
                with_simd!(self.cpu, |simd| self.repair_row(simd, position, first_column, row));
            }
        }
    }

    #[inline(always)]
    fn repair_row<S: Simd>(&self, simd: S, position: Position, first_column: usize, row: &mut [f32]) {
        for (vector, sums) in row.chunks_exact_mut(S::LANES).enumerate() {
            let old = simd.load(sums);
            let is_lost = is_not_finite(simd, old);
            if simd.any(is_lost) {
                let direct = self.sum(simd, position, first_column + vector * S::LANES);
                simd.store(simd.select(is_lost, direct, old), sums);
            }
        }
    }

    /// One vector of one result, from its own window alone.
    #[inline(always)]
    fn sum<S: Simd>(&self, simd: S, position: Position, first_column: usize) -> S::Vector {
        let &Fallback { layers, pixel_step, ref channels, panel_width, .. } = self.layout;
        let [tap_lines, tap_columns] = self.form.taps();
        let taps = tap_lines * tap_columns;
        let tap_pitch = channels.len() * panel_width;
        let panel =
            &self.weights[first_column / panel_width * layers * taps * tap_pitch + first_column % panel_width..];
        let mut sum = simd.splat(0.0);
        for index in 0..layers * taps {
            let square = &self.layout.squares[position.patch * layers + index / taps];
            let tap = index % taps;
            let pixel = square.pixel(position.line + tap / tap_columns, position.column + tap % tap_columns);
            if pixel >= Square::MISSING as usize {
                continue;
            }
            for first in (0..channels.len()).step_by(S::LANES) {
                let count = S::LANES.min(channels.len() - first);
                let terms = self.terms(simd, pixel * pixel_step + channels.start + first, count);
                for (channel, &term) in (first..).zip(&terms[..count]) {
                    let weights = simd.load(&panel[index * tap_pitch + channel * panel_width..]);
                    sum = simd.mul_add(simd.splat(term), weights, sum);
                }
                // Nothing can change a NaN. Stopping here keeps a tensor that is all NaN from being slow.
                if !simd.any(simd.equal(sum, sum)) {
                    return sum;
                }
            }
        }
        sum
    }

    /// Up to a vector of the pixels' elements, rounded.
    #[inline(always)]
    fn terms<S: Simd>(&self, simd: S, start: usize, count: usize) -> [f32; MAX_LANES] {
        let &Fallback { dtype, round, .. } = self.layout;
        let vector = with_float!(dtype, |T| {
            let elements: &[T] = bytemuck::cast_slice(self.pixels);
            rounded::<S, T>(simd, T::load(simd, &elements[start..start + count]), dtype, round)
        });
        let mut terms = [0.0; MAX_LANES];
        simd.store(vector, &mut terms);
        terms
    }
}

/// True in the lanes that hold a NaN or an infinity.
#[inline(always)]
pub(super) fn is_not_finite<S: Simd>(simd: S, vector: S::Vector) -> S::Mask {
    simd.not(simd.equal(simd.sub(vector, vector), simd.splat(0.0)))
}
