//! The first contents of a variable, a parameter or a constant.

use std::marker::PhantomData;

use tilewright_compiler::Initial;
use tilewright_runtime::{Element, Float, Result, fail};

/// The first contents of a tensor. Slices, arrays and `Vec`s of elements in row-major order convert to it, and so
/// does the one element of a scalar.
///
/// Random contents depend only on [`Options::seed`](crate::Options::seed) and the tensor's name. For numbers that are
/// new in each run, see [`Tensor::normal_like`](crate::Tensor::normal_like).
#[derive(Clone, Debug)]
pub struct Init<T>(pub(crate) Recipe, PhantomData<T>);

/// First contents for a tensor whose shape is not yet known.
#[derive(Clone, Debug)]
pub(crate) enum Recipe {
    Plain(Initial),
    /// With a standard deviation of `gain / sqrt(fan)`.
    Scaled {
        gain: f32,
        fan: Fan,
        is_uniform: bool,
    },
    Orthogonal {
        gain: f32,
    },
}

/// For a weight of `[outputs, inputs, kernel…]`: how many terms one result has, or the mean of that and the number of
/// results that one input reaches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fan {
    In,
    Mean,
}

impl Recipe {
    pub fn for_shape(self, shape: &[usize]) -> Result<Initial> {
        let size = |sizes: &[usize]| sizes.iter().fold(1usize, |all, &size| all.saturating_mul(size));
        Ok(match (self, shape) {
            (Self::Plain(initial), _) => initial,
            (Self::Orthogonal { gain }, &[rows, _, ..]) => {
                Initial::Orthogonal { rows, columns: size(&shape[1..]), gain }
            }
            (Self::Scaled { gain, fan, is_uniform }, &[outputs, inputs, ref kernel @ ..]) => {
                let channels = match fan {
                    Fan::In => inputs as f32,
                    Fan::Mean => (inputs as f32 + outputs as f32) / 2.0,
                };
                let deviation = gain / (channels * size(kernel) as f32).max(1.0).sqrt();
                if is_uniform {
                    Initial::Uniform { bound: 3f32.sqrt() * deviation }
                } else {
                    Initial::Normal { deviation }
                }
            }
            _ => fail!(Graph, "this initialiser needs a weight of at least two axes, but the shape is {shape:?}"),
        })
    }
}

impl<T: Element> Init<T> {
    fn plain(initial: Initial) -> Self {
        Self(Recipe::Plain(initial), PhantomData)
    }

    /// Zeros.
    pub fn zeros() -> Self {
        Self::plain(Initial::Zeros)
    }
}

impl<T: Float> Init<T> {
    /// The same number in every element.
    pub fn fill(value: f32) -> Self {
        Self::plain(Initial::Fill(value))
    }

    /// Drawn evenly from between `-bound` and `bound`.
    pub fn uniform(bound: f32) -> Self {
        Self::plain(Initial::Uniform { bound })
    }

    /// Drawn from a normal distribution around zero, with this standard deviation.
    pub fn normal(deviation: f32) -> Self {
        Self::plain(Initial::Normal { deviation })
    }

    /// Drawn evenly from between `low` and `high`.
    pub fn between(low: f32, high: f32) -> Self {
        Self::plain(Initial::Between { low, high })
    }

    /// Drawn from a normal distribution around `mean`.
    pub fn normal_around(mean: f32, deviation: f32) -> Self {
        Self::plain(Initial::Truncated { mean, deviation, reach: f32::INFINITY })
    }

    /// As [`normal`](Self::normal), where what falls beyond `-bound` and `bound` is drawn again.
    pub fn truncated_normal(deviation: f32, bound: f32) -> Self {
        Self::plain(Initial::Truncated { mean: 0.0, deviation, reach: bound })
    }

    /// Glorot's: drawn evenly, with a standard deviation of `gain × sqrt(2 / (fan in + fan out))`.
    pub fn xavier_uniform(gain: f32) -> Self {
        Self(Recipe::Scaled { gain, fan: Fan::Mean, is_uniform: true }, PhantomData)
    }

    /// As [`xavier_uniform`](Self::xavier_uniform), from a normal distribution.
    pub fn xavier_normal(gain: f32) -> Self {
        Self(Recipe::Scaled { gain, fan: Fan::Mean, is_uniform: false }, PhantomData)
    }

    /// He's: drawn evenly, with a standard deviation of `gain / sqrt(fan in)`. Before a ReLU, the gain is `sqrt(2)`.
    pub fn kaiming_uniform(gain: f32) -> Self {
        Self(Recipe::Scaled { gain, fan: Fan::In, is_uniform: true }, PhantomData)
    }

    /// As [`kaiming_uniform`](Self::kaiming_uniform), from a normal distribution.
    pub fn kaiming_normal(gain: f32) -> Self {
        Self(Recipe::Scaled { gain, fan: Fan::In, is_uniform: false }, PhantomData)
    }

    /// A random orthogonal matrix times `gain`, with all axes after the first taken as one.
    pub fn orthogonal(gain: f32) -> Self {
        Self(Recipe::Orthogonal { gain }, PhantomData)
    }
}

impl<T: Element> From<&[T]> for Init<T> {
    fn from(elements: &[T]) -> Self {
        Self::plain(Initial::Bytes(bytemuck::cast_slice::<T, u8>(elements).into()))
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
