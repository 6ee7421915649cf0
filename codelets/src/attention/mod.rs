//! One head of scaled dot-product attention, and its gradients.
//!
//! Queries are taken a block at a time, so memory is linear in the lengths. The gradient computes the weights again.
//!
//! ```text
//! for each block of queries
//!     scores  = queries × keysᵀ                    product
//!     weights = exp(masked scores − row maximum)   softmax.rs
//!     result  = weights × values / row sum         product
//! ```

mod softmax;

use half::bf16;
use serde::{Deserialize, Serialize};
use softmax::Block;
use tilewright_macros::codelet;
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Float, View, ViewMut};

use crate::tile::{Left, Multiplier, Packed, Scratch};

/// The queries in a block: whole micro-tiles, and whole vectors.
const BLOCK: usize = 48;

/// What a query gets whose softmax is not defined, because its scores are all -∞, or one of them is NaN or +∞.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Undefined {
    /// Weights of zero if it sees no key, and otherwise NaN. No gradient passes a weight of zero, not even NaN.
    #[default]
    ZeroIfBlind,
    /// NaN, as from a plain softmax.
    Nan,
    /// Weights of zero.
    Zero,
}

/// What an attention computes. There is at least one key, and every width is at least 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The factor of the scores.
    pub scale: f32,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
    /// What a query without a softmax gets.
    pub undefined: Undefined,
    /// Whether the two products are in bf16. The gradient does so for the scores only.
    pub is_narrow: bool,
}

/// What hides keys from queries. Each has a row for each query and a column for each key, or else no row.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    /// 0 for a key that is hidden.
    pub mask: View<'a, u8>,
    /// What is added to the scores.
    pub terms: View<'a, f32>,
    /// 0 where the term replaces the score.
    pub condition: View<'a, u8>,
}

impl Settings {
    fn multiplier(&self, plain: Multiplier) -> Multiplier {
        if self.is_narrow { plain.in_bf16() } else { plain }
    }

    /// The rows of the scratch memory for a left side in bf16.
    fn narrow_rows(&self) -> usize {
        if self.is_narrow { BLOCK } else { 0 }
    }

    /// How many of so many keys the first `queries` queries may see between them.
    fn keys_seen(&self, keys: usize, queries: usize) -> usize {
        if self.is_causal { keys.min(queries) } else { keys }
    }

    fn blocks<'a>(&self, queries: usize, keys: usize, masks: Masks<'a>) -> impl Iterator<Item = Block<'a>> {
        (0..queries).step_by(BLOCK).map(move |first| {
            let count = BLOCK.min(queries - first);
            Block { first, count, seen: self.keys_seen(keys, first + count), masks }
        })
    }
}

/// Copies `source` to the start of `scratch`, where a product reads it in place and from the cache.
fn staged<'a, T: Float, U: Float>(multiplier: Multiplier, source: View<T>, scratch: &'a mut Scratch<U>) -> View<'a, U> {
    let (rows, columns) = (..source.rows(), ..source.columns());
    multiplier.copy(source, scratch.block_mut(rows, columns));
    scratch.block(rows, columns)
}

#[codelet(overwrites)]
pub(crate) fn attention<T: Float>(
    simd: impl Simd,
    multiplier: Multiplier,
    queries: View<T>,
    keys: View<T>,
    values: View<T>,
    mask: View<u8>,
    terms: View<f32>,
    condition: View<u8>,
    mut result: ViewMut<T>,
    #[size(keys.columns(), keys.rows())] mut transposed_keys: Packed,
    #[size(values.rows(), values.columns())] mut packed_values: Packed,
    #[size(BLOCK, keys.columns())] mut wide: Scratch<f32>,
    #[size(settings.narrow_rows(), keys.rows().max(keys.columns()))] mut narrow: Scratch<bf16>,
    #[size(BLOCK, keys.rows())] mut weights: Scratch<f32>,
    #[size(BLOCK, values.columns())] mut sums: Scratch<f32>,
    settings: &Settings,
) {
    let multiplier = settings.multiplier(multiplier);
    multiplier.pack(keys.transposed(), &mut transposed_keys);
    multiplier.pack(values.block(..settings.keys_seen(keys.rows(), queries.rows()), ..), &mut packed_values);
    for block in settings.blocks(queries.rows(), keys.rows(), Masks { mask, terms, condition }) {
        let Block { count, seen, .. } = block;
        let own = queries.block(block.queries(), ..);
        let own: Left = match settings.is_narrow {
            true => staged(multiplier, own, &mut narrow).into(),
            false => staged(multiplier, own, &mut wide).into(),
        };
        multiplier.multiply(own, transposed_keys.block(.., ..seen), weights.block_mut(..count, ..seen));
        let factors = settings.softmax(simd, &mut weights, block);
        let own: Left = match settings.is_narrow {
            true => staged(multiplier, weights.block(..count, ..seen), &mut narrow).into(),
            false => weights.block(..count, ..seen).into(),
        };
        multiplier.multiply(own, packed_values.block(..seen, ..), sums.block_mut(..count, ..));
        scale_rows(simd, &mut sums, &factors[..count]);
        multiplier.copy(sums.block(..count, ..), result.block_mut(block.queries(), ..));
    }
}

/// `seed` is the result's gradient.
#[codelet(overwrites)]
pub(crate) fn attention_gradient<T: Float>(
    simd: impl Simd,
    multiplier: Multiplier,
    queries: View<T>,
    keys: View<T>,
    values: View<T>,
    mask: View<u8>,
    terms: View<f32>,
    condition: View<u8>,
    seed: View<T>,
    mut query_gradient: ViewMut<T>,
    key_gradient: ViewMut<T>,
    value_gradient: ViewMut<T>,
    #[size(keys.columns(), keys.rows())] mut transposed_keys: Packed,
    #[size(values.columns(), values.rows())] mut transposed_values: Packed,
    #[size(keys.rows(), keys.columns())] mut packed_keys: Packed,
    #[size(BLOCK, keys.columns())] mut wide: Scratch<f32>,
    #[size(settings.narrow_rows(), keys.columns())] mut narrow: Scratch<bf16>,
    #[size(BLOCK, values.columns())] mut seeds: Scratch<f32>,
    #[size(BLOCK, keys.rows())] mut weights: Scratch<f32>,
    #[size(BLOCK, keys.rows())] mut slopes: Scratch<f32>,
    #[size(BLOCK, keys.columns())] mut query_sums: Scratch<f32>,
    #[size(keys.rows(), keys.columns())] mut key_sums: Scratch<f32>,
    #[size(values.rows(), values.columns())] mut value_sums: Scratch<f32>,
    settings: &Settings,
) {
    let of_scores = settings.multiplier(multiplier);
    of_scores.pack(keys.transposed(), &mut transposed_keys);
    multiplier.pack(values.transposed(), &mut transposed_values);
    multiplier.pack(keys, &mut packed_keys);
    for row in 0..keys.rows() {
        key_sums.padded_row_mut(row).fill(0.0);
        value_sums.padded_row_mut(row).fill(0.0);
    }
    for block in settings.blocks(queries.rows(), keys.rows(), Masks { mask, terms, condition }) {
        let Block { count, seen, .. } = block;
        let own = staged(multiplier, queries.block(block.queries(), ..), &mut wide);
        let rounded: Left = if settings.is_narrow { staged(multiplier, own, &mut narrow).into() } else { own.into() };
        of_scores.multiply(rounded, transposed_keys.block(.., ..seen), weights.block_mut(..count, ..seen));
        let factors = &settings.softmax(simd, &mut weights, block)[..count];

        // Scaling the seeds is cheaper than normalising the weights.
        staged(multiplier, seed.block(block.queries(), ..), &mut seeds);
        scale_rows(simd, &mut seeds, factors);
        let seeds = seeds.block(..count, ..);
        multiplier.multiply_add(weights.block(..count, ..seen).transposed(), seeds, value_sums.block_mut(..seen, ..));
        multiplier.multiply(seeds, transposed_values.block(.., ..seen), slopes.block_mut(..count, ..seen));

        settings.softmax_gradient(simd, &mut weights, factors, &mut slopes, block);
        let slopes = slopes.block(..count, ..seen);
        multiplier.multiply_add(slopes.transposed(), own, key_sums.block_mut(..seen, ..));
        multiplier.multiply(slopes, packed_keys.block(..seen, ..), query_sums.block_mut(..count, ..));
        multiplier.copy(query_sums.block(..count, ..), query_gradient.block_mut(block.queries(), ..));
    }
    multiplier.copy(key_sums.view(), key_gradient);
    multiplier.copy(value_sums.view(), value_gradient);
}

/// Multiplies the first rows, each by its factor.
#[codelet(helper)]
fn scale_rows<S: Simd>(simd: S, rows: &mut Scratch<f32>, factors: &[f32]) {
    for (row, &factor) in factors.iter().enumerate() {
        for part in rows.padded_row_mut(row).chunks_exact_mut(S::LANES) {
            simd.store(simd.mul(simd.load(part), simd.splat(factor)), part);
        }
    }
}
