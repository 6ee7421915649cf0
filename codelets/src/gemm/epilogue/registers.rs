//! Applies a fixed epilogue to sums in registers, without storing them first.

use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{DType, with_float};

use super::fixed::{FixedWriter, bounded};

/// A [`FixedWriter`] for one panel of whole vectors, whose bounds have been checked once for all rows.
pub struct RegisterWriter<S: Simd, const VECTORS: usize> {
    start: *mut u8,
    /// In elements.
    pitch: usize,
    dtype: DType,
    scale: f32,
    biases: Option<[S::Vector; VECTORS]>,
    /// Its first element, and its pitch. It may be the output.
    addend: Option<(*const f32, usize)>,
    bounds: Option<[f32; 2]>,
}

#[allow(clippy::needless_range_loop)]
impl<S: Simd, const VECTORS: usize> RegisterWriter<S, VECTORS> {
    #[inline(always)]
    pub fn new(simd: S, fixed: &mut FixedWriter<'_>, row_limit: usize, column: usize) -> Self {
        let (start, pitch): (*mut u8, _) = with_float!(fixed.dtype, |T| {
            let (start, pitch) = fixed.output.grid::<T>(row_limit, column.saturating_add(VECTORS * S::LANES));
            (start.wrapping_add(column).cast(), pitch)
        });
        // Adding -0 changes nothing, not even the sign of a zero.
        let mut biases = (fixed.scale != 1.0).then_some([simd.splat(-0.0); VECTORS]);
        if let Some(bias) = fixed.bias {
            let vectors = biases.insert([simd.splat(0.0); VECTORS]);
            for vector in 0..VECTORS {
                vectors[vector] = simd.load(&bias[column + vector * S::LANES..][..S::LANES]);
            }
        }
        let addend = match fixed.addend {
            Some((addend, pitch)) => {
                let last_row = row_limit.saturating_sub(1).saturating_mul(pitch);
                Some((addend[column..][..last_row.saturating_add(VECTORS * S::LANES)].as_ptr(), pitch))
            }
            None => (fixed.accumulates && fixed.dtype == DType::F32).then_some((start.cast_const().cast(), pitch)),
        };
        Self { start, pitch, dtype: fixed.dtype, scale: fixed.scale, biases, addend, bounds: fixed.bounds }
    }

    /// # Safety
    /// The targets must be below the `row_limit` that `new` got, and its `fixed` must be alive and not in use.
    #[inline(always)]
    pub unsafe fn write<const ROWS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        targets: &[usize; ROWS],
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
                let start = self.start.cast::<$T>().wrapping_add(targets[$row] * self.pitch + $vector * S::LANES);
                // SAFETY: `new` found the columns, and rows up to the limit, inside an output of this type, which the
                // caller leaves to us.
                unsafe { std::slice::from_raw_parts_mut(start, S::LANES) }
            }};
        }
        if let Some(biases) = &self.biases {
            each!(|row, vector| sums[row][vector] =
                simd.mul_add(sums[row][vector], simd.splat(self.scale), biases[vector]));
        }
        if let Some((start, pitch)) = self.addend {
            each!(|row, vector| {
                let start = start.wrapping_add(targets[row] * pitch + vector * S::LANES);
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
