//! Four lanes on any CPU, through the crate `wide`: SSE2, NEON, or WebAssembly's SIMD.

use bytemuck::cast;
use wide::{f32x4, i16x8, i32x4, u16x8, u32x4};

#[cfg(target_arch = "aarch64")]
use super::neon::{from_f16, to_f16};
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
use super::simd128::{max, min, mul_add};
use super::{Bytes, Dot, Simd, padded, sealed::Sealed, truncated};

/// The instruction set that every CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Sealed for Portable {}

#[inline(always)]
fn widened<T: Into<u32> + Copy + Default>(source: &[T]) -> [u32; 4] {
    let [a, b, c, d] = padded(source);
    [a.into(), b.into(), c.into(), d.into()]
}

#[inline(always)]
fn to_u16([a, b, c, d]: [u32; 4], target: &mut [u16]) {
    truncated([a as u16, b as u16, c as u16, d as u16], target);
}

#[inline(always)]
fn to_u8([a, b, c, d]: [u32; 4], target: &mut [u8]) {
    truncated([a as u8, b as u8, c as u8, d as u8], target);
}

// `half` detects the CPU's conversion instructions and has a fallback, which is too much code to inline in each kernel.
#[cfg(not(target_arch = "aarch64"))]
#[inline(never)]
fn from_f16(source: &[u16]) -> [f32; 4] {
    padded(source).map(|code| half::f16::from_bits(code).to_f32())
}

#[cfg(not(target_arch = "aarch64"))]
#[inline(never)]
fn to_f16(lanes: [f32; 4], target: &mut [u16]) {
    truncated(lanes.map(|lane| half::f16::from_f32(lane).to_bits()), target);
}

#[cfg(not(all(target_family = "wasm", target_feature = "simd128")))]
use arithmetic::{max, min, mul_add};

/// What WebAssembly has instructions of its own for.
#[cfg(not(all(target_family = "wasm", target_feature = "simd128")))]
mod arithmetic {
    use super::{Portable, Simd, f32x4};

    #[inline(always)]
    pub fn mul_add(a: f32x4, b: f32x4, c: f32x4) -> f32x4 {
        if Portable::FUSED { a.mul_add(b, c) } else { a * b + c }
    }

    #[inline(always)]
    pub fn max(a: f32x4, b: f32x4) -> f32x4 {
        a.simd_gt(b).select(a, b)
    }

    #[inline(always)]
    pub fn min(a: f32x4, b: f32x4) -> f32x4 {
        a.simd_lt(b).select(a, b)
    }
}

#[inline(always)]
fn bits(vector: f32x4) -> u32x4 {
    cast(vector)
}

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

/// Defines a load and a store, given the functions that convert between elements and an array of four lanes.
macro_rules! memory_access {
    ($load:ident, $store:ident, $element:ty, $read:path, $write:path) => {
        #[inline(always)]
        fn $load(self, source: &[$element]) -> f32x4 {
            cast($read(source))
        }

        #[inline(always)]
        fn $store(self, vector: f32x4, target: &mut [$element]) {
            $write(cast(vector), target);
        }
    };
}

impl Simd for Portable {
    type Vector = f32x4;
    type Mask = f32x4;
    const LANES: usize = 4;
    const FUSED: bool = cfg!(target_arch = "aarch64");

    // Each kernel stays a function of its own, since one that held them all would take much longer to compile.
    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    memory_access!(load, store, f32, padded::<f32, 4>, truncated::<f32, 4>);
    memory_access!(load_u16, store_u16, u16, widened, to_u16);
    memory_access!(load_u8, store_u8, u8, widened, to_u8);
    memory_access!(load_f16, store_f16, u16, from_f16, to_f16);

    methods! {
        fn splat(value: f32) -> f32x4 = f32x4::splat(value);
        fn add(a: f32x4, b: f32x4) -> f32x4 = a + b;
        fn sub(a: f32x4, b: f32x4) -> f32x4 = a - b;
        fn mul(a: f32x4, b: f32x4) -> f32x4 = a * b;
        fn div(a: f32x4, b: f32x4) -> f32x4 = a / b;
        fn mul_add(a: f32x4, b: f32x4, c: f32x4) -> f32x4 = mul_add(a, b, c);
        fn sqrt(a: f32x4) -> f32x4 = a.sqrt();
        fn max(a: f32x4, b: f32x4) -> f32x4 = max(a, b);
        fn min(a: f32x4, b: f32x4) -> f32x4 = min(a, b);
        fn round(a: f32x4) -> f32x4 = a.round_ties_even() | (a & f32x4::splat(-0.0));
        fn floor(a: f32x4) -> f32x4 = a.floor();
        fn less(a: f32x4, b: f32x4) -> f32x4 = a.simd_lt(b);
        fn less_equal(a: f32x4, b: f32x4) -> f32x4 = a.simd_le(b);
        fn equal(a: f32x4, b: f32x4) -> f32x4 = a.simd_eq(b);
        fn both(a: f32x4, b: f32x4) -> f32x4 = a & b;
        fn either(a: f32x4, b: f32x4) -> f32x4 = a | b;
        fn not(a: f32x4) -> f32x4 = cast(!bits(a));
        fn any(a: f32x4) -> bool = a.any();
        fn select(mask: f32x4, a: f32x4, b: f32x4) -> f32x4 = mask.select(a, b);
        fn interleave(a: f32x4, b: f32x4) -> (f32x4, f32x4) = {
            let a = a.to_array();
            let b = b.to_array();
            (f32x4::from_array([a[0], b[0], a[1], b[1]]), f32x4::from_array([a[2], b[2], a[3], b[3]]))
        };
        fn bits_and(a: f32x4, b: f32x4) -> f32x4 = a & b;
        fn bits_or(a: f32x4, b: f32x4) -> f32x4 = a | b;
        fn bits_xor(a: f32x4, b: f32x4) -> f32x4 = a ^ b;
        fn bits_add(a: f32x4, b: f32x4) -> f32x4 = cast(bits(a) + bits(b));
        fn bits_sub(a: f32x4, b: f32x4) -> f32x4 = cast(bits(a) - bits(b));
        fn bits_mul(a: f32x4, b: f32x4) -> f32x4 = cast(bits(a) * bits(b));
        fn bits_less(a: f32x4, b: f32x4) -> f32x4 = cast(cast::<_, i32x4>(a).simd_lt(cast::<_, i32x4>(b)));
        fn bits_equal(a: f32x4, b: f32x4) -> f32x4 = cast(bits(a).simd_eq(bits(b)));
        fn shift_right_signed(a: f32x4, count: u32) -> f32x4 = cast(cast::<_, i32x4>(a) >> count);
        fn shift_left(a: f32x4, count: u32) -> f32x4 = cast(bits(a) << count);
        fn shift_right(a: f32x4, count: u32) -> f32x4 = cast(bits(a) >> count);
        fn float_to_int(a: f32x4) -> f32x4 = cast(a.fast_round_int());
        fn int_to_float(a: f32x4) -> f32x4 = cast::<_, i32x4>(a).round_float();
    }
}

impl Bytes for Portable {
    methods! {
        fn multiply_halves(a: f32x4, b: f32x4) -> f32x4 = cast(cast::<_, i16x8>(a).dot(cast(b)));
        fn split_unsigned(a: f32x4) -> [f32x4; 2] = [cast(bits(a) & u32x4::splat(0x00FF_00FF)), cast(cast::<_, u16x8>(a) >> 8)];
        fn split_signed(a: f32x4) -> [f32x4; 2] = [cast((cast::<_, i16x8>(a) << 8) >> 8), cast(cast::<_, i16x8>(a) >> 8)];
    }
}

impl Dot for Portable {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}
