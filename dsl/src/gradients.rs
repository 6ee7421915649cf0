//! Taking gradients.

use tilewright_codelets::expr::Binary;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use crate::handle::{GraphId, Handle};
use crate::module::ParameterList;
use crate::shape::{AnyShape, Shape};
use crate::{Module, Tensor};

/// The gradient of each parameter of a module.
#[derive(Clone, Debug)]
#[must_use = "gradients change nothing until an optimiser applies them"]
pub struct Gradients {
    pub(crate) graph: GraphId,
    /// Each parameter, with its gradient unless the result does not depend on it.
    pub(crate) pairs: Vec<(Value, Option<Value>)>,
    /// A scalar that is false when the optimiser should skip the step.
    pub(crate) is_usable: Option<Value>,
}

impl Gradients {
    /// The parameters that have a gradient, with it.
    pub(crate) fn present(&self) -> impl Iterator<Item = (Value, Value)> {
        self.pairs.iter().filter_map(|&(parameter, gradient)| Some((parameter, gradient?)))
    }

    /// Multiplies every gradient by the scalar `factor`.
    pub(crate) fn multiply(&mut self, graph: &mut compiler::Graph, factor: Value) -> Result {
        for gradient in self.pairs.iter_mut().filter_map(|(_, gradient)| gradient.as_mut()) {
            let (inputs, dtype) = ([*gradient, factor], graph.dtype(*gradient));
            *gradient = graph.map_one(&inputs, dtype, |builder, x| builder.binary(Binary::Mul, x[0], x[1]))?;
        }
        Ok(())
    }

    /// The Euclidean norm of all gradients together.
    #[track_caller]
    pub fn norm(&self) -> Tensor<f32, ()> {
        let mut total =
            Tensor::build("gradients.norm", &[self.graph.handle(None)], |graph, _| graph.zeros(DType::F32, &[]));
        for (_, gradient) in self.present() {
            let wide = Tensor::<f32, AnyShape>::new(self.graph.handle(Some(gradient))).cast::<f32>();
            total += (wide * wide).sum_all();
        }
        total.sqrt()
    }

    /// Scales all gradients alike, so that their [`norm`](Self::norm) is at most `limit`.
    #[track_caller]
    pub fn clip_norm(mut self, limit: f32) -> Self {
        let factor = (limit / (self.norm() + 1e-6)).minimum(1.0);
        GraphId::of(&[factor.handle]).record("clip_norm", &[factor.handle], |state, factor| {
            if limit.is_nan() || limit <= 0.0 {
                fail!(Graph, "the limit is {limit}, but must be above 0");
            }
            self.multiply(&mut state.graph, factor[0])
        });
        self
    }

    /// The gradient of a parameter, variable or input that was asked for. It is zero if nothing depends on that.
    #[track_caller]
    pub fn of<T: Float, S: Shape>(&self, tensor: Tensor<T, S>) -> Tensor<T, S> {
        Tensor::new(Handle::build("gradients.of", &[tensor.handle, self.graph.handle(None)], |state, values| {
            let (graph, value) = (&mut state.graph, values[0]);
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
        let handles = [&[self.handle, seed.handle], &list.0[..]].concat();
        let graph = GraphId::of(&handles);
        let pairs = graph.record("backward", &handles, |state, values| -> Result<Vec<_>> {
            let gradients = state.graph.gradients(values[0], values[1], &values[2..])?;
            Ok(values[2..].iter().copied().zip(gradients).collect())
        });
        Gradients { graph, pairs: pairs.unwrap_or_default(), is_usable: None }
    }
}
