//! The host's data for all the tensors that a program takes and gives.

use tilewright_runtime::Element;
use tilewright_session::Data;

use super::data::{HostData, Untyped};
use crate::shape::Shape;
use crate::tensor::nested::tuples;
use crate::{Tensor, Tensors};

mod sealed {
    pub trait Feed<D> {}
}

/// The inputs of a program, for which `D` is the data: a [`HostData`] for one tensor, or a tuple of them.
#[diagnostic::on_unimplemented(
    message = "this program takes `{Self}`, so its data cannot be `{D}`",
    note = "pass one slice for one tensor, a tuple for several, and `()` for none"
)]
pub trait Feed<D>: Tensors + sealed::Feed<D> {
    /// Calls `visit` with the data of each input, in order.
    #[doc(hidden)]
    fn __visit(data: &D, visit: &mut dyn FnMut(&dyn Data));
}

/// What a program can give: nothing, a tensor, or tuples and arrays of those.
#[diagnostic::on_unimplemented(
    message = "a program cannot take or give `{Self}`",
    note = "use a tensor, or a tuple of up to 12 tensors"
)]
pub trait Fetch: Tensors {
    /// What a run gives: an element for a scalar, and otherwise a slice that borrows from the session.
    type Host<'a>;

    /// `next` gives the bytes of each tensor, in order.
    #[doc(hidden)]
    fn fetch<'a>(next: &mut impl FnMut() -> &'a [u8]) -> Self::Host<'a>;
}

impl sealed::Feed<()> for () {}

impl Feed<()> for () {
    fn __visit((): &(), _: &mut dyn FnMut(&dyn Data)) {}
}

impl Fetch for () {
    type Host<'a> = ();

    fn fetch<'a>(_: &mut impl FnMut() -> &'a [u8]) {}
}

impl<T, S, D: HostData<T>> sealed::Feed<D> for Tensor<T, S> {}

impl<T: Element, S: Shape, D: HostData<T>> Feed<D> for Tensor<T, S> {
    fn __visit(data: &D, visit: &mut dyn FnMut(&dyn Data)) {
        visit(&Untyped::new(data));
    }
}

impl<X: Feed<D>, D, const N: usize> sealed::Feed<[D; N]> for [X; N] {}

impl<X: Feed<D>, D, const N: usize> Feed<[D; N]> for [X; N] {
    fn __visit(data: &[D; N], visit: &mut dyn FnMut(&dyn Data)) {
        data.iter().for_each(|item| X::__visit(item, visit));
    }
}

impl<T: Element, S: Shape> Fetch for Tensor<T, S> {
    type Host<'a> = S::Host<'a, T>;

    fn fetch<'a>(next: &mut impl FnMut() -> &'a [u8]) -> Self::Host<'a> {
        S::host(bytemuck::checked::cast_slice(next()))
    }
}

impl<F: Fetch, const N: usize> Fetch for [F; N] {
    type Host<'a> = [F::Host<'a>; N];

    fn fetch<'a>(next: &mut impl FnMut() -> &'a [u8]) -> Self::Host<'a> {
        std::array::from_fn(|_| F::fetch(next))
    }
}

macro_rules! tuple_transfers {
    ($($tensor:ident $data:ident $index:tt)*) => {
        impl<$($tensor: Feed<$data>, $data),*> sealed::Feed<($($data,)*)> for ($($tensor,)*) {}

        impl<$($tensor: Feed<$data>, $data),*> Feed<($($data,)*)> for ($($tensor,)*) {
            fn __visit(data: &($($data,)*), visit: &mut dyn FnMut(&dyn Data)) {
                $($tensor::__visit(&data.$index, visit);)*
            }
        }

        impl<$($tensor: Fetch),*> Fetch for ($($tensor,)*) {
            type Host<'a> = ($($tensor::Host<'a>,)*);

            fn fetch<'a>(next: &mut impl FnMut() -> &'a [u8]) -> Self::Host<'a> {
                ($($tensor::fetch(next),)*)
            }
        }
    };
}
tuples!(tuple_transfers);
