//! The first contents of a variable, a parameter or a constant.

use std::marker::PhantomData;

use tilewright_compiler::Initial;
use tilewright_runtime::{Element, Float};

/// The first contents of a tensor. Slices, arrays and `Vec`s of elements in row-major order convert to it, and so
/// does the one element of a scalar.
///
/// Random contents depend only on [`Options::seed`](crate::Options::seed) and the tensor's name. For numbers that are
/// new in each run, see [`Tensor::normal_like`](crate::Tensor::normal_like).
#[derive(Clone, Debug)]
pub struct Init<T>(pub(crate) Initial, PhantomData<T>);

impl<T: Element> Init<T> {
    /// Zeros.
    pub fn zeros() -> Self {
        Self(Initial::Zeros, PhantomData)
    }
}

impl<T: Float> Init<T> {
    /// The same number in every element.
    pub fn fill(value: f32) -> Self {
        Self(Initial::Fill(value), PhantomData)
    }

    /// Drawn evenly from between `-bound` and `bound`.
    pub fn uniform(bound: f32) -> Self {
        Self(Initial::Uniform { bound }, PhantomData)
    }

    /// Drawn from a normal distribution around zero, with this standard deviation.
    pub fn normal(deviation: f32) -> Self {
        Self(Initial::Normal { deviation }, PhantomData)
    }
}

impl<T: Element> From<&[T]> for Init<T> {
    fn from(elements: &[T]) -> Self {
        Self(Initial::Bytes(bytemuck::cast_slice::<T, u8>(elements).into()), PhantomData)
    }
}

impl<T: Element> From<T> for Init<T> {
    fn from(element: T) -> Self {
        [element].into()
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Init<T> {
    fn from(elements: [T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<T: Element, const N: usize> From<&[T; N]> for Init<T> {
    fn from(elements: &[T; N]) -> Self {
        elements.as_slice().into()
    }
}

impl<T: Element> From<Vec<T>> for Init<T> {
    fn from(elements: Vec<T>) -> Self {
        elements.as_slice().into()
    }
}

impl<T: Element> From<&Vec<T>> for Init<T> {
    fn from(elements: &Vec<T>) -> Self {
        elements.as_slice().into()
    }
}
