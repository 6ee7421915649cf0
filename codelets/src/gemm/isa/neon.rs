//! `f32` on 64-bit Arm.

use tilewright_runtime::Isa;
#[cfg(target_arch = "aarch64")]
use tilewright_runtime::{Cpu, simd::Neon, simd::Portable};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(target_arch = "aarch64")]
use crate::gemm::kernel::{MultiplyAdd, Routines, Vector};
use crate::gemm::{micro::FLAT_TILE, row::ROW_VECTORS};

/// 24 sums, four words of each of the 6 rows, and 2 vectors of B in flight take all 32 registers.
const TILE: TileShape = TileShape { rows: 6, vectors: 4 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "neon f32",
    format: Format::F32,
    lanes: 4,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: Some(ROW_VECTORS),
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| Support::full_if(target.isa == Isa::Neon),
    #[cfg(target_arch = "aarch64")]
    routines: Some(Routines::new::<Neon, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(target_arch = "aarch64"))]
    routines: None,
};

#[cfg(target_arch = "aarch64")]
impl MultiplyAdd for Neon {
    type Simd = Portable;
    const FORMAT: Format = Format::F32;
    const BY_LANE: bool = true;

    #[inline(always)]
    fn detect(_: Cpu) -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    #[inline(always)]
    fn multiply_word(self, a: f32, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.mul_add_word(a, b, sum)
    }

    #[inline(always)]
    fn multiply_lane<const LANE: usize>(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.mul_add_lane::<LANE>(a, b, sum)
    }
}
