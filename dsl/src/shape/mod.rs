//! Shapes as types. A shape is a tuple of dimensions, which `Tensor!` and `Shape!` write for you, or [`AnyShape`].

pub(crate) mod check;
pub(crate) mod dim;
mod rules;

pub use dim::{AnyDim, Const, Dim, NamedDim, NamedDims, Padded, Pooled, Spread, Strided, Times, Trimmed};
pub use rules::{
    Append, Broadcast, EndsWith, HasAxis, HasField, Image, Insert, Matmul, Matrices, Rows, Steps, WithField,
};
use tilewright_runtime::Element;

use dim::{Sizes, Term};

mod sealed {
    pub trait Sealed {}
}

/// The shape of a tensor: a tuple of up to six [`Dim`]s, or [`AnyShape`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a shape", note = "write one as `Shape![B, 28, 28]`")]
pub trait Shape: sealed::Sealed + Broadcast<(), Output = Self> + Sized + 'static {
    /// What a run gives for a tensor of this shape: an element for a scalar, and otherwise a slice.
    type Host<'a, T: Element>;

    /// The shape with `D` before its own dimensions. Beyond six, it is [`AnyShape`].
    type After<D: Dim>: Shape;

    #[doc(hidden)]
    const TERMS: Option<&'static [Term]>;
    #[doc(hidden)]
    fn sizes(sizes: &Sizes) -> Option<Result<Vec<usize>, String>>;
    /// The size of each axis, where its type has one.
    #[doc(hidden)]
    fn pattern(_: &Sizes) -> Option<Result<Vec<Option<usize>>, String>>;
    #[doc(hidden)]
    fn host<T: Element>(elements: &[T]) -> Self::Host<'_, T>;
}

/// A shape whose rank is known only at run time. The graph checks it, and it broadcasts by NumPy's rule.
#[derive(Clone, Copy, Debug)]
pub enum AnyShape {}

impl sealed::Sealed for AnyShape {}

impl Shape for AnyShape {
    type After<D: Dim> = Self;
    type Host<'a, T: Element> = &'a [T];
    const TERMS: Option<&'static [Term]> = None;

    fn sizes(_: &Sizes) -> Option<Result<Vec<usize>, String>> {
        None
    }

    fn pattern(_: &Sizes) -> Option<Result<Vec<Option<usize>>, String>> {
        None
    }

    fn host<T: Element>(elements: &[T]) -> &[T] {
        elements
    }
}

impl sealed::Sealed for () {}

impl Shape for () {
    type After<D: Dim> = (D,);
    type Host<'a, T: Element> = T;
    const TERMS: Option<&'static [Term]> = Some(&[]);

    fn sizes(_: &Sizes) -> Option<Result<Vec<usize>, String>> {
        Some(Ok(Vec::new()))
    }

    fn pattern(_: &Sizes) -> Option<Result<Vec<Option<usize>>, String>> {
        Some(Ok(Vec::new()))
    }

    fn host<T: Element>(elements: &[T]) -> T {
        elements[0]
    }
}

macro_rules! shapes {
    ($([$($dim:ident)*])*) => {$(
        impl<$($dim: Dim),*> sealed::Sealed for ($($dim,)*) {}

        impl<$($dim: Dim),*> Shape for ($($dim,)*) {
            type After<X: Dim> = rules::shape!(X $($dim)*);
            type Host<'a, T: Element> = &'a [T];
            const TERMS: Option<&'static [Term]> = Some(&[$($dim::TERM),*]);

            fn sizes(sizes: &Sizes) -> Option<Result<Vec<usize>, String>> {
                Some([$($dim::size(sizes)),*].into_iter().collect())
            }

            fn pattern(sizes: &Sizes) -> Option<Result<Vec<Option<usize>>, String>> {
                Some([$((!$dim::IS_ANY).then(|| $dim::size(sizes)).transpose()),*].into_iter().collect())
            }

            fn host<T: Element>(elements: &[T]) -> &[T] {
                elements
            }
        }
    )*};
}
shapes!([A] [A B] [A B C] [A B C D] [A B C D E] [A B C D E F]);
