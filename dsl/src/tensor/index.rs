//! Operations that take or give positions.

use tilewright_codelets::expr::Comparison;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Element, Float, Integer, Number, Result, fail};

use super::Tensor;
use super::layout::axis_size;
use crate::shape::{Append, Const, Dim, HasAxis, Rows, Shape};
use crate::tensor::handle::{GraphId, Handle};

/// `indices` as `u32`. One that is not below `limit` makes the run fail.
fn checked(graph: &mut compiler::Graph, indices: Value, limit: usize) -> Result<Value> {
    graph.table(limit, |index| index).and_then(|all| graph.gather(all, 0, indices))
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// The position of each element along `AXIS`. So `labels.positions::<0>().less(lengths)` tells the steps of
    /// sequences from their padding.
    #[track_caller]
    pub fn positions<const AXIS: usize>(self) -> Tensor<u32, S>
    where
        S: HasAxis<AXIS>,
    {
        self.then("positions", |graph, x| {
            let size = axis_size(graph, x, AXIS)?;
            let shape = graph.shape(x).to_vec();
            let vector = graph.table(size, |index| index)?;
            let column = graph.unsqueeze(vector, &(1..shape.len() - AXIS).collect::<Vec<_>>())?;
            graph.broadcast(column, &shape)
        })
    }

    /// Reverses `AXIS`.
    #[track_caller]
    pub fn flip<const AXIS: usize>(self) -> Self
    where
        S: HasAxis<AXIS>,
    {
        self.then("flip", |graph, x| {
            let size = axis_size(graph, x, AXIS)?;
            graph.table(size, |index| size - 1 - index).and_then(|backwards| graph.gather(x, AXIS, backwards))
        })
    }

    /// One element of each row of the last axis. An index out of range makes the run fail.
    #[track_caller]
    pub fn pick(self, indices: Tensor<impl Integer, S::Leading>) -> Tensor<T, S::Leading>
    where
        S: Rows,
    {
        Tensor::build("pick", &[self.handle, indices.handle], |graph, x| {
            let shape = graph.shape(x[0]).to_vec();
            let rows = graph.shape(x[1]).to_vec();
            let Some((&width, _)) = shape.split_last().filter(|(_, leading)| *leading == rows) else {
                fail!(Graph, "{shape:?} needs an index for each row of its last axis, but the indices are {rows:?}");
            };
            let columns = checked(graph, x[1], width)?;
            let columns = graph.unsqueeze(columns, &[rows.len()])?;
            graph.gather_within_rows(x[0], columns).and_then(|picked| graph.reshape(picked, &rows))
        })
    }

    /// One element along `AXIS` for each index, as PyTorch's `gather`. The other axes of `indices` are those of this
    /// tensor. An index out of range makes the run fail.
    #[track_caller]
    pub fn take_along<const AXIS: usize, R>(self, indices: Tensor<impl Integer, R>) -> Tensor<T, R>
    where
        S: HasAxis<AXIS>,
        R: HasAxis<AXIS, Without = S::Without>,
    {
        Tensor::build("take_along", &[self.handle, indices.handle], |graph, x| {
            let size = axis_size(graph, x[0], AXIS)?;
            let mut expected = graph.shape(x[0]).to_vec();
            expected[AXIS] = axis_size(graph, x[1], AXIS)?;
            if graph.shape(x[1]) != expected {
                let [tensor, indices] = [x[0], x[1]].map(|value| graph.shape(value));
                fail!(Graph, "the tensor {tensor:?} and the indices {indices:?} may differ only in axis {AXIS}");
            }
            let last = expected.len() - 1;
            let columns = checked(graph, x[1], size)?;
            let [rows, columns] = [graph.move_axis(x[0], AXIS, last)?, graph.move_axis(columns, AXIS, last)?];
            graph.gather_within_rows(rows, columns).and_then(|taken| graph.move_axis(taken, last, AXIS))
        })
    }

    /// The whole slices along `AXIS` that a vector of indices names. One out of range makes the run fail.
    #[track_caller]
    pub fn gather<const AXIS: usize, N: Dim>(self, indices: Tensor<impl Integer, (N,)>) -> Tensor<T, S::With<N>>
    where
        S: HasAxis<AXIS>,
    {
        Tensor::build("gather", &[self.handle, indices.handle], |graph, x| graph.gather(x[0], AXIS, x[1]))
    }

    /// Adds `updates` at the positions of `AXIS` that `indices` names. Repeated indices add up, in order.
    ///
    /// Along axis 0, `table.assign(table.scatter_add(…))` touches only the rows that are named.
    #[track_caller]
    pub fn scatter_add<const AXIS: usize, N: Dim>(
        self,
        indices: Tensor<impl Integer, (N,)>,
        updates: Tensor<T, S::With<N>>,
    ) -> Self
    where
        T: Number,
        S: HasAxis<AXIS>,
    {
        let handles = [self.handle, indices.handle, updates.handle];
        Tensor::build("scatter_add", &handles, |graph, x| graph.scatter_add(x[0], AXIS, x[1], x[2]))
    }
}

impl<T: Number, S: Shape> Tensor<T, S> {
    /// The `K` largest elements along `AXIS`, from the largest down, and their positions. Of equal ones, the first
    /// comes first.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn top_k<const AXIS: usize, const K: usize>(
        self,
    ) -> (Tensor<T, S::With<Const<K>>>, Tensor<u32, S::With<Const<K>>>)
    where
        S: HasAxis<AXIS>,
    {
        self.ranked("top_k", AXIS, Some(K), false)
    }

    /// The elements along `AXIS` in rising order, and their positions. NaN comes last, and equal ones keep their order.
    #[track_caller]
    pub fn sort<const AXIS: usize>(self) -> (Self, Tensor<u32, S>)
    where
        S: HasAxis<AXIS>,
    {
        self.ranked("sort", AXIS, None, true)
    }

    /// As [`sort`](Self::sort), in falling order. NaN comes first.
    #[track_caller]
    pub fn sort_descending<const AXIS: usize>(self) -> (Self, Tensor<u32, S>)
    where
        S: HasAxis<AXIS>,
    {
        self.ranked("sort", AXIS, None, false)
    }

    /// The first `count` elements along `axis` in sorted order, or all of them, and their positions.
    #[track_caller]
    fn ranked<R: Shape>(
        self,
        name: &str,
        axis: usize,
        count: Option<usize>,
        rises: bool,
    ) -> (Tensor<T, R>, Tensor<u32, R>) {
        let graph = GraphId::of(&[self.handle]);
        let results = graph.record(name, &[self.handle], |state, x| {
            let graph = &mut state.graph;
            let size = axis_size(graph, x[0], axis)?;
            let last = graph.shape(x[0]).len() - 1;
            let rows = graph.move_axis(x[0], axis, last)?;
            let columns = graph.top_k(rows, count.unwrap_or(size), rises)?;
            let elements = graph.gather_within_rows(rows, columns)?;
            Ok([graph.move_axis(elements, last, axis)?, graph.move_axis(columns, last, axis)?])
        });
        graph.tensors(results.into_iter().flatten())
    }
}

impl<T: Integer, S: Append> Tensor<T, S> {
    /// A row of `D` for each index, with 1 at that position and zeros elsewhere. One out of range makes the run fail.
    #[track_caller]
    pub fn one_hot<U: Float, D: Dim>(self) -> Tensor<U, S::With<D>> {
        Tensor::new(Handle::build("one_hot", &[self.handle], |state, x| {
            let count = state.sizes.required::<(D,)>()?[0];
            let graph = &mut state.graph;
            let indices = checked(graph, x[0], count)?;
            let all = graph.table(count, |index| index)?;
            let column = graph.unsqueeze(indices, &[graph.shape(indices).len()])?;
            let is_hot = graph.map_one(&[column, all], DType::Bool, |builder, x| {
                builder.compare_of(DType::U32, Comparison::Equal, x[0], x[1])
            })?;
            graph.cast(is_hot, U::DTYPE)
        }))
    }
}
