//! Tensors in tuples and arrays, as programs, functions and scans take and give them.

use tilewright_compiler::Type;
use tilewright_runtime::{DType, Element, Result, fail};

use crate::Tensor;
use crate::shape::dim::{Sizes, Term};
use crate::shape::{Shape, Steps};
use crate::tensor::handle::Handle;

mod sealed {
    pub trait Sealed {}
}

/// A tensor's Rust type as a value, against which its type in a graph can be checked.
#[derive(Clone, Copy, Debug)]
pub struct Declared {
    dtype: DType,
    /// `None` for `AnyShape`.
    terms: Option<&'static [Term]>,
    sizes: fn(&Sizes) -> Result<Vec<usize>>,
}

impl Declared {
    pub(crate) fn of<T: Element, S: Shape>() -> Self {
        Self { dtype: T::DTYPE, terms: S::TERMS, sizes: Sizes::required::<S> }
    }

    /// What the type says of each axis, unless it is `AnyShape`.
    pub(crate) fn terms(&self) -> Option<&'static [Term]> {
        self.terms
    }

    /// The type in a graph whose named dimensions have these sizes.
    pub(crate) fn ty(&self, sizes: &Sizes) -> Result<Type> {
        Ok(Type { dtype: self.dtype, shape: (self.sizes)(sizes)? })
    }

    /// Fails unless a tensor of `ty` can have this type. A named dimension can have any size.
    pub(crate) fn check(&self, name: &str, ty: &Type) -> Result {
        let fits = |terms: &[Term]| {
            terms.len() == ty.shape.len()
                && terms.iter().zip(&ty.shape).all(|(term, &size)| term.known().is_none_or(|known| known == size))
        };
        if self.dtype != ty.dtype || !self.terms.is_none_or(fits) {
            let size = |term: &Term| term.known().map_or("_".into(), |size| size.to_string());
            let shape =
                self.terms.map_or("…".into(), |terms| terms.iter().map(size).collect::<Vec<String>>().join(", "));
            fail!(Input, "`{name}` is {ty}, but its type here says {} [{shape}]", self.dtype);
        }
        Ok(())
    }
}

/// Nothing, a tensor, or tuples and arrays of those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not made of tensors",
    note = "use a tensor, a tuple or an array of tensors, or `()`"
)]
pub trait Tensors: sealed::Sealed + Sized {
    /// The same, with the first axis of `Q` before each shape.
    type Stacked<Q: Steps>: Tensors;

    #[doc(hidden)]
    fn handles(&self) -> Vec<Handle>;

    #[doc(hidden)]
    fn from_handles(next: &mut impl FnMut() -> Handle) -> Self;

    #[doc(hidden)]
    fn declared() -> Vec<Declared>;
}

/// A tensor whose first axis counts steps, or tuples and arrays of those.
#[diagnostic::on_unimplemented(
    message = "a scan cannot go through `{Self}`",
    note = "use a tensor whose first axis counts the steps, or a tuple of them"
)]
pub trait Sequences: Tensors {
    /// One step of each.
    type Step: Tensors;
    /// The shape of the first.
    type Shape: Steps;
}

impl sealed::Sealed for () {}
impl Tensors for () {
    type Stacked<Q: Steps> = ();

    fn handles(&self) -> Vec<Handle> {
        Vec::new()
    }

    fn from_handles(_: &mut impl FnMut() -> Handle) {}

    fn declared() -> Vec<Declared> {
        Vec::new()
    }
}

impl<T, S> sealed::Sealed for Tensor<T, S> {}
impl<T: Element, S: Shape> Tensors for Tensor<T, S> {
    type Stacked<Q: Steps> = Tensor<T, Q::Of<S>>;

    fn handles(&self) -> Vec<Handle> {
        vec![self.handle]
    }

    fn from_handles(next: &mut impl FnMut() -> Handle) -> Self {
        Self::new(next())
    }

    fn declared() -> Vec<Declared> {
        vec![Declared::of::<T, S>()]
    }
}

impl<T: Element, S: Steps> Sequences for Tensor<T, S> {
    type Step = Tensor<T, S::Step>;
    type Shape = S;
}

impl<X: Tensors, const N: usize> sealed::Sealed for [X; N] {}
impl<X: Tensors, const N: usize> Tensors for [X; N] {
    type Stacked<Q: Steps> = [X::Stacked<Q>; N];

    fn handles(&self) -> Vec<Handle> {
        self.iter().flat_map(X::handles).collect()
    }

    fn from_handles(next: &mut impl FnMut() -> Handle) -> Self {
        std::array::from_fn(|_| X::from_handles(next))
    }

    fn declared() -> Vec<Declared> {
        X::declared().repeat(N)
    }
}

impl<X: Sequences, const N: usize> Sequences for [X; N] {
    type Step = [X::Step; N];
    type Shape = X::Shape;
}

/// Calls `$then!` for tuples of 1 to 12 fields, with two type names and the index of each field.
macro_rules! tuples {
    ($then:ident) => {
        $crate::tensor::nested::tuples!(@ $then []
            [A1 B1 0] [A2 B2 1] [A3 B3 2] [A4 B4 3] [A5 B5 4] [A6 B6 5] [A7 B7 6] [A8 B8 7] [A9 B9 8]
            [A10 B10 9] [A11 B11 10] [A12 B12 11]);
    };
    (@ $then:ident [$($done:tt)*] [$($next:tt)*] $($rest:tt)*) => {
        $then!($($done)* $($next)*);
        $crate::tensor::nested::tuples!(@ $then [$($done)* $($next)*] $($rest)*);
    };
    (@ $then:ident $done:tt) => {};
}
pub(crate) use tuples;

macro_rules! tuple_tensors {
    ($($name:ident $unused:ident $index:tt)*) => {
        impl<$($name),*> sealed::Sealed for ($($name,)*) {}
        impl<$($name: Tensors),*> Tensors for ($($name,)*) {
            type Stacked<Q: Steps> = ($($name::Stacked<Q>,)*);

            fn handles(&self) -> Vec<Handle> {
                [$(self.$index.handles()),*].concat()
            }

            fn from_handles(next: &mut impl FnMut() -> Handle) -> Self {
                ($($name::from_handles(next),)*)
            }

            fn declared() -> Vec<Declared> {
                [$($name::declared()),*].concat()
            }
        }

        impl<$($name: Sequences),*> Sequences for ($($name,)*) {
            type Step = ($($name::Step,)*);
            type Shape = A1::Shape;
        }
    };
}
tuples!(tuple_tensors);
