//! The product of one row with packed panels. It gives the same bits as a [`Gemm`](super::Gemm) without its set-up,
//! which would cost as much as a small recurrent layer's step.

use std::hint::black_box;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result};

use super::MicroKernel;
use super::kernel::MultiplyAdd;

/// The vectors across a panel: enough sums to hide the latency of a multiplication.
pub(super) const ROW_VECTORS: usize = 8;

/// Operands, all `f32`: the row, the panels, the result, and perhaps a bias.
#[derive(Debug, Serialize, Deserialize)]
pub struct RowProduct {
    /// It must have a routine for one row.
    pub kernel: &'static MicroKernel,
    /// The words in a step of a panel, in up to [`MicroKernel::row_vectors`] whole vectors.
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

/// The routine for one row, for a kernel that multiplies `f32`.
pub(super) fn multiply<M: MultiplyAdd>(cpu: Cpu, product: &RowProduct, operands: &Operands<'_>) {
    let instruction = M::of(cpu);
    instruction.enable(
        #[inline(always)]
        move || product.dispatch(instruction.simd(), operands),
    );
}

impl RowProduct {
    #[inline(always)]
    fn dispatch<S: Simd>(&self, simd: S, operands: &Operands<'_>) {
        macro_rules! kernels {
            ($($vectors:literal)*) => {
                match self.width / S::LANES {
                    $($vectors => self.multiply::<S, $vectors>(simd, operands),)*
                    _ => unreachable!("a panel has {} columns", self.width),
                }
            };
        }
        kernels!(1 2 3 4 5 6 7 8)
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    fn multiply<S: Simd, const VECTORS: usize>(&self, simd: S, operands: &Operands<'_>) {
        let row = operands.read::<f32>(0);
        let panels = operands.read::<f32>(1);
        let result = operands.write::<f32>(2);
        let width = VECTORS * S::LANES;
        let bias = self.has_bias.then(|| operands.read::<f32>(3));
        let count = result.len().div_ceil(width);
        for position in 0..count {
            let panel = super::alternating(position, count, operands);
            let mut sums = [simd.splat(0.0); VECTORS];
            for (&term, step) in row.iter().zip(panels[panel * row.len() * width..].chunks_exact(width)) {
                for vector in 0..VECTORS {
                    sums[vector] =
                        simd.mul_add(simd.splat(term), simd.load(&step[vector * S::LANES..][..S::LANES]), sums[vector]);
                }
            }
            // The next loop indexes at run time. Giving it a copy lets the loop above keep the sums in registers.
            let spilled = sums;
            let mut column = panel * width;
            for &sum in &spilled[..black_box((result.len() - column).div_ceil(S::LANES).min(VECTORS))] {
                let total = match bias {
                    Some(bias) => simd.add(sum, simd.load(&bias[column..])),
                    None => sum,
                };
                simd.store(total, &mut result[column..]);
                column += S::LANES;
            }
        }
    }
}
