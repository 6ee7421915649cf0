//! Resizing and adaptive pooling.

use tilewright_compiler::ops::Interpolation;
use tilewright_runtime::Float;

use super::Tensor;
use super::handle::Handle;
use crate::shape::{AnyShape, HasField, Image, Shape, WithField};

/// The *field* of `[batch, channels, …]` is its spatial axes.
impl<T: Float, S: Image> Tensor<T, S> {
    /// Resizes the field to `F`, as in `x.resize::<Shape![224, 224]>(Interpolation::Linear)`.
    #[track_caller]
    pub fn resize<F: Shape>(self, interpolation: Interpolation) -> Tensor<T, <S as WithField<F>>::Output>
    where
        S: WithField<F>,
    {
        Tensor::new(Handle::build("resize", &[self.handle], |state, x| {
            state.graph.resize(x[0], &state.sizes.required::<F>()?, interpolation)
        }))
    }

    /// Resizes the field to that of `other`, which may have other channels.
    #[track_caller]
    pub fn resize_like<U, R: HasField>(
        self,
        other: Tensor<U, R>,
        interpolation: Interpolation,
    ) -> Tensor<T, <S as WithField<R::Field>>::Output>
    where
        S: WithField<R::Field>,
    {
        Tensor::build("resize", &[self.handle, other.handle], |graph, x| {
            let field = graph.shape(x[1]).get(2..).unwrap_or_default().to_vec();
            graph.resize(x[0], &field, interpolation)
        })
    }

    /// As [`resize`](Self::resize), with sizes that are known only at run time.
    #[track_caller]
    pub fn resize_to(self, field: &[usize], interpolation: Interpolation) -> Tensor<T, AnyShape> {
        self.then("resize", |graph, x| graph.resize(x, field, interpolation))
    }

    /// The means of the windows that cut the field into `F`. It is resizing with [`Interpolation::Area`].
    #[track_caller]
    pub fn adaptive_mean_pool<F: Shape>(self) -> Tensor<T, <S as WithField<F>>::Output>
    where
        S: WithField<F>,
    {
        self.resize::<F>(Interpolation::Area)
    }

    /// The maxima of the windows that cut the field into `F`. The first maximum gets the gradient.
    #[track_caller]
    pub fn adaptive_max_pool<F: Shape>(self) -> Tensor<T, <S as WithField<F>>::Output>
    where
        S: WithField<F>,
    {
        Tensor::new(Handle::build("adaptive_max_pool", &[self.handle], |state, x| {
            state.graph.adaptive_max_pool(x[0], &state.sizes.required::<F>()?)
        }))
    }

    /// As [`adaptive_max_pool`](Self::adaptive_max_pool), with sizes that are known only at run time.
    #[track_caller]
    pub fn adaptive_max_pool_to(self, field: &[usize]) -> Tensor<T, AnyShape> {
        self.then("adaptive_max_pool", |graph, x| graph.adaptive_max_pool(x, field))
    }
}
