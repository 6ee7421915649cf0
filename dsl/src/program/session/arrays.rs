//! Host data as the arrays and views of `ndarray`.

use std::borrow::Cow;

use ndarray::{ArrayBase, ArrayRef, ArrayView, Data, Dimension, IxDyn};
use tilewright_compiler::Value;
use tilewright_runtime::{Element, Result};
use tilewright_session::Extent;

use super::data::{HostData, sealed};
use super::{Feed, Fetch, Session, Streams};
use crate::shape::{AnyShape, Dim, Shape};
use crate::tensor::nested::tuples;
use crate::{Runnable, Tensor};

impl<T, D> sealed::Data for ArrayRef<T, D> {}

#[diagnostic::do_not_recommend]
impl<T: Element, D: Dimension> HostData<T> for ArrayRef<T, D> {
    fn __bytes(&self) -> Cow<'_, [u8]> {
        match self.as_slice() {
            Some(elements) => bytemuck::cast_slice(elements).into(),
            None => self.iter().flat_map(bytemuck::bytes_of).copied().collect(),
        }
    }

    fn __extent(&self) -> Extent<'_> {
        Extent::Shaped(self.shape())
    }
}

impl<S: Data, D> sealed::Data for ArrayBase<S, D> {}

#[diagnostic::do_not_recommend]
impl<T: Element, S: Data<Elem = T>, D: Dimension> HostData<T> for ArrayBase<S, D> {
    fn __bytes(&self) -> Cow<'_, [u8]> {
        ArrayRef::__bytes(self)
    }

    fn __extent(&self) -> Extent<'_> {
        ArrayRef::__extent(self)
    }
}

/// A shape, with the dimension type that its arrays have. It needs the feature `ndarray`.
pub trait ArrayShape: Shape {
    /// `Ix0` to `Ix6`, or `IxDyn` for [`AnyShape`].
    type Dimension: Dimension;
}

impl ArrayShape for AnyShape {
    type Dimension = IxDyn;
}

macro_rules! array_shapes {
    ($($dimension:ident [$($dim:ident)*])*) => {$(
        impl<$($dim: Dim),*> ArrayShape for ($($dim,)*) {
            type Dimension = ndarray::$dimension;
        }
    )*};
}
array_shapes!(Ix0 [] Ix1 [A] Ix2 [A B] Ix3 [A B C] Ix4 [A B C D] Ix5 [A B C D E] Ix6 [A B C D E F]);

/// What a program can give as arrays: a tensor, or a tuple of them. It needs the feature `ndarray`.
pub trait FetchArrays: Fetch {
    /// A view of each tensor, which borrows from the session.
    type Arrays<'a>;

    /// `next` gives each tensor's shape and bytes.
    #[doc(hidden)]
    fn __arrays<'a>(next: &mut impl FnMut() -> (&'a [usize], &'a [u8])) -> Self::Arrays<'a>;
}

impl<T: Element, S: ArrayShape> FetchArrays for Tensor<T, S> {
    type Arrays<'a> = ArrayView<'a, T, S::Dimension>;

    fn __arrays<'a>(next: &mut impl FnMut() -> (&'a [usize], &'a [u8])) -> Self::Arrays<'a> {
        let (shape, bytes) = next();
        let view = ArrayView::from_shape(shape, bytemuck::checked::cast_slice(bytes));
        view.and_then(ArrayView::into_dimensionality).expect("a tensor has the rank of its type, and all its elements")
    }
}

macro_rules! tuple_arrays {
    ($($tensor:ident $unused:ident $index:tt)*) => {
        impl<$($tensor: FetchArrays),*> FetchArrays for ($($tensor,)*) {
            type Arrays<'a> = ($($tensor::Arrays<'a>,)*);

            fn __arrays<'a>(next: &mut impl FnMut() -> (&'a [usize], &'a [u8])) -> Self::Arrays<'a> {
                ($($tensor::__arrays(next),)*)
            }
        }
    };
}
tuples!(tuple_arrays);

impl Session {
    /// As [`run`](Self::run), with the results as views. It needs the feature `ndarray`.
    ///
    /// ```
    /// # use tilewright::prelude::*;
    /// #[program]
    /// fn double(x: Tensor![f32; 2, 3]) -> Tensor![f32; 2, 3] {
    ///     x * 2.0
    /// }
    ///
    /// let graph = Graph::new();
    /// let (double, x) = (double(&graph), ndarray::array![[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]);
    /// assert_eq!(graph.compile()?.run_arrays(&double, x.t())?[[1, 2]], 12.0);
    /// # Ok::<(), tilewright::Error>(())
    /// ```
    pub fn run_arrays<In: Feed<D>, Out: FetchArrays, D>(
        &mut self,
        program: &impl Runnable<In, Out>,
        data: D,
    ) -> Result<Out::Arrays<'_>> {
        let mut outputs = self.run_for_outputs(program, &data, &mut Streams::new())?.iter();
        Ok(Out::__arrays(&mut || outputs.next().map_or((&[], &[]), |&output| self.shape_and_bytes(output))))
    }

    /// As [`read`](Self::read), as a view. It needs the feature `ndarray`.
    pub fn read_array<T: Element, S: ArrayShape>(
        &mut self,
        tensor: Tensor<T, S>,
    ) -> Result<ArrayView<'_, T, S::Dimension>> {
        let value = self.compiled.value(tensor.handle)?;
        self.untyped.read(value)?;
        Ok(Tensor::<T, S>::__arrays(&mut || self.shape_and_bytes(value)))
    }

    fn shape_and_bytes(&self, value: Value) -> (&[usize], &[u8]) {
        (self.untyped.downloaded_shape(value), self.untyped.downloaded(value))
    }
}
