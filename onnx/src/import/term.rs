//! Formulas over the elements of tensors of any type.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use tilewright_codelets::element::Traced;
use tilewright_codelets::expr::{Binary, BitOp, Builder, Comparison, Id, IntegerOp, Op, Unary};
use tilewright_codelets::library;
use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{DType, Result};

use super::Tensor;

/// A number in an expression that is being built. Floats of up to 32 bits are `f32` until they are stored.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    builder: &'a RefCell<Builder>,
    id: Id,
    pub dtype: DType,
}

/// The type that `dtype` is computed in.
pub fn computed(dtype: DType) -> DType {
    if dtype.is_float() && !dtype.is_wide() { DType::F32 } else { dtype }
}

/// `formula` of each element, after broadcasting, as `dtype`.
pub(super) fn map<'a, const N: usize>(
    inputs: [Tensor<'a>; N],
    dtype: DType,
    formula: impl for<'b> FnOnce([Term<'b>; N]) -> Term<'b>,
) -> Result<Tensor<'a>> {
    let mut formula = Some(formula);
    map_all(&inputs, dtype, &mut |terms| {
        formula.take().map_or(terms[0], |formula| formula(std::array::from_fn(|index| terms[index])))
    })
}

/// As [`map`], for one `f32` value, while the compiler holds the graph.
pub(super) fn map_floats(
    graph: &mut Graph,
    value: Value,
    formula: impl for<'b> FnOnce(Term<'b>) -> Term<'b>,
) -> Result<Value> {
    graph.map_one(&[value], DType::F32, |outer, ids| {
        let builder = RefCell::new(std::mem::take(outer));
        let result = formula(Term { builder: &builder, id: ids[0], dtype: DType::F32 }).id;
        *outer = builder.into_inner();
        result
    })
}

/// The part of [`map`] that is not generic, so that it is compiled once.
fn map_all<'a>(
    inputs: &[Tensor<'a>],
    dtype: DType,
    formula: &mut dyn for<'b> FnMut(&[Term<'b>]) -> Term<'b>,
) -> Result<Tensor<'a>> {
    let (values, known): (Vec<_>, Vec<_>) =
        inputs.iter().map(|input| (input.value, (computed(input.dtype()), input.literal()))).unzip();
    inputs[0].then(|graph, _| {
        graph.map_one(&values, dtype, |outer, ids| {
            let builder = RefCell::new(std::mem::take(outer));
            let term = |(&id, &(dtype, literal)): (&Id, &(DType, Option<f64>))| {
                let input = Term { builder: &builder, id, dtype };
                literal.map_or(input, |number| input.number(number))
            };
            let result = formula(&ids.iter().zip(&known).map(term).collect::<Vec<_>>());
            let id = if result.dtype == DType::F32 && computed(dtype) == DType::F32 {
                result.id
            } else {
                result.to(dtype).id
            };
            *outer = builder.into_inner();
            id
        })
    })
}

/// A term, or a plain number.
pub trait Operand<'a> {
    fn like(self, other: Term<'a>) -> Term<'a>;
}

impl<'a> Operand<'a> for f64 {
    fn like(self, other: Term<'a>) -> Term<'a> {
        other.number(self)
    }
}

impl<'a> Operand<'a> for Term<'a> {
    fn like(self, other: Self) -> Self {
        self.to(other.dtype)
    }
}

macro_rules! functions {
    ($($name:ident $op:ident),*; $($binary:ident $binary_op:ident),*; $($test:ident $comparison:ident),*) => {
        $(pub fn $name(self) -> Self {
            self.make(self.dtype, |builder| builder.unary_of(self.dtype, Unary::$op, self.id))
        })*
        $(pub fn $binary(self, other: impl Operand<'a>) -> Self {
            self.binary(Binary::$binary_op, other)
        })*
        $(pub fn $test(self, other: impl Operand<'a>) -> Self {
            let other = other.like(self);
            self.make(DType::Bool, |builder| builder.compare_of(self.dtype, Comparison::$comparison, self.id, other.id))
        })*
    };
}

impl<'a> Term<'a> {
    fn make(self, dtype: DType, node: impl FnOnce(&mut Builder) -> Id) -> Self {
        Self { id: node(&mut self.builder.borrow_mut()), dtype, ..self }
    }

    /// A constant of this term's type.
    pub fn number(self, value: f64) -> Self {
        self.make(self.dtype, |builder| builder.constant_of(self.dtype, value))
    }

    /// Rounded or truncated to `dtype`.
    pub fn to(self, dtype: DType) -> Self {
        self.make(computed(dtype), |builder| builder.convert(self.id, self.dtype, dtype))
    }

    pub fn binary(self, op: Binary, other: impl Operand<'a>) -> Self {
        let other = other.like(self);
        self.make(self.dtype, |builder| builder.binary_of(self.dtype, op, self.id, other.id))
    }

    functions! {
        abs Abs, sqrt Sqrt, floor Floor, round RoundEven, exp Exp, ln Ln, ln_1p Ln1p, tanh Tanh, sigmoid Sigmoid, erf Erf,
        sin Sin, cos Cos, atan Atan, relu Relu;
        max Maximum, min Minimum, pow Pow;
        lt Less, le LessEqual, eq Equal
    }

    pub fn gt(self, other: impl Operand<'a>) -> Self {
        other.like(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'a>) -> Self {
        other.like(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        !self.eq(self)
    }

    pub fn is_finite(self) -> Self {
        self.abs().lt(f64::INFINITY)
    }

    /// Picks `then` where this term is true, and `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: impl Operand<'a>) -> Self {
        let otherwise = otherwise.like(then);
        self.make(then.dtype, |builder| builder.select(self.id, then.id, otherwise.id))
    }

    /// The remainder with the sign of `self`, as in C.
    pub fn remainder(self, divisor: impl Operand<'a>) -> Self {
        let divisor = divisor.like(self);
        self.make(self.dtype, |builder| builder.remainder_of(self.dtype, self.id, divisor.id))
    }

    /// The remainder with the sign of `divisor`, as in Python.
    pub fn modulo(self, divisor: impl Operand<'a>) -> Self {
        let divisor = divisor.like(self);
        let rest = self.remainder(divisor);
        let zero = divisor.lt(0.0).select(rest.number(-0.0), 0.0);
        rest.eq(0.0).select(zero, rest.lt(0.0).eq(divisor.lt(0.0)).select(rest, rest + divisor))
    }

    /// An operation on the bits of two integers.
    pub fn bits(self, op: BitOp, other: impl Operand<'a>) -> Self {
        let other = other.like(self);
        self.make(self.dtype, |builder| {
            builder.push(Op::Integer(IntegerOp::Bits(op, self.dtype)), &[self.id, other.id])
        })
    }

    /// A checked position along an axis, as `i64`, where -1 is the last.
    pub fn index(self, size: usize) -> Self {
        let index = self.to(DType::I64);
        self.make(DType::I64, |builder| builder.push(Op::Integer(IntegerOp::Index(size)), &[index.id]))
    }

    /// `e^x - 1`, which keeps its precision near zero.
    pub fn exp_m1(self) -> Self {
        let half = (self * 0.5).tanh();
        // For the tiny inputs that use it, the series rounds to `x`. Unlike `x`, it has the right second derivative.
        let series = self * (self * 0.5 + 1.0);
        self.abs().lt(1e-20).select(series, self.abs().lt(1.0).select((half + half) / (1.0 - half), self.exp() - 1.0))
    }

    pub fn softplus(self) -> Self {
        self.gt(40.0).select(self, self.exp().ln_1p())
    }

    pub fn gelu(self, by_tanh: bool) -> Self {
        match (self.dtype, by_tanh) {
            (DType::F32, false) => {
                self.make(DType::F32, |builder| Traced::run(builder, [self.id], |[x]| [library::gelu(x)])[0])
            }
            (DType::F32, true) => {
                self.make(DType::F32, |builder| Traced::run(builder, [self.id], |[x]| [library::gelu_tanh(x)])[0])
            }
            (_, false) => self * 0.5 * ((self * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0),
            (_, true) => {
                self * (self * (self * self * 0.044_715 + 1.0) * (8.0 / std::f64::consts::PI).sqrt()).sigmoid()
            }
        }
    }

    /// `x * sigmoid(alpha * x)`.
    pub fn swish(self, alpha: f64) -> Self {
        match self.dtype {
            DType::F32 if alpha == 1.0 => {
                self.make(DType::F32, |builder| Traced::run(builder, [self.id], |[x]| [library::silu(x)])[0])
            }
            _ => self * (self * alpha).sigmoid(),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, R: Operand<'a>> $trait<R> for Term<'a> {
            type Output = Self;

            fn $method(self, other: R) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'a> $trait<Term<'a>> for f64 {
            type Output = Term<'a>;

            fn $method(self, other: Term<'a>) -> Term<'a> {
                other.number(self).binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand Min, BitOr bitor Max);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.make(self.dtype, |builder| builder.unary_of(self.dtype, Unary::Neg, self.id))
    }
}

impl Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.eq(0.0)
    }
}
