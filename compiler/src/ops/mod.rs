//! The primitives. Each file has an operator's shape rule, as a method of the graph, its gradient and its lowering.

pub mod attention;
mod call;
mod compute_set;
mod concat;
pub mod control;
pub mod conv;
mod ignored_labels;
mod index;
pub(crate) mod map;
mod matmul;
mod norm;
mod pool;
mod primitive;
mod random;
mod rank;
mod reduce;
mod remote;
pub mod replica;
mod rows;
pub mod scan;
mod softmax;
pub(crate) mod stored;
mod view;

use std::{any::Any, fmt, sync::Arc};

pub(crate) use call::HostCall;
pub use compute_set::{PlacedVertex, Span};
pub use primitive::{Operation, Primitive};
use tilewright_runtime::{DType, Result, fail};

use crate::gradient::Backward;
use crate::graph::{Graph, Node, Value};
use crate::lower::Lowering;
use crate::passes::layout::Layouts;

pub(crate) trait Operator: stored::StoredOperator + Any + fmt::Debug + Send + Sync {
    fn name(&self) -> String;

    /// What it computes, for those who write graphs in other formats.
    fn primitive(&self) -> Option<Primitive<'_>> {
        None
    }

    /// Whether its one result shares the memory of its one input.
    fn is_view(&self) -> bool {
        false
    }

    /// Whether it is lowered through a `Sink`, which can apply a map to its one result.
    fn takes_epilogue(&self) -> bool {
        false
    }

    /// The axis along which its one result is its inputs side by side.
    fn joins(&self) -> Option<usize> {
        None
    }

    /// What does its work for all steps of a loop at once, with the same bits. The marked inputs differ between steps.
    fn for_all_steps(&self, _node: &Node, _graph: &Graph, _differs: &[bool]) -> Option<Stacked> {
        None
    }

    /// Whether bad data or a user's code can make it fail.
    fn is_fallible(&self) -> bool {
        false
    }

    /// Whether it does more than give results and assign variables.
    fn has_effect(&self) -> bool {
        false
    }

    /// Which of its results change smoothly with the marked inputs.
    fn varies(&self, inputs: &[bool], results: usize) -> Vec<bool> {
        vec![inputs.contains(&true); results]
    }

    /// The gradient of each input, or `None` where it is unwanted or zero.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let place = backward.node.place;
        fail!(Graph, "{} at {} has no derivative", self.name(), place);
    }

    /// States the layouts that would spare it a copy.
    fn prefer(&self, _node: &Node, _layouts: &mut Layouts<'_>) {}

    /// Adds its tasks, and gives each result a place.
    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result;
}

/// An operator whose inputs and results have a leading axis of steps.
pub(crate) struct Stacked {
    op: Arc<dyn Operator>,
    /// The input that has no such axis, and serves every step.
    shared: Option<usize>,
}

impl Stacked {
    fn new(op: impl Operator, shared: Option<usize>) -> Option<Self> {
        Some(Self { op: Arc::new(op), shared })
    }
}

impl Graph {
    fn check_axis(&self, value: Value, axis: usize) -> Result<usize> {
        match self.shape(value).get(axis) {
            Some(&size) => Ok(size),
            None => fail!(Graph, "there is no axis {axis} in the shape {:?}", self.shape(value)),
        }
    }

    fn check_float(&self, value: Value) -> Result {
        if !self.dtype(value).is_float() || self.dtype(value).is_wide() {
            fail!(Graph, "it needs floats of up to 32 bits, but {} holds {}", self.describe(value), self.dtype(value));
        }
        Ok(())
    }

    /// `value`, as `f32` if it has 8-bit floats.
    fn without_fp8(&mut self, value: Value) -> Result<Value> {
        if self.dtype(value).is_fp8() { self.cast(value, DType::F32) } else { Ok(value) }
    }

    /// The type of a value's gradient. Eight bits are too few for one.
    pub(crate) fn gradient_type(&self, value: Value) -> DType {
        if self.dtype(value).is_fp8() { DType::F32 } else { self.dtype(value) }
    }
}

/// `items` without the one at `index`.
fn without<T: Clone>(items: &[T], index: usize) -> Vec<T> {
    [&items[..index], &items[index + 1..]].concat()
}

/// `items` with another one at `index`.
fn replaced<T: Clone>(items: &[T], index: usize, item: T) -> Vec<T> {
    [&items[..index], &[item], &items[index + 1..]].concat()
}

/// A view that changes nothing.
pub(crate) fn identity() -> Arc<dyn Operator> {
    Arc::new(view::View::Reshape)
}
