//! The two ways to evaluate a codelet's body.

use std::cell::RefCell;

use tilewright_runtime::DType;
use tilewright_runtime::simd::{Simd, math};

use super::{Codelet, Number, trace};
use crate::expr::ops::{binary_table, comparison_table, unary_table};
use crate::expr::{Binary, Builder, Comparison, Id, IntegerOp, Op, Unary};
use crate::strip::integer;

macro_rules! declare {
    ($define:ident($dollar:tt $($argument:ident),*) -> $result:ident) => {
        macro_rules! $define {
            ($dollar($dollar method:ident $dollar variant:ident $dollar code:expr),*) => {
                $dollar(fn $dollar method(self, $($argument: Self::Value),*) -> Self::$result;)*
            };
        }
    };
}
declare!(declare_unary($ a) -> Value);
declare!(declare_binary($ a, b) -> Value);
declare!(declare_comparison($ a, b) -> Truth);

/// The primitive operations. Each has a method of its own, so that inlining one does not bring in the rest.
#[allow(missing_docs)]
pub trait Real: Copy {
    type Value: Copy;
    type Truth: Copy;
    type Whole: Copy;

    unary_table!(declare_unary);
    binary_table!(declare_binary);
    comparison_table!(declare_comparison);
    fn constant(self, value: f32) -> Self::Value;
    fn mul_add(self, a: Self::Value, b: Self::Value, c: Self::Value) -> Self::Value;
    fn detach(self, a: Self::Value) -> Self::Value;
    fn both(self, a: Self::Truth, b: Self::Truth) -> Self::Truth;
    fn either(self, a: Self::Truth, b: Self::Truth) -> Self::Truth;
    fn not(self, a: Self::Truth) -> Self::Truth;
    fn select(self, condition: Self::Truth, a: Self::Value, b: Self::Value) -> Self::Value;
    fn call<C: Codelet<I, O>, const I: usize, const O: usize>(self, inputs: [Number<Self>; I]) -> [Number<Self>; O];

    fn whole(self, value: i64) -> Self::Whole;
    /// An operation that takes two integers and gives one.
    fn integer(self, op: IntegerOp, a: Self::Whole, b: Self::Whole) -> Self::Whole;
    fn compare_wholes(self, op: Comparison, dtype: DType, a: Self::Whole, b: Self::Whole) -> Self::Truth;
    fn select_whole(self, condition: Self::Truth, a: Self::Whole, b: Self::Whole) -> Self::Whole;
    fn truncate(self, dtype: DType, a: Self::Value) -> Self::Whole;
    fn to_float(self, dtype: DType, a: Self::Whole) -> Self::Value;
}

/// Computes on vectors.
///
/// It has one integer for all lanes, which serves a call on plain values. On tensors, the interpreter's vector code runs
/// a codelet that has integers.
#[derive(Clone, Copy)]
pub struct Lanes<S>(pub(super) S);

impl<S: Simd> Number<Lanes<S>> {
    /// A vector, as a kernel passes it to an element codelet.
    #[inline(always)]
    pub(crate) fn of_vector(simd: S, value: S::Vector) -> Self {
        Self { real: Lanes(simd), value }
    }

    #[inline(always)]
    pub(crate) fn vector(self) -> S::Vector {
        self.value
    }
}

macro_rules! lanes_unary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        fn $method(self, a: S::Vector) -> S::Vector {
            $code(self.0, a)
        }
    )*};
}

macro_rules! lanes_binary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        fn $method(self, a: S::Vector, b: S::Vector) -> S::Vector {
            $code(self.0, a, b)
        }
    )*};
}

macro_rules! lanes_comparison {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        fn $method(self, a: S::Vector, b: S::Vector) -> S::Mask {
            $code(self.0, a, b)
        }
    )*};
}

impl<S: Simd> Real for Lanes<S> {
    type Value = S::Vector;
    type Truth = S::Mask;
    type Whole = i64;

    unary_table!(lanes_unary);
    binary_table!(lanes_binary);
    comparison_table!(lanes_comparison);

    #[inline(always)]
    fn constant(self, value: f32) -> S::Vector {
        self.0.splat(value)
    }
    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, c)
    }
    #[inline(always)]
    fn detach(self, a: S::Vector) -> S::Vector {
        a
    }
    #[inline(always)]
    fn both(self, a: S::Mask, b: S::Mask) -> S::Mask {
        self.0.both(a, b)
    }
    #[inline(always)]
    fn either(self, a: S::Mask, b: S::Mask) -> S::Mask {
        self.0.either(a, b)
    }
    #[inline(always)]
    fn not(self, a: S::Mask) -> S::Mask {
        self.0.not(a)
    }
    #[inline(always)]
    fn select(self, condition: S::Mask, a: S::Vector, b: S::Vector) -> S::Vector {
        self.0.select(condition, a, b)
    }
    #[inline(always)]
    fn call<C: Codelet<I, O>, const I: usize, const O: usize>(self, inputs: [Number<Self>; I]) -> [Number<Self>; O] {
        C::evaluate(self, inputs)
    }

    fn whole(self, value: i64) -> i64 {
        value
    }
    fn integer(self, op: IntegerOp, a: i64, b: i64) -> i64 {
        // Plain Rust panics on a divisor of zero too.
        integer::of_pair(op, a, b).unwrap_or_else(|error| panic!("{error}"))
    }
    fn compare_wholes(self, op: Comparison, dtype: DType, a: i64, b: i64) -> S::Mask {
        let order = integer::exact(a, dtype).cmp(&integer::exact(b, dtype));
        let holds = match op {
            Comparison::Less => order.is_lt(),
            Comparison::LessEqual => order.is_le(),
            Comparison::Equal => order.is_eq(),
        };
        self.equal(self.constant(holds.into()), self.constant(1.0))
    }
    fn select_whole(self, condition: S::Mask, a: i64, b: i64) -> i64 {
        if self.0.any(condition) { a } else { b }
    }
    fn truncate(self, dtype: DType, a: S::Vector) -> i64 {
        integer::truncate(self.0.first(a).into(), dtype)
    }
    fn to_float(self, dtype: DType, a: i64) -> S::Vector {
        // A tensor of `u64` is converted through `f64`.
        self.constant(if dtype == DType::U64 { a as u64 as f64 as f32 } else { a as f32 })
    }
}

/// Records an expression.
#[derive(Clone, Copy)]
pub(super) struct Tracer<'a>(pub &'a RefCell<Builder>);

macro_rules! trace_unary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        fn $method(self, a: Id) -> Id {
            self.0.borrow_mut().unary(Unary::$variant, a)
        }
    )*};
}

macro_rules! trace_binary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        fn $method(self, a: Id, b: Id) -> Id {
            self.0.borrow_mut().binary(Binary::$variant, a, b)
        }
    )*};
}

macro_rules! trace_comparison {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        fn $method(self, a: Id, b: Id) -> Id {
            self.0.borrow_mut().compare(Comparison::$variant, a, b)
        }
    )*};
}

impl Real for Tracer<'_> {
    type Value = Id;
    type Truth = Id;
    type Whole = Id;

    unary_table!(trace_unary);
    binary_table!(trace_binary);
    comparison_table!(trace_comparison);

    fn constant(self, value: f32) -> Id {
        self.0.borrow_mut().constant(value)
    }
    fn mul_add(self, a: Id, b: Id, c: Id) -> Id {
        self.0.borrow_mut().push(Op::MulAdd, &[a, b, c])
    }
    fn detach(self, a: Id) -> Id {
        self.0.borrow_mut().push(Op::Detach, &[a])
    }
    fn both(self, a: Id, b: Id) -> Id {
        self.0.borrow_mut().both(a, b)
    }
    fn either(self, a: Id, b: Id) -> Id {
        self.0.borrow_mut().either(a, b)
    }
    fn not(self, a: Id) -> Id {
        self.0.borrow_mut().not(a)
    }
    fn select(self, condition: Id, a: Id, b: Id) -> Id {
        self.0.borrow_mut().select(condition, a, b)
    }
    fn call<C: Codelet<I, O>, const I: usize, const O: usize>(self, inputs: [Number<Self>; I]) -> [Number<Self>; O] {
        let outputs = self.0.borrow_mut().call(trace::<C, I, O>(), &inputs.map(|input| input.value));
        std::array::from_fn(|output| Number { real: self, value: outputs[output] })
    }

    fn whole(self, value: i64) -> Id {
        self.0.borrow_mut().integer(value)
    }
    fn integer(self, op: IntegerOp, a: Id, b: Id) -> Id {
        self.0.borrow_mut().push(Op::Integer(op), &[a, b])
    }
    fn compare_wholes(self, op: Comparison, dtype: DType, a: Id, b: Id) -> Id {
        self.0.borrow_mut().compare_of(dtype, op, a, b)
    }
    fn select_whole(self, condition: Id, a: Id, b: Id) -> Id {
        self.select(condition, a, b)
    }
    fn truncate(self, dtype: DType, a: Id) -> Id {
        self.0.borrow_mut().convert(a, DType::F32, dtype)
    }
    fn to_float(self, dtype: DType, a: Id) -> Id {
        self.0.borrow_mut().convert(a, dtype, DType::F32)
    }
}
