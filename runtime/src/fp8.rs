//! The four 8-bit float formats.

use std::fmt;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::simd::{MAX_LANES, Portable, Simd, Stored, math};
use crate::{DType, Element};

/// What becomes of a number that is too large for an 8-bit float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// It becomes the largest finite number of its sign. So does an infinity.
    Saturate,
    /// It becomes NaN, or an infinity in [`E5M2`], which alone has them.
    NonFinite,
}

/// An 8-bit float. Tensors of them can be converted, multiplied as matrices and convolved.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an 8-bit float", note = "write F143, F152, E4M3 or E5M2")]
pub trait Fp8: Element<Sum = f32> {
    /// The largest finite value.
    const MAX: f32;

    /// The number with this code.
    fn from_bits(code: u8) -> Self;
    /// Its code.
    fn to_bits(self) -> u8;
    /// The nearest value, with ties to even. NaN stays NaN.
    fn from_f32(value: f32, overflow: Overflow) -> Self;
    /// The exact value.
    fn to_f32(self) -> f32;
}

/// How an 8-bit float is coded.
#[derive(Clone, Copy)]
pub struct Format {
    /// The bits after the point.
    pub mantissa: u32,
    /// What is added to the exponent.
    pub bias: i32,
    /// The largest finite value.
    pub max: f32,
    /// The code of an overflow and of NaN, without their sign. 0x80 means that zero and NaN have no sign.
    overflow: u8,
    nan: u8,
}

impl DType {
    #[doc(hidden)]
    pub fn fp8_format(self) -> Option<Format> {
        match self {
            Self::F143 => Some(F143::FORMAT),
            Self::F152 => Some(F152::FORMAT),
            Self::E4M3 => Some(E4M3::FORMAT),
            Self::E5M2 => Some(E5M2::FORMAT),
            _ => None,
        }
    }
}

const SIGN: u32 = 1 << 31;

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

impl Format {
    #[inline(always)]
    fn decode<S: Simd>(self, simd: S, codes: S::Vector) -> S::Vector {
        let magnitude = simd.bits_and(codes, simd.splat_bits(0x7F));
        let count = simd.int_to_float(magnitude);
        let rebias = simd.splat_bits(((127 - self.bias) as u32) << 23);
        let normal = simd.bits_add(simd.shift_left(magnitude, 23 - self.mantissa), rebias);
        let subnormal = simd.mul(count, simd.splat(power_of_two(1 - self.bias - self.mantissa as i32)));
        let mut value =
            simd.select(simd.less(count, simd.splat(power_of_two(self.mantissa as i32))), subnormal, normal);
        let overflow = simd.splat(self.overflow.into());
        let nan = simd.splat(f32::NAN);
        if self.overflow != self.nan {
            value = simd.select(simd.equal(count, overflow), simd.splat(f32::INFINITY), value);
        }
        let is_nan = match self.nan {
            0x80 => simd.equal(simd.int_to_float(codes), overflow),
            _ if self.overflow == self.nan => simd.equal(count, overflow),
            _ => simd.less(overflow, count),
        };
        simd.select(is_nan, nan, simd.bits_or(value, simd.bits_and(simd.shift_left(codes, 24), simd.splat_bits(SIGN))))
    }

    #[inline(always)]
    fn encode<S: Simd>(self, simd: S, value: S::Vector) -> S::Vector {
        let size = math::abs(simd, value);
        let least_normal = simd.splat(power_of_two(1 - self.bias));
        // Adding a number whose last place is the format's rounds to that place.
        let binade = simd.max(simd.bits_and(size, simd.splat(f32::INFINITY)), least_normal);
        let carrier = simd.mul(binade, simd.splat(power_of_two(23 - self.mantissa as i32)));
        let rounded = simd.sub(simd.add(size, carrier), carrier);
        let normal = simd.int_to_float(simd.shift_right(rounded, 23 - self.mantissa));
        let normal = simd.sub(normal, simd.splat(((127 - self.bias) << self.mantissa) as f32));
        let subnormal = simd.mul(rounded, simd.splat(power_of_two(self.bias - 1 + self.mantissa as i32)));
        let code = simd.select(simd.less(rounded, least_normal), subnormal, normal);
        let beyond = simd.select(simd.equal(size, size), simd.splat(self.overflow.into()), simd.splat(self.nan.into()));
        let code = simd.select(simd.less_equal(rounded, simd.splat(self.max)), code, beyond);
        let signed =
            simd.bits_or(simd.float_to_int(code), simd.shift_right(simd.bits_and(value, simd.splat_bits(SIGN)), 24));
        if self.nan == 0x80 { simd.select(simd.equal(code, simd.splat(0.0)), code, signed) } else { signed }
    }
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident $format:tt)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: it is a transparent `u8`, and every byte is a code.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}

        impl $name {
            const FORMAT: Format = Format $format;
        }

        impl Stored for $name {
            #[inline(always)]
            fn load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
                Self::FORMAT.decode(simd, simd.load_u8(cast_slice(source)))
            }
            #[inline(always)]
            fn store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
                simd.store_u8(Self::FORMAT.encode(simd, vector), cast_slice_mut(target));
            }
        }

        impl Fp8 for $name {
            const MAX: f32 = Self::FORMAT.max;

            fn from_bits(code: u8) -> Self {
                Self(code)
            }
            fn to_bits(self) -> u8 {
                self.0
            }
            fn from_f32(value: f32, overflow: Overflow) -> Self {
                let value = if overflow == Overflow::Saturate { value.clamp(-Self::MAX, Self::MAX) } else { value };
                let mut codes = [Self(0); MAX_LANES];
                Self::store(Portable, Portable.splat(value), &mut codes);
                codes[0]
            }
            fn to_f32(self) -> f32 {
                self.widen(Portable)
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    )*};
}

formats! {
    /// Graphcore's format with 4 exponent bits, which is ONNX's `FLOAT8E4M3FNUZ`. It reaches 240.
    F143 { mantissa: 3, bias: 8, max: 240.0, overflow: 0x80, nan: 0x80 }
    /// Graphcore's format with 5 exponent bits, which is ONNX's `FLOAT8E5M2FNUZ`. It reaches 57344.
    F152 { mantissa: 2, bias: 16, max: 57344.0, overflow: 0x80, nan: 0x80 }
    /// The OCP format E4M3FN. It reaches 448.
    E4M3 { mantissa: 3, bias: 7, max: 448.0, overflow: 0x7F, nan: 0x7F }
    /// The OCP format E5M2. It reaches 57344, and has infinities.
    E5M2 { mantissa: 2, bias: 15, max: 57344.0, overflow: 0x7C, nan: 0x7E }
}
