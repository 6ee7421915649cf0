//! What WebAssembly has beyond the portable lanes. Relaxed SIMD is used if the build has it, since a module that holds one
//! of its instructions does not load in an engine without them.

use std::arch::wasm32::*;

use bytemuck::cast;
use wide::f32x4;

use super::{Dot, Portable};

/// Proof of WebAssembly's SIMD, which the build has.
#[derive(Clone, Copy, Debug)]
pub struct Simd128;

/// The relaxed instruction is fused where the CPU can do that. An engine always makes the same choice on one machine.
#[inline(always)]
pub(super) fn mul_add(a: f32x4, b: f32x4, c: f32x4) -> f32x4 {
    if cfg!(target_feature = "relaxed-simd") { cast(f32x4_relaxed_madd(cast(a), cast(b), cast(c))) } else { a * b + c }
}

#[inline(always)]
pub(super) fn max(a: f32x4, b: f32x4) -> f32x4 {
    cast(f32x4_pmax(cast(b), cast(a)))
}

#[inline(always)]
pub(super) fn min(a: f32x4, b: f32x4) -> f32x4 {
    cast(f32x4_pmin(cast(b), cast(a)))
}

/// The relaxed product is exact only if one side has 7 bits, so it serves nibbles and not bytes.
impl Dot for Simd128 {
    type Simd = Portable;

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    // Sixteen products of at most 15 × 128 fit a half.
    #[cfg(target_feature = "relaxed-simd")]
    #[inline(always)]
    fn dot_nibbles(self, nibbles: f32x4, signed: f32x4, partial: f32x4) -> f32x4 {
        cast(i16x8_add(cast(partial), i16x8_relaxed_dot_i8x16_i7x16(cast(signed), cast(nibbles))))
    }

    #[cfg(target_feature = "relaxed-simd")]
    #[inline(always)]
    fn total(self, partial: f32x4) -> f32x4 {
        cast(i32x4_extadd_pairwise_i16x8(cast(partial)))
    }
}
