//! Constants and `if` inside a codelet.

use super::{Mask, Number, Real};

/// Converts a plain `f32` or `bool` to the type that it has inside a codelet.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot compute with `{Self}` here",
    note = "values that depend on the arguments are `f32`, integers, `bool`, or tuples and arrays of them; convert a constant with `as f32`"
)]
pub trait Lift<R: Real>: Sized {
    /// The type inside the codelet.
    type Lifted;
    /// Broadcasts the value to every element.
    fn lift(self, real: R) -> Self::Lifted;
}

/// What the branches of an `if` may give.
#[diagnostic::on_unimplemented(
    message = "an `if` on a codelet's arguments cannot choose between values of `{Self}`",
    note = "its branches may give `f32`, integers, `bool`, or tuples and arrays of them"
)]
pub trait Select<R: Real> {
    /// `if condition { a } else { b }`, for each element.
    fn select(condition: Mask<R>, a: Self, b: Self) -> Self;
}

macro_rules! lifts {
    ($($from:ty => $to:ident, |$value:pat_param, $real:pat_param| $body:expr;)*) => {$(
        impl<R: Real> Lift<R> for $from {
            type Lifted = $to<R>;
            #[inline(always)]
            fn lift(self, $real: R) -> $to<R> {
                let $value = self;
                $body
            }
        }
    )*};
}
lifts! {
    f32 => Number, |value, real| Number { real, value: real.constant(value) };
    &f32 => Number, |value, real| (*value).lift(real);
    Number<R> => Number, |number, _| number;
    bool => Mask, |value, real| f32::from(value).lift(real).equal(1.0);
    Mask<R> => Mask, |mask, _| mask;
}

impl<R: Real> Select<R> for Number<R> {
    #[inline(always)]
    fn select(Mask { real, truth }: Mask<R>, a: Self, b: Self) -> Self {
        Self { real, value: real.select(truth, a.value, b.value) }
    }
}

impl<R: Real> Select<R> for Mask<R> {
    #[inline(always)]
    fn select(condition: Self, a: Self, b: Self) -> Self {
        condition & a | !condition & b
    }
}

// Arrays use plain loops, because a closure might not be inlined, and would then lack the vector instructions.
impl<R: Real, T: Lift<R, Lifted: Copy> + Copy, const N: usize> Lift<R> for [T; N] {
    type Lifted = [T::Lifted; N];
    #[inline(always)]
    fn lift(self, real: R) -> Self::Lifted {
        let mut lifted = [self[0].lift(real); N];
        for index in 1..N {
            lifted[index] = self[index].lift(real);
        }
        lifted
    }
}

impl<R: Real, T: Select<R> + Copy, const N: usize> Select<R> for [T; N] {
    #[inline(always)]
    fn select(condition: Mask<R>, mut a: Self, b: Self) -> Self {
        for index in 0..N {
            a[index] = T::select(condition, a[index], b[index]);
        }
        a
    }
}

macro_rules! tuples {
    ($(($($type:ident $index:tt),*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit)]
        impl<R: Real, $($type: Lift<R>),*> Lift<R> for ($($type,)*) {
            type Lifted = ($($type::Lifted,)*);
            #[inline(always)]
            fn lift(self, real: R) -> Self::Lifted {
                ($(self.$index.lift(real),)*)
            }
        }
        #[allow(unused_variables, clippy::unused_unit)]
        impl<R: Real, $($type: Select<R>),*> Select<R> for ($($type,)*) {
            #[inline(always)]
            fn select(condition: Mask<R>, a: Self, b: Self) -> Self {
                ($($type::select(condition, a.$index, b.$index),)*)
            }
        }
    )*};
}
tuples!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5) (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7));
