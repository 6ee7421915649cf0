//! Loss scaling, which keeps small gradients within the range of `f16`.

use tilewright_codelets::expr::{Binary, Comparison, IntegerOp, Op, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Result, fail};

use crate::tensor::handle::Handle;
use crate::train::state::{new_owner, scalar};
use crate::{Gradients, Graph, Module, Tensor};

/// Multiplies the loss before the backward pass, and divides the gradients after it.
///
/// If any gradient is infinite or NaN, the optimiser skips that step.
#[derive(Clone, Debug)]
pub struct LossScale {
    scale: Handle,
    /// The number of good steps since the scale last changed. A fixed scale has none.
    streak: Option<Handle>,
    growth_interval: u32,
}

impl LossScale {
    /// A scale that stays as it is. A power of two adds no rounding error.
    #[track_caller]
    pub fn fixed(graph: &Graph, scale: f32) -> Self {
        let scale = graph.id.handle(graph.id.record("LossScale", &[], |state, _| {
            if !(scale.is_normal() && scale > 0.0) {
                fail!(Graph, "the scale must be positive and finite, not {scale}");
            }
            new_owner(&mut state.graph, "loss_scale", "scale", scale).map(|(scale, _)| scale)
        }));
        Self { scale, streak: None, growth_interval: 2000 }
    }

    /// A scale that starts at `scale`, halves after a skipped step, and doubles after 2000 good ones in a row.
    #[track_caller]
    pub fn dynamic(graph: &Graph, scale: f32) -> Self {
        let fixed = Self::fixed(graph, scale);
        let streak = graph.id.record("LossScale", &[fixed.scale], |state, values| {
            let name = state.graph.values()[values[0].0].name.clone().unwrap_or_default();
            scalar(&mut state.graph, &format!("{name}_streak"), DType::U32, 0.0)
        });
        Self { streak: Some(graph.id.handle(streak)), ..fixed }
    }

    /// Sets the number of good steps after which a dynamic scale doubles.
    #[must_use]
    pub fn growth_interval(self, steps: u32) -> Self {
        Self { growth_interval: steps, ..self }
    }

    /// The variable that holds the scale.
    pub fn scale(&self) -> Tensor<f32, ()> {
        Tensor::new(self.scale)
    }

    /// As [`Tensor::backward`]. The gradients are those of the loss itself.
    #[track_caller]
    pub fn backward(&self, loss: Tensor<f32, ()>, module: impl Module) -> Gradients {
        let mut gradients = loss.backward_with(self.scale().detach(), module);
        let handles: Vec<Handle> = [self.scale].into_iter().chain(self.streak).collect();
        gradients.is_finite = gradients.graph.record("LossScale", &handles, |state, values| {
            let step = std::mem::replace(&mut state.graph.step, "update");
            let is_usable = unscale(&mut state.graph, &mut gradients, values[0])?;
            if let [scale, streak] = *values {
                self.adapt(&mut state.graph, scale, streak, is_usable)?;
            }
            state.graph.step = step;
            Ok(is_usable)
        });
        gradients
    }

    /// Halves the scale after a skipped step, and doubles it when the streak reaches the growth interval.
    fn adapt(&self, graph: &mut compiler::Graph, scale: Value, streak: Value, is_usable: Value) -> Result {
        graph.update(&[scale, streak], &[scale, streak, is_usable], |builder, x| {
            let [zero, one, interval] = [0, 1, self.growth_interval.into()]
                .map(|value| builder.push(Op::Integer(IntegerOp::Constant(value)), &[]));
            let longer = builder.push(Op::Integer(IntegerOp::Binary(Binary::Add, DType::U32)), &[x[1], one]);
            let goes_on = builder.compare(Comparison::Less, longer, interval);
            let [half, same, double] = [0.5, 1.0, 2.0].map(|value| builder.constant(value));
            let growth = builder.select(goes_on, same, double);
            let factor = builder.select(x[2], growth, half);
            let scale = builder.binary(Binary::Mul, x[0], factor);
            // The scale and its reciprocal stay normal numbers.
            let [least, most] = [-100, 100].map(|power| builder.constant(2f32.powi(power)));
            let scale = builder.binary(Binary::Max, scale, least);
            let keeps_streak = builder.both(goes_on, x[2]);
            vec![builder.binary(Binary::Min, scale, most), builder.select(keeps_streak, longer, zero)]
        })
    }
}

/// Divides the gradients by the scale, and gives the scalar that says whether all are finite.
fn unscale(graph: &mut compiler::Graph, gradients: &mut Gradients, scale: Value) -> Result<Value> {
    let inverse = graph.map_one(&[scale], DType::F32, |builder, x| {
        let one = builder.constant(1.0);
        builder.binary(Binary::Div, one, x[0])
    })?;
    let mut total = graph.zeros(DType::F32, &[])?;
    for (_, gradient) in gradients.present() {
        // A sum is finite only if every term is.
        let axes: Vec<usize> = (0..graph.shape(gradient).len()).collect();
        let sum = graph.reduce(Reduction::Sum, gradient, &axes)?;
        total = graph.map_one(&[total, sum], DType::F32, |builder, x| builder.binary(Binary::Add, x[0], x[1]))?;
    }
    gradients.multiply(graph, &[inverse])?;
    graph.map_one(&[total], DType::Bool, |builder, x| {
        let size = builder.unary(Unary::Abs, x[0]);
        let infinity = builder.constant(f32::INFINITY);
        builder.compare(Comparison::Less, size, infinity)
    })
}
