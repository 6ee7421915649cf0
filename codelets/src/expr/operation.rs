//! The operations of an expression. Their names are part of the format of saved graphs.

use serde::{Deserialize, Serialize};
use tilewright_runtime::DType;

use super::{Binary, Callee, Comparison, Unary};

/// What a node computes from its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// An input that is a float or a truth value.
    Input(usize),
    /// A constant, as the bits of an `f32`.
    Constant(u32),
    /// A function of one float.
    Unary(Unary),
    /// A function of two floats.
    Binary(Binary),
    /// A comparison of two floats.
    Compare(Comparison),
    /// `a * b + c`.
    MulAdd,
    /// `if a { b } else { c }`.
    Select,
    /// The nearest value of a narrower float type. Inside a [`Program`](crate::strip::Program), it also casts to a byte.
    Round(DType),
    /// Stochastic rounding to a narrower float type. The second argument is a uniform random number from 0 to 1.
    RoundAtRandom(DType),
    /// Its argument, with no derivative.
    Detach,
    /// An element codelet. Only `Result` nodes use it.
    Call(Callee),
    /// One output of a call.
    Result(usize),
    /// An operation that takes or gives integers.
    Integer(IntegerOp),
}

/// The operations on integers. Results wrap around in the given type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum IntegerOp {
    /// An input.
    Input(usize),
    /// A constant.
    Constant(i64),
    /// Division truncates, and fails on a zero divisor.
    Binary(Binary, DType),
    /// A comparison of two integers.
    Compare(Comparison),
    /// `if a { b } else { c }`.
    Select,
    /// A wrapping cast from another integer type.
    Wrap(DType),
    /// From a float, as Rust's `as`: truncating and saturating, with NaN as 0.
    FromFloat(DType),
    /// To the nearest float of this type.
    ToFloat(DType),
    /// The float `2^scale`. It fails unless the scale is from -32 to 31.
    Scale,
    /// The remainder, with the sign of the dividend. It fails on a zero divisor.
    Remainder(DType),
    /// An operation on the bits of two integers.
    Bits(BitOp, DType),
    /// A position along an axis of this size, where -1 is the last. It fails outside the axis.
    Index(usize),
    /// An operation that takes or gives `f64`.
    Double(DoubleOp),
}

/// The operations on bits. A shift by a negative count, or by the type's width or more, shifts every bit out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum BitOp {
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

/// The operations on `f64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DoubleOp {
    /// A function of one `f64`.
    Unary(Unary),
    /// A function of two `f64`.
    Binary(Binary),
    /// The remainder, with the sign of the dividend.
    Remainder,
    /// A comparison of two `f64`.
    Compare(Comparison),
    /// A cast from another type.
    From(DType),
    /// To another type, as [`IntegerOp::FromFloat`] and [`IntegerOp::ToFloat`] do it.
    To(DType),
}

impl Op {
    /// Whether the result is an `i64`.
    pub fn gives_integer(&self) -> bool {
        match self {
            Self::Integer(IntegerOp::Compare(_) | IntegerOp::ToFloat(_) | IntegerOp::Scale) => false,
            Self::Integer(IntegerOp::Double(DoubleOp::Compare(_))) => false,
            Self::Integer(IntegerOp::Double(DoubleOp::To(dtype))) => dtype.is_wide(),
            op => matches!(op, Self::Integer(_)),
        }
    }

    /// The index of the input that this reads.
    pub fn input(&self) -> Option<usize> {
        match self {
            Self::Input(index) | Self::Integer(IntegerOp::Input(index)) => Some(*index),
            _ => None,
        }
    }
}
