//! Max pooling and its gradient, with channels last.

use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, Stored, is_common, math};
use tilewright_runtime::{Element, View, ViewMut};

use crate::rows::{Class, Windows};

/// Indexing one slice takes fewer checks for each tap than finding a row of a view.
const DENSE: &str = "pixels follow one another";

/// The vectors of channels that share one walk over the taps.
const VECTORS: usize = 4;

/// Runs `$body` on each pixel's channels, with `$V` vectors at a time that cover `$width` channels from `$first`.
macro_rules! each_block {
    ($windows:ident, $channels:ident, $S:ident, $W:ident, |$taps:ident, $anchor:ident, $pixel:ident, $first:ident, $width:ident, $V:ident| $body:block) => {
        for Class { taps: $taps, runs } in &$windows.0 {
            for run in runs {
                for ($anchor, $pixel) in run.rows() {
                    let mut $first = 0;
                    // Winners that need more than a byte come from windows so large that they are rare.
                    if const { size_of::<$W>() == 1 && is_common::<$S>() } {
                        each_block!(@blocks $channels, $S, $first, $width, $V, $body, VECTORS, 2);
                    }
                    while $first < $channels {
                        const $V: usize = 1;
                        let $width = $S::LANES.min($channels - $first);
                        $body
                        $first += $width;
                    }
                }
            }
        }
    };
    (@blocks $channels:ident, $S:ident, $first:ident, $width:ident, $V:ident, $body:block, $($count:expr),*) => {$(
        while $first + $count * $S::LANES <= $channels {
            const $V: usize = $count;
            let $width = $V * $S::LANES;
            $body
            $first += $width;
        }
    )*};
}

/// Each view has a row of channels for each pixel. The first maximum or NaN wins, and its tap is kept in `winners`
/// unless that has no rows.
#[codelet(overwrites)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
pub(crate) fn max_pool<S: Simd, T: Element + Stored, W: Element + Stored>(
    simd: S,
    pixels: View<T>,
    mut maxima: ViewMut<T>,
    mut winners: ViewMut<W>,
    windows: &Windows,
) {
    let channels = maxima.columns();
    let pixels = pixels.as_slice().expect(DENSE);
    let maxima = maxima.as_mut_slice().expect(DENSE);
    let winners = winners.as_mut_slice().expect(DENSE);
    if winners.is_empty() {
        each_block!(windows, channels, S, W, |taps, anchor, pixel, first, width, V| {
            let mut best = [simd.splat(f32::NEG_INFINITY); V];
            for tap in taps {
                let source = &pixels[(anchor + tap.offset) as usize * channels + first..][..width];
                for vector in 0..V {
                    best[vector] = math::maximum(simd, T::load(simd, &source[vector * S::LANES..]), best[vector]);
                }
            }
            store(simd, best, &mut maxima[pixel * channels + first..][..width]);
        });
        return;
    }
    each_block!(windows, channels, S, W, |taps, anchor, pixel, first, width, V| {
        let mut best = [simd.splat(f32::NEG_INFINITY); V];
        let mut winner = [simd.splat(taps.first().map_or(0, |tap| tap.index) as f32); V];
        for tap in taps {
            let source = &pixels[(anchor + tap.offset) as usize * channels + first..][..width];
            let index = simd.splat(tap.index as i32 as f32);
            for vector in 0..V {
                let value = T::load(simd, &source[vector * S::LANES..]);
                let old = best[vector];
                let wins = simd.both(simd.not(simd.less_equal(value, old)), simd.equal(old, old));
                best[vector] = simd.select(wins, value, old);
                winner[vector] = simd.select(wins, index, winner[vector]);
            }
        }
        store(simd, best, &mut maxima[pixel * channels + first..][..width]);
        store(simd, winner, &mut winners[pixel * channels + first..][..width]);
    });
}

/// As [`max_pool()`], for quantised pixels.
#[codelet(overwrites)]
pub(crate) fn max_pool_codes<S: Simd>(_simd: S, pixels: View<u8>, mut maxima: ViewMut<u8>, windows: &Windows) {
    /// The channels whose maxima stay in registers.
    const BLOCK: usize = 64;
    let channels = maxima.columns();
    let pixels = pixels.as_slice().expect(DENSE);
    let maxima = maxima.as_mut_slice().expect(DENSE);
    for Class { taps, runs } in &windows.0 {
        for (anchor, pixel) in runs.iter().flat_map(|run| run.rows()) {
            for (index, target) in maxima[pixel * channels..][..channels].chunks_mut(BLOCK).enumerate() {
                let mut best = [0; BLOCK];
                for tap in taps {
                    let source = &pixels[(anchor + tap.offset) as usize * channels + index * BLOCK..];
                    let raise = |(best, &code): (&mut u8, &u8)| *best = code.max(*best);
                    match source.first_chunk::<BLOCK>() {
                        Some(whole) => best.iter_mut().zip(whole).for_each(raise),
                        None => best.iter_mut().zip(source).for_each(raise),
                    }
                }
                target.copy_from_slice(&best[..target.len()]);
            }
        }
    }
}

/// The gradient of the pixels of [`max_pool()`], where `seeds` is that of its maxima.
#[codelet(overwrites)]
#[allow(clippy::needless_range_loop)]
pub(crate) fn max_pool_gradient<S: Simd, T: Element + Stored, W: Element + Stored>(
    simd: S,
    seeds: View<T>,
    winners: View<W>,
    mut gradient: ViewMut<T>,
    windows: &Windows,
) {
    let channels = gradient.columns();
    let seeds = seeds.as_slice().expect(DENSE);
    let winners = winners.as_slice().expect(DENSE);
    let gradient = gradient.as_mut_slice().expect(DENSE);
    each_block!(windows, channels, S, W, |taps, anchor, pixel, first, width, V| {
        let mut sums = [simd.splat(0.0); V];
        for tap in taps {
            let start = (anchor + tap.offset) as usize * channels + first;
            let seeds = &seeds[start..][..width];
            let winners = &winners[start..][..width];
            let index = simd.splat(tap.index as i32 as f32);
            for vector in 0..V {
                let won = simd.equal(W::load(simd, &winners[vector * S::LANES..]), index);
                let share = simd.select(won, T::load(simd, &seeds[vector * S::LANES..]), simd.splat(0.0));
                sums[vector] = simd.add(sums[vector], share);
            }
        }
        store(simd, sums, &mut gradient[pixel * channels + first..][..width]);
    });
}

#[inline(always)]
fn store<S: Simd, T: Stored, const V: usize>(simd: S, vectors: [S::Vector; V], target: &mut [T]) {
    for (index, vector) in vectors.into_iter().enumerate() {
        T::store(simd, vector, &mut target[index * S::LANES..]);
    }
}
