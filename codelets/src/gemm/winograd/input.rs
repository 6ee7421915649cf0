//! The input transform, from pixels to planes.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_float, with_simd, with_stored};

use super::line::Line;
use super::{Form, MAX_POINTS, Planes, Square, all, checked_pitch, results};
use crate::gemm::pack::rounded;

/// What a missing pixel reads.
static ZEROS: [f32; 256] = [0.0; _];

/// Operands: pixels, and their planes.
#[derive(Debug, Serialize, Deserialize)]
pub struct InputTransform {
    /// The shape of a patch.
    pub form: Form,
    /// Whether the pixels are the gradients of a patch's results, and not its sources.
    pub is_gradient: bool,
    /// What is transformed. A missing pixel is zero.
    pub squares: Arc<[Square]>,
    /// The pixels' type, of 16 or 32 bits.
    pub dtype: DType,
    /// The type that they are rounded to first.
    pub round: DType,
    /// The elements of a pixel.
    pub pixel_step: usize,
    /// The channels that are taken.
    pub channels: Range<usize>,
    /// Where the planes lie.
    pub planes: Planes,
}

impl Kernel for InputTransform {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let planes = operands.write(1);
        let is_exact = self.round == self.dtype || self.round == DType::F32;
        let lanes = cpu.target().lanes();
        // Each type that is read in place has a kernel for every form, and `f16` is too rare for that.
        let in_place = if is_exact && self.dtype != DType::F16 { self.channels.len() / lanes * lanes } else { 0 };
        let step = self.pixel_step;
        let middle = self.channels.start + in_place;
        if in_place > 0 {
            with_stored!(@match self.dtype, T, {
                let pixels = Pixels { source: operands.read::<T>(0), step, channels: self.channels.start..middle };
                self.transform(cpu, &self.squares, pixels, planes);
            }, F32 => f32, Bf16 => half::bf16);
        }
        if middle < self.channels.end {
            with_float!(self.dtype, |T| {
                let pixels = Pixels { source: operands.read::<T>(0), step, channels: middle..self.channels.end };
                self.transform_copies(cpu, pixels, &mut planes[in_place..]);
            });
        }
        Ok(())
    }
}

/// Some channels of pixels that are `step` elements apart.
struct Pixels<'a, T> {
    source: &'a [T],
    step: usize,
    channels: Range<usize>,
}

impl<'a, T: Stored> Pixels<'a, T> {
    /// `count` channels of a pixel from `start` on, or zeros if it is missing. [`ZEROS`] limits `count`.
    #[inline(always)]
    fn get(&self, pixel: usize, start: usize, count: usize) -> &'a [T] {
        let offset = pixel.wrapping_mul(self.step);
        let zeros = bytemuck::cast_slice(&ZEROS);
        let own = self.source.get(start..).unwrap_or_default();
        if offset < (own.len() + 1).saturating_sub(count) { &own[offset..offset + count] } else { &zeros[..count] }
    }
}

#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
impl InputTransform {
    /// For channels that need rounding or do not fill a vector: copies each patch to `f32` first.
    fn transform_copies<T: Stored>(&self, cpu: Cpu, pixels: Pixels<'_, T>, planes: &mut [f32]) {
        const STEP: usize = 4 * MAX_LANES;
        let [lines, columns] = if self.is_gradient { self.form.results() } else { self.form.points() };
        let mut copy = [0.0; MAX_POINTS * MAX_POINTS * STEP];
        let multiples = |step: usize| std::array::from_fn(|index| (index * step) as u32);
        let dense = [Square { lines: multiples(columns), columns: multiples(1) }];
        for (index, square) in self.squares.iter().enumerate() {
            for start in pixels.channels.clone().step_by(STEP) {
                let count = STEP.min(pixels.channels.end - start);
                let target = &mut copy;
                let pixels = &pixels;
                with_simd!(cpu, |simd| for line in 0..lines {
                    for column in 0..columns {
                        let source = pixels.get(square.pixel(line, column), start, count);
                        self.copy(simd, source, &mut target[(line * columns + column) * STEP..][..STEP]);
                    }
                });
                let channels = 0..count.next_multiple_of(cpu.target().lanes());
                let planes = &mut planes[index * self.planes.row_pitch + start - pixels.channels.start..];
                self.transform(cpu, &dense, Pixels { source: &copy, step: STEP, channels }, planes);
            }
        }
    }

    #[inline(always)]
    fn copy<S: Simd, T: Stored>(&self, simd: S, source: &[T], target: &mut [f32]) {
        for (source, target) in source.chunks(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
            simd.store(rounded::<S, T>(simd, T::load(simd, source), self.dtype, self.round), target);
        }
    }

    /// The channels must fill whole vectors.
    fn transform<T: Stored>(&self, cpu: Cpu, squares: &[Square], pixels: Pixels<'_, T>, planes: &mut [f32]) {
        with_form!(self.form, |L, C| match self.is_gradient {
            true => with_simd!(cpu, |simd| self.patches::<_, T, L, C, true>(simd, squares, pixels, planes)),
            false => with_simd!(cpu, |simd| self.patches::<_, T, L, C, false>(simd, squares, pixels, planes)),
        })
    }

    #[inline(always)]
    fn patches<S: Simd, T: Stored, const L: usize, const C: usize, const IS_GRADIENT: bool>(
        &self,
        simd: S,
        squares: &[Square],
        pixels: Pixels<'_, T>,
        planes: &mut [f32],
    ) {
        let [lines, columns] = if IS_GRADIENT { [results(L), results(C)] } else { [L, C] };
        for start in pixels.channels.clone().step_by(ZEROS.len()) {
            let count = ZEROS.len().min(pixels.channels.end - start);
            for (index, square) in squares.iter().enumerate() {
                let mut starts = [[std::ptr::null(); C]; L];
                for line in 0..lines {
                    for column in 0..columns {
                        starts[line][column] = pixels.get(square.pixel(line, column), start, count).as_ptr();
                    }
                }
                let target = &mut planes[index * self.planes.row_pitch + start - pixels.channels.start..];
                for vector in 0..count / S::LANES {
                    let first = vector * S::LANES;
                    let target = &mut target[vector * S::LANES..];
                    let pitch = checked_pitch::<S>(self.planes.pitch, L * C, target);
                    macro_rules! transform {
                        ($along:ident($($terms:ident)?), $from:ident) => {
                            both_axes!(simd.$along::<L, C>($($terms)?), $from => all, |line, column| {
                                // SAFETY: every pixel has `count` elements.
                                T::load(simd, unsafe { std::slice::from_raw_parts(starts[line][column].add(first), S::LANES) })
                            }, |line, column, result| {
                                let start = (C * line + column) * pitch;
                                // SAFETY: `checked_pitch` found a vector in each plane.
                                simd.store(result, unsafe { target.get_unchecked_mut(start..start + S::LANES) })
                            });
                        };
                    }
                    if IS_GRADIENT {
                        transform!(evaluate(results), results);
                    } else {
                        transform!(input_transform(), all);
                    }
                }
            }
        }
    }
}
