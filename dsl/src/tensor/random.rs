//! Operations that draw random numbers.

use std::f32::consts::TAU;

use tilewright_codelets::expr::{Binary, Comparison, Unary};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use super::Tensor;
use crate::layers::Mode;
use crate::shape::{HasAxis, Shape};

/// [`Options::seed`](crate::Options::seed) decides all draws.
impl<T: Float, S: Shape> Tensor<T, S> {
    /// A tensor of the same shape, drawn evenly from 0 to below 1. Each run draws anew.
    #[track_caller]
    pub fn uniform_like(self) -> Self {
        self.then("uniform_like", |graph, x| {
            let draws = graph.uniform(&graph.ty(x).shape.clone(), false)?;
            // Rounding to 16 bits could reach 1, so the draws are cut to what the type holds exactly.
            let steps = match T::DTYPE {
                DType::F16 => 2048.0,
                DType::Bf16 => 256.0,
                _ => return Ok(draws),
            };
            graph.map_one(&[draws], T::DTYPE, |builder, x| {
                let steps = builder.constant(steps);
                let scaled = builder.binary(Binary::Mul, x[0], steps);
                let whole = builder.unary(Unary::Floor, scaled);
                builder.binary(Binary::Div, whole, steps)
            })
        })
    }

    /// A tensor of the same shape, drawn from the standard normal distribution. Each run draws anew.
    #[track_caller]
    pub fn normal_like(self) -> Self {
        // Box and Muller's transform.
        let wide = self.cast::<f32>();
        let radius = ((1.0 - wide.uniform_like()).ln() * -2.0).sqrt();
        (radius * (wide.uniform_like() * TAU).cos()).cast()
    }

    /// Draws a position along `AXIS`, with the softmax of these logits as its chances. Each run draws anew.
    #[track_caller]
    pub fn sample<const AXIS: usize>(self) -> Tensor<u32, S::Without>
    where
        S: HasAxis<AXIS>,
    {
        // The largest logit after Gumbel's noise has been added. A draw of 0 would rule a position out.
        let logits = self.cast::<f32>();
        let draws = logits.uniform_like().maximum(f32::EPSILON / 4.0);
        (logits - (-draws.ln()).ln()).argmax::<AXIS>()
    }

    /// In training, zeroes each element with this `chance`, and scales the rest to keep the mean. Each run draws anew.
    #[track_caller]
    pub fn dropout(self, chance: f32, mode: Mode) -> Self {
        self.then("dropout", |graph, x| if drops(chance, mode)? { dropout(graph, x, chance) } else { Ok(x) })
    }
}

/// Whether a dropout does anything.
pub(crate) fn drops(chance: f32, mode: Mode) -> Result<bool> {
    if !(0.0..=1.0).contains(&chance) {
        fail!(Graph, "the chance is {chance}, but must be from 0 to 1");
    }
    Ok(mode == Mode::Train && chance > 0.0)
}

pub(crate) fn dropout(graph: &mut compiler::Graph, x: Value, chance: f32) -> Result<Value> {
    let draws = graph.uniform(&graph.ty(x).shape.clone(), false)?;
    let is_kept = graph.map_one(&[draws], DType::Bool, |builder, draws| {
        let chance = builder.constant(chance);
        builder.compare(Comparison::LessEqual, chance, draws[0])
    })?;
    graph.map_one(&[x, is_kept], graph.dtype(x), |builder, x| {
        let [gain, zero] = [(1.0 - chance).recip(), 0.0].map(|value| builder.constant(value));
        let scaled = builder.binary(Binary::Mul, x[0], gain);
        builder.select(x[1], scaled, zero)
    })
}
