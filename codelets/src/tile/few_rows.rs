//! The product of a few rows with a matrix that is read where it lies, and widened in registers.
//!
//! Such a product waits for memory, so packing the matrix would double its time. It has the bits of the `f32` micro-kernel.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use std::ptr;

use tilewright_runtime::simd::{self, Simd};
use tilewright_runtime::{ALIGNMENT, Cpu, Float, View, with_float, with_simd};

use super::Left;
use super::multiplier::Sums;

/// The most rows that it is faster for.
pub(crate) const FEW_ROWS: usize = 8;

/// `sums` gets `left × right`. Meanwhile `upcoming` is prefetched, which is an address and a count of bytes.
pub(super) fn multiply(cpu: Cpu, left: View<f32>, right: Left, sums: Sums, upcoming: (usize, usize)) {
    with_float!(right.dtype, |T| {
        let mut product =
            Product::<T> { left, right: right.bytes.cast(), sums, upcoming: upcoming.0..upcoming.0 + upcoming.1 };
        with_simd!(cpu, |simd| product.all_rows(simd));
    });
}

struct Product<'a, T> {
    left: View<'a, f32>,
    right: View<'a, T>,
    sums: Sums<'a>,
    /// The addresses that are still to be prefetched.
    upcoming: std::ops::Range<usize>,
}

impl<T: Float> Product<'_, T> {
    #[inline(always)]
    fn all_rows<S: Simd>(&mut self, simd: S) {
        let mut row = 0;
        while row < self.left.rows() {
            // Each shape has at least eight vectors of sums, where the columns allow, and fits sixteen registers.
            row += match self.left.rows() - row {
                1 => self.all_columns::<S, 1, 4>(simd, row),
                2 | 4 => self.all_columns::<S, 2, 4>(simd, row),
                _ => self.all_columns::<S, 3, 4>(simd, row),
            };
        }
    }

    /// Gives the number of rows that it has done.
    #[inline(always)]
    fn all_columns<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S, row: usize) -> usize {
        let columns = self.right.columns();
        let whole = columns / (VECTORS * S::LANES) * (VECTORS * S::LANES);
        for column in (0..whole).step_by(VECTORS * S::LANES) {
            self.tile::<S, ROWS, VECTORS>(simd, row, column, VECTORS * S::LANES);
        }
        for column in (whole..columns).step_by(S::LANES) {
            self.tile::<S, ROWS, 1>(simd, row, column, S::LANES.min(columns - column));
        }
        ROWS
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        column: usize,
        width: usize,
    ) {
        let Sums { words, pitch, accumulates } = &mut self.sums;
        let place = |row: usize, vector: usize| (first_row + row) * *pitch + column + vector * S::LANES;
        let terms = self.right.rows();
        let mut rows = [&[][..]; ROWS];
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            rows[row] = &self.left.row(first_row + row)[..terms];
            for vector in 0..if *accumulates { VECTORS } else { 0 } {
                sums[row][vector] = simd.load(&words[place(row, vector)..][..S::LANES]);
            }
        }
        // It prefetches as many bytes as it reads.
        let step_bytes = VECTORS * S::LANES * size_of::<T>();
        let ahead = self.upcoming.start;
        let steps_ahead = self.upcoming.len().div_ceil(step_bytes).min(terms);
        self.upcoming.start += steps_ahead * step_bytes;
        for (term, elements) in (0..terms).zip(self.right.block(.., column..column + width).iter()) {
            let elements = &elements[..width];
            for line in 0..if term < steps_ahead { step_bytes.div_ceil(ALIGNMENT) } else { 0 } {
                simd::prefetch(ptr::without_provenance::<u8>(ahead + term * step_bytes + line * ALIGNMENT));
            }
            let mut factors = [simd.splat(0.0); ROWS];
            for row in 0..ROWS {
                factors[row] = simd.splat(rows[row][term]);
            }
            for vector in 0..VECTORS {
                let widened = simd::load(simd, &elements[vector * S::LANES..]);
                for row in 0..ROWS {
                    sums[row][vector] = simd.mul_add(factors[row], widened, sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                simd.store(sums[row][vector], &mut words[place(row, vector)..][..S::LANES]);
            }
        }
    }
}
