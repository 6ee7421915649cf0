//! What integers become inside a codelet. Arithmetic wraps around, as that of tensors does.
#![allow(missing_docs)] // The methods are those of Rust's integers.

use std::{marker::PhantomData, ops};

use tilewright_runtime::Element;

use super::{Lift, Mask, Number, Real, Select};
use crate::expr::{Binary, BitOp, Comparison, IntegerOp};

/// An integer type that a codelet computes with.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot compute with `{Self}`",
    note = "it has `f32`, `bool`, and integers from 8 to 64 bits"
)]
pub trait WholeType: Element {
    /// The value as an expression holds it.
    fn widen(self) -> i64;
    /// The reverse of `widen`.
    fn narrow(wide: i64) -> Self;
}

macro_rules! whole_types {
    ($($integer:ty),*) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl WholeType for $integer {
            fn widen(self) -> i64 {
                self as i64
            }

            fn narrow(wide: i64) -> Self {
                wide as Self
            }
        }
    )*};
}
whole_types!(i8, i16, i32, i64, u8, u16, u32, u64);

/// An integer of type `T` that depends on a codelet's arguments.
#[derive(Clone, Copy)]
pub struct Whole<R: Real, T> {
    pub(super) real: R,
    pub(super) value: R::Whole,
    integer: PhantomData<T>,
}

#[diagnostic::do_not_recommend]
impl<R: Real, T: WholeType> Lift<R> for T {
    type Lifted = Whole<R, T>;

    fn lift(self, real: R) -> Whole<R, T> {
        Whole::new(real, real.whole(self.widen()))
    }
}

impl<R: Real, T> Lift<R> for Whole<R, T> {
    type Lifted = Self;

    fn lift(self, _: R) -> Self {
        self
    }
}

impl<R: Real, T: WholeType> Select<R> for Whole<R, T> {
    fn select(Mask { real, truth }: Mask<R>, a: Self, b: Self) -> Self {
        Self::new(real, real.select_whole(truth, a.value, b.value))
    }
}

impl<R: Real, T: WholeType> Whole<R, T> {
    pub(super) fn new(real: R, value: R::Whole) -> Self {
        Self { real, value, integer: PhantomData }
    }

    fn constant(self, value: i64) -> Self {
        T::narrow(value).lift(self.real)
    }

    fn apply<U>(self, op: IntegerOp, other: Whole<R, U>) -> Self {
        Self::new(self.real, self.real.integer(op, self.value, other.value))
    }

    fn binary<U>(self, op: Binary, other: Whole<R, U>) -> Self {
        self.apply(IntegerOp::Binary(op, T::DTYPE), other)
    }

    fn bits<U>(self, op: BitOp, other: Whole<R, U>) -> Self {
        self.apply(IntegerOp::Bits(op, T::DTYPE), other)
    }

    fn compare(self, op: Comparison, other: Self) -> Mask<R> {
        Mask { real: self.real, truth: self.real.compare_wholes(op, T::DTYPE, self.value, other.value) }
    }

    pub fn less(self, other: Self) -> Mask<R> {
        self.compare(Comparison::Less, other)
    }

    pub fn less_equal(self, other: Self) -> Mask<R> {
        self.compare(Comparison::LessEqual, other)
    }

    pub fn equal(self, other: Self) -> Mask<R> {
        self.compare(Comparison::Equal, other)
    }

    pub fn to_f32(self) -> Number<R> {
        Number { real: self.real, value: self.real.to_float(T::DTYPE, self.value) }
    }

    pub fn to_whole<U: WholeType>(self) -> Whole<R, U> {
        // A result wraps around in its type.
        Whole::new(self.real, self.value).bits(BitOp::Or, self)
    }

    pub fn max(self, other: Self) -> Self {
        self.binary(Binary::Max, other)
    }

    pub fn min(self, other: Self) -> Self {
        self.binary(Binary::Min, other)
    }

    pub fn clamp(self, low: Self, high: Self) -> Self {
        self.max(low).min(high)
    }

    pub fn abs(self) -> Self {
        Select::select(self.less(self.constant(0)), -self, self)
    }

    pub fn signum(self) -> Self {
        let zero = self.constant(0);
        zero.less(self).to_whole::<T>() - self.less(zero).to_whole()
    }

    pub fn pow(self, exponent: Whole<R, u32>) -> Self {
        self.binary(Binary::Pow, exponent)
    }

    pub fn rem_euclid(self, divisor: Self) -> Self {
        let remainder = self.remainder(divisor);
        Select::select(remainder.less(self.constant(0)), remainder + divisor.abs(), remainder)
    }

    pub fn rotate_left(self, count: Whole<R, u32>) -> Self {
        let width = 8 * T::DTYPE.bytes() as i64;
        let count = count & count.constant(width - 1);
        let unsigned = self.to_whole::<u64>();
        let unsigned = unsigned & unsigned.constant((u64::MAX >> (64 - width)) as i64);
        ((unsigned << count) | (unsigned >> (count.constant(width) - count))).to_whole()
    }

    pub fn rotate_right(self, count: Whole<R, u32>) -> Self {
        self.rotate_left(-count)
    }

    pub fn wrapping_add(self, other: Self) -> Self {
        self + other
    }

    pub fn wrapping_sub(self, other: Self) -> Self {
        self - other
    }

    pub fn wrapping_mul(self, other: Self) -> Self {
        self * other
    }
}

impl<R: Real> Number<R> {
    pub fn to_whole<T: WholeType>(self) -> Whole<R, T> {
        Whole::new(self.real, self.real.truncate(T::DTYPE, self.value))
    }
}

impl<R: Real> Mask<R> {
    pub fn to_whole<T: WholeType>(self) -> Whole<R, T> {
        Select::select(self, T::narrow(1).lift(self.real), T::narrow(0).lift(self.real))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $kind:ident $op:expr),*; $($shift_trait:ident $shift:ident $shift_op:expr),*) => {
        $(impl<R: Real, T: WholeType> ops::$trait for Whole<R, T> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.$kind($op, other)
            }
        })*
        $(impl<R: Real, T: WholeType, U> ops::$shift_trait<Whole<R, U>> for Whole<R, T> {
            type Output = Self;

            fn $shift(self, count: Whole<R, U>) -> Self {
                self.bits($shift_op, count)
            }
        })*
    };
}
operators! {
    Add add binary Binary::Add, Sub sub binary Binary::Sub, Mul mul binary Binary::Mul, Div div binary Binary::Div,
    BitAnd bitand bits BitOp::And, BitOr bitor bits BitOp::Or, BitXor bitxor bits BitOp::Xor;
    Shl shl BitOp::ShiftLeft, Shr shr BitOp::ShiftRight
}

impl<R: Real, T: WholeType> ops::Neg for Whole<R, T> {
    type Output = Self;

    fn neg(self) -> Self {
        self.constant(0) - self
    }
}

impl<R: Real, T: WholeType> ops::Not for Whole<R, T> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ self.constant(-1)
    }
}

/// `%`.
#[diagnostic::on_unimplemented(
    message = "a codelet has `%` for integers only",
    note = "for floats, write `x - (x / y).trunc() * y`"
)]
pub trait Remainder {
    fn remainder(self, divisor: Self) -> Self;
}

impl<R: Real, T: WholeType> Remainder for Whole<R, T> {
    fn remainder(self, divisor: Self) -> Self {
        self.apply(IntegerOp::Remainder(T::DTYPE), divisor)
    }
}

/// The right side of `/` or `%`. Both branches of an `if` run, and the one that is not taken must not fail.
pub trait Divisor<R: Real> {
    /// A divisor that is harmless where `is_reached` is false.
    fn guarded(self, is_reached: Mask<R>) -> Self;
}

impl<R: Real> Divisor<R> for Number<R> {
    #[inline(always)]
    fn guarded(self, _: Mask<R>) -> Self {
        self
    }
}

impl<R: Real, T: WholeType> Divisor<R> for Whole<R, T> {
    fn guarded(self, is_reached: Mask<R>) -> Self {
        Select::select(is_reached, self, self.constant(1))
    }
}
