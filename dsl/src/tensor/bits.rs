//! The remainder, shifts and bit operations of integer tensors.

use std::ops::{BitAnd, BitOr, BitXor, Not, Rem, Shl, Shr};

use tilewright_codelets::expr::{BitOp, Comparison, IntegerOp, Op};
use tilewright_runtime::{Element, Integer};

use super::elementwise::combine;
use super::{Operand, Tensor};
use crate::shape::{Broadcast, Shape};

macro_rules! operator {
    ($(#[$doc:meta])* [$($generic:ident)?] $element:ty: $trait:ident $method:ident $op:expr) => {
        $(#[$doc])*
        impl<$($generic: Integer,)? S: Shape, R: Operand<$element, S>> $trait<R> for Tensor<$element, S> {
            type Output = Tensor<$element, R::Shape>;

            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                combine(stringify!($method), Op::Integer($op), self, other)
            }
        }
    };
}

operator! {
    /// The remainder has the sign of the dividend. A divisor of zero fails the run.
    [T] T: Rem rem IntegerOp::Remainder(T::DTYPE)
}
operator! {
    /// A count that is negative, or at least the type's width, shifts every bit out.
    [T] T: Shl shl IntegerOp::Bits(BitOp::ShiftLeft, T::DTYPE)
}
operator! {
    /// A signed type keeps its sign. A count that is negative, or at least the type's width, shifts every bit out.
    [T] T: Shr shr IntegerOp::Bits(BitOp::ShiftRight, T::DTYPE)
}

// Tensors of `bool` have these too, so each integer type needs its own.
macro_rules! bit_operators {
    ($($integer:ty),*) => {$(
        operator!([] $integer: BitAnd bitand IntegerOp::Bits(BitOp::And, <$integer>::DTYPE));
        operator!([] $integer: BitOr bitor IntegerOp::Bits(BitOp::Or, <$integer>::DTYPE));
        operator!([] $integer: BitXor bitxor IntegerOp::Bits(BitOp::Xor, <$integer>::DTYPE));

        impl<S: Shape> Not for Tensor<$integer, S> {
            type Output = Self;

            #[track_caller]
            fn not(self) -> Self {
                combine("not", Op::Integer(IntegerOp::Bits(BitOp::Xor, <$integer>::DTYPE)), self, -1i64)
            }
        }
    )*};
}
bit_operators!(i8, i16, i32, i64, u8, u16, u32);

impl<S: Broadcast<R>, R: Shape> BitXor<Tensor<bool, R>> for Tensor<bool, S> {
    type Output = Tensor<bool, S::Output>;

    #[track_caller]
    fn bitxor(self, other: Tensor<bool, R>) -> Self::Output {
        combine("xor", Op::Compare(Comparison::Equal), self, !other)
    }
}
