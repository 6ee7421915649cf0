//! What 64-bit Arm has beyond the portable lanes: multiplication by one lane, and extensions for bytes and for bf16.
//!
//! Stable Rust has no intrinsics for the extensions, so they are assembly. So is `fmla`, for which the optimiser would
//! rather broadcast the lane, at the cost of an instruction on the pipes that multiply.

use std::arch::aarch64::{float32x4_t, uint16x4_t, vzip1q_f64, vzip2q_f64};
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use wide::f32x4;

use super::{Dot, Portable, padded, truncated};
use crate::ByteProduct;

/// Defines methods that are each one instruction, which adds products of `a` and `b` to `sum`.
///
/// Unless they are `pure`, the optimiser keeps them in their order among volatile loads.
macro_rules! products {
    ($feature:literal $(, $pure:ident)?: $($rest:tt)*) => {
        products!(@each $feature, [$($pure,)? nomem, nostack, preserves_flags], $($rest)*);
    };
    (@each $feature:literal, $options:tt, $($(#[$doc:meta])* fn $name:ident$(<$lane:ident>)?($a:ty as $register:ty) = $text:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name$(<const $lane: usize>)?(self, a: $a, b: f32x4, sum: f32x4) -> f32x4 {
            #[inline]
            #[target_feature(enable = $feature)]
            fn add$(<const $lane: usize>)?(a: $register, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
                // SAFETY: the instruction touches only these registers.
                unsafe { products!(@asm $text, $options, $(const $lane,)? sum = inout(vreg) sum, a = in(vreg) a, b = in(vreg) b) };
                sum
            }
            // SAFETY: `self` proves that the CPU has the feature.
            cast(unsafe { add$(::<$lane>)?(cast(a), cast(b), cast(sum)) })
        }
    )*};
    (@asm $text:literal, [$($option:ident),*], $($operand:tt)*) => {
        asm!($text, $($operand)*, options($($option),*))
    };
}

/// Defines the proof of an extension.
macro_rules! extension {
    ($(#[$doc:meta])* $name:ident: $feature:tt) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            /// The proof, if this CPU has the extension.
            #[inline]
            pub fn detect() -> Option<Self> {
                is_aarch64_feature_detected!($feature).then_some(Self(()))
            }

            /// As [`Simd::enable`](super::Simd::enable).
            #[inline(always)]
            pub fn enable<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $feature)]
                fn enabled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` proves that the CPU has the feature.
                unsafe { enabled(work) }
            }
        }
    };
}

/// What every 64-bit Arm CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Neon;

impl Neon {
    products! {
        "neon", pure:
        /// Adds `b` times one lane of `a`.
        fn mul_add_lane<LANE>(f32x4 as float32x4_t) = "fmla {sum:v}.4s, {b:v}.4s, {a:v}.s[{}]";
        /// Adds `b` times `a`.
        fn mul_add_word(f32 as f32) = "fmla {sum:v}.4s, {b:v}.4s, {a:v}.s[0]";
    }
}

impl Dot for Neon {
    type Simd = Portable;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }
}

extension! {
    /// Proof that the CPU has `bfdot`.
    NeonBf16: "bf16"
}

impl NeonBf16 {
    products! {
        "bf16", pure:
        /// Adds to each lane the two products of its bf16 in `a` and in `b`.
        fn dot_pairs(f32x4 as float32x4_t) = "bfdot {sum:v}.4s, {b:v}.8h, {a:v}.8h";
        /// The same, with one lane of `a` for all.
        fn dot_pairs_lane<LANE>(f32x4 as float32x4_t) = "bfdot {sum:v}.4s, {b:v}.8h, {a:v}.2h[{}]";
        /// The same, with the one word `a` for all.
        fn dot_pairs_word(f32 as f32) = "bfdot {sum:v}.4s, {b:v}.8h, {a:v}.2h[0]";
    }
}

extension! {
    /// Proof that the CPU has `sdot`.
    NeonDot: "dotprod"
}

impl NeonDot {
    products! {
        "dotprod", pure:
        /// Adds to each lane the four products of its signed bytes in `a` and in `b`.
        fn dot_signed(f32x4 as float32x4_t) = "sdot {sum:v}.4s, {b:v}.16b, {a:v}.16b";
        /// The same, with one lane of `a` for all.
        fn dot_signed_lane<LANE>(f32x4 as float32x4_t) = "sdot {sum:v}.4s, {b:v}.16b, {a:v}.4b[{}]";
    }
}

impl Dot for NeonDot {
    type Simd = Portable;
    const PRODUCT: ByteProduct = ByteProduct::SignedQuads;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    #[inline(always)]
    fn enable_dot<R>(self, work: impl FnOnce() -> R) -> R {
        self.enable(work)
    }

    // A nibble is the same with a sign as without.
    #[inline(always)]
    fn dot_nibbles(self, nibbles: f32x4, signed: f32x4, partial: f32x4) -> f32x4 {
        self.dot_signed(nibbles, signed, partial)
    }
}

extension! {
    /// Proof that the CPU has `usmmla` and `usdot`.
    NeonI8mm: "i8mm"
}

impl NeonI8mm {
    products! {
        "i8mm":
        /// `a` is two rows of 8 unsigned bytes, and `b` two columns of 8 signed ones. `sum` is their 2 × 2 products.
        fn multiply_matrices(f32x4 as float32x4_t) = "usmmla {sum:v}.4s, {a:v}.16b, {b:v}.16b";
    }

    products! {
        "i8mm", pure:
        /// Adds to each lane the four products of its unsigned bytes in `a` and its signed ones in `b`.
        fn dot_mixed(f32x4 as float32x4_t) = "usdot {sum:v}.4s, {a:v}.16b, {b:v}.16b";
    }

    /// The two rows of two such 2 × 2 matrices that lie side by side.
    #[inline(always)]
    pub fn rows_of(self, [left, right]: [f32x4; 2]) -> [f32x4; 2] {
        // SAFETY: every 64-bit Arm CPU has the instructions, and they touch no memory.
        unsafe { [cast(vzip1q_f64(cast(left), cast(right))), cast(vzip2q_f64(cast(left), cast(right)))] }
    }
}

impl Dot for NeonI8mm {
    type Simd = Portable;
    const PRODUCT: ByteProduct = ByteProduct::Matrices;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn simd(self) -> Portable {
        Portable
    }

    #[inline(always)]
    fn enable_dot<R>(self, work: impl FnOnce() -> R) -> R {
        self.enable(work)
    }

    #[inline(always)]
    fn dot_bytes(self, unsigned: f32x4, signed: f32x4, sum: f32x4) -> f32x4 {
        self.dot_mixed(unsigned, signed, sum)
    }
}

/// The conversions are part of every 64-bit Arm CPU, unlike arithmetic in f16.
#[inline(always)]
pub(super) fn from_f16(source: &[u16]) -> [f32; 4] {
    let halves: uint16x4_t = cast(padded::<u16, 4>(source));
    let floats: float32x4_t;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack, preserves_flags));
    }
    cast(floats)
}

#[inline(always)]
pub(super) fn to_f16(lanes: [f32; 4], target: &mut [u16]) {
    let floats: float32x4_t = cast(lanes);
    let halves: uint16x4_t;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack, preserves_flags));
    }
    truncated::<u16, 4>(cast(halves), target);
}
