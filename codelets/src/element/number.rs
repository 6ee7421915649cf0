//! What `f32` and `bool` become inside a codelet.
#![allow(missing_docs)] // The methods are those of `f32`.

use std::{f32::consts, ops};

use super::{Lift, Real, Select};
use crate::expr::ops::unary_table;

/// An `f32` that depends on a codelet's arguments.
#[derive(Clone, Copy)]
pub struct Number<R: Real> {
    pub(super) real: R,
    pub(super) value: R::Value,
}

/// A `bool` that depends on a codelet's arguments.
#[derive(Clone, Copy)]
pub struct Mask<R: Real> {
    pub(super) real: R,
    pub(super) truth: R::Truth,
}

/// Defines methods that are always inlined.
macro_rules! inlined {
    ($(fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        pub fn $name($this, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

macro_rules! primitives {
    (one: $($name:ident),*) => {
        inlined!($(fn $name(self) -> Self = self.with(self.real.$name(self.value));)*);
    };
    (two: $($name:ident),*) => {
        inlined!($(fn $name(self, other: impl Lift<R, Lifted = Self>) -> Self =
            self.with(self.real.$name(self.value, other.lift(self.real).value));)*);
    };
    (tests: $($name:ident),*) => {
        inlined!($(fn $name(self, other: impl Lift<R, Lifted = Self>) -> Mask<R> =
            Mask { real: self.real, truth: self.real.$name(self.value, other.lift(self.real).value) };)*);
    };
}

/// Leaves out `neg`, which is an operator.
macro_rules! unary_methods {
    (neg Neg $negate:expr, $($method:ident $variant:ident $code:expr),*) => {
        primitives!(one: $($method),*);
    };
}

impl<R: Real> Number<R> {
    #[inline(always)]
    fn with(self, value: R::Value) -> Self {
        Self { real: self.real, value }
    }

    unary_table!(unary_methods);
    primitives!(one: detach);
    primitives!(two: powf, max, min, maximum, minimum);
    primitives!(tests: less, less_equal, equal);

    inlined! {
        fn mul_add(self, factor: impl Lift<R, Lifted = Self>, addend: impl Lift<R, Lifted = Self>) -> Self =
            self.with(self.real.mul_add(self.value, factor.lift(self.real).value, addend.lift(self.real).value));
        fn recip(self) -> Self = 1.0 / self;
        fn ceil(self) -> Self = -(-self).floor();
        fn trunc(self) -> Self = Select::select(self.less(0.0), self.ceil(), self.floor());
        fn fract(self) -> Self = self - self.trunc();
        fn exp2(self) -> Self = 2f32.lift(self.real).powf(self);
        fn log10(self) -> Self = self.ln() * consts::LOG10_E;
        fn tan(self) -> Self = self.sin() / self.cos();
        fn to_f32(self) -> Self = self;
        fn is_nan(self) -> Mask<R> = !self.equal(self);
        fn is_finite(self) -> Mask<R> = self.abs().less(f32::INFINITY);
        fn is_infinite(self) -> Mask<R> = self.abs().equal(f32::INFINITY);
        fn signum(self) -> Self = {
            // The reciprocal tells the two zeros apart.
            let negative = self.less(0.0) | self.recip().less(0.0);
            let sign = Select::select(negative, (-1f32).lift(self.real), 1f32.lift(self.real));
            Select::select(self.is_nan(), self, sign)
        };
        fn clamp(self, low: impl Lift<R, Lifted = Self>, high: impl Lift<R, Lifted = Self>) -> Self = {
            let low = low.lift(self.real);
            let high = high.lift(self.real);
            Select::select(self.less(low), low, Select::select(high.less(self), high, self))
        };
        fn powi(self, exponent: i32) -> Self = {
            let mut power = if exponent == 0 { 1f32.lift(self.real) } else { self };
            for bit in (0..exponent.unsigned_abs().max(1).ilog2()).rev() {
                power *= power;
                if exponent.unsigned_abs() >> bit & 1 == 1 {
                    power *= self;
                }
            }
            if exponent < 0 { power.recip() } else { power }
        };
    }
}

macro_rules! operators {
    ($lifted:ident.$field:ident, $plain:ty: $($trait:ident $method:ident $assign_trait:ident $assign:ident $primitive:ident),*) => {$(
        impl<R: Real, Other: Lift<R, Lifted = Self>> ops::$trait<Other> for $lifted<R> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Other) -> Self {
                Self { real: self.real, $field: self.real.$primitive(self.$field, other.lift(self.real).$field) }
            }
        }
        impl<R: Real> ops::$trait<$lifted<R>> for $plain {
            type Output = $lifted<R>;
            #[inline(always)]
            fn $method(self, other: $lifted<R>) -> $lifted<R> {
                ops::$trait::$method(self.lift(other.real), other)
            }
        }
        impl<R: Real, Other: Lift<R, Lifted = Self>> ops::$assign_trait<Other> for $lifted<R> {
            #[inline(always)]
            fn $assign(&mut self, other: Other) {
                *self = ops::$trait::$method(*self, other);
            }
        }
    )*};
}
operators!(Number.value, f32: Add add AddAssign add_assign add, Sub sub SubAssign sub_assign sub,
    Mul mul MulAssign mul_assign mul, Div div DivAssign div_assign div);
operators!(Mask.truth, bool: BitAnd bitand BitAndAssign bitand_assign both, BitOr bitor BitOrAssign bitor_assign either);

impl<R: Real> ops::Neg for Number<R> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        self.with(self.real.neg(self.value))
    }
}

impl<R: Real> Mask<R> {
    inlined!(fn equal(self, other: Self) -> Self = !(self ^ other););
}

impl<R: Real> ops::BitXor for Mask<R> {
    type Output = Self;
    #[inline(always)]
    fn bitxor(self, other: Self) -> Self {
        Select::select(self, !other, other)
    }
}

impl<R: Real> ops::Not for Mask<R> {
    type Output = Self;
    #[inline(always)]
    fn not(self) -> Self {
        Self { real: self.real, truth: self.real.not(self.truth) }
    }
}
