//! Operations that take or give positions.

use tilewright_codelets::expr::{Binary, Comparison};
use tilewright_compiler::{self as compiler, Initial, Origin, Type, Value};
use tilewright_runtime::{DType, Element, Float, Integer, Number, Result, fail};

use super::Tensor;
use super::layout::axis_size;
use crate::shape::{Append, Const, Dim, HasAxis, Rows, Shape};
use crate::tensor::handle::{GraphId, Handle};

/// A table of positions is computed on the host while the graph is built, so its size is limited.
const MAX_POSITIONS: usize = 1 << 28;

/// The constant vector of `position(0)` to `position(count - 1)`.
fn table(graph: &mut compiler::Graph, count: usize, position: impl Fn(usize) -> usize) -> Result<Value> {
    if count > MAX_POSITIONS || count > 0 && position(count - 1) > u32::MAX as usize {
        fail!(Graph, "it needs {count} positions, and the limit is {MAX_POSITIONS} that fit a u32");
    }
    let bytes: Vec<u8> = (0..count).flat_map(|index| (position(index) as u32).to_ne_bytes()).collect();
    graph.leaf(None, Type::new(DType::U32, &[count]), Origin::Constant(Initial::Bytes(bytes.into())))
}

/// `indices` as `u32`. One that is not below `limit` makes the run fail.
fn checked(graph: &mut compiler::Graph, indices: Value, limit: usize) -> Result<Value> {
    table(graph, limit, |index| index).and_then(|all| graph.gather(all, 0, indices))
}

/// Gathers along the last axis: `result[…, j] = x[…, columns[…, j]]`. `columns` must be `u32` and in range.
fn within_rows(graph: &mut compiler::Graph, x: Value, columns: Value) -> Result<Value> {
    let mut shape = graph.shape(x).to_vec();
    let elements = graph.ty(x).elements();
    let width = shape.pop().unwrap_or(1);
    if elements > u32::MAX as usize {
        fail!(Graph, "{} has more elements than a u32 can count", graph.ty(x));
    }
    let starts = table(graph, shape.iter().product(), |row| row * width)?;
    let starts = graph.reshape(starts, &[&shape[..], &[1]].concat())?;
    let positions = graph
        .map_one(&[starts, columns], DType::U32, |builder, x| builder.binary_of(DType::U32, Binary::Add, x[0], x[1]))?;
    graph.reshape(x, &[elements]).and_then(|flat| graph.gather(flat, 0, positions))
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
            let vector = table(graph, size, |index| index)?;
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
            table(graph, size, |index| size - 1 - index).and_then(|backwards| graph.gather(x, AXIS, backwards))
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
            within_rows(graph, x[0], columns).and_then(|picked| graph.reshape(picked, &rows))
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
        let graph = GraphId::of(&[self.handle]);
        let results = graph.record("top_k", &[self.handle], |state, x| {
            let last = state.graph.shape(x[0]).len().saturating_sub(1);
            let graph = &mut state.graph;
            let rows = graph.move_axis(x[0], AXIS, last)?;
            let columns = graph.top_k(rows, K, false)?;
            let largest = within_rows(graph, rows, columns)?;
            Ok([graph.move_axis(largest, last, AXIS)?, graph.move_axis(columns, last, AXIS)?])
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
            let all = table(graph, count, |index| index)?;
            let column = graph.unsqueeze(indices, &[graph.shape(indices).len()])?;
            let is_hot = graph.map_one(&[column, all], DType::Bool, |builder, x| {
                builder.compare_of(DType::U32, Comparison::Equal, x[0], x[1])
            })?;
            graph.cast(is_hot, U::DTYPE)
        }))
    }
}
