//! Triangular parts of matrices. Diagonal 0 is the main one, and those above it count upwards.

use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Element, Result, fail};

use super::Tensor;
use super::handle::Handle;
use crate::shape::Matrices;

/// A matrix like the last two axes of `shape`, which is true on `diagonal` and below.
fn lower(graph: &mut compiler::Graph, shape: &[usize], diagonal: i64) -> Result<Value> {
    let Some(&matrix) = shape.last_chunk() else {
        fail!(Graph, "it needs two axes or more, but the shape is {shape:?}")
    };
    graph.lower_triangle(matrix, diagonal)
}

impl<S: Matrices> Tensor<bool, S> {
    /// True on `diagonal` and below, in the graph of the program or step that is being built. With a diagonal of 0, it
    /// is a causal mask, and its `!` is what lies above.
    #[track_caller]
    pub fn lower_triangle(diagonal: i64) -> Self {
        Self::new(Handle::build("lower_triangle", &[], |state, _| {
            let shape = state.sizes.required::<S>()?;
            lower(&mut state.graph, &shape, diagonal).and_then(|mask| state.graph.broadcast(mask, &shape))
        }))
    }
}

impl<T: Element, S: Matrices> Tensor<T, S> {
    /// Keeps `diagonal` and what is below it in each matrix, with zeros elsewhere.
    #[track_caller]
    pub fn tril(self, diagonal: i64) -> Self {
        self.then("tril", |graph, x| {
            let is_kept = lower(graph, &graph.ty(x).shape.clone(), diagonal)?;
            graph.zero_unless(is_kept, x)
        })
    }

    /// Keeps `diagonal` and what is above it in each matrix, with zeros elsewhere.
    #[track_caller]
    pub fn triu(self, diagonal: i64) -> Self {
        self.then("triu", |graph, x| {
            let is_dropped = lower(graph, &graph.ty(x).shape.clone(), diagonal.saturating_sub(1))?;
            let zero = graph.zeros(T::DTYPE, &[])?;
            graph.select(is_dropped, zero, x)
        })
    }
}
