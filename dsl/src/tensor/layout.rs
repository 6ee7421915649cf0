//! Operations that move elements without changing them.

use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Element, Integer, Result, fail};

use super::Tensor;
use crate::layers::PaddingMode;
use crate::shape::check::{Flatten, Marker, Reshape};
use crate::shape::{AnyShape, Const, Dim, HasAxis, Insert, Matrices, Padded, Rows, Shape};
use crate::tensor::handle::{GraphId, Handle, State};

/// Records an operation whose result's type was named or inferred, and checks that the sizes agree.
#[track_caller]
pub(super) fn checked<T, S: Shape>(
    name: &str,
    handles: &[Handle],
    work: impl FnOnce(&mut compiler::Graph, &[Value]) -> Result<Value>,
) -> Tensor<T, S> {
    Tensor::new(Handle::build(name, handles, |state, values| {
        work(&mut state.graph, values).and_then(|value| check_shape::<S>(state, value))
    }))
}

fn check_shape<S: Shape>(state: &State, value: Value) -> Result<Value> {
    state.sizes.check::<S>(state.graph.shape(value)).map(|()| value)
}

pub(super) fn axis_size(graph: &compiler::Graph, value: Value, axis: usize) -> Result<usize> {
    match graph.shape(value).get(axis) {
        Some(&size) => Ok(size),
        None => fail!(Graph, "there is no axis {axis} in the shape {:?}", graph.shape(value)),
    }
}

/// Gives `value` an axis of size 1.
pub(super) fn with_axis(graph: &mut compiler::Graph, value: Value, axis: usize) -> Result<Value> {
    if axis > graph.shape(value).len() {
        fail!(Graph, "the shape {:?} cannot gain an axis {axis}", graph.shape(value));
    }
    graph.unsqueeze(value, &[axis])
}

/// Replaces `count` axes from `axis` on by those that `sizes` makes of their product.
pub(super) fn regroup(
    graph: &mut compiler::Graph,
    value: Value,
    axis: usize,
    count: usize,
    sizes: impl FnOnce(usize) -> Vec<usize>,
) -> Result<Value> {
    let shape = graph.shape(value);
    let Some(group) = shape.get(axis..axis.saturating_add(count)) else {
        fail!(Graph, "there is no axis {} in the shape {shape:?}", axis.saturating_add(count) - 1);
    };
    let shape = [&shape[..axis], &sizes(group.iter().product()), &shape[axis + count..]].concat();
    graph.reshape(value, &shape)
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// The same tensor under another type of the same sizes, such as `4` for `Pooled<2, 2, 0, 8>`, or [`AnyShape`].
    ///
    /// Only the graph checks the sizes.
    #[track_caller]
    pub fn fit<R: Shape>(self) -> Tensor<T, R> {
        let graph = GraphId::of(&[self.handle]);
        Tensor::new(graph.handle(graph.record("fit", &[self.handle], |state, x| check_shape::<R>(state, x[0]))))
    }

    /// The same elements in row-major order, with the shape `R`.
    #[track_caller]
    pub fn reshape<R: Shape>(self) -> Tensor<T, R> {
        const { Marker::<Reshape<S, R>>::new().verify() };
        Tensor::new(Handle::build("reshape", &[self.handle], |state, x| {
            state.graph.reshape(x[0], &state.sizes.required::<R>()?)
        }))
    }

    /// As [`reshape`](Self::reshape), with sizes that are known only at run time.
    #[track_caller]
    pub fn reshape_to(self, shape: &[usize]) -> Tensor<T, AnyShape> {
        self.then("reshape", |graph, x| graph.reshape(x, shape))
    }

    /// Merges every axis but the first into one. Its size `D` is inferred from what takes the result.
    #[track_caller]
    pub fn flatten<D: Dim>(self) -> Tensor<T, S::Flat<D>>
    where
        S: Rows,
    {
        const { Marker::<Flatten<S, S::Flat<D>>>::new().verify() };
        checked("flatten", &[self.handle], |graph, x| {
            regroup(graph, x[0], 1, graph.shape(x[0]).len().saturating_sub(1), |size| vec![size])
        })
    }

    /// Splits `AXIS` into two axes.
    #[track_caller]
    pub fn unflatten<const AXIS: usize, const OUTER: usize, const INNER: usize>(
        self,
    ) -> Tensor<T, S::Split<Const<OUTER>, Const<INNER>>>
    where
        S: HasAxis<AXIS>,
    {
        const { Marker::<Reshape<S, S::Split<Const<OUTER>, Const<INNER>>>>::new().verify() };
        self.then("unflatten", |graph, x| regroup(graph, x, AXIS, 1, |_| vec![OUTER, INNER]))
    }

    /// Repeats along new leading axes and along axes of size 1, to give the shape `R`.
    #[track_caller]
    pub fn broadcast<R: Shape>(self) -> Tensor<T, R> {
        Tensor::new(Handle::build("broadcast", &[self.handle], |state, x| {
            state.graph.broadcast(x[0], &state.sizes.required::<R>()?)
        }))
    }

    /// As [`broadcast`](Self::broadcast), with sizes that are known only at run time.
    #[track_caller]
    pub fn broadcast_to(self, shape: &[usize]) -> Tensor<T, AnyShape> {
        self.then("broadcast", |graph, x| graph.broadcast(x, shape))
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn transpose(self) -> Tensor<T, S::Transposed>
    where
        S: Matrices,
    {
        self.then("transpose", compiler::Graph::transpose)
    }

    /// Swaps two axes.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn swap_axes<const A: usize, const B: usize>(
        self,
    ) -> Tensor<T, <<S as HasAxis<A>>::With<<S as HasAxis<B>>::Dim> as HasAxis<B>>::With<<S as HasAxis<A>>::Dim>>
    where
        S: HasAxis<A> + HasAxis<B>,
        <S as HasAxis<A>>::With<<S as HasAxis<B>>::Dim>: HasAxis<B>,
    {
        self.then("swap_axes", |graph, x| {
            let swapped = |axis| {
                if axis == A {
                    B
                } else if axis == B {
                    A
                } else {
                    axis
                }
            };
            let order: Vec<usize> = (0..graph.shape(x).len().max(A.max(B) + 1)).map(swapped).collect();
            graph.permute(x, &order)
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]`. The graph checks that this gives the shape `R`.
    #[track_caller]
    pub fn permute<R: Shape>(self, order: &[usize]) -> Tensor<T, R> {
        checked("permute", &[self.handle], |graph, x| graph.permute(x[0], order))
    }

    /// `LENGTH` positions of `AXIS`, from `start` on.
    #[track_caller]
    pub fn slice<const AXIS: usize, const LENGTH: usize>(self, start: usize) -> Tensor<T, S::With<Const<LENGTH>>>
    where
        S: HasAxis<AXIS>,
    {
        self.then("slice", |graph, x| graph.slice(x, AXIS, start..start.saturating_add(LENGTH)))
    }

    /// As [`slice`](Self::slice), with an axis and a range that are known only at run time.
    #[track_caller]
    pub fn slice_range(self, axis: usize, range: std::ops::Range<usize>) -> Tensor<T, AnyShape> {
        self.then("slice", |graph, x| graph.slice(x, axis, range))
    }

    /// One position of `AXIS`, without that axis.
    #[track_caller]
    pub fn at<const AXIS: usize>(self, index: usize) -> Tensor<T, S::Without>
    where
        S: HasAxis<AXIS>,
    {
        self.then("at", |graph, x| {
            let one = graph.slice(x, AXIS, index..index.saturating_add(1))?;
            regroup(graph, one, AXIS, 1, |_| Vec::new())
        })
    }

    /// Adds zeros before and after along `AXIS`.
    #[track_caller]
    pub fn pad<const AXIS: usize, const BEFORE: usize, const AFTER: usize>(
        self,
    ) -> Tensor<T, S::With<Padded<BEFORE, AFTER, S::Dim>>>
    where
        S: HasAxis<AXIS>,
    {
        self.then("pad", |graph, x| graph.pad(x, AXIS, [BEFORE, AFTER]))
    }

    /// As [`pad`](Self::pad), with elements of the tensor itself unless `mode` says zeros.
    #[track_caller]
    pub fn pad_with<const AXIS: usize, const BEFORE: usize, const AFTER: usize>(
        self,
        mode: PaddingMode,
    ) -> Tensor<T, S::With<Padded<BEFORE, AFTER, S::Dim>>>
    where
        S: HasAxis<AXIS>,
    {
        self.then("pad", |graph, x| graph.pad_with(x, AXIS, [BEFORE, AFTER], mode))
    }

    /// Moves the elements `by` positions towards the end of `AXIS`, or towards its start if that is negative. Zeros
    /// come in.
    #[track_caller]
    pub fn shift<const AXIS: usize>(self, by: isize) -> Self
    where
        S: HasAxis<AXIS>,
    {
        self.then("shift", |graph, x| {
            let size = axis_size(graph, x, AXIS)?;
            let lost = by.unsigned_abs().min(size);
            let (kept, padding) = if by < 0 { (lost..size, [0, lost]) } else { (0..size - lost, [lost, 0]) };
            graph.slice(x, AXIS, kept).and_then(|kept| graph.pad(kept, AXIS, padding))
        })
    }

    /// As [`shift`](Self::shift), but what leaves at one end comes in at the other.
    #[track_caller]
    pub fn roll<const AXIS: usize>(self, by: isize) -> Self
    where
        S: HasAxis<AXIS>,
    {
        self.then("roll", |graph, x| {
            let size = axis_size(graph, x, AXIS)?;
            let cut = size - (by as i128).rem_euclid(size.max(1) as i128) as usize;
            let parts = [graph.slice(x, AXIS, cut..size)?, graph.slice(x, AXIS, 0..cut)?];
            graph.concat(&parts, AXIS)
        })
    }

    /// This tensor with `part` in place of as many positions of `AXIS`, from `start` on.
    ///
    /// `variable.assign(variable.with_slice(…))` writes only the part.
    #[track_caller]
    pub fn with_slice<const AXIS: usize>(self, start: usize, part: Tensor<T, impl Shape>) -> Self
    where
        S: HasAxis<AXIS>,
    {
        Tensor::build("with_slice", &[self.handle, part.handle], |graph, x| {
            let size = axis_size(graph, x[0], AXIS)?;
            let length = axis_size(graph, x[1], AXIS)?;
            let Some(end) = start.checked_add(length).filter(|&end| end <= size) else {
                fail!(Graph, "{length} positions from {start} on do not fit axis {AXIS} of {:?}", graph.shape(x[0]));
            };
            let parts = [graph.slice(x[0], AXIS, 0..start)?, x[1], graph.slice(x[0], AXIS, end..size)?];
            graph.concat(&parts, AXIS)
        })
    }

    /// As [`slice`](Self::slice), from a start that a run computes or is given. One that leaves the axis makes the run fail.
    #[track_caller]
    pub fn slice_at<const AXIS: usize, N: Dim>(self, start: Tensor<impl Integer, ()>) -> Tensor<T, S::With<N>>
    where
        S: HasAxis<AXIS>,
    {
        Tensor::new(Handle::build("slice_at", &[self.handle, start.handle], |state, x| {
            state.graph.slice_at(x[0], AXIS, x[1], state.sizes.required::<(N,)>()?[0])
        }))
    }

    /// As [`with_slice`](Self::with_slice), from such a start. `variable.assign(variable.with_slice_at(…))` writes only the part.
    #[track_caller]
    pub fn with_slice_at<const AXIS: usize>(self, start: Tensor<impl Integer, ()>, part: Tensor<T, impl Shape>) -> Self
    where
        S: HasAxis<AXIS>,
    {
        let handles = [self.handle, start.handle, part.handle];
        Tensor::build("with_slice_at", &handles, |graph, x| graph.with_slice_at(x[0], AXIS, x[1], x[2]))
    }

    /// Joins `N` tensors along a new `AXIS`.
    #[track_caller]
    pub fn stack<const AXIS: usize, const N: usize>(tensors: [Self; N]) -> Tensor<T, S::With<Const<N>>>
    where
        S: Insert<AXIS>,
    {
        Tensor::build("stack", &tensors.map(|tensor| tensor.handle), |graph, x| {
            let parts = x.iter().map(|&part| with_axis(graph, part, AXIS)).collect::<Result<Vec<_>>>()?;
            graph.concat(&parts, AXIS)
        })
    }

    /// Joins any number of tensors along `axis`.
    #[track_caller]
    pub fn concat_all(tensors: &[Self], axis: usize) -> Tensor<T, AnyShape> {
        let handles: Vec<Handle> = tensors.iter().map(|tensor| tensor.handle).collect();
        Tensor::build("concat", &handles, |graph, values| graph.concat(values, axis))
    }
}
