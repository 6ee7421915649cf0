//! The element types of tensors.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::simd::{Simd, Stored};
use crate::{E4M3, E5M2, F143, F152};

/// The element type of a tensor, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// `f32`.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper 16 bits of an `f32`.
    Bf16,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `bool`, stored as a byte.
    Bool,
    /// [`F143`].
    F143,
    /// [`F152`].
    F152,
    /// [`E4M3`].
    E4M3,
    /// [`E5M2`].
    E5M2,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// `u64`.
    U64,
    /// `f64`, which has only scalar code and no gradients.
    F64,
}

impl DType {
    /// The bytes that one element takes.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::U8 | Self::I8 | Self::Bool | Self::F143 | Self::F152 | Self::E4M3 | Self::E5M2 => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !self.is_integer() && !matches!(self, Self::Bool)
    }

    /// Whether this is an 8-bit float.
    pub const fn is_fp8(self) -> bool {
        self.is_float() && self.bytes() == 1
    }

    /// Whether this is an integer type. `bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether an expression holds it in 64 bits, and not as an `f32`.
    #[doc(hidden)]
    pub const fn is_wide(self) -> bool {
        self.is_integer() || matches!(self, Self::F64)
    }

    /// Whether kernels are compiled for it. A generated crate leaves out the narrow types that its model lacks.
    #[doc(hidden)]
    pub const fn has_kernels(self) -> bool {
        match self {
            Self::F16 => cfg!(feature = "f16"),
            Self::Bf16 => cfg!(feature = "bf16"),
            Self::I8 | Self::I16 | Self::U16 => cfg!(feature = "small-integers"),
            _ => !self.is_fp8() || cfg!(feature = "fp8"),
        }
    }

    /// The least and the greatest value of an integer type.
    #[doc(hidden)]
    pub const fn bounds(self) -> [i128; 2] {
        let count = 1 << (8 * self.bytes());
        if matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64) {
            [-count / 2, count / 2 - 1]
        } else {
            [0, count - 1]
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
#[diagnostic::on_unimplemented(
    message = "a tensor cannot hold `{Self}`",
    note = "write f32, f16, bf16, an integer of up to 64 bits, bool, f64 or an 8-bit float"
)]
pub trait Element:
    sealed::Sealed
    + Copy
    + bytemuck::NoUninit
    + bytemuck::CheckedBitPattern
    + Default
    + PartialEq
    + fmt::Debug
    + Send
    + Sync
{
    /// This type as a value.
    const DTYPE: DType;
    /// The type of a sum: `i64` for `bool` and integers but `u64`, and `f32` for 8-bit floats.
    type Sum: Element;
}

/// An element type that has arithmetic.
#[diagnostic::on_unimplemented(
    message = "this operation needs a tensor of numbers, not of `{Self}`",
    note = "convert it with `.cast::<f32>()`"
)]
pub trait Number: Element {}

/// An element type that can serve as an index or a label.
#[diagnostic::on_unimplemented(
    message = "indices and labels must be integers such as u32 or i64, not `{Self}`",
    note = "convert them with `.cast::<u32>()`"
)]
pub trait Integer: Number {}

/// An element type that has arithmetic in floating point, and gradients.
#[diagnostic::on_unimplemented(
    message = "this operation needs a tensor of f32, f16 or bf16, not of `{Self}`",
    note = "convert it with `.cast::<f32>()`"
)]
pub trait Float: Number + Element<Sum = Self> {
    /// The nearest value, with ties to even.
    fn from_f32(value: f32) -> Self;
    /// The exact value.
    fn to_f32(self) -> f32;

    #[doc(hidden)]
    fn __load<S: Simd>(simd: S, source: &[Self]) -> S::Vector;
    #[doc(hidden)]
    fn __store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]);
}

macro_rules! vector_access {
    () => {
        #[inline(always)]
        fn __load<S: Simd>(simd: S, source: &[Self]) -> S::Vector {
            Stored::load(simd, source)
        }
        #[inline(always)]
        fn __store<S: Simd>(simd: S, vector: S::Vector, target: &mut [Self]) {
            Stored::store(simd, vector, target);
        }
    };
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident, $sum:ty $(, $kind:ident)*;)*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
            type Sum = $sum;
        }
        $(impl $kind for $rust {})*
    )*};
}
elements! {
    f32 => F32, f32, Number;
    f16 => F16, f16, Number;
    bf16 => Bf16, bf16, Number;
    i32 => I32, i64, Number, Integer;
    u32 => U32, i64, Number, Integer;
    i64 => I64, i64, Number, Integer;
    u8 => U8, i64, Number, Integer;
    i8 => I8, i64, Number, Integer;
    i16 => I16, i64, Number, Integer;
    u16 => U16, i64, Number, Integer;
    u64 => U64, u64;
    f64 => F64, f64;
    bool => Bool, i64;
    F143 => F143, f32;
    F152 => F152, f32;
    E4M3 => E4M3, f32;
    E5M2 => E5M2, f32;
}

impl Float for f32 {
    vector_access!();

    #[inline]
    fn from_f32(value: f32) -> Self {
        value
    }
    #[inline]
    fn to_f32(self) -> f32 {
        self
    }
}

macro_rules! narrow_floats {
    ($($rust:ty),*) => {$(
        impl Float for $rust {
            vector_access!();

            #[inline]
            fn from_f32(value: f32) -> Self {
                <$rust>::from_f32(value)
            }
            #[inline]
            fn to_f32(self) -> f32 {
                <$rust>::to_f32(self)
            }
        }
    )*};
}
narrow_floats!(f16, bf16);
