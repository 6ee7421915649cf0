//! Layer norm and RMS norm over contiguous rows with their input's gradient, and the sums of a batch norm.

use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, load, load_or, store};
use tilewright_runtime::{Float, View, ViewMut};

use crate::long_sum::SPAN_STEPS;
use crate::reduce::{Combine, Items, Sum};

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

/// Normalises each row, which has at least one element, and gives its mean and its reciprocal deviation. Those, the
/// weights and the biases are one row each. Unless it `centres`, the mean counts as zero, as in RMS norm.
#[codelet(overwrites)]
pub(crate) fn norm<S: Simd, T: Float>(
    simd: S,
    rows: View<T>,
    weights: View<f32>,
    biases: View<f32>,
    mut results: ViewMut<T>,
    mut means: ViewMut<f32>,
    mut factors: ViewMut<f32>,
    centres: bool,
    epsilon: f32,
) {
    let length = rows.columns();
    let count = simd.splat(length as f32);
    let (weights, biases) = (weights.row(0), biases.row(0));
    for (index, (row, results)) in rows.iter().zip(results.iter_mut()).enumerate() {
        let mean = if centres { simd.div(Sum::of_slice(simd, row), count) } else { simd.splat(0.0) };
        let mut squares = simd.splat(0.0);
        sum_vectors!(simd, S, length, [squares], |at, width| {
            let deviation = simd.sub(load_or(simd, &row[at..at + width], simd.first(mean)), mean);
            squares = simd.mul_add(deviation, deviation, squares);
        });
        let variance = simd.add(simd.div(simd.sum_lanes(squares), count), simd.splat(epsilon));
        let factor = simd.div(simd.splat(1.0), simd.sqrt(variance));
        means[[0, index]] = simd.first(mean);
        factors[[0, index]] = simd.first(factor);
        each_vector!(S, length, |at, width| {
            let normal = simd.mul(simd.sub(load(simd, &row[at..at + width]), mean), factor);
            let value = simd.mul_add(normal, simd.load(&weights[at..at + width]), simd.load(&biases[at..at + width]));
            store(simd, value, &mut results[at..at + width]);
        });
    }
}

/// The gradient of the rows of [`norm()`], where `seeds` is that of its results.
#[codelet(overwrites)]
pub(crate) fn norm_gradient<S: Simd, T: Float>(
    simd: S,
    rows: View<T>,
    weights: View<f32>,
    seeds: View<T>,
    means: View<f32>,
    factors: View<f32>,
    mut results: ViewMut<T>,
    centres: bool,
) {
    let length = rows.columns();
    let count = simd.splat(length as f32);
    let zero = simd.splat(0.0);
    let (weights, means, factors) = (weights.row(0), means.row(0), factors.row(0));
    for (index, (row, results)) in rows.iter().zip(results.iter_mut()).enumerate() {
        let mean = simd.splat(means[index]);
        let factor = simd.splat(factors[index]);
        let seeds = seeds.row(index);
        macro_rules! terms {
            ($at:ident, $width:ident) => {
                (
                    simd.mul(simd.sub(load_or(simd, &row[$at..$at + $width], means[index]), mean), factor),
                    simd.mul(load(simd, &seeds[$at..$at + $width]), simd.load(&weights[$at..$at + $width])),
                )
            };
        }
        let mut total = zero;
        let mut along = zero;
        sum_vectors!(simd, S, length, [total, along], |at, width| {
            let (normal, seed) = terms!(at, width);
            total = simd.add(total, seed);
            along = simd.mul_add(seed, normal, along);
        });
        let shift = if centres { simd.div(simd.sum_lanes(total), count) } else { zero };
        let slope = simd.div(simd.sum_lanes(along), count);
        each_vector!(S, length, |at, width| {
            let (normal, seed) = terms!(at, width);
            let gradient = simd.mul(simd.sub(seed, simd.mul_add(normal, slope, shift)), factor);
            store(simd, gradient, &mut results[at..at + width]);
        });
    }
}

/// For each item and each column, the sum of `a - a_centres`, and that of its product with `b - b_centres`.
#[codelet(overwrites)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn channel_sums<S: Simd, T: Float>(
    simd: S,
    a: View<T>,
    b: View<T>,
    a_centres: View<f32>,
    b_centres: View<f32>,
    mut sums: ViewMut<f32>,
    mut product_sums: ViewMut<f32>,
    items: Items,
) {
    let channels = a.columns();
    let [a, b] = [a, b].map(|side| side.as_slice().expect("the rows follow one another"));
    for (item, (sums, product_sums)) in sums.iter_mut().zip(product_sums.iter_mut()).enumerate() {
        let rows = items.rows(item);
        let sides = [a, b].map(|side| &side[rows.start * channels..rows.end * channels]);
        let centres = [a_centres.row(0), b_centres.row(0)];
        let mut first = 0;
        while first + 2 * S::LANES <= channels {
            sum_columns::<S, T, 2>(simd, sides, centres, first..first + 2 * S::LANES, [sums, product_sums]);
            first += 2 * S::LANES;
        }
        while first < channels {
            sum_columns::<S, T, 1>(simd, sides, centres, first..channels.min(first + S::LANES), [sums, product_sums]);
            first += S::LANES;
        }
    }
}

/// Up to `VECTORS` vectors of the columns of [`channel_sums()`].
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
fn sum_columns<S: Simd, T: Float, const VECTORS: usize>(
    simd: S,
    [a, b]: [&[T]; 2],
    centres: [&[f32]; 2],
    columns: std::ops::Range<usize>,
    results: [&mut [f32]; 2],
) {
    let mut centre = [[simd.splat(0.0); VECTORS]; 2];
    for side in 0..2 {
        for vector in 0..VECTORS {
            centre[side][vector] = simd.load(&centres[side][columns.clone()][vector * S::LANES..]);
        }
    }
    let mut totals = [[simd.splat(0.0); VECTORS]; 2];
    for (a, b) in a.chunks_exact(centres[0].len()).zip(b.chunks_exact(centres[0].len())) {
        for vector in 0..VECTORS {
            let a = simd.sub(load(simd, &a[columns.clone()][vector * S::LANES..]), centre[0][vector]);
            let b = simd.sub(load(simd, &b[columns.clone()][vector * S::LANES..]), centre[1][vector]);
            totals[0][vector] = simd.add(totals[0][vector], a);
            totals[1][vector] = simd.add(totals[1][vector], simd.mul(a, b));
        }
    }
    for side in 0..2 {
        for vector in 0..VECTORS {
            simd.store(totals[side][vector], &mut results[side][columns.clone()][vector * S::LANES..]);
        }
    }
}
