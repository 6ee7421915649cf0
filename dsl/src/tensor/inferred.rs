//! Operations whose result has a dimension that the compiler infers.

use tilewright_runtime::Element;

use super::Tensor;
use super::layout::{checked, regroup, with_axis};
use crate::shape::check::{Concat, Marker, Reshape};
use crate::shape::{Dim, HasAxis, Insert, Shape};
use crate::tensor::handle::Handle;

/// The operations of a tensor whose result has a dimension `D` that is inferred from what takes it.
#[rustfmt::skip] // The compiler quotes the next line when it cannot infer `D`, and cannot be told to give advice.
pub trait InferredDim<T, S, D: Dim>: Sized + sealed::Sealed { // Write the result's type: `let y: Tensor![…] = …;`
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

    /// Repeats along a new `AXIS`. So `x * mask.insert_axis::<2>()` applies a mask of `[L, B]` to `[L, B, D]`.
    #[track_caller]
    fn insert_axis<const AXIS: usize>(self) -> Tensor<T, S::With<D>>
    where
        S: Insert<AXIS>;

    /// As [`Tensor::fit`], for one axis: for example from `Times<2, Const<32>>` to a layer that takes 64.
    #[track_caller]
    fn fit_axis<const AXIS: usize>(self) -> Tensor<T, S::With<D>>
    where
        S: HasAxis<AXIS>;
}

mod sealed {
    pub trait Sealed {}
    impl<T, S> Sealed for super::Tensor<T, S> {}
}

impl<T: Element, S: Shape, D: Dim> InferredDim<T, S, D> for Tensor<T, S> {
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

    fn insert_axis<const AXIS: usize>(self) -> Tensor<T, S::With<D>>
    where
        S: Insert<AXIS>,
    {
        Tensor::new(Handle::build("insert_axis", &[self.handle], |state, x| {
            let thin = with_axis(&mut state.graph, x[0], AXIS)?;
            let mut shape = state.graph.shape(thin).to_vec();
            shape[AXIS] = state.sizes.required::<(D,)>()?[0];
            state.graph.broadcast(thin, &shape)
        }))
    }

    fn fit_axis<const AXIS: usize>(self) -> Tensor<T, S::With<D>>
    where
        S: HasAxis<AXIS>,
    {
        self.fit()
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
