//! Arithmetic, comparisons and functions of each element.

use std::iter::Sum;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use tilewright_codelets::expr::{Binary, Builder, Comparison, Id, IntegerOp, Op, Unary};
use tilewright_codelets::library;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Element, Float, Number, Result, fail};

use super::Tensor;
use crate::shape::{Broadcast, Shape};
use crate::tensor::handle::Handle;

mod sealed {
    use super::{Handle, Op};

    pub enum Side {
        Tensor(Handle),
        Constant(Op),
    }

    pub trait Sealed {
        fn side(self) -> Side;
    }

    pub trait Pair<Other> {
        fn sides(self, other: Other) -> [Side; 2];
    }

    impl<A: Sealed, B: Sealed> Pair<B> for A {
        fn sides(self, other: B) -> [Side; 2] {
            [self.side(), other.side()]
        }
    }
}
use sealed::{Pair, Sealed, Side};

/// What can stand beside a `Tensor<T, S>` in an operation: a tensor that broadcasts with it, or a number.
#[diagnostic::on_unimplemented(
    message = "a tensor of `{T}` cannot be combined with `{Self}`",
    note = "both sides need one element type: convert one with `.cast()`. Beside floats, a number is an `f32`"
)]
pub trait Operand<T, S>: Sealed {
    /// The shape of the result.
    type Shape: Shape;
}

impl<T, S> Sealed for Tensor<T, S> {
    fn side(self) -> Side {
        Side::Tensor(self.handle)
    }
}

impl<T: Element, S: Broadcast<R>, R: Shape> Operand<T, S> for Tensor<T, R> {
    type Shape = S::Output;
}

impl Sealed for f32 {
    fn side(self) -> Side {
        Side::Constant(Op::Constant(self.to_bits()))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Float, S: Shape> Operand<T, S> for f32 {
    type Shape = S;
}

impl Sealed for isize {
    fn side(self) -> Side {
        (self as f32).side()
    }
}

/// A whole number beside floats, as in `x * 2`. No tensor holds `isize`, so a literal can have no other meaning.
#[diagnostic::do_not_recommend]
impl<T: Float, S: Shape> Operand<T, S> for isize {
    type Shape = S;
}

macro_rules! integer_operands {
    ($($integer:ty),*) => {$(
        impl Sealed for $integer {
            fn side(self) -> Side {
                Side::Constant(Op::Integer(IntegerOp::Constant(self.into())))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<S: Shape> Operand<$integer, S> for $integer {
            type Shape = S;
        }
    )*};
}
integer_operands!(i32, u32, i64, u8, i8, i16, u16);

/// What [`Tensor::select`] can choose in place of `Other`. Either may be a tensor or a number.
#[diagnostic::on_unimplemented(
    message = "select cannot choose between `{Self}` and `{Other}`",
    note = "both sides need one element type: convert one with `.cast()`. Beside floats, a number is an `f32`"
)]
pub trait Branch<Other>: Pair<Other> {
    /// The type of the result's elements.
    type Element: Element;
    /// The shape that the two broadcast to.
    type Shape: Shape;
}

impl<T: Element, S: Shape, Other: Operand<T, S>> Branch<Other> for Tensor<T, S> {
    type Element = T;
    type Shape = Other::Shape;
}

macro_rules! number_branches {
    ($([$($generic:ident: $bound:ident)?] $element:ty => $number:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generic: $bound,)? S: Shape> Branch<Tensor<$element, S>> for $number {
            type Element = $element;
            type Shape = S;
        }

        #[diagnostic::do_not_recommend]
        impl Branch<$number> for $number {
            type Element = $number;
            type Shape = ();
        }
    )*};
}
number_branches!([T: Float] T => f32, [] i32 => i32, [] u32 => u32, [] i64 => i64, [] u8 => u8);

/// Typed shapes broadcast only along new leading axes. NumPy's rule, which the graph follows, would also repeat a named
/// dimension that happens to be 1, so that is refused here.
pub(super) fn check_broadcast<S: Shape>(graph: &compiler::Graph, values: &[Value]) -> Result {
    let common = graph.common_shape(values)?;
    match values.iter().map(|&value| graph.shape(value)).find(|shape| !common.ends_with(shape)) {
        Some(shape) if S::TERMS.is_some() => {
            fail!(Graph, "the shape {shape:?} is not the trailing dimensions of {common:?}")
        }
        _ => Ok(()),
    }
}

#[track_caller]
fn elementwise<U: Element, S: Shape, const N: usize>(
    name: &str,
    sides: [Side; N],
    body: impl FnOnce(&mut Builder, [Id; N]) -> Id,
) -> Tensor<U, S> {
    let handles: Vec<Handle> =
        sides.iter().filter_map(|side| if let Side::Tensor(handle) = side { Some(*handle) } else { None }).collect();
    Tensor::build(name, &handles, |graph, values| {
        check_broadcast::<S>(graph, values)?;
        graph.map_one(values, U::DTYPE, |builder, mut tensors| {
            let ids = sides.map(|side| match side {
                Side::Constant(op) => builder.push(op, &[]),
                Side::Tensor(_) => *tensors.split_off_first().expect("there is an input for each tensor"),
            });
            body(builder, ids)
        })
    })
}

#[track_caller]
fn arithmetic<T: Element, S: Shape>(name: &str, op: Binary, a: impl Sealed, b: impl Sealed) -> Tensor<T, S> {
    let op = if T::DTYPE.is_integer() { Op::Integer(IntegerOp::Binary(op, T::DTYPE)) } else { Op::Binary(op) };
    combine(name, op, a, b)
}

#[track_caller]
pub(super) fn combine<T: Element, S: Shape>(name: &str, op: Op, a: impl Sealed, b: impl Sealed) -> Tensor<T, S> {
    elementwise(name, [a.side(), b.side()], |builder, ids| builder.push(op, &ids))
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Number, S: Shape, R: Operand<T, S>> $trait<R> for Tensor<T, S> {
            type Output = Tensor<T, R::Shape>;

            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                arithmetic(stringify!($method), Binary::$trait, self, other)
            }
        }

        operators!(@left $trait $method: [T: Float] T => f32, [T: Float] T => isize, [] i32 => i32, [] u32 => u32, [] i64 => i64, [] u8 => u8);
    )*};
    (@left $trait:ident $method:ident: $([$($generic:ident: $bound:ident)?] $element:ty => $number:ty),*) => {$(
        impl<$($generic: $bound,)? S: Shape> $trait<Tensor<$element, S>> for $number {
            type Output = Tensor<$element, S>;

            #[track_caller]
            fn $method(self, other: Tensor<$element, S>) -> Self::Output {
                arithmetic(stringify!($method), Binary::$trait, self, other)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! rebinding_operators {
    ($($trait:ident $method:ident $sign:tt),*) => {$(
        /// Points the handle at the result. To change a variable, use [`Tensor::assign`].
        impl<T: Number, S: Shape, R: Operand<T, S, Shape = S>> std::ops::$trait<R> for Tensor<T, S> {
            #[track_caller]
            fn $method(&mut self, other: R) {
                *self = *self $sign other;
            }
        }
    )*};
}
rebinding_operators!(AddAssign add_assign +, SubAssign sub_assign -, MulAssign mul_assign *, DivAssign div_assign /);

/// The sum of no tensors is [`Tensor::zeros`].
impl<T: Number, S: Shape> Sum for Tensor<T, S> {
    #[track_caller]
    fn sum<I: Iterator<Item = Self>>(mut terms: I) -> Self {
        let Some(mut total) = terms.next() else { return Self::zeros() };
        for term in terms {
            total += term;
        }
        // The sum of one term is a tensor of its own too.
        total.then("sum", |_, total| Ok(total))
    }
}

impl<T: Number, S: Shape> Neg for Tensor<T, S> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        if T::DTYPE.is_integer() { arithmetic("neg", Binary::Sub, 0, self) } else { self.unary("neg", Unary::Neg) }
    }
}

impl<S: Broadcast<R>, R: Shape> BitAnd<Tensor<bool, R>> for Tensor<bool, S> {
    type Output = Tensor<bool, S::Output>;

    #[track_caller]
    fn bitand(self, other: Tensor<bool, R>) -> Self::Output {
        arithmetic("and", Binary::Min, self, other)
    }
}

impl<S: Broadcast<R>, R: Shape> BitOr<Tensor<bool, R>> for Tensor<bool, S> {
    type Output = Tensor<bool, S::Output>;

    #[track_caller]
    fn bitor(self, other: Tensor<bool, R>) -> Self::Output {
        arithmetic("or", Binary::Max, self, other)
    }
}

impl<S: Shape> Not for Tensor<bool, S> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        elementwise("not", [self.side()], |builder, [x]| builder.not(x))
    }
}

impl<S: Shape> Tensor<bool, S> {
    /// `then` where this is true, and `otherwise` elsewhere.
    ///
    /// The side that is not taken gets a gradient of zero, which an infinite slope before it turns into NaN. An `if`
    /// in a codelet does not have that fault.
    #[track_caller]
    pub fn select<A: Branch<B>, B>(
        self,
        then: A,
        otherwise: B,
    ) -> Tensor<A::Element, <S as Broadcast<A::Shape>>::Output>
    where
        S: Broadcast<A::Shape>,
    {
        let [then, otherwise] = then.sides(otherwise);
        elementwise("select", [self.side(), then, otherwise], |builder, [test, a, b]| builder.select(test, a, b))
    }
}

macro_rules! comparisons {
    ($($name:ident $sign:literal => |$a:ident, $b:ident| $op:ident($x:ident, $y:ident), $negated:literal;)*) => {$(
        #[doc = concat!("`self ", $sign, " other`, for each element.")]
        #[track_caller]
        pub fn $name<R: Operand<T, S>>(self, other: R) -> Tensor<bool, R::Shape> {
            elementwise(stringify!($name), [self.side(), other.side()], |builder, [$a, $b]| {
                // A number is compared as the tensor would hold it.
                let $b = if T::DTYPE.is_float() && !T::DTYPE.is_wide() { builder.cast($b, T::DTYPE) } else { $b };
                let test = builder.compare_of(T::DTYPE, Comparison::$op, $x, $y);
                if $negated { builder.not(test) } else { test }
            })
        }
    )*};
}

impl<T: Element, S: Shape> Tensor<T, S> {
    comparisons! {
        less "<" => |a, b| Less(a, b), false;
        less_equal "<=" => |a, b| LessEqual(a, b), false;
        greater ">" => |a, b| Less(b, a), false;
        greater_equal ">=" => |a, b| LessEqual(b, a), false;
        equal "==" => |a, b| Equal(a, b), false;
        not_equal "!=" => |a, b| Equal(a, b), true;
    }

    #[track_caller]
    fn unary(self, name: &str, op: Unary) -> Self {
        elementwise(name, [self.side()], |builder, [x]| builder.unary(op, x))
    }
}

impl<T: Number, S: Shape> Tensor<T, S> {
    /// The larger of each pair, or NaN if either is. A tie shares the gradient.
    #[track_caller]
    pub fn maximum<R: Operand<T, S>>(self, other: R) -> Tensor<T, R::Shape> {
        arithmetic("maximum", Binary::Maximum, self, other)
    }

    /// The smaller of each pair, or NaN if either is. A tie shares the gradient.
    #[track_caller]
    pub fn minimum<R: Operand<T, S>>(self, other: R) -> Tensor<T, R::Shape> {
        arithmetic("minimum", Binary::Minimum, self, other)
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(self) -> Self {
        self * self
    }

    /// The magnitude of each element.
    #[track_caller]
    pub fn abs(self) -> Self {
        match T::DTYPE.is_integer() {
            true => elementwise("abs", [self.side(), (-self).side(), 0.side()], |builder, [x, negated, zero]| {
                let is_negative = builder.compare(Comparison::Less, x, zero);
                builder.select(is_negative, negated, x)
            }),
            false => self.unary("abs", Unary::Abs),
        }
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self) -> Self {
            self.unary(stringify!($name), Unary::$op)
        }
    )*};
}

impl<T: Float, S: Shape> Tensor<T, S> {
    functions! {
        /// `e` to the power of each element.
        exp Exp,
        /// The natural logarithm.
        ln Ln,
        /// `ln(1 + x)`, accurate near zero.
        ln_1p Ln1p,
        /// The square root.
        sqrt Sqrt,
        /// The hyperbolic tangent.
        tanh Tanh,
        /// `1 / (1 + exp(-x))`.
        sigmoid Sigmoid,
        /// The error function.
        erf Erf,
        /// The sine.
        sin Sin,
        /// The cosine.
        cos Cos,
        /// `max(x, 0)`. NaN stays NaN.
        relu Relu,
        /// The largest integer that is not above each element.
        floor Floor,
        /// The nearest integer, with ties to even.
        round_ties_even RoundEven,
    }

    /// Each element to a power.
    #[track_caller]
    pub fn powf<R: Operand<T, S>>(self, exponent: R) -> Tensor<T, R::Shape> {
        arithmetic("powf", Binary::Pow, self, exponent)
    }

    /// 1 for a positive element, -1 for a negative one, and otherwise 0.
    #[track_caller]
    pub fn sign(self) -> Self {
        elementwise("sign", [self.side(), 0.0.side()], |builder, [x, zero]| {
            let is_positive = builder.compare(Comparison::Less, zero, x);
            let is_negative = builder.compare(Comparison::Less, x, zero);
            builder.binary(Binary::Sub, is_positive, is_negative)
        })
    }

    /// Each element, held between two bounds. The gradient passes at the bounds too.
    #[track_caller]
    pub fn clamp(self, least: f32, most: f32) -> Self {
        elementwise("clamp", [self.side()], |builder, [x]| builder.clamp(x, least, most))
    }

    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    #[track_caller]
    pub fn gelu(self) -> Self {
        library::gelu(self)
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(self) -> Self {
        library::silu(self)
    }
}
