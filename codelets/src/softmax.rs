//! Softmax and cross-entropy over contiguous rows.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored, math};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_float, with_simd};

use crate::index::Indices;
use crate::long_sum::SPAN_STEPS;
use crate::reduce::{Reduction, load_or};

/// Operands: scratch for a row of `f32` in whole vectors, the rows, and the results.
#[derive(Debug, Serialize, Deserialize)]
pub struct Softmax {
    /// The type of the rows and the results.
    pub dtype: DType,
    /// The elements in a row: at least 1.
    pub length: usize,
    /// Whether the results are logarithms.
    pub logarithm: bool,
}

/// The row's maximum, and the sum of `exp(x - maximum)`. The exponentials are stored in `keep`, unless that is empty.
#[inline(always)]
fn exponentials<S: Simd, T: Stored>(simd: S, row: &[T], keep: &mut [f32]) -> (S::Vector, S::Vector) {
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

impl Kernel for Softmax {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        with_float!(self.dtype, |T| with_simd!(cpu, |simd| {
            self.rows::<_, T>(simd, operands.write(0), operands.read(1), operands.write(2))
        }));
        Ok(())
    }
}

impl Softmax {
    #[inline(always)]
    fn rows<S: Simd, T: Stored>(&self, simd: S, powers: &mut [f32], input: &[T], output: &mut [T]) {
        for (row, results) in input.chunks(self.length).zip(output.chunks_mut(self.length)) {
            let (largest, sum) = exponentials(simd, row, powers);
            if self.logarithm {
                let log_sum = math::ln(simd, sum);
                for (part, results) in row.chunks(S::LANES).zip(results.chunks_mut(S::LANES)) {
                    T::store(simd, simd.sub(simd.sub(T::load(simd, part), largest), log_sum), results);
                }
            } else {
                let scale = simd.div(simd.splat(1.0), sum);
                for (part, results) in powers.chunks(S::LANES).zip(results.chunks_mut(S::LANES)) {
                    T::store(simd, simd.mul(simd.load(part), scale), results);
                }
            }
        }
    }
}

/// Operands: rows of logits, their labels, and three `f32` for each row: the loss, the largest logit, and the
/// logarithm of the sum of exponentials below it. The gradient needs the last two.
#[derive(Debug, Serialize, Deserialize)]
pub struct CrossEntropy {
    /// The type of the logits.
    pub dtype: DType,
    /// The labels. Their limit is the length of a row.
    pub labels: Indices,
}

impl Kernel for CrossEntropy {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let labels = operands.read::<u8>(1);
        let length = self.labels.limit;
        let [losses, maxima, log_sums] = [2, 3, 4].map(|index| operands.write::<f32>(index));
        with_float!(self.dtype, |T| with_simd!(cpu, |simd| {
            let logits = operands.read::<T>(0);
            for (index, loss) in losses.iter_mut().enumerate() {
                let label = self.labels.get(labels, index)?;
                let row = &logits[index * length..][..length];
                let (largest, sum) = exponentials(simd, row, &mut []);
                maxima[index] = simd.first(largest);
                log_sums[index] = simd.first(math::ln(simd, sum));
                *loss = log_sums[index] - (row[label].widen(simd) - maxima[index]);
            }
            Ok(())
        }))
    }
}
