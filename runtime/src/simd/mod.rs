//! Vector instructions behind one trait, with a file for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[cfg_attr(feature = "simulate-avx512", path = "simulated.rs")]
mod avx512;
mod dot;
mod integers;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod partial;
mod portable;
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
mod simd128;
mod storage;
mod twice;
#[cfg(target_arch = "x86_64")]
#[cfg_attr(feature = "simulate-avx512", path = "simulated_vnni.rs")]
mod vnni;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::{Avx512, Avx512Bf16};
pub use dot::{Bytes, Dot, DotVector};
pub use integers::Integers;
#[cfg(target_arch = "aarch64")]
pub use neon::{Neon, NeonBf16, NeonDot, NeonI8mm};
pub use partial::{first_lanes, lanes, load, load_mask, load_or, max_lanes, store};
pub use portable::Portable;
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
pub use simd128::Simd128;
pub use storage::{Stored, pair_bf16};
pub use twice::Twice;
#[cfg(target_arch = "x86_64")]
pub use vnni::{Avx512Vnni, AvxVnni};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// 1.5 × 2²³. Adding it rounds a small float to an integer, which then sits in the low bits of the sum.
const WHOLE: f32 = 12_582_912.0;

mod sealed {
    pub trait Sealed {}
}

/// A handle to the CPU's vector instructions. Having one proves that the CPU has them.
///
/// A function outside a codelet that takes the handle must have `#[codelet(helper)]`, which inlines it. Otherwise it
/// is compiled without the instructions, and is many times slower.
pub trait Simd: sealed::Sealed + Copy + Send + Sync + 'static {
    /// [`Self::LANES`] values of `f32`.
    type Vector: Copy;
    /// One truth value for each lane.
    type Mask: Copy;
    /// How many `f32` a vector holds: 16, 8 or 4.
    const LANES: usize;
    /// Whether [`Self::mul_add`] is sure to round only once.
    const FUSED: bool;

    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::Vector;
    /// The first elements of `source`, with zeros in the lanes that a short slice does not fill.
    fn load(self, source: &[f32]) -> Self::Vector;
    /// Writes as many lanes as fit to the start of `target`.
    fn store(self, vector: Self::Vector, target: &mut [f32]);

    /// `a + b`.
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a - b`.
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b`.
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a / b`.
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The correctly rounded square root.
    fn sqrt(self, a: Self::Vector) -> Self::Vector;
    /// `if a > b { a } else { b }`, so `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `if a < b { a } else { b }`, so `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The nearest whole number, with ties to even.
    fn round(self, a: Self::Vector) -> Self::Vector;
    /// The largest whole number that is not above `a`.
    fn floor(self, a: Self::Vector) -> Self::Vector;

    /// `a < b`.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a <= b`.
    fn less_equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a == b`.
    fn equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// True where both are.
    fn both(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// True where either is.
    fn either(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// True where `a` is false.
    fn not(self, a: Self::Mask) -> Self::Mask;
    /// Whether any lane is true.
    fn any(self, a: Self::Mask) -> bool;
    /// `if mask { a } else { b }`.
    fn select(self, mask: Self::Mask, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The sum of the lanes, in every lane.
    #[inline(always)]
    fn sum_lanes(self, mut a: Self::Vector) -> Self::Vector {
        for _ in 0..Self::LANES.ilog2() {
            let (low, high) = self.interleave(a, a);
            a = self.add(low, high);
        }
        a
    }

    /// The value in lane 0.
    #[inline(always)]
    fn first(self, a: Self::Vector) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        self.store(a, &mut lanes);
        lanes[0]
    }

    /// Runs `work`, which must be `#[inline(always)]`, in a function that is compiled with these instructions.
    #[doc(hidden)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;
    /// `a0 b0 a1 b1 …`, over two vectors.
    #[doc(hidden)]
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> (Self::Vector, Self::Vector);

    // The rest treat each lane as 32 bits.
    #[doc(hidden)]
    fn bits_and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn bits_or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn bits_xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn bits_add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn bits_sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn bits_mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// As `i32`.
    #[doc(hidden)]
    fn bits_less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    #[doc(hidden)]
    fn bits_equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    #[doc(hidden)]
    fn shift_right_signed(self, a: Self::Vector, count: u32) -> Self::Vector;
    #[doc(hidden)]
    fn shift_left(self, a: Self::Vector, count: u32) -> Self::Vector;
    #[doc(hidden)]
    fn shift_right(self, a: Self::Vector, count: u32) -> Self::Vector;
    /// The bits of the nearest `i32`. Unspecified outside its range.
    #[doc(hidden)]
    fn float_to_int(self, a: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn int_to_float(self, a: Self::Vector) -> Self::Vector;
    #[doc(hidden)]
    fn load_u16(self, source: &[u16]) -> Self::Vector;
    /// Each lane must fit.
    #[doc(hidden)]
    fn store_u16(self, vector: Self::Vector, target: &mut [u16]);
    #[doc(hidden)]
    fn load_u8(self, source: &[u8]) -> Self::Vector;
    /// Each lane must fit.
    #[doc(hidden)]
    fn store_u8(self, vector: Self::Vector, target: &mut [u8]);
    #[doc(hidden)]
    fn load_f16(self, source: &[u16]) -> Self::Vector;
    #[doc(hidden)]
    fn store_f16(self, vector: Self::Vector, target: &mut [u16]);

    #[doc(hidden)]
    #[inline(always)]
    fn splat_bits(self, bits: u32) -> Self::Vector {
        self.splat(f32::from_bits(bits))
    }

    /// `a * 2^power`, for `a` near 1 and a whole `power` within ±250.
    #[doc(hidden)]
    #[inline(always)]
    fn scale(self, a: Self::Vector, power: Self::Vector) -> Self::Vector {
        // Two factors, because one cannot be subnormal or reach 2^128.
        // The sum of their biased exponents lands in the low bits of a float that has no fraction.
        let doubled = self.shift_left(self.add(power, self.splat(WHOLE + 254.0)), 22);
        let first = self.bits_and(doubled, self.splat(f32::INFINITY));
        let second = self.bits_and(self.bits_add(doubled, self.splat_bits(1 << 22)), self.splat(f32::INFINITY));
        self.mul(self.mul(a, first), second)
    }
}

/// Whether `S` is the best instruction set of some common CPU. The portable code on x86-64 is not, so kernels leave out
/// their specialised variants for it, which saves compile time. Those variants change no result.
pub const fn is_common<S: Simd>() -> bool {
    S::LANES > 4 || !cfg!(target_arch = "x86_64")
}

/// Transposes the square of the first [`Simd::LANES`] vectors.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, rows: &mut [S::Vector; MAX_LANES]) {
    for _ in 0..S::LANES.ilog2() {
        let old = *rows;
        for row in 0..S::LANES / 2 {
            (rows[2 * row], rows[2 * row + 1]) = simd.interleave(old[row], old[row + S::LANES / 2]);
        }
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
#[doc(hidden)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm CPU has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// The same pointer, of which the optimiser knows nothing. An unrolled loop then steps one register, and does not keep
/// more addresses than there are registers.
#[inline(always)]
#[doc(hidden)]
#[allow(unused_mut)]
pub fn opaque<T>(mut pointer: *const T) -> *const T {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it has no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) pointer, options(pure, readonly, nostack, preserves_flags));
    }
    pointer
}

/// The first `N` elements, padded with zeros if the slice is shorter.
#[inline(always)]
fn padded<T: Copy + Default, const N: usize>(source: &[T]) -> [T; N] {
    #[cold]
    #[inline(never)]
    fn short<T: Copy + Default, const N: usize>(source: &[T]) -> [T; N] {
        std::array::from_fn(|lane| source.get(lane).copied().unwrap_or_default())
    }
    match source.first_chunk() {
        Some(whole) => *whole,
        None => short(source),
    }
}

/// Writes as many of `lanes` as fit.
#[inline(always)]
fn truncated<T: Copy, const N: usize>(lanes: [T; N], target: &mut [T]) {
    #[cold]
    #[inline(never)]
    fn short<T: Copy, const N: usize>(lanes: [T; N], target: &mut [T]) {
        target.copy_from_slice(&lanes[..target.len()]);
    }
    match target.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => short(lanes, target),
    }
}

/// Defines methods whose bodies are intrinsics on registers.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and they touch no memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
