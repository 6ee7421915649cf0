//! The host's data for one tensor.

use std::{borrow::Cow, marker::PhantomData, slice};

use tilewright_runtime::{E4M3, E5M2, Element, F143, F152};
use tilewright_session::{Data, Extent};

pub(super) mod sealed {
    pub trait Data {}
}

/// Elements in row-major order: a slice, an array or a `Vec` of elements or of rows, a reference to one of those, or a
/// single element.
///
/// With the feature `ndarray`, it is also an array or a view of that crate. That has the tensor's shape, in any layout.
#[diagnostic::on_unimplemented(
    message = "the tensor holds `{T}`, so its data cannot be `{Self}`",
    note = "pass a slice, an array or a `Vec` of `{T}`, or one `{T}` for a scalar"
)]
pub trait HostData<T>: sealed::Data {
    #[doc(hidden)]
    fn __bytes(&self) -> Cow<'_, [u8]>;

    #[doc(hidden)]
    fn __extent(&self) -> Extent<'_> {
        Extent::Flat(self.__bytes().len() / size_of::<T>())
    }
}

/// A [`HostData`] as the untyped session takes it.
pub(super) struct Untyped<'a, T, D>(&'a D, PhantomData<T>);

impl<'a, T, D: HostData<T>> Untyped<'a, T, D> {
    pub fn new(data: &'a D) -> Self {
        Self(data, PhantomData)
    }
}

impl<T, D: HostData<T>> Data for Untyped<'_, T, D> {
    fn bytes(&self) -> Cow<'_, [u8]> {
        self.0.__bytes()
    }

    fn extent(&self) -> Extent<'_> {
        self.0.__extent()
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $container:ty, $rows:ty;)*) => {$(
        impl<T, $($generics)*> sealed::Data for $container {}

        #[diagnostic::do_not_recommend]
        impl<T: Element, $($generics)*> HostData<T> for $container {
            fn __bytes(&self) -> Cow<'_, [u8]> {
                bytemuck::cast_slice::<T, u8>(self).into()
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element, const WIDTH: usize, $($generics)*> HostData<T> for $rows {
            fn __bytes(&self) -> Cow<'_, [u8]> {
                bytemuck::cast_slice::<T, u8>(self.as_flattened()).into()
            }
        }
    )*};
}
containers! {
    [] [T], [[T; WIDTH]];
    [] Vec<T>, Vec<[T; WIDTH]>;
    [] Box<[T]>, Box<[[T; WIDTH]]>;
    [const N: usize] [T; N], [[T; WIDTH]; N];
}

impl<D: sealed::Data + ?Sized> sealed::Data for &D {}

#[diagnostic::do_not_recommend]
impl<T, D: HostData<T> + ?Sized> HostData<T> for &D {
    fn __bytes(&self) -> Cow<'_, [u8]> {
        D::__bytes(self)
    }

    fn __extent(&self) -> Extent<'_> {
        D::__extent(self)
    }
}

macro_rules! scalars {
    ($($element:ty),*) => {$(
        impl sealed::Data for $element {}

        #[diagnostic::do_not_recommend]
        impl HostData<$element> for $element {
            fn __bytes(&self) -> Cow<'_, [u8]> {
                bytemuck::cast_slice(slice::from_ref(self)).into()
            }
        }
    )*};
}
scalars!(f32, half::f16, half::bf16, f64, i8, i16, i32, i64, u8, u16, u32, u64, bool, F143, F152, E4M3, E5M2);
