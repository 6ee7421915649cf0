//! `f32` in WebAssembly.

use tilewright_runtime::Isa;
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
use tilewright_runtime::{Cpu, simd::Portable, simd::Simd128};

use crate::gemm::kernel::{Cost, Format, MicroKernel, Support, TileShape};
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
use crate::gemm::kernel::{MultiplyAdd, Routines};
use crate::gemm::{micro::FLAT_TILE, row::ROW_VECTORS};

/// On x86-64 an engine keeps some of the 16 registers for itself, and an unfused product needs one more. Unrolling
/// the steps would make the engine spill sums.
const TILE: TileShape = TileShape { rows: 4, vectors: 2 };

pub(super) static KERNEL: MicroKernel = MicroKernel {
    name: "simd128 f32",
    format: Format::F32,
    lanes: 4,
    tile: TILE,
    flat_tile: FLAT_TILE,
    row_vectors: Some(ROW_VECTORS),
    cost: Cost { per_cycle: 2.0, latency: 4.0 },
    support: |target| Support::full_if(target.isa == Isa::Simd128),
    #[cfg(all(target_family = "wasm", target_feature = "simd128"))]
    routines: Some(Routines::new::<Simd128, { TILE.rows }, { TILE.vectors }>()),
    #[cfg(not(all(target_family = "wasm", target_feature = "simd128")))]
    routines: None,
};

#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
impl MultiplyAdd for Simd128 {
    type Simd = Portable;
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn detect(_: Cpu) -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }
}
