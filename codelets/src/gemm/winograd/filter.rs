//! The filter transform, from weights to planes, and its transpose, from planes to the weights' gradient.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Output, Result, with_simd};

use super::line::Line;
use super::{Form, all, checked_pitch, taps};

/// Operands: weights as `[panels, layers, taps, length]`, and their planes as `[panels, planes, layers, length]`.
#[derive(Debug, Serialize, Deserialize)]
pub struct FilterTransform {
    /// The shape of a patch.
    pub form: Form,
    /// The kernel's size along a third axis.
    pub layers: usize,
    /// In whole vectors.
    pub length: usize,
}

impl Kernel for FilterTransform {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let &Self { form, layers, length } = self;
        let planes = operands.write::<f32>(1);
        for (index, source) in operands.read(0).chunks(form.taps().iter().product::<usize>() * length).enumerate() {
            let target = &mut planes[(index / layers * form.planes() * layers + index % layers) * length..];
            transform(cpu, form, (source, length), (target, layers * length), length);
        }
        Ok(())
    }
}

/// Transforms `length` words of each tap. Taps and planes come with their pitches.
pub(super) fn transform(cpu: Cpu, form: Form, source: (&[f32], usize), target: (&mut [f32], usize), length: usize) {
    with_form!(form, |L, C| with_simd!(cpu, |simd| transform_vectors::<_, L, C>(simd, source, target, length)));
}

#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
fn transform_vectors<S: Simd, const L: usize, const C: usize>(
    simd: S,
    (source, tap_pitch): (&[f32], usize),
    (target, plane_pitch): (&mut [f32], usize),
    length: usize,
) {
    for vector in 0..length / S::LANES {
        let source = &source[vector * S::LANES..];
        let target = &mut target[vector * S::LANES..];
        let tap_pitch = checked_pitch::<S>(tap_pitch, taps(L) * taps(C), source);
        let plane_pitch = checked_pitch::<S>(plane_pitch, L * C, target);
        both_axes!(simd.evaluate::<L, C>(taps), taps => all, |line, column| {
            let start = (line * taps(C) + column) * tap_pitch;
            // SAFETY: `checked_pitch` found a vector in each tap.
            simd.load(unsafe { source.get_unchecked(start..start + S::LANES) })
        }, |line, column, result| {
            let start = (line * C + column) * plane_pitch;
            // SAFETY: `checked_pitch` found a vector in each plane.
            simd.store(scaled::<S, L, C>(simd, result, line, column), unsafe { target.get_unchecked_mut(start..start + S::LANES) })
        });
    }
}

#[inline(always)]
fn scaled<S: Simd, const L: usize, const C: usize>(simd: S, value: S::Vector, line: usize, column: usize) -> S::Vector {
    simd.mul(value, simd.splat((Line::<L>::SCALES[line] * Line::<C>::SCALES[column]) as f32))
}

/// Operands: sums as `[planes, layers, channels, columns]`, and the rows `[layers, taps, channels]` of the gradient.
#[derive(Debug, Serialize, Deserialize)]
pub struct FilterGradientTransform {
    /// The shape of a patch.
    pub form: Form,
    /// The kernel's size along a third axis.
    pub layers: usize,
    /// The input channels of a group.
    pub channels: usize,
    /// The output channels.
    pub columns: usize,
    /// Where the sums lie.
    pub sums: super::Planes,
}

impl Kernel for FilterGradientTransform {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let sums = operands.read(0);
        let target = operands.output(1);
        with_form!(self.form, |L, C| with_simd!(cpu, |simd| self.transform::<_, L, C>(simd, sums, target)));
        Ok(())
    }
}

impl FilterGradientTransform {
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn transform<S: Simd, const L: usize, const C: usize>(&self, simd: S, sums: &[f32], mut target: Output<'_>) {
        let Self { layers, channels, columns, .. } = *self;
        for row in 0..layers * channels {
            let first_row = row / channels * taps(L) * taps(C) * channels + row % channels;
            for first in (0..columns).step_by(S::LANES) {
                let sums = &sums[row * self.sums.row_pitch + first..];
                let pitch = checked_pitch::<S>(self.sums.pitch, L * C, sums);
                both_axes!(simd.evaluate_transposed::<L, C>(taps), all => taps, |line, column| {
                    let start = (line * C + column) * pitch;
                    // SAFETY: `checked_pitch` found a vector in each plane.
                    scaled::<S, L, C>(simd, simd.load(unsafe { sums.get_unchecked(start..start + S::LANES) }), line, column)
                }, |line, column, result| {
                    simd.store(result, &mut target.row(first_row + (line * taps(C) + column) * channels)[first..])
                });
            }
        }
    }
}
