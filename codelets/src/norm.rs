//! Layer norm and RMS norm over contiguous rows, and their input's gradient.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_float, with_simd};

use crate::long_sum::SPAN_STEPS;
use crate::reduce::{Reduction, load_or};

/// Operands: the rows, an `f32` weight for each column, then one of:
///
/// - an `f32` bias for each column, the results, and each row's mean and reciprocal deviation;
/// - the results' gradient, the rows' gradient, and those two statistics.
#[derive(Debug, Serialize, Deserialize)]
pub struct Norm {
    /// The type of the rows and of the gradients.
    pub dtype: DType,
    /// The elements in a row: at least 1.
    pub length: usize,
    /// Whether the mean is subtracted, as in layer norm. For RMS norm it counts as zero.
    pub centres: bool,
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether it gives the gradient.
    pub is_gradient: bool,
}

impl Kernel for Norm {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        with_float!(self.dtype, |T| match self.is_gradient {
            true => with_simd!(cpu, |simd| self.gradient::<_, T>(simd, operands)),
            false => with_simd!(cpu, |simd| self.forward::<_, T>(simd, operands)),
        });
        Ok(())
    }
}

/// Runs `$body` for the start and the width of each vector of a row. The body is expanded twice, so that the loop over
/// whole vectors has a constant width.
macro_rules! each_vector {
    ($S:ident, $length:expr, |$at:ident, $width:ident| $body:block) => {
        let whole = $length / $S::LANES * $S::LANES;
        for $at in (0..whole).step_by($S::LANES) {
            let $width = $S::LANES;
            $body
        }
        if whole < $length {
            let $at = whole;
            let $width = $length - whole;
            $body
        }
    };
}

/// As `each_vector`, for a `$body` that adds to the vectors `$sums`. A long row is summed in spans.
macro_rules! sum_vectors {
    ($simd:ident, $S:ident, $length:expr, [$($sums:ident),*], |$at:ident, $width:ident| $body:block) => {
        let mut start = 0;
        while start < $length {
            let span_length = ($length - start).min(SPAN_STEPS * $S::LANES);
            let earlier = [$(std::mem::replace(&mut $sums, $simd.splat(0.0))),*];
            each_vector!($S, span_length, |offset, $width| {
                let $at = start + offset;
                $body
            });
            for (sum, earlier) in [$(&mut $sums),*].into_iter().zip(earlier) {
                *sum = $simd.add(earlier, *sum);
            }
            start += span_length;
        }
    };
}

impl Norm {
    #[inline(always)]
    fn forward<S: Simd, T: Stored>(&self, simd: S, operands: &Operands<'_>) {
        let rows = operands.read::<T>(0);
        let weights = operands.read::<f32>(1);
        let biases = operands.read::<f32>(2);
        let results = operands.write::<T>(3);
        let means = operands.write::<f32>(4);
        let factors = operands.write::<f32>(5);
        let count = simd.splat(self.length as f32);
        for (index, (row, results)) in rows.chunks(self.length).zip(results.chunks_mut(self.length)).enumerate() {
            let mean = if self.centres { simd.div(Reduction::Sum.of_slice(simd, row), count) } else { simd.splat(0.0) };
            let mut squares = simd.splat(0.0);
            sum_vectors!(simd, S, self.length, [squares], |at, width| {
                let deviation = simd.sub(load_or(simd, &row[at..at + width], simd.first(mean)), mean);
                squares = simd.mul_add(deviation, deviation, squares);
            });
            let variance = simd.add(simd.div(simd.sum_lanes(squares), count), simd.splat(self.epsilon));
            let factor = simd.div(simd.splat(1.0), simd.sqrt(variance));
            means[index] = simd.first(mean);
            factors[index] = simd.first(factor);
            each_vector!(S, self.length, |at, width| {
                let normal = simd.mul(simd.sub(T::load(simd, &row[at..at + width]), mean), factor);
                let value =
                    simd.mul_add(normal, simd.load(&weights[at..at + width]), simd.load(&biases[at..at + width]));
                T::store(simd, value, &mut results[at..at + width]);
            });
        }
    }

    #[inline(always)]
    fn gradient<S: Simd, T: Stored>(&self, simd: S, operands: &Operands<'_>) {
        let rows = operands.read::<T>(0);
        let weights = operands.read::<f32>(1);
        let seeds = operands.read::<T>(2);
        let results = operands.write::<T>(3);
        let means = operands.read::<f32>(4);
        let factors = operands.read::<f32>(5);
        let count = simd.splat(self.length as f32);
        let zero = simd.splat(0.0);
        for (index, (row, results)) in rows.chunks(self.length).zip(results.chunks_mut(self.length)).enumerate() {
            let mean = simd.splat(means[index]);
            let factor = simd.splat(factors[index]);
            let seeds = &seeds[index * self.length..];
            macro_rules! terms {
                ($at:ident, $width:ident) => {
                    (
                        simd.mul(simd.sub(load_or(simd, &row[$at..$at + $width], means[index]), mean), factor),
                        simd.mul(T::load(simd, &seeds[$at..$at + $width]), simd.load(&weights[$at..$at + $width])),
                    )
                };
            }
            let mut total = zero;
            let mut along = zero;
            sum_vectors!(simd, S, self.length, [total, along], |at, width| {
                let (normal, seed) = terms!(at, width);
                total = simd.add(total, seed);
                along = simd.mul_add(seed, normal, along);
            });
            let shift = if self.centres { simd.div(simd.sum_lanes(total), count) } else { zero };
            let slope = simd.div(simd.sum_lanes(along), count);
            each_vector!(S, self.length, |at, width| {
                let (normal, seed) = terms!(at, width);
                T::store(
                    simd,
                    simd.mul(simd.sub(seed, simd.mul_add(normal, slope, shift)), factor),
                    &mut results[at..at + width],
                );
            });
        }
    }
}
