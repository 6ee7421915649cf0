//! Tensors as nested arrays, so that a shape is part of a type.

use std::slice;

use half::{bf16, f16};
use tilewright_runtime::{E4M3, E5M2, Element, F143, F152, Result, fail};

mod sealed {
    pub trait Sealed {}
}

/// An element, or arrays of them that are nested to any depth. `[[f32; 3]; 2]` has the shape `[2, 3]`.
pub trait Tensor: sealed::Sealed + Sized {
    /// What the innermost arrays hold.
    type Element: Element;
    /// How many of those it has.
    const ELEMENTS: usize;

    #[doc(hidden)]
    fn __flatten(tensors: &[Self]) -> &[Self::Element];
    #[doc(hidden)]
    fn __group(elements: &[Self::Element]) -> &[Self];
}

macro_rules! elements {
    ($($element:ty),*) => {$(
        impl sealed::Sealed for $element {}

        impl Tensor for $element {
            type Element = Self;
            const ELEMENTS: usize = 1;

            fn __flatten(tensors: &[Self]) -> &[Self] {
                tensors
            }

            fn __group(elements: &[Self]) -> &[Self] {
                elements
            }
        }
    )*};
}
elements!(f32, f16, bf16, f64, i8, i16, i32, i64, u8, u16, u32, u64, bool, F143, F152, E4M3, E5M2);

impl<T: Tensor, const N: usize> sealed::Sealed for [T; N] {}

impl<T: Tensor, const N: usize> Tensor for [T; N] {
    type Element = T::Element;
    const ELEMENTS: usize = N * T::ELEMENTS;

    fn __flatten(tensors: &[Self]) -> &[T::Element] {
        T::__flatten(tensors.as_flattened())
    }

    fn __group(elements: &[T::Element]) -> &[Self] {
        const { assert!(N > 0, "a tensor without elements cannot be borrowed from a slice") };
        T::__group(elements).as_chunks().0
    }
}

/// Borrows elements in row-major order as a tensor, without a copy. It fails if their number is wrong.
///
/// ```
/// let matrix: &[[i32; 3]; 2] = tilewright_standalone::shaped(&[1, 2, 3, 4, 5, 6])?;
/// assert_eq!(matrix[1], [4, 5, 6]);
/// assert_eq!(tilewright_standalone::flat(matrix), [1, 2, 3, 4, 5, 6]);
/// assert!(tilewright_standalone::shaped::<[i32; 3]>(&[1, 2]).is_err());
/// # Ok::<(), tilewright_standalone::Error>(())
/// ```
pub fn shaped<T: Tensor>(elements: &[T::Element]) -> Result<&T> {
    if elements.len() != T::ELEMENTS {
        fail!(Input, "{} has {} elements, but {} were given", std::any::type_name::<T>(), T::ELEMENTS, elements.len());
    }
    Ok(&T::__group(elements)[0])
}

/// The elements of a tensor, in row-major order.
pub fn flat<T: Tensor>(tensor: &T) -> &[T::Element] {
    T::__flatten(slice::from_ref(tensor))
}

/// The same as bytes.
pub fn bytes<T: Tensor>(tensor: &T) -> &[u8] {
    bytemuck::cast_slice(flat(tensor))
}

/// The elements in aligned bytes. It fails if they are not valid, as a `bool` of 2 is not.
pub(crate) fn elements<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    match bytemuck::checked::try_cast_slice(bytes) {
        Ok(elements) => Ok(elements),
        Err(error) => fail!(Internal, "a tensor does not hold {}: {error}", T::DTYPE),
    }
}
