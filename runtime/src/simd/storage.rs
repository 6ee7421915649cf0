//! Moving stored numbers to and from vectors of `f32`.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::{MAX_LANES, Simd};

/// A type whose every value an `f32` holds exactly. Short slices work as in [`Simd::load`] and [`Simd::store`].
pub trait Stored: Pod {
    /// Widens the first elements of `source`.
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector;
    /// Rounds to nearest, with ties to even, and writes to the start of `target`.
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]);

    /// What storing and loading again would give.
    #[inline(always)]
    fn round<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
        let mut stored = [Self::zeroed(); MAX_LANES];
        Self::store(simd, vector, &mut stored);
        Self::load(simd, &stored)
    }

    /// The value of one element.
    #[inline(always)]
    fn widen<S: Simd>(self, simd: S) -> f32 {
        simd.first(Self::load(simd, &[self; MAX_LANES]))
    }
}

impl Stored for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
        simd.load(source)
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
        simd.store(vector, target);
    }
    #[inline(always)]
    fn widen<S: Simd>(self, _: S) -> f32 {
        self
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
        simd.load_f16(cast_slice(source))
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
        simd.store_f16(vector, cast_slice_mut(target));
    }
}

/// A vector whose upper halves are the nearest bf16. The CPU's own conversion is no use: it flushes subnormals.
#[inline(always)]
fn nearest_bf16<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
    let odd = simd.bits_and(simd.shift_right(vector, 16), simd.splat_bits(1));
    let rounded = simd.bits_add(simd.bits_add(vector, simd.splat_bits(0x7FFF)), odd);
    simd.select(simd.equal(vector, vector), rounded, simd.splat(f32::NAN))
}

/// Rounds both to bf16 and puts them in the lower and the upper half of each lane, as `dpbf16` takes them.
#[inline(always)]
pub fn pair_bf16<S: Simd>(simd: S, lower: S::Vector, upper: S::Vector) -> S::Vector {
    simd.bits_or(simd.shift_right(nearest_bf16(simd, lower), 16), bf16::round(simd, upper))
}

impl Stored for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
        simd.shift_left(simd.load_u16(cast_slice(source)), 16)
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
        simd.store_u16(simd.shift_right(nearest_bf16(simd, vector), 16), cast_slice_mut(target));
    }
    #[inline(always)]
    fn round<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
        simd.bits_and(nearest_bf16(simd, vector), simd.splat_bits(0xFFFF_0000))
    }
}

/// What Rust's `as` makes of each lane for an integer type with these bounds: it truncates and saturates, and NaN is 0.
#[inline(always)]
fn saturated<S: Simd>(simd: S, vector: S::Vector, least: f32, most: f32) -> S::Vector {
    let zero = simd.splat(0.0);
    let above = simd.floor(simd.min(simd.max(vector, zero), simd.splat(most)));
    if least == 0.0 {
        return above;
    }
    simd.sub(above, simd.floor(simd.min(simd.max(simd.sub(zero, vector), zero), simd.splat(-least))))
}

/// Storing converts as Rust's `as` does.
impl Stored for u8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
        simd.int_to_float(simd.load_u8(source))
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
        simd.store_u8(simd.float_to_int(Self::round(simd, vector)), target);
    }
    #[inline(always)]
    fn round<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
        saturated(simd, vector, 0.0, 255.0)
    }
}

/// Storing converts as Rust's `as` does.
impl Stored for i8 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
        simd.int_to_float(simd.shift_right_signed(simd.shift_left(simd.load_u8(cast_slice(source)), 24), 24))
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
        let codes = simd.float_to_int(Self::round(simd, vector));
        simd.store_u8(simd.bits_and(codes, simd.splat_bits(0xFF)), cast_slice_mut(target));
    }
    #[inline(always)]
    fn round<S: Simd>(simd: S, vector: S::Vector) -> S::Vector {
        saturated(simd, vector, -128.0, 127.0)
    }
}

/// Runs `$body` with `$T` standing for the [`Stored`] type of a [`DType`](crate::DType). `bool` is `u8`.
#[macro_export]
macro_rules! with_stored {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_stored!(@match $dtype, $T, $body, F32 => f32, F16 => half::f16, Bf16 => half::bf16,
            U8 | Bool => u8, I8 => i8, F143 => $crate::F143, F152 => $crate::F152, E4M3 => $crate::E4M3, E5M2 => $crate::E5M2)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($variant:ident $(| $alike:ident)* => $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant $(| $crate::DType::$alike)* => if const { $crate::DType::$variant.has_kernels() } {
                type $T = $type;
                $body
            } else {
                panic!("this build has no kernels for {}", $crate::DType::$variant)
            })*
            other => unreachable!("this kernel has no code for {other}"),
        }
    };
}

/// As [`with_stored`], for the types that have floating-point arithmetic.
#[macro_export]
macro_rules! with_float {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_stored!(@match $dtype, $T, $body, F32 => f32, F16 => half::f16, Bf16 => half::bf16)
    };
}

/// As [`with_float`], with the 8-bit floats too.
#[macro_export]
macro_rules! with_any_float {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::with_stored!(@match $dtype, $T, $body, F32 => f32, F16 => half::f16, Bf16 => half::bf16,
            F143 => $crate::F143, F152 => $crate::F152, E4M3 => $crate::E4M3, E5M2 => $crate::E5M2)
    };
}
