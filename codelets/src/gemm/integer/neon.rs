//! Products of bytes with Arm's `sdot` and `usmmla`, on [staged](super::staging) rows.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use tilewright_runtime::simd::{DotVector, Neon, NeonDot, NeonI8mm, Portable, Simd, opaque};

use super::tile::{Beside, ByteSteps, Sums, Tile, WORD};
use crate::gemm::prefetch::PanelPrefetcher;

const LANES: usize = Portable::LANES;

impl ByteSteps for Neon {}

/// A vector of a row holds four steps, and each lane of it multiplies one step of B.
impl ByteSteps for NeonDot {
    #[inline(always)]
    unsafe fn add_bytes<const ROWS: usize, const VECTORS: usize>(
        tile: Tile<Self, ROWS, VECTORS>,
        mut sums: Sums<Self, ROWS, VECTORS>,
        offsets: &[u32],
        _: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<Self, ROWS, VECTORS> {
        let Tile { dot, rows, mut b, pitch } = tile;
        let whole = offsets.len() / LANES * LANES;
        for step in (0..whole / LANES).map(|group| group * LANES) {
            let mut words = [Portable.splat(0.0); ROWS];
            for row in 0..ROWS {
                // SAFETY: a staged row has a word for each step.
                words[row] = unsafe { tile.vector(rows[row].add(step * WORD).cast()) };
            }
            macro_rules! lanes {
                ($($lane:literal)*) => {$(
                    for vector in 0..VECTORS {
                        // SAFETY: the caller's promise covers the step and the vector.
                        let weights = unsafe { tile.vector(b.add(vector * LANES)) };
                        for row in 0..ROWS {
                            sums[row][vector] = dot.dot_signed_lane::<$lane>(words[row], weights, sums[row][vector]);
                        }
                    }
                    b = opaque(b.wrapping_add(pitch));
                )*};
            }
            lanes!(0 1 2 3);
            tile.prefetch_four(step, upcoming);
        }
        for step in whole..offsets.len() {
            // SAFETY: as above.
            unsafe {
                tile.step(
                    &mut sums,
                    [step, step * WORD],
                    #[inline(always)]
                    |a, b, sum| dot.dot_signed(a, b, sum),
                );
            }
        }
        sums
    }
}

/// A vector of A is a step of two rows, one of B is a step of two columns, and one of sums is their 2 × 2 products.
impl ByteSteps for NeonI8mm {
    #[inline(always)]
    unsafe fn add_bytes<const ROWS: usize, const VECTORS: usize>(
        tile: Tile<Self, ROWS, VECTORS>,
        mut sums: Sums<Self, ROWS, VECTORS>,
        offsets: &[u32],
        _: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<Self, ROWS, VECTORS> {
        const MAX_PAIRS: usize = 3;
        type Vector = DotVector<NeonI8mm>;
        let Tile { dot, rows, mut b, pitch } = tile;
        let pairs = ROWS.div_ceil(2);
        let mut a: [*const Vector; MAX_PAIRS] = std::array::from_fn(|pair| rows[(2 * pair).min(ROWS - 1)].cast());
        assert!(
            a.iter().all(|pair| pair.is_aligned()) && b.cast::<Vector>().is_aligned() && pitch.is_multiple_of(LANES)
        );
        let mut squares = [[[Portable.splat(0.0); 2]; VECTORS]; MAX_PAIRS];
        // The loads are volatile, so that the optimiser does not join them: an `ldp` takes more of a core's dispatch slots
        // than its two loads, and this loop has none to spare. Nor can it then start them all at once, and spill sums.
        macro_rules! steps {
            ($count:literal: $($ahead:literal)*) => {{
                $(
                    let mut words = [Portable.splat(0.0); MAX_PAIRS];
                    for pair in 0..pairs {
                        // SAFETY: a staged pair has a vector for each step, and is aligned.
                        words[pair] = unsafe { a[pair].add($ahead).read_volatile() };
                    }
                    for vector in 0..VECTORS {
                        for half in 0..2 {
                            // SAFETY: a step of the sweep has two words for each column, and is aligned.
                            let weights = unsafe { b.cast::<Vector>().add(2 * vector + half).read_volatile() };
                            for pair in 0..pairs {
                                let square = &mut squares[pair][vector][half];
                                *square = dot.multiply_matrices(words[pair], weights, *square);
                            }
                        }
                    }
                    b = opaque(b.wrapping_add(pitch));
                )*
                for pair in 0..pairs {
                    a[pair] = opaque(a[pair].wrapping_add($count));
                }
            }};
        }
        for group in 0..offsets.len() / 4 {
            steps!(4: 0 1 2 3);
            tile.prefetch_four(4 * group, upcoming);
        }
        for _ in 0..offsets.len() % 4 {
            steps!(1: 0);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] =
                    Portable.bits_add(sums[row][vector], dot.rows_of(squares[row / 2][vector])[row % 2]);
            }
        }
        sums
    }
}

impl<D: ByteSteps, const ROWS: usize, const VECTORS: usize> Tile<D, ROWS, VECTORS> {
    /// As [`prefetch`](Self::prefetch) for four steps, in fewer instructions where the tile is a whole one.
    #[inline(always)]
    fn prefetch_four(self, first_step: usize, upcoming: &mut PanelPrefetcher) {
        if ROWS > super::tile::FEW_ROWS {
            return upcoming.advance_four();
        }
        (first_step..first_step + 4).for_each(|step| self.prefetch(step, upcoming));
    }
}
