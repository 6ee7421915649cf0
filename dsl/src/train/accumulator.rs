//! Gradient accumulation.
//!
//! Which parameters have had a gradient is known only at run time, since several programs may add to one accumulator.
//! Signs record it, so that the state in a checkpoint is only the sums and their count:
//!
//! - A sum is +0 throughout until something is added. After that, its zeros are -0.
//! - `take` leaves the count negative, so that a `take` for other parameters can still divide by it. The next `add`
//!   counts from zero.
//!
//! If the first gradient that is traced for a parameter is a list of rows, its sum also has a mark for each row. Unmarked
//! rows are +0, so only the marked ones need be read or cleared.

use tilewright_codelets::expr::{Binary, Builder, Comparison, Id, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::{self as compiler, Type, Value};
use tilewright_runtime::{DType, Result};
use tilewright_session::ROW_MARKS;

use crate::layers::module::ParameterList;
use crate::tensor::handle::{GraphId, Handle};
use crate::train::gradients::Entry;
use crate::train::state::{for_parameter, new_owner, state_name, update_if};
use crate::{Gradients, Graph, Module};

/// Sums gradients over several runs, for a batch that is larger than one run's.
///
/// One program calls [`add`](Self::add), and another gives [`take`](Self::take) to an optimiser. The gradient of
/// an embedding stays a list of rows if the program that adds it is built before the one that takes it.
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

    /// One of the variables for `parameter`, if an earlier call has made it.
    fn existing(&self, graph: &compiler::Graph, parameter: Value, field: &str) -> Option<Value> {
        graph.variable_named(&state_name(graph, &self.name, parameter, field))
    }

    /// Adds gradients, unless loss scaling has found them not finite.
    #[track_caller]
    pub fn add(&self, gradients: Gradients) {
        let handles = [self.count, gradients.graph.handle(None)];
        GraphId::of(&handles).record("accumulator.add", &handles, |state, values| {
            let graph = &mut state.graph;
            let has_any = gradients.any_condition(graph)?;
            update_if(graph, &values[..1], &[], has_any.as_slice(), |builder, x| {
                let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
                let since_take = builder.binary(Binary::Max, x[0], zero);
                vec![builder.binary(Binary::Add, since_take, one)]
            })?;
            for (entry @ &Entry { parameter, rows, .. }, gradient) in gradients.present() {
                let mut conditions = Vec::from_iter(gradients.condition(graph, entry)?);
                let starts_marks = rows.is_some() && self.existing(graph, parameter, "sum").is_none();
                if starts_marks || self.existing(graph, parameter, ROW_MARKS).is_some() {
                    conditions.extend(rows);
                    let marks =
                        for_parameter(graph, &self.name, parameter, ROW_MARKS, graph.row_marks_type(parameter))?;
                    update_if(graph, &[marks], &[], &conditions, |builder, _| vec![builder.constant(1.0)])?;
                }
                let sum = self.sum_for(graph, parameter)?;
                update_if(graph, &[sum], &[gradient], &conditions, |builder, x| {
                    let total = builder.binary(Binary::Add, x[0], x[1]);
                    let is_zero = builder.not(total);
                    let negative_zero = builder.constant(-0.0);
                    vec![builder.select(is_zero, negative_zero, total)]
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
        let handles = [vec![self.count], ParameterList::of(module).trainable].concat();
        let id = GraphId::of(&handles);
        let entries = id.record("accumulator.take", &handles, |state, values| {
            let graph = &mut state.graph;
            let count = values[0];
            let entries =
                values[1..].iter().map(|&parameter| self.take_one(graph, parameter, count)).collect::<Result<_>>()?;
            update_if(graph, &[count], &[], &[], |builder, x| {
                let count = builder.unary(Unary::Abs, x[0]);
                vec![builder.unary(Unary::Neg, count)]
            })?;
            Ok(entries)
        });
        Gradients { graph: id, entries: entries.unwrap_or_default(), is_finite: None }
    }

    fn take_one(&self, graph: &mut compiler::Graph, parameter: Value, count: Value) -> Result<Entry> {
        let sum = self.sum_for(graph, parameter)?;
        let marks = self.existing(graph, parameter, ROW_MARKS);
        let rows = marks.map(|marks| graph.marked_rows(marks)).transpose()?;
        let in_rows =
            |graph: &mut compiler::Graph, all: Value| rows.map_or(Ok(all), |rows| graph.zero_unless(rows, all));

        let written = is_written(graph, sum).and_then(|all| in_rows(graph, all))?;
        let total = graph.reduce(Reduction::Sum, written, &Vec::from_iter(0..graph.shape(sum).len()))?;
        let is_present = graph.cast(total, DType::Bool)?;
        let mean = graph.map_one(&[sum, count], graph.dtype(parameter), mean).and_then(|all| in_rows(graph, all))?;
        for variable in [sum].into_iter().chain(marks) {
            update_if(graph, &[variable], &[], rows.as_slice(), |builder, _| vec![builder.constant(0.0)])?;
        }
        Ok(Entry { parameter, gradient: Some(mean), rows, is_present: Some(is_present) })
    }
}

/// 1 where an element of `sum` differs from +0, and otherwise 0.
fn is_written(graph: &mut compiler::Graph, sum: Value) -> Result<Value> {
    graph.map_one(&[sum], DType::Bf16, |builder, x| {
        let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
        // The reciprocal tells the two zeros apart.
        let reciprocal = builder.binary(Binary::Div, one, x[0]);
        let is_negative = builder.compare(Comparison::Less, reciprocal, zero);
        let is_nonzero = builder.cast(x[0], DType::Bool);
        builder.either(is_negative, is_nonzero)
    })
}

/// Divides an element of a sum by the count, after removing the signs that only record what has been added.
fn mean(builder: &mut Builder, x: &[Id]) -> Id {
    let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
    let sum = builder.binary(Binary::Add, x[0], zero);
    let count = builder.unary(Unary::Abs, x[1]);
    let divisor = builder.binary(Binary::Max, count, one);
    builder.binary(Binary::Div, sum, divisor)
}
