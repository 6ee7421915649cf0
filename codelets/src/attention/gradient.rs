//! The gradients of one head. Queries are taken a block at a time with all their keys, so memory is linear in the lengths.

use half::bf16;
use tilewright_macros::codelet;
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Float, Result, View, ViewMut};

use super::softmax::Block;
use super::totals::scale_rows;
use super::visibility::Visibility;
use super::{BLOCK, Masks, Settings};
use crate::tile::{Left, Multiplier, Packed, Scratch};

/// Copies `source` to the start of `scratch`, where a product reads it in place and from the cache.
fn staged<'a, T: Float, U: Float>(multiplier: Multiplier, source: View<T>, scratch: &'a mut Scratch<U>) -> View<'a, U> {
    let (rows, columns) = (..source.rows(), ..source.columns());
    multiplier.copy(source, scratch.block_mut(rows, columns));
    scratch.block(rows, columns)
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
    live: View<i64>,
    seed: View<T>,
    mut query_gradient: ViewMut<T>,
    key_gradient: ViewMut<T>,
    value_gradient: ViewMut<T>,
    #[size(keys.columns(), keys.rows())] mut transposed_keys: Packed,
    #[size(values.columns(), values.rows())] mut transposed_values: Packed,
    #[size(keys.rows(), keys.columns())] mut packed_keys: Packed,
    #[size(BLOCK, keys.columns())] mut wide: Scratch<f32>,
    #[size(settings.if_narrow(BLOCK), keys.columns())] mut narrow: Scratch<bf16>,
    #[size(BLOCK, values.columns())] mut seeds: Scratch<f32>,
    #[size(BLOCK, keys.rows())] mut weights: Scratch<f32>,
    #[size(BLOCK, keys.rows())] mut slopes: Scratch<f32>,
    #[size(BLOCK, keys.columns())] mut query_sums: Scratch<f32>,
    #[size(keys.rows(), keys.columns())] mut key_sums: Scratch<f32>,
    #[size(values.rows(), values.columns())] mut value_sums: Scratch<f32>,
    settings: &Settings,
) -> Result {
    let visibility = Visibility::new(settings, Masks { mask, terms, condition }, live, 0, keys.rows())?;
    let length = visibility.length();
    let of_scores = settings.multiplier(multiplier);
    of_scores.pack(keys.block(..length, ..).transposed(), &mut transposed_keys);
    multiplier.pack(values.block(..length, ..).transposed(), &mut transposed_values);
    multiplier.pack(keys.block(..length, ..), &mut packed_keys);
    for row in 0..keys.rows() {
        key_sums.padded_row_mut(row).fill(0.0);
        value_sums.padded_row_mut(row).fill(0.0);
    }
    for first in (0..queries.rows()).step_by(BLOCK) {
        let rows = first..queries.rows().min(first + BLOCK);
        let seen = visibility.needed(&rows, 0..visibility.keys_of_any(&rows).end);
        let block = Block { queries: rows.clone(), heads: 1, keys: seen.clone() };
        let (count, columns) = (rows.len(), ..seen.len());
        let own = staged(multiplier, queries.block(rows.clone(), ..), &mut wide);
        let rounded: Left = if settings.is_narrow { staged(multiplier, own, &mut narrow).into() } else { own.into() };
        of_scores.multiply(rounded, transposed_keys.block(.., seen.clone()), weights.block_mut(..count, columns));
        let factors = &settings.softmax(simd, &visibility, &mut weights, &block).factors(settings.undefined)[..count];

        // Scaling the seeds is cheaper than normalising the weights.
        staged(multiplier, seed.block(rows.clone(), ..), &mut seeds);
        scale_rows(simd, seeds.block_mut(..count, ..), factors);
        let seeds = seeds.block(..count, ..);
        let of_values = value_sums.block_mut(seen.clone(), ..);
        multiplier.multiply_add(weights.block(..count, columns).transposed(), seeds, of_values);
        multiplier.multiply(seeds, transposed_values.block(.., seen.clone()), slopes.block_mut(..count, columns));

        settings.softmax_gradient(simd, condition, &mut weights, factors, &mut slopes, &block);
        let slopes = slopes.block(..count, columns);
        multiplier.multiply_add(slopes.transposed(), own, key_sums.block_mut(seen.clone(), ..));
        multiplier.multiply(slopes, packed_keys.block(seen, ..), query_sums.block_mut(..count, ..));
        multiplier.copy(query_sums.block(..count, ..), query_gradient.block_mut(rows, ..));
    }
    multiplier.copy(key_sums.view(), key_gradient);
    multiplier.copy(value_sums.view(), value_gradient);
    Ok(())
}
