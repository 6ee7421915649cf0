//! Applies a fixed epilogue to sums in memory.

use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{Cpu, DType, Element, Output, with_float};

use super::activation::Activation;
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
    /// Applies the activation to whole rows that have just been written, and are still in the cache.
    pub fn activate(&mut self, cpu: Cpu, rows: &[usize]) {
        let Some(activation) = self.activation else { return };
        let mut output = self.output.view_mut().cast::<f32>();
        for run in rows.chunk_by(|&row, &next| row + 1 == next) {
            let mut block = output.block_mut(run[0]..run[0] + run.len(), ..);
            match block.as_mut_slice() {
                Some(values) => activation.apply(cpu, values),
                None => block.iter_mut().for_each(|row| activation.apply(cpu, row)),
            }
        }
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
        simd.enable(
            #[inline(always)]
            || self.write_rows::<S, VECTORS>(simd, sums, pitch, rows, panel),
        );
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    fn write_rows<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        sums: &[f32],
        pitch: usize,
        rows: &[usize],
        panel: &Panel,
    ) {
        // Storing part of a vector is slow, so a last one that is not full overlaps the one before.
        let last = panel.width.saturating_sub(S::LANES);
        let start = |vector: usize| if vector + 1 < VECTORS { vector * S::LANES } else { last };
        // Adding -0 changes nothing, not even the sign of a zero.
        let mut biases = [simd.splat(-0.0); VECTORS];
        if let Some(bias) = self.bias {
            for vector in 0..VECTORS {
                biases[vector] = simd.load(&bias[panel.column + start(vector)..]);
            }
        }
        with_float!(self.dtype, |T| for (index, &row) in rows.iter().enumerate() {
            let sums = &sums[index * pitch..][..last + S::LANES];
            let target = &mut self.output.row::<T>(row)[panel.column..][..panel.width];
            let mut values = biases;
            for vector in 0..VECTORS {
                let (at, value) = (start(vector), &mut values[vector]);
                if T::DTYPE == DType::F32 && self.accumulates {
                    *value = T::load(simd, &target[at..]);
                }
                *value = simd.mul_add(simd.load(&sums[at..]), simd.splat(self.scale), *value);
                if let Some((addend, pitch)) = self.addend {
                    *value = simd.add(*value, simd.load(&addend[row * pitch + panel.column + at..]));
                }
                if let Some(bounds) = self.bounds {
                    *value = bounded(simd, *value, bounds);
                }
            }
            for vector in 0..VECTORS {
                T::store(simd, values[vector], &mut target[start(vector)..]);
            }
        });
    }
}

#[inline(always)]
pub(super) fn bounded<S: Simd>(simd: S, value: S::Vector, [least, most]: [f32; 2]) -> S::Vector {
    simd.min(simd.splat(most), simd.max(simd.splat(least), value))
}
