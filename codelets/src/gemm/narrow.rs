//! Products of floats with weights that stay narrow in memory.
//!
//! The weights are packed into the panels of the `f32` micro-kernel, in their own type. A row or two widen them in
//! registers. For more rows, a few panels at a time are widened in the cache, and a [`Gemm`](super::Gemm) reads those.
//! Both give the bits that `f32` panels would.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored, prefetch};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_simd, with_stored};

use super::row::ROW_VECTORS;
use crate::quantise::NIBBLE_ZERO;

/// How far ahead in each panel a row prefetches.
const AHEAD_BYTES: usize = 512;

/// The panels of narrow weights.
///
/// Integers have a scale for each column and group, and perhaps a zero point. Those are operands of `f32`, in panels
/// with a step for each group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NarrowPanels {
    /// The type of an element.
    pub dtype: DType,
    /// Whether each `u8` holds two terms, with the first in its lower half.
    pub has_nibbles: bool,
    /// The terms of a column.
    pub terms: usize,
    /// The terms in a group. Floats have one group.
    pub group: usize,
    /// Whether zero points are given. Otherwise they are 8 for nibbles, and 0 for bytes.
    pub has_zeros: bool,
    /// The columns of a panel, in whole vectors.
    pub width: usize,
    /// From one panel to the next, in elements.
    pub pitch: usize,
}

/// The operands that hold some panels.
#[derive(Clone, Copy)]
struct Weights<'a, T> {
    layout: NarrowPanels,
    elements: &'a [T],
    scales: &'a [f32],
    zeros: &'a [f32],
}

impl<'a, T: Stored> Weights<'a, T> {
    /// They are the last operands, from `first` on.
    fn new(layout: NarrowPanels, operands: &Operands<'a>, first: usize) -> Self {
        let read_if = |is_given: bool, operand: usize| if is_given { operands.read(operand) } else { &[][..] };
        let scales = read_if(layout.dtype.is_integer(), first + 1);
        Self {
            layout,
            elements: cast_slice(operands.read::<u8>(first)),
            scales,
            zeros: read_if(layout.has_zeros, first + 2),
        }
    }

    /// Calls `take` for each term in order, with the widened vectors that start at each of `columns`.
    #[inline(always)]
    fn each_term<S: Simd, const IS_INTEGER: bool, const NIBBLES: bool, const VECTORS: usize>(
        self,
        simd: S,
        columns: [usize; VECTORS],
        mut take: impl FnMut(usize, usize, S::Vector),
    ) {
        let NarrowPanels { terms, group, width, pitch, has_zeros, .. } = self.layout;
        let groups = terms.div_ceil(group);
        let mut panels = [self.elements; VECTORS];
        for vector in 0..VECTORS {
            // They have one length, so a step's bounds are checked once for them all.
            let start = columns[vector] / width * pitch + columns[vector] % width;
            panels[vector] = &self.elements[start..][..pitch - width + S::LANES];
        }
        // Near the end of its panel, a stream prefetches the start of the one that takes its place.
        let last_bytes = (pitch * size_of::<T>()).saturating_sub(AHEAD_BYTES);
        let onward = AHEAD_BYTES + (VECTORS * S::LANES / width).saturating_sub(1) * pitch * size_of::<T>();
        for index in 0..groups {
            let mut scales = [simd.splat(1.0); VECTORS];
            let mut zeros = [simd.splat(if NIBBLES { NIBBLE_ZERO } else { 0.0 }); VECTORS];
            for vector in 0..if IS_INTEGER { VECTORS } else { 0 } {
                let start = (columns[vector] / width * groups + index) * width + columns[vector] % width;
                scales[vector] = simd.load(&self.scales[start..][..S::LANES]);
                if has_zeros {
                    zeros[vector] = simd.load(&self.zeros[start..][..S::LANES]);
                }
            }
            for term in index * group..terms.min((index + 1) * group) {
                let start = if NIBBLES { term / 2 } else { term } * width;
                let ahead = if start * size_of::<T>() < last_bytes { AHEAD_BYTES } else { onward };
                for vector in 0..VECTORS {
                    let elements = &panels[vector][start..][..S::LANES];
                    if vector % 2 == 0 {
                        prefetch(elements.as_ptr().cast::<u8>().wrapping_add(ahead));
                    }
                    let mut value = if NIBBLES {
                        let shifted = simd.shift_right(simd.load_u8(cast_slice(elements)), 4 * (term % 2) as u32);
                        simd.int_to_float(simd.bits_and(shifted, simd.splat_bits(0x0F)))
                    } else {
                        T::load(simd, elements)
                    };
                    if IS_INTEGER {
                        value = simd.mul(simd.sub(value, zeros[vector]), scales[vector]);
                    }
                    take(term, vector, value);
                }
            }
        }
    }
}

/// Calls `$kernel.$method::<_, T, IS_INTEGER, NIBBLES>(simd, operands)` for the kernel's panels.
macro_rules! dispatch {
    ($cpu:ident, $kernel:ident.$method:ident($operands:ident)) => {
        match ($kernel.panels.dtype, $kernel.panels.has_nibbles) {
            (_, true) => with_simd!($cpu, |simd| $kernel.$method::<_, u8, true, true>(simd, $operands)),
            (DType::U8, _) => with_simd!($cpu, |simd| $kernel.$method::<_, u8, true, false>(simd, $operands)),
            (DType::I8, _) => with_simd!($cpu, |simd| $kernel.$method::<_, i8, true, false>(simd, $operands)),
            (dtype, _) => with_stored!(@match dtype, T,
                with_simd!($cpu, |simd| $kernel.$method::<_, T, false, false>(simd, $operands)),
                F16 => half::f16, Bf16 => half::bf16, F143 => tilewright_runtime::F143, F152 => tilewright_runtime::F152,
                E4M3 => tilewright_runtime::E4M3, E5M2 => tilewright_runtime::E5M2),
        }
    };
}

/// Operands: the panels as `f32`, and then the narrow ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct WidenPanels {
    /// What is widened.
    pub panels: NarrowPanels,
}

impl Kernel for WidenPanels {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        dispatch!(cpu, self.widen(operands));
        Ok(())
    }
}

impl WidenPanels {
    #[inline(always)]
    fn widen<S: Simd, T: Stored, const IS_INTEGER: bool, const NIBBLES: bool>(&self, simd: S, operands: &Operands<'_>) {
        let NarrowPanels { terms, width, .. } = self.panels;
        let weights = Weights::<T>::new(self.panels, operands, 1);
        for (index, panel) in operands.write::<f32>(0).chunks_exact_mut(terms * width).enumerate() {
            // If the vectors are odd in number, the last is widened twice.
            for first in (0..width).step_by(2 * S::LANES) {
                let own = [first, (first + S::LANES).min(width - S::LANES)];
                let columns = [index * width + own[0], index * width + own[1]];
                weights.each_term::<S, IS_INTEGER, NIBBLES, 2>(
                    simd,
                    columns,
                    #[inline(always)]
                    |term, vector, value| {
                        simd.store(value, &mut panel[term * width + own[vector]..][..S::LANES]);
                    },
                );
            }
        }
    }
}

/// Operands: rows of `f32`, their results, perhaps a bias, and then the narrow panels.
#[derive(Debug, Serialize, Deserialize)]
pub struct NarrowRows {
    /// What the rows are multiplied by.
    pub panels: NarrowPanels,
    /// The first term of each row.
    pub rows: Vec<usize>,
    /// From one term of a row to the next.
    pub term_step: usize,
    /// Whether there is a bias.
    pub has_bias: bool,
}

impl Kernel for NarrowRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        dispatch!(cpu, self.multiply(operands));
        Ok(())
    }
}

impl NarrowRows {
    #[inline(always)]
    fn multiply<S: Simd, T: Stored, const IS_INTEGER: bool, const NIBBLES: bool>(
        &self,
        simd: S,
        operands: &Operands<'_>,
    ) {
        let left = operands.read::<f32>(0);
        let mut results = operands.output(1);
        let bias = self.has_bias.then(|| operands.read::<f32>(2));
        let weights = Weights::<T>::new(self.panels, operands, 2 + usize::from(self.has_bias));
        let count = results.row::<f32>(0).len();
        let last = (count - 1) / S::LANES * S::LANES;
        for first in (0..count).step_by(ROW_VECTORS * S::LANES) {
            let columns = std::array::from_fn(|vector| last.min(first + vector * S::LANES));
            for (index, &start) in self.rows.iter().enumerate() {
                let row = &left[start..];
                let mut sums = [simd.splat(0.0); ROW_VECTORS];
                weights.each_term::<S, IS_INTEGER, NIBBLES, ROW_VECTORS>(
                    simd,
                    columns,
                    #[inline(always)]
                    |term, vector, value| {
                        sums[vector] = simd.mul_add(simd.splat(row[term * self.term_step]), value, sums[vector]);
                    },
                );
                let result = results.row::<f32>(index);
                for vector in 0..ROW_VECTORS {
                    let total = match bias {
                        Some(bias) => simd.add(sums[vector], simd.load(&bias[columns[vector]..])),
                        None => sums[vector],
                    };
                    simd.store(total, &mut result[columns[vector]..]);
                }
            }
        }
    }
}
