//! Applies a fixed epilogue to sums in registers, without storing them first.

use std::ops::Range;

use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{DType, with_float};

use super::fixed::{FixedWriter, bounded};

/// A [`FixedWriter`] for some columns, whose bounds have been checked once for all rows. It applies no activation.
pub struct RegisterWriter {
    start: *mut u8,
    /// In elements.
    pitch: usize,
    dtype: DType,
    scale: f32,
    bias: Option<*const f32>,
    /// Its first element, and its pitch. It may be the output.
    addend: Option<(*const f32, usize)>,
    bounds: Option<[f32; 2]>,
}

#[allow(clippy::needless_range_loop)]
impl RegisterWriter {
    #[inline(always)]
    pub fn new(fixed: &mut FixedWriter<'_>, row_limit: usize, columns: Range<usize>) -> Self {
        let (start, pitch): (*mut u8, _) = with_float!(fixed.dtype, |T| {
            let (start, pitch) = fixed.output.grid::<T>(row_limit, columns.end);
            (start.wrapping_add(columns.start).cast(), pitch)
        });
        let bias = fixed.bias.map(|bias| bias[columns.clone()].as_ptr());
        let addend = match fixed.addend {
            Some((addend, pitch)) => {
                let last_row = row_limit.saturating_sub(1).saturating_mul(pitch);
                Some((addend[columns.start..][..last_row.saturating_add(columns.len())].as_ptr(), pitch))
            }
            None => (fixed.accumulates && fixed.dtype == DType::F32).then_some((start.cast_const().cast(), pitch)),
        };
        Self { start, pitch, dtype: fixed.dtype, scale: fixed.scale, bias, addend, bounds: fixed.bounds }
    }

    /// One that only stores the sums in a matrix, which has so many columns and as many rows as fit.
    pub fn plain(sums: &mut [f32], columns: usize) -> Self {
        let start = sums.as_mut_ptr().cast();
        Self { start, pitch: columns, dtype: DType::F32, scale: 1.0, bias: None, addend: None, bounds: None }
    }

    /// Where a row starts, if the rows are `width` of `f32` without gaps. It serves only for prefetching.
    pub fn dense_row(&self, row: usize, width: usize) -> Option<*const f32> {
        let start = self.start.cast_const().cast::<f32>();
        (self.dtype == DType::F32 && self.pitch == width).then(|| start.wrapping_add(row * width))
    }

    /// Writes the rows in order. `column` counts from the first of its columns.
    ///
    /// # Safety
    /// The targets and the vectors must lie within its rows and columns. What it was made of must be alive and not in use.
    #[inline(always)]
    pub unsafe fn write<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        targets: &[usize; ROWS],
        column: usize,
    ) {
        macro_rules! each {
            (|$row:ident, $vector:ident| $body:expr) => {
                for $row in 0..ROWS {
                    for $vector in 0..VECTORS {
                        $body;
                    }
                }
            };
        }
        macro_rules! target {
            ($T:ty, $row:ident, $vector:ident) => {{
                let start =
                    self.start.cast::<$T>().wrapping_add(targets[$row] * self.pitch + column + $vector * S::LANES);
                // SAFETY: `new` found the columns, and rows up to the limit, inside an output of this type, which the
                // caller leaves to us.
                unsafe { std::slice::from_raw_parts_mut(start, S::LANES) }
            }};
        }
        if let Some(bias) = self.bias {
            for vector in 0..VECTORS {
                // SAFETY: `new` found the columns inside the bias.
                let bias =
                    simd.load(unsafe { std::slice::from_raw_parts(bias.add(column + vector * S::LANES), S::LANES) });
                for row in 0..ROWS {
                    sums[row][vector] = simd.mul_add(sums[row][vector], simd.splat(self.scale), bias);
                }
            }
        } else if self.scale != 1.0 {
            each!(|row, vector| sums[row][vector] = simd.mul(sums[row][vector], simd.splat(self.scale)));
        }
        if let Some((start, pitch)) = self.addend {
            each!(|row, vector| {
                let start = start.wrapping_add(targets[row] * pitch + column + vector * S::LANES);
                // SAFETY: `new` found the columns, and rows up to the block's limit, inside the addend.
                let addend = unsafe { std::slice::from_raw_parts(start, S::LANES) };
                sums[row][vector] = simd.add(sums[row][vector], simd.load(addend));
            });
        }
        if let Some(bounds) = self.bounds {
            each!(|row, vector| sums[row][vector] = bounded(simd, sums[row][vector], bounds));
        }
        with_float!(self.dtype, |T| each!(|row, vector| T::store(simd, sums[row][vector], target!(T, row, vector))));
    }
}
