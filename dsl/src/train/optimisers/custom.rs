//! Optimisers that users write.

use std::cell::OnceCell;

use tilewright_compiler::{Type, Value};
use tilewright_runtime::{DType, fail};

use super::update::check_learns;
use crate::shape::AnyShape;
use crate::tensor::handle::{GraphId, Handle};
use crate::train::state::{for_parameter, update_if};
use crate::{Gradients, Tensor};

/// One parameter's part in a step of an optimiser of your own. [`Gradients::apply`] gives it.
///
/// The parameter and its state are variables, so what reads one after an [`assign`](Self::assign) sees the new contents.
#[derive(Debug)]
pub struct ParameterStep<'a> {
    optimiser: &'a str,
    name: String,
    parameter: Handle,
    gradient: Handle,
    /// A scalar that is false in the runs that must skip the update.
    condition: Option<Value>,
    count: OnceCell<Tensor<f32, ()>>,
}

impl Gradients {
    /// Takes a step of an optimiser of your own: calls `rule` for each parameter that has a gradient.
    ///
    /// The names of its state start with `optimiser`, so programs that give the same name share the state.
    ///
    /// ```
    /// # use tilewright::prelude::*;
    /// fn rms_prop(gradients: Gradients, rate: f32) {
    ///     gradients.apply("rms_prop", |step| {
    ///         let (weight, gradient, square) = (step.parameter(), step.gradient(), step.state("square_avg"));
    ///         step.assign(square, 0.99 * square + 0.01 * gradient.square());
    ///         step.assign(weight, weight - rate * gradient / (square.sqrt() + 1e-8));
    ///     });
    /// }
    /// ```
    #[track_caller]
    pub fn apply(self, optimiser: &str, mut rule: impl FnMut(&ParameterStep<'_>)) {
        let id = GraphId::of(&[self.graph.handle(None)]);
        let outer_step = id.with(|state| std::mem::replace(&mut state.graph.step, "update"));
        for (entry, gradient) in self.present() {
            let handles = [entry.parameter, gradient].map(|value| self.graph.handle(Some(value)));
            let Some((name, condition)) = id.record(optimiser, &handles, |state, _| {
                check_learns(&state.graph, entry.parameter)?;
                Ok((state.graph.name(entry.parameter).to_string(), self.condition(&mut state.graph, entry)?))
            }) else {
                break;
            };
            let [parameter, gradient] = handles;
            rule(&ParameterStep { optimiser, name, parameter, gradient, condition, count: OnceCell::new() });
        }
        if let Some(step) = outer_step {
            id.with(|state| state.graph.step = step);
        }
    }
}

impl ParameterStep<'_> {
    /// The parameter's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The parameter.
    #[track_caller]
    pub fn parameter(&self) -> Tensor<f32, AnyShape> {
        Tensor::as_f32(self.parameter)
    }

    /// Its gradient.
    #[track_caller]
    pub fn gradient(&self) -> Tensor<f32, AnyShape> {
        Tensor::as_f32(self.gradient)
    }

    /// The variable `optimiser.parameter.field`, which has the parameter's shape and starts as zeros. Checkpoints hold it.
    #[track_caller]
    pub fn state(&self, field: &str) -> Tensor<f32, AnyShape> {
        self.state_with_shape(field, &Tensor::<f32, AnyShape>::new(self.parameter).shape())
    }

    /// As [`state`](Self::state), with another shape.
    #[track_caller]
    pub fn state_with_shape(&self, field: &str, shape: &[usize]) -> Tensor<f32, AnyShape> {
        let id = self.parameter.graph;
        id.tensors(id.record("state", &[self.parameter], |state, x| {
            for_parameter(&mut state.graph, self.optimiser, x[0], field, Type::new(DType::F32, shape))
        }))
    }

    /// The number of this step for the parameter, from 1 on. Steps that are skipped do not count.
    #[track_caller]
    pub fn count(&self) -> Tensor<f32, ()> {
        if let Some(&count) = self.count.get() {
            return count;
        }
        let count = Tensor::build("count", &[self.parameter], |graph, x| {
            let count = for_parameter(graph, self.optimiser, x[0], "step", Type::new(DType::I64, &[]))?;
            update_if(graph, &[count], &[], self.condition.as_slice(), |builder, x| vec![builder.successor(x[0])])?;
            graph.cast(count, DType::F32)
        });
        *self.count.get_or_init(|| count)
    }

    /// Assigns the parameter or some of its state, unless loss scaling or an empty accumulator skips this step.
    #[track_caller]
    pub fn assign(&self, variable: Tensor<f32, AnyShape>, value: Tensor<f32, AnyShape>) {
        let handles = [variable.handle, value.handle];
        GraphId::of(&handles).record("assign", &handles, |state, x| {
            let graph = &mut state.graph;
            if graph.shape(x[0]) != graph.shape(x[1]) {
                fail!(Graph, "{} is {}, but the value is {}", graph.describe(x[0]), graph.ty(x[0]), graph.ty(x[1]));
            }
            update_if(graph, &x[..1], &x[1..], self.condition.as_slice(), |_, x| vec![x[1]])
        });
    }
}
