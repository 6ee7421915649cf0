//! `f32` with AVX-512.

use tilewright_runtime::Isa;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::{Cpu, simd::Avx512};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(target_arch = "x86_64")]
use crate::gemm::kernel::{MultiplyAdd, Routines};
use crate::gemm::{micro::FLAT_TILE, row::ROW_VECTORS};

/// 24 sums, 4 vectors of B and a word of A take 29 of the 32 registers.
const TILE: TileShape = TileShape { rows: 6, vectors: 4 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "avx512 f32",
    format: Format::F32,
    lanes: 16,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: Some(ROW_VECTORS),
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| Support::full_if(target.isa == Isa::Avx512),
    #[cfg(target_arch = "x86_64")]
    routines: Some(Routines::new::<Avx512, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(target_arch = "x86_64"))]
    routines: None,
};

#[cfg(target_arch = "x86_64")]
impl MultiplyAdd for Avx512 {
    type Simd = Self;
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn detect(cpu: Cpu) -> Option<Self> {
        if let Cpu::Avx512(simd, _) = cpu { Some(simd) } else { None }
    }

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self
    }
}
