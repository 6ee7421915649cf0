//! Applies a fixed epilogue to sums in memory.

use tilewright_runtime::simd::{Simd, Stored, Twice};
use tilewright_runtime::{ALIGNMENT, DType, Element, Output, with_float};

use super::activation::{Activation, with_activation};
use crate::element::Number;
use crate::gemm::Panel;

/// An [`Epilogue`](super::Epilogue) that needs no interpreter, with its operands.
pub struct FixedWriter<'a> {
    pub(super) output: Output<'a>,
    pub(super) dtype: DType,
    pub(super) scale: f32,
    pub(super) bias: Option<&'a [f32]>,
    /// With the distance between its rows.
    pub(super) addend: Option<(&'a [f32], usize)>,
    pub(super) bounds: Option<[f32; 2]>,
    pub(super) activation: Option<Activation>,
    /// Whether the output's old values are added.
    pub(super) accumulates: bool,
}

impl FixedWriter<'_> {
    /// Whether a [`RegisterWriter`](super::RegisterWriter) can do its work. An activation needs registers of its own.
    #[inline(always)]
    pub fn suits_registers(&self) -> bool {
        self.activation.is_none()
    }

    /// Prefetches the panel's columns in a row of the output, so that storing there will not wait.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, panel: &Panel, lines: usize) {
        (0..lines).for_each(|line| self.output.prefetch(row, panel.column * self.dtype.bytes() + line * ALIGNMENT));
    }

    /// Writes the panel's columns of `rows`, which take exactly `VECTORS` vectors. It is not inlined, so that all
    /// micro-kernels share its code.
    #[inline(never)]
    pub fn write<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &[f32],
        pitch: usize,
        rows: &[usize],
        panel: &Panel,
    ) {
        match self.activation {
            Some(activation) => with_activation!(activation, |function| simd.enable(
                #[inline(always)]
                || self.write_activated::<S, VECTORS>(
                    simd,
                    sums,
                    pitch,
                    rows,
                    panel,
                    #[inline(always)]
                    |values| function(Number::of_vector(Twice(Twice(simd)), values)).vector()
                )
            )),
            None => simd.enable(
                #[inline(always)]
                || self.write_rows::<S, VECTORS>(simd, sums, pitch, rows, panel),
            ),
        }
    }

    #[inline(always)]
    fn biases<S: Simd, const VECTORS: usize>(&self, simd: S, panel: &Panel) -> [S::Vector; VECTORS] {
        // Adding -0 changes nothing, not even the sign of a zero.
        let mut biases = [simd.splat(-0.0); VECTORS];
        if let Some(bias) = self.bias {
            for (vector, target) in biases.iter_mut().enumerate() {
                *target = simd.load(&bias[panel.column + vector * S::LANES..]);
            }
        }
        biases
    }

    /// An activation is a long chain of dependent instructions, so `activate` takes four vectors side by side.
    #[inline(always)]
    fn write_activated<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &[f32],
        pitch: usize,
        rows: &[usize],
        panel: &Panel,
        activate: impl Fn([[S::Vector; 2]; 2]) -> [[S::Vector; 2]; 2],
    ) {
        const SIDE_BY_SIDE: usize = 4;
        let biases = self.biases::<S, VECTORS>(simd, panel);
        let (scale, rows_at_once) = (simd.splat(self.scale), SIDE_BY_SIDE / VECTORS);
        for first in (0..rows.len()).step_by(rows_at_once) {
            let mut values = [[scale; 2]; 2];
            for (own, values) in values.as_flattened_mut().chunks_exact_mut(VECTORS).enumerate() {
                // The last row stands in for any beyond it.
                let index = (first + own).min(rows.len() - 1);
                let sums = &sums[index * pitch..][..VECTORS * S::LANES];
                for (vector, value) in values.iter_mut().enumerate() {
                    *value = simd.mul_add(simd.load(&sums[vector * S::LANES..]), scale, biases[vector]);
                    if let Some((addend, pitch)) = self.addend {
                        let start = rows[index] * pitch + panel.column + vector * S::LANES;
                        *value = simd.add(*value, simd.load(&addend[start..]));
                    }
                }
            }
            let results = activate(values);
            for (own, results) in results.as_flattened().chunks_exact(VECTORS).enumerate() {
                let row = rows[(first + own).min(rows.len() - 1)];
                let target = &mut self.output.row::<f32>(row)[panel.column..][..panel.width];
                let (whole, last) = target.split_at_mut((VECTORS - 1) * S::LANES);
                for (vector, &result) in results[..VECTORS - 1].iter().enumerate() {
                    simd.store(result, &mut whole[vector * S::LANES..][..S::LANES]);
                }
                simd.store(results[VECTORS - 1], last);
            }
        }
    }

    #[inline(always)]
    fn write_rows<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &[f32],
        pitch: usize,
        rows: &[usize],
        panel: &Panel,
    ) {
        let columns = panel.column..panel.column + panel.width;
        let biases = self.biases::<S, VECTORS>(simd, panel);
        with_float!(self.dtype, |T| for (index, &row) in rows.iter().enumerate() {
            let sums = &sums[index * pitch..][..VECTORS * S::LANES];
            let target = &mut self.output.row::<T>(row)[columns.clone()];
            let (whole, last) = target.split_at_mut((VECTORS - 1) * S::LANES);
            for (vector, &bias) in biases.iter().enumerate() {
                let target =
                    if vector + 1 < VECTORS { &mut whole[vector * S::LANES..][..S::LANES] } else { &mut *last };
                let other = if T::DTYPE == DType::F32 && self.accumulates { T::load(simd, target) } else { bias };
                let mut value = simd.mul_add(simd.load(&sums[vector * S::LANES..]), simd.splat(self.scale), other);
                if let Some((addend, pitch)) = self.addend {
                    value = simd.add(value, simd.load(&addend[row * pitch + columns.start + vector * S::LANES..]));
                }
                T::store(
                    simd,
                    if let Some(bounds) = self.bounds { bounded(simd, value, bounds) } else { value },
                    target,
                );
            }
        });
    }
}

#[inline(always)]
pub(super) fn bounded<S: Simd>(simd: S, value: S::Vector, [least, most]: [f32; 2]) -> S::Vector {
    simd.min(simd.splat(most), simd.max(simd.splat(least), value))
}
