//! The product of one row with packed panels. It gives the same bits as a [`Gemm`](super::Gemm) without its set-up,
//! which would cost as much as a small recurrent layer's step.

use std::hint::black_box;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, prefetch};
use tilewright_runtime::{Cpu, Kernel, Operands, Result};

use super::MicroKernel;
use super::kernel::MultiplyAdd;

/// So many vectors of sums hide the latency of a multiplication. The routine takes as many panels at once as that needs.
pub(super) const ROW_VECTORS: usize = 8;

/// How far ahead it prefetches in each panel. Hardware prefetchers follow several short streams badly.
const AHEAD_WORDS: usize = 256;

/// Operands, all `f32`: the row, the panels, the result, and perhaps a bias.
#[derive(Debug, Serialize, Deserialize)]
pub struct RowProduct {
    /// It must have a routine for one row.
    pub kernel: &'static MicroKernel,
    /// The words in a step of a panel, in whole vectors. Panels are those that a [`Gemm`](super::Gemm) reads.
    pub width: usize,
    /// Whether there is a bias.
    pub has_bias: bool,
}

impl Kernel for RowProduct {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let routine = self.kernel.routines().row.expect("the planner chose a kernel with a routine for one row");
        routine(cpu, self, operands);
        Ok(())
    }
}

/// The routine for one row, for a kernel that multiplies `f32` in panels of up to `WIDEST` vectors.
pub(super) fn multiply<M: MultiplyAdd, const WIDEST: usize>(cpu: Cpu, product: &RowProduct, operands: &Operands<'_>) {
    let instruction = M::of(cpu);
    instruction.enable(
        #[inline(always)]
        move || product.dispatch::<_, WIDEST>(instruction.simd(), operands),
    );
}

/// What is left of the operands from some panel on.
struct Rest<'a> {
    row: &'a [f32],
    panels: &'a [f32],
    bias: Option<&'a [f32]>,
    result: &'a mut [f32],
}

impl RowProduct {
    #[inline(always)]
    #[allow(clippy::collapsible_match)] // Only an `if const` keeps the wider kernels from being compiled.
    fn dispatch<S: Simd, const WIDEST: usize>(&self, simd: S, operands: &Operands<'_>) {
        let row = operands.read::<f32>(0);
        let panels = operands.read::<f32>(1);
        let result = operands.write::<f32>(2);
        let bias = self.has_bias.then(|| operands.read::<f32>(3));
        let vectors = self.width / S::LANES;
        let count = result.len().div_ceil(self.width);
        // Only a matrix of one vector has panels of one vector.
        let at_once = if vectors == 1 { 1 } else { ROW_VECTORS.div_ceil(vectors) };
        let groups = count.div_ceil(at_once);
        for position in 0..groups {
            let first = super::alternating(position, groups, operands) * at_once;
            let column = first * self.width;
            let rest = Rest {
                row,
                panels: &panels[column * row.len()..],
                bias: bias.map(|bias| &bias[column..]),
                result: &mut result[column..],
            };
            macro_rules! kernels {
                ($([$vectors:literal $panels:literal])*) => {
                    match (vectors, at_once.min(count - first)) {
                        $(($vectors, $panels) => if const { $vectors <= WIDEST } {
                            rest.multiply::<S, $vectors, $panels>(simd);
                            continue;
                        })*
                        _ => {}
                    }
                };
            }
            kernels!([1 1] [2 1] [2 2] [2 3] [2 4] [3 1] [3 2] [3 3] [4 1] [4 2]);
            unreachable!("a panel has {} columns", self.width);
        }
    }
}

impl Rest<'_> {
    /// Computes the first `PANELS` panels side by side.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    fn multiply<S: Simd, const VECTORS: usize, const PANELS: usize>(self, simd: S) {
        let Self { row, panels, bias, result } = self;
        let width = VECTORS * S::LANES;
        let pitch = row.len() * width;
        // They have one length, so a step's bounds are checked once for them all.
        let panels: [&[f32]; PANELS] = std::array::from_fn(|panel| &panels[panel * pitch..][..pitch]);
        let mut sums = [[simd.splat(0.0); VECTORS]; PANELS];
        for (step, &term) in row.iter().enumerate() {
            for panel in 0..PANELS {
                let words = &panels[panel][step * width..][..width];
                prefetch(words.as_ptr().wrapping_add(AHEAD_WORDS));
                for vector in 0..VECTORS {
                    let words = simd.load(&words[vector * S::LANES..][..S::LANES]);
                    sums[panel][vector] = simd.mul_add(simd.splat(term), words, sums[panel][vector]);
                }
            }
        }
        // The next loop indexes at run time. Giving it a copy lets the loop above keep the sums in registers.
        let spilled = sums;
        let filled = black_box(result.len().div_ceil(S::LANES).min(VECTORS * PANELS));
        for (column, &sum) in (0..).step_by(S::LANES).zip(&spilled.as_flattened()[..filled]) {
            let total = match bias {
                Some(bias) => simd.add(sum, simd.load(&bias[column..])),
                None => sum,
            };
            simd.store(total, &mut result[column..]);
        }
    }
}
