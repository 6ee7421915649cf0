//! Softmax and cross-entropy over rows.

use tilewright_macros::codelet;
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, load, load_or, math, store};
use tilewright_runtime::{Float, Result, View, ViewMut};

use crate::index::Indices;
use crate::long_sum::SPAN_STEPS;
use crate::reduce::{Combine, Max};
use crate::strip::gather;
use crate::tile::Scratch;

/// The row's maximum, and the sum of `exp(x - maximum)`. The exponentials are stored in `keep`, unless that is empty.
#[codelet(helper)]
fn exponentials<S: Simd, T: Float>(simd: S, row: &[T], keep: &mut [f32]) -> (S::Vector, S::Vector) {
    let largest = Max::of_slice(simd, row);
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
pub(crate) fn cross_entropy<S: Simd, T: Float + Stored>(
    simd: S,
    logits: View<T>,
    labels: View<u8>,
    mut losses: ViewMut<f32>,
    mut maxima: ViewMut<f32>,
    mut log_sums: ViewMut<f32>,
    indices: &Indices,
) -> Result {
    let (maxima, log_sums) = (maxima.row_mut(0), log_sums.row_mut(0));
    let classes = logits.columns();
    if let Some(all) = logits.as_slice().filter(|_| (1..S::LANES).contains(&classes)) {
        // A row would not fill a vector, so each lane takes a row of its own.
        let results = maxima.chunks_mut(S::LANES).zip(log_sums.chunks_mut(S::LANES));
        for (rows, (maxima, log_sums)) in all.chunks(classes * S::LANES).zip(results) {
            let mut columns = [simd.splat(0.0); MAX_LANES];
            let mut largest = simd.splat(f32::NEG_INFINITY);
            for (class, column) in columns[..classes].iter_mut().enumerate() {
                *column = gather(simd, &rows[class..], classes, maxima.len());
                largest = math::maximum(simd, largest, *column);
            }
            let mut sum = simd.splat(0.0);
            for &column in &columns[..classes] {
                sum = simd.add(sum, math::exp(simd, simd.sub(column, largest)));
            }
            simd.store(largest, maxima);
            simd.store(math::ln(simd, sum), log_sums);
        }
    } else {
        for (index, row) in logits.iter().enumerate() {
            let (largest, sum) = exponentials(simd, row, &mut []);
            maxima[index] = simd.first(largest);
            log_sums[index] = simd.first(math::ln(simd, sum));
        }
    }
    for (index, (row, loss)) in logits.iter().zip(losses.row_mut(0)).enumerate() {
        let label = indices.get(labels.row(0), index)?;
        *loss = log_sums[index] - (row[label].to_f32() - maxima[index]);
    }
    Ok(())
}
