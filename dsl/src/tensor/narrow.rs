//! Conversions to fewer bits: 8-bit floats with their scales, and stochastic rounding.

use std::fmt;

use tilewright_codelets::expr::{Binary, IntegerOp, Op};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Element, Float, Fp8, Overflow, Result};

use super::Tensor;
use crate::shape::Shape;
use crate::tensor::handle::Handle;

/// 8-bit floats that stand for `code × 2^scale`.
///
/// The scale is a tensor, so it can change from run to run. One outside -32 to 31 makes the run fail.
#[must_use = "an operation on a tensor gives a new tensor"]
pub struct Scaled<F, S> {
    codes: Tensor<F, S>,
    scale: Tensor<i32, ()>,
}

impl<F, S> Clone for Scaled<F, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F, S> Copy for Scaled<F, S> {}

impl<F, S> fmt::Debug for Scaled<F, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scaled").field("codes", &self.codes).field("scale", &self.scale).finish()
    }
}

/// The product of `2^scale` over `scales`.
pub(crate) fn scale_factor(graph: &mut compiler::Graph, scales: &[Value]) -> Result<Value> {
    graph.map_one(scales, DType::F32, |builder, scales| {
        let one = builder.constant(1.0);
        scales.iter().fold(one, |product, &scale| {
            let power = builder.push(Op::Integer(IntegerOp::Scale), &[scale]);
            builder.binary(Binary::Mul, product, power)
        })
    })
}

impl<F: Fp8, S: Shape> Scaled<F, S> {
    /// Gives codes a scale.
    pub fn new(codes: Tensor<F, S>, scale: Tensor<i32, ()>) -> Self {
        Self { codes, scale }
    }

    /// Divides `values` by `2^scale`, and rounds once, to the nearest with ties to even.
    #[track_caller]
    pub fn encode(values: Tensor<impl Float, S>, scale: Tensor<i32, ()>, overflow: Overflow) -> Self {
        Self { codes: narrow(&[values.handle, scale.handle], limit::<F>(overflow), false), scale }
    }

    /// As [`encode`](Self::encode), rounding as [`Tensor::cast_stochastic`] does.
    #[track_caller]
    pub fn encode_stochastic(values: Tensor<impl Float, S>, scale: Tensor<i32, ()>, overflow: Overflow) -> Self {
        Self { codes: narrow(&[values.handle, scale.handle], limit::<F>(overflow), true), scale }
    }

    /// The values that it stands for.
    #[track_caller]
    pub fn decode<T: Float>(self) -> Tensor<T, S> {
        Tensor::build("decode", &[self.codes.handle, self.scale.handle], |graph, values| {
            let factor = scale_factor(graph, &values[1..])?;
            graph.map_one(&[values[0], factor], T::DTYPE, |builder, x| builder.binary(Binary::Mul, x[0], x[1]))
        })
    }

    /// The codes.
    pub fn codes(self) -> Tensor<F, S> {
        self.codes
    }

    /// The exponent of the scale.
    pub fn scale(self) -> Tensor<i32, ()> {
        self.scale
    }
}

impl<T: Float, S: Shape> Tensor<T, S> {
    /// Rounds to the nearest 8-bit float, with ties to even. The gradient passes, except where a value saturates.
    #[track_caller]
    pub fn to_fp8<F: Fp8>(self, overflow: Overflow) -> Tensor<F, S> {
        narrow(&[self.handle], limit::<F>(overflow), false)
    }

    /// Rounds each element up or down at random, so that on average it keeps its value.
    ///
    /// Each run of the step draws anew, and [`Options::seed`](crate::Options::seed) decides all draws.
    #[track_caller]
    pub fn cast_stochastic<U: Float>(self) -> Tensor<U, S> {
        narrow(&[self.handle], None, true)
    }
}

fn limit<F: Fp8>(overflow: Overflow) -> Option<f32> {
    (overflow == Overflow::Saturate).then_some(F::MAX)
}

/// Rounds to `U`, after clamping to any `limit`. `handles` are the values, and perhaps the exponent of a scale.
#[track_caller]
fn narrow<U: Element, S>(handles: &[Handle], limit: Option<f32>, is_stochastic: bool) -> Tensor<U, S> {
    Tensor::build("rounding", handles, |graph, values| {
        let mut inputs = vec![values[0]];
        let has_scale = values.len() > 1;
        if has_scale {
            inputs.push(scale_factor(graph, &values[1..])?);
        }
        if is_stochastic {
            // Replicas round alike, so that rounded weights stay the same on all.
            inputs.push(graph.uniform(&graph.ty(values[0]).shape.clone(), true)?);
        }
        graph.map_one(&inputs, U::DTYPE, |builder, x| {
            let scaled = if has_scale { builder.binary(Binary::Div, x[0], x[1]) } else { x[0] };
            let clamped = limit.map_or(scaled, |limit| builder.clamp(scaled, -limit, limit));
            if is_stochastic { builder.push(Op::RoundAtRandom(U::DTYPE), &[clamped, x[x.len() - 1]]) } else { clamped }
        })
    })
}
