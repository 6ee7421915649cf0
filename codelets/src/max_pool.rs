//! Max pooling and its gradient, with channels last.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored, is_common};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_float, with_simd, with_stored};

use crate::rows::Class;

/// Forward operands: the input, the result, and the winning taps if they are kept. The first maximum or NaN wins.
///
/// Gradient operands: the result's gradient, the input's gradient and the winning taps.
#[derive(Debug, Serialize, Deserialize)]
pub struct MaxPool {
    /// The pixels to compute.
    pub classes: Vec<Class>,
    /// The elements in a pixel.
    pub channels: usize,
    /// The type of the data.
    pub dtype: DType,
    /// The type that holds the index of the winning tap: `U8` or `F32`.
    pub winner_dtype: DType,
    /// What is computed.
    pub pass: PoolPass,
}

/// What a [`MaxPool`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PoolPass {
    /// The maxima.
    Maxima,
    /// The maxima, and where they are.
    MaximaAndWinners,
    /// The gradient.
    Gradient,
}

impl Kernel for MaxPool {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        with_float!(self.dtype, |T| with_stored!(@match self.winner_dtype, W, {
            let source = operands.read::<T>(0);
            let target = operands.write::<T>(1);
            if self.pass == PoolPass::Gradient {
                let winners = operands.read::<W>(2);
                with_simd!(cpu, |simd| self.gradient(simd, source, winners, target));
            } else {
                let winners = (self.pass == PoolPass::MaximaAndWinners).then(|| operands.write::<W>(2));
                with_simd!(cpu, |simd| self.maxima(simd, source, target, winners));
            }
        }, U8 => u8, F32 => f32));
        Ok(())
    }
}

/// The vectors of channels that share one walk over the taps.
const VECTORS: usize = 4;

/// Runs `$body` on each pixel's channels, with `$V` vectors at a time that cover `$width` channels from `$first`.
macro_rules! each_block {
    ($kernel:ident, $S:ident, $W:ident, |$taps:ident, $anchor:ident, $pixel:ident, $first:ident, $width:ident, $V:ident| $body:block) => {
        for Class { taps: $taps, runs } in &$kernel.classes {
            for run in runs {
                for ($anchor, $pixel) in run.rows() {
                    let mut $first = 0;
                    // Winners that need more than a byte come from windows so large that they are rare.
                    if const { size_of::<$W>() == 1 && is_common::<$S>() } {
                        each_block!(@blocks $kernel, $S, $first, $width, $V, $body, VECTORS, 2);
                    }
                    while $first < $kernel.channels {
                        const $V: usize = 1;
                        let $width = $S::LANES.min($kernel.channels - $first);
                        $body
                        $first += $width;
                    }
                }
            }
        }
    };
    (@blocks $kernel:ident, $S:ident, $first:ident, $width:ident, $V:ident, $body:block, $($count:expr),*) => {$(
        while $first + $count * $S::LANES <= $kernel.channels {
            const $V: usize = $count;
            let $width = $V * $S::LANES;
            $body
            $first += $width;
        }
    )*};
}

#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
impl MaxPool {
    #[inline(always)]
    fn maxima<S: Simd, T: Stored, W: Stored>(
        &self,
        simd: S,
        source: &[T],
        target: &mut [T],
        mut winners: Option<&mut [W]>,
    ) {
        each_block!(self, S, W, |taps, anchor, pixel, first, width, V| {
            let mut best = [simd.splat(f32::NEG_INFINITY); V];
            let mut winner = [simd.splat(taps.first().map_or(0, |tap| tap.index) as f32); V];
            for tap in taps {
                let source = &source[(anchor + tap.offset) as usize * self.channels + first..][..width];
                let index = simd.splat(tap.index as i32 as f32);
                for vector in 0..V {
                    let value = T::load(simd, &source[vector * S::LANES..]);
                    let old = best[vector];
                    let wins = simd.both(simd.not(simd.less_equal(value, old)), simd.equal(old, old));
                    best[vector] = simd.select(wins, value, old);
                    winner[vector] = simd.select(wins, index, winner[vector]);
                }
            }
            let place = pixel * self.channels + first..pixel * self.channels + first + width;
            store(simd, best, &mut target[place.clone()]);
            if let Some(winners) = &mut winners {
                store(simd, winner, &mut winners[place]);
            }
        });
    }

    #[inline(always)]
    fn gradient<S: Simd, T: Stored, W: Stored>(&self, simd: S, source: &[T], winners: &[W], target: &mut [T]) {
        each_block!(self, S, W, |taps, anchor, pixel, first, width, V| {
            let mut sums = [simd.splat(0.0); V];
            for tap in taps {
                let start = (anchor + tap.offset) as usize * self.channels + first;
                let source = &source[start..][..width];
                let winners = &winners[start..][..width];
                let index = simd.splat(tap.index as i32 as f32);
                for vector in 0..V {
                    let won = simd.equal(W::load(simd, &winners[vector * S::LANES..]), index);
                    let share = simd.select(won, T::load(simd, &source[vector * S::LANES..]), simd.splat(0.0));
                    sums[vector] = simd.add(sums[vector], share);
                }
            }
            store(simd, sums, &mut target[pixel * self.channels + first..][..width]);
        });
    }
}

#[inline(always)]
fn store<S: Simd, T: Stored, const V: usize>(simd: S, vectors: [S::Vector; V], target: &mut [T]) {
    for (index, vector) in vectors.into_iter().enumerate() {
        T::store(simd, vector, &mut target[index * S::LANES..]);
    }
}
