//! The general convolution, of any rank.

use tilewright_codelets::expr::Binary;
use tilewright_compiler::ops::conv::{self, ConvShape, Pass};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use crate::Tensor;
use crate::handle::Handle;
use crate::shape::{AnyShape, Shape};

/// What a [`Convolution`] does along one spatial axis.
///
/// The input and the kernel are each truncated, dilated, padded with zeros and flipped, in that order. They are
/// correlated, and the result is truncated, strided and padded. None of this costs arithmetic or a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Window(pub(crate) conv::Window);

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $kind:ty),*) => $($field:ident).+ = $value:expr;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $($argument: $kind),*) -> Self {
            self.0.$($field).+ = $value;
            self
        }
    )*};
}

impl Window {
    /// A stride of 1, and no padding or other transform.
    pub fn new() -> Self {
        Self::default()
    }

    settings! {
        /// Drops elements at the ends of the input.
        input_truncation(lower: usize, upper: usize) => input.truncation = [lower, upper];
        /// Puts `dilation - 1` zeros between the elements of the input.
        input_dilation(dilation: usize) => input.dilation = dilation;
        /// Adds zeros at the ends of the input.
        input_padding(lower: usize, upper: usize) => input.padding = [lower, upper];
        /// Reverses the padded input.
        flip_input(flip: bool) => input.flip = flip;
        /// Drops elements at the ends of the kernel.
        kernel_truncation(lower: usize, upper: usize) => kernel.truncation = [lower, upper];
        /// Puts `dilation - 1` zeros between the elements of the kernel.
        kernel_dilation(dilation: usize) => kernel.dilation = dilation;
        /// Adds zeros at the ends of the kernel.
        kernel_padding(lower: usize, upper: usize) => kernel.padding = [lower, upper];
        /// Reverses the padded kernel.
        flip_kernel(flip: bool) => kernel.flip = flip;
        /// Drops elements at the ends of the result, before the stride.
        output_truncation(lower: usize, upper: usize) => output_truncation = [lower, upper];
        /// Keeps every so many elements of the result.
        stride(stride: usize) => stride = stride;
        /// Adds zeros at the ends of the result, after the stride.
        output_padding(lower: usize, upper: usize) => output_padding = [lower, upper];
    }

    /// The size of the result along this axis, or the reason why there is none.
    pub fn output_size(&self, input: usize, kernel: usize) -> Result<usize> {
        Ok(conv::Axis::new(self.0, input, kernel)?.output)
    }
}

/// A convolution with every transform, for what the typed layers do not cover.
///
/// Inputs are `[batch, channels, field…]`, and weights are `[output channels, input channels of a group, kernel…]`.
/// An `f32` operand beside a 16-bit one is rounded to that type. Sums are `f32`, and each pass is differentiable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Convolution {
    windows: Vec<conv::Window>,
    groups: usize,
}

impl Convolution {
    /// With one window for each spatial axis, and one group.
    pub fn new(windows: impl IntoIterator<Item = Window>) -> Self {
        Self { windows: windows.into_iter().map(|window| window.0).collect(), groups: 1 }
    }

    /// Splits the channels into groups that do not mix.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The output.
    #[track_caller]
    pub fn forward<U: Float>(
        &self,
        input: Tensor<impl Float, impl Shape>,
        weights: Tensor<impl Float, impl Shape>,
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Forward, &[input.handle, weights.handle], &[])
    }

    /// The output, with a bias for each channel added before the one rounding.
    #[track_caller]
    pub fn forward_with_bias<U: Float>(
        &self,
        input: Tensor<impl Float, impl Shape>,
        weights: Tensor<impl Float, impl Shape>,
        bias: Tensor<impl Float, impl Shape>,
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Forward, &[input.handle, weights.handle, bias.handle], &[])
    }

    /// The gradient of an input of `input_shape`. This is the transposed convolution.
    #[track_caller]
    pub fn input_gradient<U: Float>(
        &self,
        output_gradient: Tensor<impl Float, impl Shape>,
        weights: Tensor<impl Float, impl Shape>,
        input_shape: &[usize],
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Input, &[output_gradient.handle, weights.handle], input_shape)
    }

    /// The gradient of weights of `weights_shape`.
    #[track_caller]
    pub fn weights_gradient<U: Float>(
        &self,
        input: Tensor<impl Float, impl Shape>,
        output_gradient: Tensor<impl Float, impl Shape>,
        weights_shape: &[usize],
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Weights, &[input.handle, output_gradient.handle], weights_shape)
    }

    /// `handles` are the pass's two operands, and perhaps a bias. `result` is the shape of a gradient.
    #[track_caller]
    pub(crate) fn apply<U: Float, S: Shape>(&self, pass: Pass, handles: &[Handle], result: &[usize]) -> Tensor<U, S> {
        Tensor::build("convolution", handles, |graph, values| {
            let [first, second] = [0, 1].map(|index| graph.shape(values[index]));
            let (input, weights) = match pass {
                Pass::Forward => (first, second),
                Pass::Input => (result, second),
                Pass::Weights => (first, result),
            };
            let shape = ConvShape::new(input, weights, self.groups, &self.windows)?;
            let (operands, round) = ([values[0], values[1]], narrower(graph.dtype(values[0]), graph.dtype(values[1])));
            let Some(&bias) = values.get(2) else { return graph.conv(shape, pass, operands, round, U::DTYPE) };
            let sums = graph.conv(shape, pass, operands, round, DType::F32)?;
            let bias = along_channels(graph, bias, sums)?;
            graph.map_one(&[sums, bias], U::DTYPE, |builder, x| builder.binary(Binary::Add, x[0], x[1]))
        })
    }
}

/// The type that a product rounds its operands to.
pub(crate) fn narrower(a: DType, b: DType) -> DType {
    match (a, b) {
        (DType::F32, other) | (other, DType::F32) => other,
        _ if a == b => a,
        _ => DType::F32,
    }
}

/// Shapes a vector so that it broadcasts along axis 1 of `tensor`.
pub(crate) fn along_channels(graph: &mut compiler::Graph, vector: Value, tensor: Value) -> Result<Value> {
    let (own, shape) = (graph.shape(vector), graph.shape(tensor));
    if shape.get(1..2) != Some(own) {
        fail!(
            Graph,
            "{} is {own:?}, but there must be one value for each channel of {shape:?}",
            graph.describe(vector)
        );
    }
    graph.unsqueeze(vector, &(1..shape.len() - 1).collect::<Vec<_>>())
}
