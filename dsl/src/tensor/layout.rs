//! Operations that move elements without changing them.

use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Element, Integer, Number, Result, fail};

use super::Tensor;
use crate::handle::{GraphId, Handle, State};
use crate::shape::check::{Concat, Flatten, Marker, Reshape};
use crate::shape::{AnyShape, Const, Dim, HasAxis, Matrices, Padded, Rows, Shape};

/// Records an operation whose result's type was named or inferred, and checks that the sizes agree.
#[track_caller]
fn checked<T, S: Shape>(
    name: &str,
    handles: &[Handle],
    work: impl FnOnce(&mut compiler::Graph, &[Value]) -> Result<Value>,
) -> Tensor<T, S> {
    Tensor::new(Handle::build(name, handles, |state, values| {
        work(&mut state.graph, values).and_then(|value| check_shape::<S>(state, value))
    }))
}

fn check_shape<S: Shape>(state: &State, value: Value) -> Result<Value> {
    match (state.sizes.known::<S>()?, state.graph.shape(value)) {
        (Some(named), shape) if named != shape => fail!(Graph, "the result is {shape:?}, but its type says {named:?}"),
        _ => Ok(value),
    }
}

/// Replaces `count` axes from `axis` on by those that `sizes` makes of their product.
fn regroup(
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

    /// Joins any number of tensors along `axis`.
    #[track_caller]
    pub fn concat_all(tensors: &[Self], axis: usize) -> Tensor<T, AnyShape> {
        let handles: Vec<Handle> = tensors.iter().map(|tensor| tensor.handle).collect();
        Tensor::build("concat", &handles, |graph, values| graph.concat(values, axis))
    }

    /// The positions of `AXIS` that a vector of indices names. One out of range makes the run fail.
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

/// The operations that make one axis of two, whose size `D` is inferred from what takes the result.
pub trait Combine<T, S, D: Dim>: Sized + sealed::Sealed {
    /// Joins two tensors along `AXIS`.
    #[track_caller]
    fn concat<const AXIS: usize>(self, other: Tensor<T, impl Shape>) -> Tensor<T, S::With<D>>
    where
        S: HasAxis<AXIS>;

    /// Merges `AXIS` with the next axis.
    #[track_caller]
    fn merge<const AXIS: usize>(self) -> Tensor<T, S::Merged<D>>
    where
        S: HasAxis<AXIS>;
}

mod sealed {
    pub trait Sealed {}
    impl<T, S> Sealed for super::Tensor<T, S> {}
}

impl<T: Element, S: Shape, D: Dim> Combine<T, S, D> for Tensor<T, S> {
    fn concat<const AXIS: usize>(self, other: Tensor<T, impl Shape>) -> Tensor<T, S::With<D>>
    where
        S: HasAxis<AXIS>,
    {
        concat::<AXIS, _, _, _, _>(self, other)
    }

    fn merge<const AXIS: usize>(self) -> Tensor<T, S::Merged<D>>
    where
        S: HasAxis<AXIS>,
    {
        const { Marker::<Reshape<S, S::Merged<D>>>::new().verify() };
        checked("merge", &[self.handle], |graph, x| regroup(graph, x[0], AXIS, 2, |size| vec![size]))
    }
}

#[track_caller]
fn concat<const AXIS: usize, T, A: Shape, B: Shape, R: Shape>(
    first: Tensor<T, A>,
    second: Tensor<T, B>,
) -> Tensor<T, R> {
    const { Marker::<Concat<AXIS, A, B, R>>::new().verify() };
    checked("concat", &[first.handle, second.handle], |graph, x| graph.concat(x, AXIS))
}
