//! The running softmax. Each chunk of keys is weighed against its own largest score, and then joined to those before it.

use tilewright_runtime::simd::{Simd, math};
use tilewright_runtime::{View, ViewMut};

use super::{BLOCK, Undefined};

/// For each row of a block, its largest score so far, and the sum of `exp(score - largest)`.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub maxima: [f32; BLOCK],
    pub sums: [f32; BLOCK],
}

impl Totals {
    /// Those of no keys. Joining them changes no bit.
    pub const EMPTY: Self = Self { maxima: [f32::MIN; BLOCK], sums: [0.0; BLOCK] };

    /// Joins the `next` chunk. `weighted` and `addend` are the sums of the weighted values, in padded scratch memory.
    #[inline(never)]
    pub fn join<S: Simd>(&mut self, simd: S, weighted: &mut ViewMut<f32>, next: &Self, addend: View<f32>) {
        simd.enable(
            #[inline(always)]
            || {
                let mut factors = [[0.0; BLOCK]; 2];
                for row in (0..weighted.rows()).step_by(S::LANES) {
                    let maxima = [simd.load(&self.maxima[row..]), simd.load(&next.maxima[row..])];
                    let largest = simd.max(maxima[0], maxima[1]);
                    let old = math::decay(simd, simd.sub(maxima[0], largest));
                    let new = math::decay(simd, simd.sub(maxima[1], largest));
                    let kept = simd.mul(simd.load(&self.sums[row..]), old);
                    simd.store(simd.mul_add(simd.load(&next.sums[row..]), new, kept), &mut self.sums[row..]);
                    simd.store(largest, &mut self.maxima[row..]);
                    simd.store(old, &mut factors[0][row..]);
                    simd.store(new, &mut factors[1][row..]);
                }
                for (row, addend) in addend.iter().enumerate() {
                    let [old, new] = [simd.splat(factors[0][row]), simd.splat(factors[1][row])];
                    let parts = weighted.padded_row_mut(row).chunks_exact_mut(S::LANES);
                    for (part, addend) in parts.zip(addend.chunks(S::LANES)) {
                        simd.store(simd.mul_add(simd.load(addend), new, simd.mul(simd.load(part), old)), part);
                    }
                }
            },
        );
    }

    /// What normalises each row.
    pub fn factors(&self, undefined: Undefined) -> [f32; BLOCK] {
        let without_keys = if undefined == Undefined::Nan { f32::NAN } else { 0.0 };
        let factor = |sum: f32| match sum {
            0.0 => without_keys,
            _ if undefined == Undefined::Zero && sum.is_nan() => 0.0,
            _ => sum.recip(),
        };
        self.sums.map(factor)
    }

    /// Writes them to the first two columns of `target`.
    pub fn store(&self, mut target: ViewMut<f32>) {
        for (row, pair) in target.iter_mut().enumerate() {
            pair.copy_from_slice(&[self.maxima[row], self.sums[row]]);
        }
    }

    /// The reverse of [`Self::store`].
    pub fn load(source: View<f32>) -> Self {
        let mut totals = Self::EMPTY;
        for (row, pair) in source.iter().enumerate() {
            totals.maxima[row] = pair[0];
            totals.sums[row] = pair[1];
        }
        totals
    }
}

/// Multiplies each row of padded scratch memory by its factor.
#[inline(never)]
pub(super) fn scale_rows<S: Simd>(simd: S, mut rows: ViewMut<f32>, factors: &[f32]) {
    simd.enable(
        #[inline(always)]
        || {
            for (row, &factor) in factors[..rows.rows()].iter().enumerate() {
                for part in rows.padded_row_mut(row).chunks_exact_mut(S::LANES) {
                    simd.store(simd.mul(simd.load(part), simd.splat(factor)), part);
                }
            }
        },
    );
}
