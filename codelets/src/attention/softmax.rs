//! The masked softmax of a block of scores, and its gradient.

use std::ops::Range;

use tilewright_runtime::View;
use tilewright_runtime::simd::{Simd, Stored, first_lanes, math, max_lanes};

use super::totals::Totals;
use super::visibility::Visibility;
use super::{BLOCK, Masks, Settings, Undefined};
use crate::tile::Scratch;

/// Scores with a column for each of some keys, and a row for each of some queries in one head after the other.
pub(super) struct Block {
    pub queries: Range<usize>,
    pub heads: usize,
    pub keys: Range<usize>,
}

impl Block {
    pub fn rows(&self) -> usize {
        self.heads * self.queries.len()
    }

    /// The query of each row, and the columns that its position lets it see.
    #[inline(always)]
    fn visible<'a>(&'a self, visibility: &'a Visibility) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.queries.clone().cycle().take(self.rows()).map(|query| {
            let own = visibility.keys_of(query);
            let column = |key: usize| key.min(self.keys.end).saturating_sub(self.keys.start);
            (query, column(own.start)..column(own.end))
        })
    }
}

// The first two methods stay functions of their own, so that they are not compiled again for each element type.
impl Settings {
    /// Turns a block's scores into weights that are not yet normalised.
    #[inline(never)]
    pub(super) fn softmax<S: Simd>(
        &self,
        simd: S,
        visibility: &Visibility,
        scores: &mut Scratch<f32>,
        block: &Block,
    ) -> Totals {
        simd.enable(
            #[inline(always)]
            || self.weigh(simd, visibility, scores, block),
        )
    }

    /// Turns the weights' gradients, which have been multiplied by the factors, into those of the unscaled scores.
    #[inline(never)]
    pub(super) fn softmax_gradient<S: Simd>(
        &self,
        simd: S,
        condition: View<u8>,
        weights: &mut Scratch<f32>,
        factors: &[f32],
        gradients: &mut Scratch<f32>,
        block: &Block,
    ) {
        simd.enable(
            #[inline(always)]
            || self.slopes(simd, condition, weights, factors, gradients, block),
        );
    }

    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, visibility: &Visibility, scores: &mut Scratch<f32>, block: &Block) -> Totals {
        let Masks { mask, terms, condition } = visibility.masks;
        let first_key = block.keys.start;
        let lowest = simd.splat(f32::NEG_INFINITY);
        let zero = simd.splat(0.0);
        let scale = simd.splat(self.scale);
        let mut totals = Totals::EMPTY;
        // The first pass masks the scores, and finds each row's maximum. Taking all rows before the second pass lets a
        // row start while the lanes of the one before are still being reduced.
        for (index, (query, visible)) in block.visible(visibility).enumerate() {
            if visible.is_empty() {
                continue;
            }
            let row = scores.padded_row_mut(index);
            let last = (visible.end - 1) / S::LANES * S::LANES;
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
                let terms = &terms.row(query)[first_key..];
                let shown = &condition.row(query)[first_key..];
                pass!(|score, key| {
                    let term = simd.load(&terms[key..]);
                    simd.select(simd.equal(u8::load(simd, &shown[key..]), zero), term, simd.add(score, term))
                })
            } else if terms.rows() > 0 {
                let terms = &terms.row(query)[first_key..];
                pass!(|score, key| simd.add(score, simd.load(&terms[key..])))
            } else if mask.rows() > 0 {
                let shown = &mask.row(query)[first_key..];
                pass!(|score, key| simd.select(simd.equal(u8::load(simd, &shown[key..]), zero), lowest, score))
            } else {
                pass!(|score, _key| score)
            };
            let score = simd.select(first_lanes(simd, visible.end - last), score, lowest);
            simd.store(score, rest);
            largest = simd.max(score, largest);
            // Only a window hides the first columns, and only in one chunk.
            if visible.start > 0 {
                row[..visible.start].fill(f32::NEG_INFINITY);
                largest = simd.splat(f32::MIN);
                for part in row[..last + S::LANES].chunks_exact(S::LANES) {
                    largest = simd.max(simd.load(part), largest);
                }
            }
            totals.maxima[index] = simd.first(max_lanes(simd, largest));
        }
        // The second pass takes the exponentials, and their sums.
        for (index, (_, visible)) in block.visible(visibility).enumerate() {
            let row = &mut scores.padded_row_mut(index)[..block.keys.len().next_multiple_of(S::LANES)];
            let (row, hidden) =
                row.split_at_mut(if visible.is_empty() { 0 } else { visible.end.next_multiple_of(S::LANES) });
            let largest = simd.splat(totals.maxima[index]);
            let mut sum = zero;
            for part in row.chunks_exact_mut(S::LANES) {
                let power = math::decay(simd, simd.sub(simd.load(part), largest));
                sum = simd.add(sum, power);
                simd.store(power, part);
            }
            if !hidden.is_empty() {
                hidden.fill(0.0);
            }
            totals.sums[index] = simd.first(simd.sum_lanes(sum));
            if self.undefined == Undefined::Zero && totals.sums[index].is_nan() {
                row.fill(0.0);
                totals.maxima[index] = f32::MIN;
            }
        }
        totals
    }

    #[inline(always)]
    fn slopes<S: Simd>(
        &self,
        simd: S,
        condition: View<u8>,
        weights: &mut Scratch<f32>,
        factors: &[f32],
        gradients: &mut Scratch<f32>,
        block: &Block,
    ) {
        let seen = block.keys.len();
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
            let shown = &condition.row(block.queries.start + index)[block.keys.clone()];
            for (part, shown) in row.chunks_exact_mut(S::LANES).zip(shown.chunks(S::LANES)) {
                simd.store(simd.select(simd.equal(u8::load(simd, shown), zero), zero, simd.load(part)), part);
            }
        }
    }
}
