//! Pairs of bf16 with Arm's `bfdot`, which sums in `f32`, rounds to odd, and treats subnormal numbers as zero.

use tilewright_runtime::Isa;
#[cfg(all(target_arch = "aarch64", feature = "bf16"))]
use tilewright_runtime::{Cpu, simd::NeonBf16, simd::Portable};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(all(target_arch = "aarch64", feature = "bf16"))]
use crate::gemm::kernel::{MultiplyAdd, Routines, Vector};
use crate::gemm::micro::FLAT_TILE;

/// The same registers as for `f32`.
const TILE: TileShape = TileShape { rows: 6, vectors: 4 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "neon bf16",
    format: Format::Bf16Pairs,
    lanes: 4,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: None,
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| match target.isa == Isa::Neon && target.bf16_pairs {
        true if target.full_rate_bf16 => Support::Full,
        true => Support::Slow,
        false => Support::Missing,
    },
    #[cfg(all(target_arch = "aarch64", feature = "bf16"))]
    routines: Some(Routines::new::<NeonBf16, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(all(target_arch = "aarch64", feature = "bf16")))]
    routines: None,
};

#[cfg(all(target_arch = "aarch64", feature = "bf16"))]
impl MultiplyAdd for NeonBf16 {
    type Simd = Portable;
    const FORMAT: Format = Format::Bf16Pairs;
    const BY_LANE: bool = true;

    #[inline(always)]
    fn detect(_: Cpu) -> Option<Self> {
        NeonBf16::detect()
    }

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        NeonBf16::enable(self, work);
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs(a, b, sum)
    }

    #[inline(always)]
    fn multiply_word(self, a: f32, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs_word(a, b, sum)
    }

    #[inline(always)]
    fn multiply_lane<const LANE: usize>(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs_lane::<LANE>(a, b, sum)
    }
}
