//! The primitives. Each file has an operator's shape rule, as a method of the graph, its gradient and its lowering.

pub(crate) mod assign;
pub mod attention;
mod call;
mod channel_sums;
mod compute_set;
mod concat;
pub mod control;
pub mod conv;
mod ctc;
mod cumulative;
mod ignored_labels;
pub(crate) mod index;
pub(crate) mod live;
pub(crate) mod map;
mod matmul;
mod norm;
mod pool;
mod primitive;
pub mod quantised;
mod random;
mod rank;
mod reduce;
pub(crate) mod registry;
mod remote;
pub mod replica;
mod resample;
pub mod roi_align;
mod rotary;
mod rows;
pub mod scan;
mod softmax;
pub(crate) mod sparse;
mod tiles;
pub(crate) mod view;

use std::sync::Arc;

pub use compute_set::{PlacedVertex, Span};
pub use map::common_shape;
pub use primitive::{Operation, Primitive};
pub use resample::Interpolation;
pub use tiles::{MAX_GRID_POINTS, Viewed, grid_point};
use tilewright_runtime::{DType, Result, fail};

use crate::graph::{Graph, Operator, Stacked, Value};

impl Graph {
    pub(crate) fn check_axis(&self, value: Value, axis: usize) -> Result<usize> {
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
pub(crate) fn replaced<T: Clone>(items: &[T], index: usize, item: T) -> Vec<T> {
    [&items[..index], &[item], &items[index + 1..]].concat()
}

/// A view that changes nothing.
pub(crate) fn identity() -> Arc<dyn Operator> {
    Arc::new(view::View::Reshape)
}
