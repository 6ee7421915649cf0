//! Causal attention in which each query sees only the latest `window` keys, as a tile codelet with its gradient.

use std::ops::Range;

use tilewright::prelude::*;
use tilewright::simd::{math, max_lanes};
use tilewright::tile::{Multiplier, Packed, Scratch, View, ViewMut};

const BLOCK: usize = 16;

/// Each block of so many queries, with the keys that any of them sees. Those start at a whole vector.
fn blocks(length: usize, window: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let queries = (0..length).step_by(BLOCK).map(move |first| first..length.min(first + BLOCK));
    queries.map(move |own| (own.clone(), (own.start + 1).saturating_sub(window) / 16 * 16..own.end))
}

/// The columns of scratch memory for a block's scores, in whole vectors.
fn room(keys: usize, window: usize) -> usize {
    keys.min(window.saturating_add(2 * BLOCK)).next_multiple_of(16)
}

/// Turns a block's scores into weights. Each pass takes all rows, so that no row waits for the sum of the one before.
#[codelet(helper)]
fn softmax<S: Simd>(simd: S, all: &mut Scratch<f32>, queries: Range<usize>, window: usize, scale: f32) {
    let mut scores = all.block_mut(..queries.len(), ..queries.end.next_multiple_of(16));
    for (query, row) in queries.zip(scores.iter_mut()) {
        row[..(query + 1).saturating_sub(window)].fill(f32::NEG_INFINITY);
        row[query + 1..].fill(f32::NEG_INFINITY);
    }
    let mut totals = [0.0; BLOCK];
    for (row, top) in scores.view().iter().zip(&mut totals) {
        let tops = row.chunks_exact(S::LANES).fold(simd.splat(f32::MIN), |top, part| simd.max(simd.load(part), top));
        *top = simd.first(max_lanes(simd, tops));
    }
    for (row, total) in scores.iter_mut().zip(&mut totals) {
        let mut sums = simd.splat(0.0);
        for part in row.chunks_exact_mut(S::LANES) {
            let power = math::decay(simd, simd.mul(simd.sub(simd.load(part), simd.splat(*total)), simd.splat(scale)));
            sums = simd.add(sums, power);
            simd.store(power, part);
        }
        *total = simd.first(simd.sum_lanes(sums));
    }
    for (row, factor) in scores.iter_mut().zip(totals.map(f32::recip)) {
        row.iter_mut().for_each(|weight| *weight *= factor);
    }
}

/// One head. The window is at least 1.
#[codelet(derivative = attend_gradient, overwrites)]
pub fn attend(
    simd: impl Simd,
    multiplier: Multiplier,
    queries: View<f32>,
    keys: View<f32>,
    values: View<f32>,
    mut result: ViewMut<f32>,
    #[size(keys.columns(), keys.rows())] mut transposed_keys: Packed,
    #[size(BLOCK, room(keys.rows(), window))] mut weights: Scratch<f32>,
    window: usize,
) {
    let scale = (keys.columns() as f32).sqrt().recip();
    multiplier.pack(keys.transposed(), &mut transposed_keys);
    for (own, seen) in blocks(queries.rows(), window) {
        let (rows, columns) = (..own.len(), ..seen.len());
        let ahead = |all: View<f32>| multiplier.prefetching(all.block(own.end..all.rows().min(own.end + BLOCK), ..));
        let (own_queries, seen_keys) = (queries.block(own.clone(), ..), transposed_keys.block(.., seen.clone()));
        ahead(queries).multiply(own_queries, seen_keys, weights.block_mut(rows, columns));
        softmax(simd, &mut weights, own.start - seen.start..seen.len(), window, scale);
        ahead(values).multiply(weights.block(rows, columns), values.block(seen, ..), result.block_mut(own, ..));
    }
}

/// `seed` is the result's gradient. The weights are computed again, so memory stays linear in the length.
#[codelet(overwrites)]
fn attend_gradient<S: Simd>(
    simd: S,
    multiplier: Multiplier,
    queries: View<f32>,
    keys: View<f32>,
    values: View<f32>,
    seed: View<f32>,
    mut of_queries: ViewMut<f32>,
    mut of_keys: ViewMut<f32>,
    mut of_values: ViewMut<f32>,
    #[size(keys.columns(), keys.rows())] mut transposed_keys: Packed,
    #[size(values.columns(), values.rows())] mut transposed_values: Packed,
    #[size(BLOCK, room(keys.rows(), window))] mut weights: Scratch<f32>,
    #[size(BLOCK, room(keys.rows(), window))] mut slopes: Scratch<f32>,
    window: usize,
) {
    let scale = (keys.columns() as f32).sqrt().recip();
    multiplier.pack(keys.transposed(), &mut transposed_keys);
    multiplier.pack(values.transposed(), &mut transposed_values);
    for (own, seen) in blocks(queries.rows(), window) {
        let (own_queries, own_seed) = (queries.block(own.clone(), ..), seed.block(own.clone(), ..));
        let (rows, columns) = (..own.len(), ..seen.len());
        let ahead = |all: View<f32>| multiplier.prefetching(all.block(own.end..all.rows().min(own.end + BLOCK), ..));
        ahead(queries).multiply(own_queries, transposed_keys.block(.., seen.clone()), weights.block_mut(rows, columns));
        softmax(simd, &mut weights, own.start - seen.start..seen.len(), window, scale);
        let (weights, mut slopes) = (weights.block(rows, columns), slopes.block_mut(rows, columns));
        ahead(seed).multiply(own_seed, transposed_values.block(.., seen.clone()), &mut slopes);
        for (weights, slopes) in weights.iter().zip(slopes.iter_mut()) {
            let pairs = weights.chunks(S::LANES).zip(slopes.chunks(S::LANES));
            let sums = pairs.fold(simd.splat(0.0), |sums, (a, b)| simd.mul_add(simd.load(a), simd.load(b), sums));
            let mean = simd.first(simd.sum_lanes(sums));
            slopes.iter_mut().zip(weights).for_each(|(slope, weight)| *slope = scale * weight * (*slope - mean));
        }
        // No earlier block has seen this block's own keys.
        of_keys.block_mut(own.clone(), ..).fill(0.0);
        of_values.block_mut(own.clone(), ..).fill(0.0);
        ahead(of_values.view()).multiply_add(weights.transposed(), own_seed, of_values.block_mut(seen.clone(), ..));
        ahead(of_keys.view()).multiply_add(
            slopes.view().transposed(),
            own_queries,
            of_keys.block_mut(seen.clone(), ..),
        );
        ahead(of_queries.view()).multiply(&slopes, keys.block(seen, ..), of_queries.block_mut(own, ..));
    }
}
