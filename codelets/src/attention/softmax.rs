//! The masked softmax of a block of scores, and its gradient.

use std::ops::Range;

use tilewright_runtime::simd::{Simd, Stored, first_lanes, math, max_lanes};

use super::{BLOCK, Masks, Settings, Undefined};
use crate::tile::Scratch;

/// The queries that are worked on together, and what hides keys from them.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub first: usize,
    pub count: usize,
    /// How many keys any of them may see.
    pub seen: usize,
    pub masks: Masks<'a>,
}

impl Block<'_> {
    pub fn queries(&self) -> Range<usize> {
        self.first..self.first + self.count
    }
}

// The first two methods stay functions of their own, so that they are not compiled again for each element type.
impl Settings {
    /// Turns a block's scores into weights, and gives the factor that normalises each query's.
    #[inline(never)]
    pub(super) fn softmax<S: Simd>(&self, simd: S, scores: &mut Scratch<f32>, block: Block<'_>) -> [f32; BLOCK] {
        simd.enable(
            #[inline(always)]
            || self.weigh(simd, scores, block),
        )
    }

    /// Turns the weights' gradients, which have been multiplied by the factors, into those of the unscaled scores.
    #[inline(never)]
    pub(super) fn softmax_gradient<S: Simd>(
        &self,
        simd: S,
        weights: &mut Scratch<f32>,
        factors: &[f32],
        gradients: &mut Scratch<f32>,
        block: Block<'_>,
    ) {
        simd.enable(
            #[inline(always)]
            || self.slopes(simd, weights, factors, gradients, block),
        );
    }

    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, scores: &mut Scratch<f32>, block: Block<'_>) -> [f32; BLOCK] {
        let Block { first, count, seen, masks: Masks { mask, terms, condition } } = block;
        let lowest = simd.splat(f32::NEG_INFINITY);
        let zero = simd.splat(0.0);
        let scale = simd.splat(self.scale);
        let visible = |query: usize| if self.is_causal { seen.min(query + 1) } else { seen };
        let mut factors = [0.0; BLOCK];
        // The first pass masks the scores, and leaves each row's maximum in `factors`. Taking all rows before the second
        // pass lets a row start while the lanes of the one before are still being reduced.
        for (query, top) in (first..first + count).zip(&mut factors) {
            let row = scores.padded_row_mut(query - first);
            let last = (visible(query) - 1) / S::LANES * S::LANES;
            let mut largest = simd.splat(f32::MIN);
            let (whole, rest) = row.split_at_mut(last);
            macro_rules! pass {
                (|$score:ident, $key:ident| $masked:expr) => {{
                    for (vector, part) in whole.chunks_exact_mut(S::LANES).enumerate() {
                        let $score = simd.mul(simd.load(part), scale);
                        let $key = vector * S::LANES;
                        let score = $masked;
                        largest = simd.max(score, largest);
                        simd.store(score, part);
                    }
                    let $score = simd.mul(simd.load(rest), scale);
                    let $key = last;
                    $masked
                }};
            }
            let score = if condition.rows() > 0 {
                let terms = terms.row(query);
                let shown = condition.row(query);
                pass!(|score, key| {
                    let term = simd.load(&terms[key..]);
                    simd.select(simd.equal(u8::load(simd, &shown[key..]), zero), term, simd.add(score, term))
                })
            } else if terms.rows() > 0 {
                let terms = terms.row(query);
                pass!(|score, key| simd.add(score, simd.load(&terms[key..])))
            } else if mask.rows() > 0 {
                let shown = mask.row(query);
                pass!(|score, key| simd.select(simd.equal(u8::load(simd, &shown[key..]), zero), lowest, score))
            } else {
                pass!(|score, _key| score)
            };
            let score = simd.select(first_lanes(simd, visible(query) - last), score, lowest);
            simd.store(score, rest);
            *top = simd.first(max_lanes(simd, simd.max(score, largest)));
        }
        // The second pass takes the exponentials, and leaves each row's sum in `factors`.
        for (query, factor) in (first..first + count).zip(&mut factors) {
            let row = scores.padded_row_mut(query - first);
            let (row, hidden) =
                row[..seen.next_multiple_of(S::LANES)].split_at_mut(visible(query).next_multiple_of(S::LANES));
            let largest = simd.splat(*factor);
            let mut sum = zero;
            for part in row.chunks_exact_mut(S::LANES) {
                let power = math::decay(simd, simd.sub(simd.load(part), largest));
                sum = simd.add(sum, power);
                simd.store(power, part);
            }
            if !hidden.is_empty() {
                hidden.fill(0.0);
            }
            *factor = simd.first(simd.sum_lanes(sum));
            if self.undefined == Undefined::Zero && factor.is_nan() {
                row.fill(0.0);
                *factor = 0.0;
            }
        }
        let without_keys = if self.undefined == Undefined::Nan { f32::NAN } else { 0.0 };
        factors.map(|sum| if sum == 0.0 { without_keys } else { sum.recip() })
    }

    #[inline(always)]
    fn slopes<S: Simd>(
        &self,
        simd: S,
        weights: &mut Scratch<f32>,
        factors: &[f32],
        gradients: &mut Scratch<f32>,
        Block { first, seen, masks: Masks { condition, .. }, .. }: Block<'_>,
    ) {
        // No gradient passes a weight that equals `ignored`. No weight equals NaN, so that ignores none.
        let ignored = simd.splat(if self.undefined == Undefined::ZeroIfBlind { 0.0 } else { f32::NAN });
        let length = seen.next_multiple_of(S::LANES);
        let zero = simd.splat(0.0);
        let mut shifts = [0.0; BLOCK];
        for (index, (shift, factor)) in shifts.iter_mut().zip(factors).enumerate() {
            let weights = weights.padded_row_mut(index)[..length].chunks_exact(S::LANES);
            let row = gradients.padded_row_mut(index);
            if self.undefined != Undefined::ZeroIfBlind {
                // Neither the lanes past the last key nor weights that were replaced by zeros pass anything back.
                row[if *factor == 0.0 { 0 } else { seen }..length].fill(0.0);
            }
            let mut along = zero;
            for (weight, part) in weights.zip(row.chunks_exact_mut(S::LANES)) {
                let weight = simd.load(weight);
                let term = simd.select(simd.equal(weight, ignored), zero, simd.mul(weight, simd.load(part)));
                along = simd.add(along, term);
                simd.store(term, part);
            }
            *shift = -simd.first(simd.sum_lanes(along)) * factor;
        }
        for (index, &shift) in shifts[..factors.len()].iter().enumerate() {
            let weights = weights.padded_row_mut(index)[..length].chunks_exact(S::LANES);
            let row = gradients.padded_row_mut(index);
            for (weight, part) in weights.zip(row.chunks_exact_mut(S::LANES)) {
                let slope = simd.mul_add(simd.load(weight), simd.splat(shift), simd.load(part));
                simd.store(simd.mul(slope, simd.splat(self.scale)), part);
            }
        }
        if condition.rows() == 0 {
            return;
        }
        for index in 0..factors.len() {
            let row = gradients.padded_row_mut(index);
            let shown = &condition.row(first + index)[..seen];
            for (part, shown) in row.chunks_exact_mut(S::LANES).zip(shown.chunks(S::LANES)) {
                simd.store(simd.select(simd.equal(u8::load(simd, shown), zero), zero, simd.load(part)), part);
            }
        }
    }
}
