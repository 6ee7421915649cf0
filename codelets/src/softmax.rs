//! Softmax and cross-entropy over rows.

use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, load, load_or, math, store};
use tilewright_runtime::{Float, Result, View, ViewMut};

use crate::index::Indices;
use crate::long_sum::SPAN_STEPS;
use crate::reduce::Reduction;
use crate::tile::Scratch;

/// The row's maximum, and the sum of `exp(x - maximum)`. The exponentials are stored in `keep`, unless that is empty.
#[codelet(helper)]
fn exponentials<S: Simd, T: Float>(simd: S, row: &[T], keep: &mut [f32]) -> (S::Vector, S::Vector) {
    let largest = Reduction::Max.of_slice(simd, row);
    let mut sum = simd.splat(0.0);
    let mut start = 0;
    for span in row.chunks(SPAN_STEPS * S::LANES) {
        let mut span_sum = simd.splat(0.0);
        for part in span.chunks(S::LANES) {
            let power = math::exp(simd, simd.sub(load_or(simd, part, f32::NEG_INFINITY), largest));
            span_sum = simd.add(span_sum, power);
            if !keep.is_empty() {
                simd.store(power, &mut keep[start..][..S::LANES]);
            }
            start += S::LANES;
        }
        sum = simd.add(sum, span_sum);
    }
    (largest, simd.sum_lanes(sum))
}

/// The softmax of each row, or its logarithm. A row has at least one element.
#[codelet(overwrites)]
pub(crate) fn softmax<S: Simd, T: Float>(
    simd: S,
    logits: View<T>,
    mut results: ViewMut<T>,
    #[size(1, logits.columns())] mut powers: Scratch<f32>,
    logarithm: bool,
) {
    let powers = powers.padded_row_mut(0);
    for (row, results) in logits.iter().zip(results.iter_mut()) {
        let (largest, sum) = exponentials(simd, row, powers);
        if logarithm {
            let log_sum = math::ln(simd, sum);
            for (part, results) in row.chunks(S::LANES).zip(results.chunks_mut(S::LANES)) {
                store(simd, simd.sub(simd.sub(load(simd, part), largest), log_sum), results);
            }
        } else {
            let scale = simd.div(simd.splat(1.0), sum);
            for (part, results) in powers.chunks(S::LANES).zip(results.chunks_mut(S::LANES)) {
                store(simd, simd.mul(simd.load(part), scale), results);
            }
        }
    }
}

/// The loss of each row of logits, its largest logit, and the logarithm of the sum of exponentials below that. The
/// gradient needs the last two. `labels` has the bytes of one row of `indices`, and each result has one row too.
#[codelet(overwrites)]
pub(crate) fn cross_entropy<T: Float>(
    simd: impl Simd,
    logits: View<T>,
    labels: View<u8>,
    mut losses: ViewMut<f32>,
    mut maxima: ViewMut<f32>,
    mut log_sums: ViewMut<f32>,
    indices: &Indices,
) -> Result {
    for (index, row) in logits.iter().enumerate() {
        let label = indices.get(labels.row(0), index)?;
        let (largest, sum) = exponentials(simd, row, &mut []);
        let largest = simd.first(largest);
        let log_sum = simd.first(math::ln(simd, sum));
        maxima[[0, index]] = largest;
        log_sums[[0, index]] = log_sum;
        losses[[0, index]] = log_sum - (row[label].to_f32() - largest);
    }
    Ok(())
}
