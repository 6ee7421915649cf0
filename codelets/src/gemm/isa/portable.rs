//! `f32` in four lanes, on any CPU.

use tilewright_runtime::{Cpu, Isa, simd::Portable};

use crate::gemm::kernel::{Cost, Format, MicroKernel, MultiplyAdd, Routines, Support, TileShape};
use crate::gemm::{micro::FLAT_TILE, row::ROW_VECTORS};

/// It fits the 16 registers of SSE2, with one left for the product of an unfused multiply-add.
const TILE: TileShape = TileShape { rows: 6, vectors: 2 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "portable f32",
    format: Format::F32,
    lanes: 4,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: Some(ROW_VECTORS),
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| Support::full_if(target.isa == Isa::Portable),
    routines: Some(Routines::new::<Portable, { TILE.rows }, { TILE.vectors }>()),
};

impl MultiplyAdd for Portable {
    type Simd = Self;
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn detect(_: Cpu) -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self
    }
}
