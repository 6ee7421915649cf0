//! `f32` with AVX2 and FMA.

use tilewright_runtime::Isa;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::{Cpu, simd::Avx2};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(target_arch = "x86_64")]
use crate::gemm::kernel::{MultiplyAdd, Routines};
use crate::gemm::{micro::FLAT_TILE, row::ROW_VECTORS};

/// 12 sums, 2 vectors of B and a word of A take 15 of the 16 registers.
const TILE: TileShape = TileShape { rows: 6, vectors: 2 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "avx2 f32",
    format: Format::F32,
    lanes: 8,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: Some(ROW_VECTORS),
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| Support::full_if(target.isa == Isa::Avx2),
    #[cfg(target_arch = "x86_64")]
    routines: Some(Routines::new::<Avx2, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(target_arch = "x86_64"))]
    routines: None,
};

#[cfg(target_arch = "x86_64")]
impl MultiplyAdd for Avx2 {
    type Simd = Self;
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn detect(cpu: Cpu) -> Option<Self> {
        if let Cpu::Avx2(simd) = cpu { Some(simd) } else { None }
    }

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self
    }
}
