//! Gradient accumulation.
//!
//! Which parameters have had a gradient is known only at run time, since several programs may add to one accumulator.
//! Signs record it, so that the state in a checkpoint is only the sums and their count:
//!
//! - A sum is +0 throughout until something is added. After that, its zeros are -0.
//! - `take` leaves the count negative, so that a `take` for other parameters can still divide by it. The next `add`
//!   counts from zero.

use std::collections::BTreeMap;

use tilewright_codelets::expr::{Binary, Builder, Comparison, Id, Op, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::{self as compiler, Type, Value};
use tilewright_runtime::{DType, Result};

use crate::layers::module::ParameterList;
use crate::tensor::handle::{GraphId, Handle};
use crate::train::state::{for_parameter, new_owner};
use crate::{Gradients, Graph, Module};

/// Sums gradients over several runs, for a batch that is larger than one run's.
///
/// One program calls [`add`](Self::add), and another gives [`take`](Self::take) to an optimiser.
#[derive(Clone, Debug)]
pub struct Accumulator {
    name: String,
    count: Handle,
}

impl Accumulator {
    /// An accumulator whose sums are zero.
    #[track_caller]
    pub fn new(graph: &Graph) -> Self {
        let made =
            graph.id.record("Accumulator", &[], |state, _| new_owner(&mut state.graph, "accumulator", "count", 0.0));
        let (count, name) = made.unzip();
        Self { name: name.unwrap_or_default(), count: graph.id.handle(count) }
    }

    fn sum_for(&self, graph: &mut compiler::Graph, parameter: Value) -> Result<Value> {
        let ty = Type::new(DType::F32, graph.shape(parameter));
        for_parameter(graph, &self.name, parameter, "sum", ty)
    }

    /// Adds gradients, unless loss scaling has found them not finite.
    #[track_caller]
    pub fn add(&self, gradients: Gradients) {
        let handles = [self.count, gradients.graph.handle(None)];
        GraphId::of(&handles).record("accumulator.add", &handles, |state, values| {
            let graph = &mut state.graph;
            update_if(graph, values[0], &[], gradients.is_usable, |builder, x| {
                let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
                let since_take = builder.binary(Binary::Max, x[0], zero);
                builder.binary(Binary::Add, since_take, one)
            })?;
            for (parameter, gradient) in gradients.present() {
                let sum = self.sum_for(graph, parameter)?;
                update_if(graph, sum, &[gradient], gradients.condition(parameter), |builder, x| {
                    let total = builder.binary(Binary::Add, x[0], x[1]);
                    let is_zero = builder.not(total);
                    let negative_zero = builder.constant(-0.0);
                    builder.select(is_zero, negative_zero, total)
                })?;
            }
            Ok(())
        });
    }

    /// The mean of what has been added for the parameters of `module`. Their sums start again from zero.
    ///
    /// An optimiser skips each parameter for which nothing has been added, as it does one that a loss does not use.
    #[track_caller]
    pub fn take(&self, module: impl Module) -> Gradients {
        let mut list = ParameterList::default();
        list.push(self.count);
        list.add(&module);
        let id = GraphId::of(&list.trainable);
        let mut gradients = Gradients { graph: id, pairs: Vec::new(), is_usable: None, conditions: BTreeMap::new() };
        id.record("accumulator.take", &list.trainable, |state, values| {
            let graph = &mut state.graph;
            let count = values[0];
            let mut has_any = graph.zeros(DType::Bool, &[])?;
            for &parameter in &values[1..] {
                let sum = self.sum_for(graph, parameter)?;
                let has_terms = has_terms(graph, sum)?;
                let mean = graph.map_one(&[sum, count], graph.dtype(parameter), mean)?;
                graph.update(&[sum], &[], |builder, _| vec![builder.constant(0.0)])?;
                has_any = graph.map_one(&[has_any, has_terms], DType::Bool, |builder, x| builder.either(x[0], x[1]))?;
                gradients.pairs.push((parameter, Some(mean)));
                gradients.conditions.insert(parameter, has_terms);
            }
            gradients.is_usable = Some(has_any);
            update_if(graph, count, &[], None, |builder, x| {
                let count = builder.unary(Unary::Abs, x[0]);
                builder.unary(Unary::Neg, count)
            })
        });
        gradients
    }
}

/// Assigns `target` the result of `rule`, unless `condition` is false. `rule` takes the target, and then `others`.
fn update_if(
    graph: &mut compiler::Graph,
    target: Value,
    others: &[Value],
    condition: Option<Value>,
    rule: impl FnOnce(&mut Builder, &[Id]) -> Id,
) -> Result {
    graph.update(&[target], &[&[target], others, condition.as_slice()].concat(), |builder, x| {
        let mut result = rule(builder, x);
        if condition.is_some() {
            result = builder.select(x[x.len() - 1], result, x[0]);
        }
        vec![builder.push(Op::Detach, &[result])]
    })
}

/// The scalar that says whether any element of `sum` differs from +0.
fn has_terms(graph: &mut compiler::Graph, sum: Value) -> Result<Value> {
    let marks = graph.map_one(&[sum], DType::Bf16, |builder, x| {
        let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
        // The reciprocal tells the two zeros apart.
        let reciprocal = builder.binary(Binary::Div, one, x[0]);
        let is_negative = builder.compare(Comparison::Less, reciprocal, zero);
        let is_nonzero = builder.cast(x[0], DType::Bool);
        builder.either(is_negative, is_nonzero)
    })?;
    let axes: Vec<usize> = (0..graph.shape(sum).len()).collect();
    let total = graph.reduce(Reduction::Sum, marks, &axes)?;
    graph.cast(total, DType::Bool)
}

/// Divides an element of a sum by the count, after removing the signs that only record what has been added.
fn mean(builder: &mut Builder, x: &[Id]) -> Id {
    let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
    let sum = builder.binary(Binary::Add, x[0], zero);
    let count = builder.unary(Unary::Abs, x[1]);
    let divisor = builder.binary(Binary::Max, count, one);
    builder.binary(Binary::Div, sum, divisor)
}
