//! Taking gradients.

use std::collections::BTreeMap;

use tilewright_codelets::expr::Binary;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use crate::layers::module::ParameterList;
use crate::shape::{AnyShape, Shape};
use crate::tensor::handle::{GraphId, Handle};
use crate::{Module, Tensor};

/// The gradient of each parameter of a module.
#[derive(Clone, Debug)]
#[must_use = "gradients change nothing until an optimiser applies them"]
pub struct Gradients {
    pub(crate) graph: GraphId,
    /// Each parameter, with its gradient. That is `None` if the loss does not depend on the parameter.
    pub(crate) pairs: Vec<(Value, Option<Value>)>,
    /// A scalar that is false when the optimiser should skip the step.
    pub(crate) is_usable: Option<Value>,
    /// For each parameter that has a gradient only in some runs, the scalar that is true in those.
    pub(crate) conditions: BTreeMap<Value, Value>,
}

/// The squares of gradients stay well within `f32` if the largest is between this and its reciprocal.
const SAFE_MAGNITUDE: f32 = (1u64 << 32) as f32;
/// Brings any other largest gradient near that range. As a power of two, it adds no rounding error.
const RESCALING: f32 = (1u128 << 80) as f32;

impl Gradients {
    /// The parameters that have a gradient, with it.
    pub(crate) fn present(&self) -> impl Iterator<Item = (Value, Value)> {
        self.pairs.iter().filter_map(|&(parameter, gradient)| Some((parameter, gradient?)))
    }

    /// A scalar that is false in the runs in which the gradient of `parameter` must not be applied.
    pub(crate) fn condition(&self, parameter: Value) -> Option<Value> {
        self.conditions.get(&parameter).copied().or(self.is_usable)
    }

    /// Multiplies every gradient by each of the scalar `factors` in turn, and rounds only at the end.
    pub(crate) fn multiply(&mut self, graph: &mut compiler::Graph, factors: &[Value]) -> Result {
        for gradient in self.pairs.iter_mut().filter_map(|(_, gradient)| gradient.as_mut()) {
            *gradient = graph.map_one(&[&[*gradient], factors].concat(), graph.dtype(*gradient), |builder, x| {
                x[1..].iter().fold(x[0], |product, &factor| builder.binary(Binary::Mul, product, factor))
            })?;
        }
        Ok(())
    }

    /// The Euclidean norm of all gradients together. It is finite whenever an `f32` can hold it.
    #[track_caller]
    pub fn norm(&self) -> Tensor<f32, ()> {
        let (scaled_norm, scale) = self.scaled_norm();
        scaled_norm / scale
    }

    /// The norm times a scale that keeps the squares from overflowing or vanishing, and that scale.
    #[track_caller]
    fn scaled_norm(&self) -> (Tensor<f32, ()>, Tensor<f32, ()>) {
        let zero = Tensor::<f32, ()>::build("gradients.norm", &[self.graph.handle(None)], |graph, _| {
            graph.zeros(DType::F32, &[])
        });
        let mut gradients = Vec::new();
        for (_, gradient) in self.present() {
            gradients.push(Tensor::<f32, AnyShape>::new(self.graph.handle(Some(gradient))).cast::<f32>());
        }
        let mut largest = zero;
        for gradient in gradients.iter().filter(|gradient| !gradient.shape().contains(&0)) {
            largest = largest.maximum(gradient.max_all()).maximum(-gradient.min_all());
        }
        let growth = largest.less(SAFE_MAGNITUDE.recip()).select(RESCALING, 1.0);
        let scale = largest.greater(SAFE_MAGNITUDE).select(RESCALING.recip(), growth);
        let mut total = zero;
        for gradient in gradients {
            total += (gradient * scale).square().sum_all();
        }
        (total.sqrt(), scale)
    }

    /// Scales all gradients alike, so that their [`norm`](Self::norm) is at most `limit`.
    ///
    /// Finite gradients keep their direction, however large they are.
    #[track_caller]
    pub fn clip_norm(mut self, limit: f32) -> Self {
        let (scaled_norm, scale) = self.scaled_norm();
        let divisor = scaled_norm + scale * 1e-6;
        let is_within = divisor.less_equal(scale * limit);
        // The product of the two may be too small for an `f32`.
        let factors = [is_within.select(1.0, scale).handle, is_within.select(1.0, limit / divisor).handle];
        GraphId::of(&factors).record("clip_norm", &factors, |state, factors| {
            if limit.is_nan() || limit <= 0.0 {
                fail!(Graph, "the limit is {limit}, but must be above 0");
            }
            self.multiply(&mut state.graph, factors)
        });
        self
    }

    /// The gradient of a parameter, variable or input that was asked for. It is zero if nothing depends on that.
    #[track_caller]
    pub fn of<T: Float, S: Shape>(&self, tensor: Tensor<T, S>) -> Tensor<T, S> {
        Tensor::new(Handle::build("gradients.of", &[tensor.handle, self.graph.handle(None)], |state, values| {
            let graph = &mut state.graph;
            let value = graph.underlying_input(values[0]);
            match self.pairs.iter().find(|(parameter, _)| *parameter == value) {
                Some(&(_, Some(gradient))) => Ok(gradient),
                Some(_) => graph.zeros(T::DTYPE, &graph.ty(value).shape.clone()),
                None => fail!(Graph, "{} is not among the tensors whose gradients were taken", graph.describe(value)),
            }
        }))
    }
}

impl<T: Float> Tensor<T, ()> {
    /// The gradients of this loss for the parameters of `module`.
    #[track_caller]
    pub fn backward(self, module: impl Module) -> Gradients {
        self.backward_with(self.full_like(1.0), module)
    }
}

impl<T: Float, S: Shape> Tensor<T, S> {
    /// The gradients of `sum(self * seed)` for the parameters of `module`.
    #[track_caller]
    pub fn backward_with(self, seed: Self, module: impl Module) -> Gradients {
        let mut list = ParameterList::default();
        list.add(&module);
        let handles = [&[self.handle, seed.handle], &list.trainable[..]].concat();
        let graph = GraphId::of(&handles);
        let pairs = graph.record("backward", &handles, |state, values| -> Result<Vec<_>> {
            // Generic code may have cast an input to the type that it has already.
            let leaves: Vec<Value> = values[2..].iter().map(|&leaf| state.graph.underlying_input(leaf)).collect();
            let gradients = state.graph.gradients(values[0], values[1], &leaves)?;
            Ok(leaves.into_iter().zip(gradients).collect())
        });
        Gradients { graph, pairs: pairs.unwrap_or_default(), is_usable: None, conditions: BTreeMap::new() }
    }
}
