//! The generated gradient of an element codelet, as a codelet of its own that is compiled like any other.
//!
//! Reverse mode needs a tape, and so an interpreter. Forward mode carries the slope from one input to the results,
//! beside the values, and takes a pass for each input. The rules are those of `expr/derivative.rs`.
//!
//! Whether a value has a slope or a guard is known when the codelet is compiled, so the options cost nothing at run
//! time. There are no closures here, since one that was not inlined would lack the vector instructions.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

use tilewright_runtime::DType;

use super::{Codelet, Lift, Mask, Number, Real, Select};
use crate::expr::{Comparison, IntegerOp};

/// Computes each value with its slope.
#[derive(Clone, Copy)]
struct Dual<R>(R);

#[derive(Clone, Copy)]
struct Tangent<R: Real> {
    x: Number<R>,
    /// None if it does not depend on the input.
    slope: Option<Slope<R>>,
}

/// A slope that counts only where its guard holds. Elsewhere it is zero, even times an infinite factor.
#[derive(Clone, Copy)]
struct Slope<R: Real> {
    value: Number<R>,
    guard: Option<Mask<R>>,
}

impl<R: Real> Slope<R> {
    #[inline(always)]
    fn masked(self) -> Number<R> {
        match self.guard {
            Some(guard) => Select::select(guard, self.value, 0f32.lift(self.value.real)),
            None => self.value,
        }
    }

    /// Where it counts and `condition` holds.
    #[inline(always)]
    fn within(self, condition: Mask<R>) -> Mask<R> {
        match self.guard {
            Some(guard) => guard & condition,
            None => condition,
        }
    }
}

/// The chain rule: what `$of` adds to the slope of a result, perhaps only where a condition holds.
macro_rules! chain {
    ($of:expr, |$g:ident| $value:expr) => {
        match $of.slope {
            Some(Slope { value: $g, guard }) => Some(Slope { value: $value, guard }),
            None => None,
        }
    };
    ($of:expr, |$g:ident| $value:expr, where $condition:expr) => {
        match $of.slope {
            Some(slope @ Slope { value: $g, .. }) => {
                Some(Slope { value: $value, guard: Some(slope.within($condition)) })
            }
            None => None,
        }
    };
}

#[inline(always)]
fn sum<R: Real>(a: Option<Slope<R>>, b: Option<Slope<R>>) -> Option<Slope<R>> {
    match (a, b) {
        (Some(a), Some(b)) => {
            let guard = if let (Some(a), Some(b)) = (a.guard, b.guard) { Some(a | b) } else { None };
            Some(Slope { value: a.masked() + b.masked(), guard })
        }
        (slope, None) | (None, slope) => slope,
    }
}

/// The slope of `if condition { a } else { b }`.
#[inline(always)]
fn choice<R: Real>(condition: Mask<R>, a: Tangent<R>, b: Tangent<R>) -> Option<Slope<R>> {
    match (a.slope, b.slope) {
        (Some(a), Some(b)) => {
            let is_guarded = a.guard.is_some() || b.guard.is_some();
            let guard = if is_guarded { Some(a.within(condition) | b.within(!condition)) } else { None };
            Some(Slope { value: Select::select(condition, a.value, b.value), guard })
        }
        (Some(_), None) => chain!(a, |g| g, where condition),
        (None, _) => chain!(b, |g| g, where !condition),
    }
}

/// What `own` adds to the slope of an extreme, unless it `loses`. A tie shares the slope.
#[inline(always)]
fn share<R: Real>(own: Tangent<R>, other: Number<R>, loses: Mask<R>) -> Option<Slope<R>> {
    chain!(own, |g| Select::select(own.x.equal(other), g * 0.5, g), where !loses)
}

/// Takes the `I` inputs of `C` and then its results' gradients, and gives the inputs' gradients.
#[inline(always)]
pub fn forward_gradient<C: Codelet<I, O>, R: Real, const I: usize, const O: usize>(
    real: R,
    arguments: &[Number<R>],
) -> [Number<R>; I] {
    let dual = Dual(real);
    let unit = Slope { value: 1f32.lift(real), guard: None };
    let mut gradients = [0f32.lift(real); I];
    // Written out, so that the input is a constant in each copy of the body. The optimiser merges their values.
    macro_rules! each_input {
        ($($input:literal)*) => {$(
            if const { $input < I } {
                let mut inputs = [0f32.lift(dual); I];
                for index in 0..I {
                    let slope = if index == $input { Some(unit) } else { None };
                    inputs[index].value = Tangent { x: arguments[index], slope };
                }
                let results = C::evaluate(dual, inputs);
                let mut total = None;
                for index in 0..O {
                    total = sum(total, chain!(results[index].value, |g| g * arguments[I + index]));
                }
                if let (Some(slope), Some(gradient)) = (total, gradients.get_mut($input)) {
                    *gradient = slope.masked();
                }
            }
        )*};
    }
    const { assert!(I <= 4, "the macro generates a gradient for up to 4 inputs") };
    each_input!(0 1 2 3);
    gradients
}

/// Each rule has the arguments with their slopes, and the result `y`.
macro_rules! rules {
    ($(fn $method:ident($($argument:ident),*) = $value:expr, |$y:pat_param| $slope:expr;)*) => {$(
        #[inline(always)]
        #[allow(clippy::manual_map)]
        fn $method(self, $($argument: Tangent<R>),*) -> Tangent<R> {
            let x = $value;
            let $y = x;
            Tangent { x, slope: $slope }
        }
    )*};
}

/// Defines the methods that have nothing to do with slopes.
macro_rules! plain {
    ($(fn $method:ident($this:ident $(, $argument:ident: $type:ty)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method($this $(, $argument: $type)*) -> $result {
            $body
        }
    )*};
}

impl<R: Real> Real for Dual<R> {
    type Value = Tangent<R>;
    type Truth = Mask<R>;
    type Whole = R::Whole;

    rules! {
        fn neg(a) = -a.x, |_| chain!(a, |g| -g);
        fn abs(a) = a.x.abs(), |y| chain!(a, |g| Select::select(a.x.less(0.0), -g, g), where (-y).less(0.0));
        fn sqrt(a) = a.x.sqrt(), |y| chain!(a, |g| g / (y + y));
        fn floor(a) = a.x.floor(), |_| None;
        fn round_ties_even(a) = a.x.round_ties_even(), |_| None;
        fn detach(a) = a.x.detach(), |_| None;
        fn exp(a) = a.x.exp(), |y| chain!(a, |g| g * y);
        fn ln(a) = a.x.ln(), |_| chain!(a, |g| g / a.x);
        fn ln_1p(a) = a.x.ln_1p(), |_| chain!(a, |g| g / (a.x + 1.0));
        fn log2(a) = a.x.log2(), |_| chain!(a, |g| g * LOG2_E / a.x);
        fn tanh(a) = a.x.tanh(), |y| chain!(a, |g| g * (1.0 - y * y));
        fn sigmoid(a) = a.x.sigmoid(), |y| chain!(a, |g| g * (y * (1.0 - y)));
        fn erf(a) = a.x.erf(), |_| chain!(a, |g| g * ((-(a.x * a.x)).exp() * FRAC_2_SQRT_PI));
        fn sin(a) = a.x.sin(), |_| chain!(a, |g| g * a.x.cos());
        fn cos(a) = a.x.cos(), |_| chain!(a, |g| -(g * a.x.sin()));
        fn relu(a) = a.x.relu(), |y| chain!(a, |g| g, where !y.less_equal(0.0));
        fn atan(a) = a.x.atan(), |_| chain!(a, |g| g / (1.0 + a.x * a.x));
        fn add(a, b) = a.x + b.x, |_| sum(a.slope, b.slope);
        fn sub(a, b) = a.x - b.x, |_| sum(a.slope, chain!(b, |g| -g));
        fn mul(a, b) = a.x * b.x, |_| sum(chain!(a, |g| g * b.x), chain!(b, |g| g * a.x));
        fn div(a, b) = a.x / b.x, |y| sum(chain!(a, |g| g / b.x), chain!(b, |g| -(g / b.x * y)));
        fn mul_add(a, b, c) = a.x.mul_add(b.x, c.x), |_| sum(sum(chain!(a, |g| g * b.x), chain!(b, |g| g * a.x)), c.slope);
        fn maximum(a, b) = a.x.maximum(b.x), |_| sum(share(a, b.x, a.x.less(b.x)), share(b, a.x, b.x.less(a.x)));
        fn minimum(a, b) = a.x.minimum(b.x), |_| sum(share(a, b.x, b.x.less(a.x)), share(b, a.x, a.x.less(b.x)));
        fn max(a, b) = a.x.max(b.x), |_| choice(b.x.less(a.x) | b.x.is_nan(), a, b);
        fn min(a, b) = a.x.min(b.x), |_| choice(a.x.less(b.x) | b.x.is_nan(), a, b);
        fn powf(a, b) = a.x.powf(b.x), |y| {
            let has_reciprocal = (-a.x.abs()).less_equal(-f32::MIN_POSITIVE);
            let of_base = chain!(a, |g| g * (b.x * a.x.powf(b.x - 1.0)), where !b.x.equal(0.0) | has_reciprocal);
            sum(of_base, chain!(b, |g| g * (y * a.x.ln()), where !(a.x.equal(0.0) & (-b.x).less_equal(0.0))))
        };
    }

    plain! {
        fn constant(self, value: f32) -> Tangent<R> = Tangent { x: value.lift(self.0), slope: None };
        fn less(self, a: Tangent<R>, b: Tangent<R>) -> Mask<R> = a.x.less(b.x);
        fn less_equal(self, a: Tangent<R>, b: Tangent<R>) -> Mask<R> = a.x.less_equal(b.x);
        fn equal(self, a: Tangent<R>, b: Tangent<R>) -> Mask<R> = a.x.equal(b.x);
        fn both(self, a: Mask<R>, b: Mask<R>) -> Mask<R> = a & b;
        fn either(self, a: Mask<R>, b: Mask<R>) -> Mask<R> = a | b;
        fn not(self, a: Mask<R>) -> Mask<R> = !a;
        fn select(self, condition: Mask<R>, a: Tangent<R>, b: Tangent<R>) -> Tangent<R> =
            Tangent { x: Select::select(condition, a.x, b.x), slope: choice(condition, a, b) };
        fn whole(self, value: i64) -> R::Whole = self.0.whole(value);
        fn integer(self, op: IntegerOp, a: R::Whole, b: R::Whole) -> R::Whole = self.0.integer(op, a, b);
        fn compare_wholes(self, op: Comparison, dtype: DType, a: R::Whole, b: R::Whole) -> Mask<R> =
            Mask { real: self.0, truth: self.0.compare_wholes(op, dtype, a, b) };
        fn select_whole(self, condition: Mask<R>, a: R::Whole, b: R::Whole) -> R::Whole =
            self.0.select_whole(condition.truth, a, b);
        fn truncate(self, dtype: DType, a: Tangent<R>) -> R::Whole = self.0.truncate(dtype, a.x.value);
        fn to_float(self, dtype: DType, a: R::Whole) -> Tangent<R> =
            Tangent { x: Number { real: self.0, value: self.0.to_float(dtype, a) }, slope: None };
    }

    #[inline(always)]
    fn call<C: Codelet<I, O>, const I: usize, const O: usize>(self, inputs: [Number<Self>; I]) -> [Number<Self>; O] {
        C::evaluate(self, inputs)
    }
}
