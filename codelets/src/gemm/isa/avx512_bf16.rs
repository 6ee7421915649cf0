//! Pairs of bf16 with AVX-512's `dpbf16`, which sums in `f32` and treats subnormal numbers as zero.

use tilewright_runtime::Isa;
#[cfg(all(target_arch = "x86_64", feature = "bf16"))]
use tilewright_runtime::{Cpu, simd::Avx512, simd::Avx512Bf16};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(all(target_arch = "x86_64", feature = "bf16"))]
use crate::gemm::kernel::{MultiplyAdd, Routines, Vector};
use crate::gemm::micro::FLAT_TILE;

/// The same registers as for `f32`.
const TILE: TileShape = TileShape { rows: 6, vectors: 4 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "avx512 bf16",
    format: Format::Bf16Pairs,
    lanes: 16,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: None,
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| match target.isa == Isa::Avx512 && target.bf16_pairs {
        true if target.full_rate_bf16 => Support::Full,
        true => Support::Slow,
        false => Support::Missing,
    },
    #[cfg(all(target_arch = "x86_64", feature = "bf16"))]
    routines: Some(Routines::new::<Avx512Bf16, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(all(target_arch = "x86_64", feature = "bf16")))]
    routines: None,
};

#[cfg(all(target_arch = "x86_64", feature = "bf16"))]
impl MultiplyAdd for Avx512Bf16 {
    type Simd = Avx512;
    const FORMAT: Format = Format::Bf16Pairs;

    #[inline(always)]
    fn detect(cpu: Cpu) -> Option<Self> {
        if let Cpu::Avx512(_, bf16) = cpu { bf16 } else { None }
    }

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        Avx512Bf16::simd(self)
    }

    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        Avx512Bf16::enable(self, work);
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs(a, b, sum)
    }
}
