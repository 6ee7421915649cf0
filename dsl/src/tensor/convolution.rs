//! The general convolution, of any rank.

use tilewright_compiler::ops::conv::{self, Conv, ConvShape, Pass};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};
use tilewright_session::plan::plan_convolution;

use crate::layers::PaddingMode;
use crate::plan::{Constraints, Plan};
use crate::shape::{AnyShape, Shape};
use crate::tensor::product::{Product, rounding};
use crate::{Factor, Options, Tensor};

/// What a [`Convolution`] does along one spatial axis.
///
/// The input and the kernel are each truncated, dilated, padded and flipped, in that order. They are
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
        /// Adds elements at the ends of the input.
        input_padding(lower: usize, upper: usize) => input.padding = [lower, upper];
        /// Sets what those elements are. The default is zeros, and no other goes with a truncated or dilated input.
        padding_mode(mode: PaddingMode) => input.mode = mode;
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
/// Operands may also be 8-bit floats, with or without a scale.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Convolution {
    windows: Vec<conv::Window>,
    groups: usize,
    constraints: [conv::Constraints; 3],
}

impl Convolution {
    /// With one window for each spatial axis, and one group.
    pub fn new(windows: impl IntoIterator<Item = Window>) -> Self {
        Self {
            windows: windows.into_iter().map(|window| window.0).collect(),
            groups: 1,
            constraints: Default::default(),
        }
    }

    /// Splits the channels into groups that do not mix.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Fixes parts of one pass's plan. They hold too where that pass arises as a gradient.
    #[must_use]
    pub fn constrain(mut self, pass: Pass, constraints: Constraints) -> Self {
        self.constraints[pass as usize] = constraints.0;
        self
    }

    /// The output.
    #[track_caller]
    pub fn forward<U: Float>(&self, input: impl Factor, weights: impl Factor) -> Tensor<U, AnyShape> {
        self.apply(Pass::Forward, Product::new(input, weights), &[])
    }

    /// The output, with a bias for each channel added before the one rounding.
    #[track_caller]
    pub fn forward_with_bias<U: Float>(
        &self,
        input: impl Factor,
        weights: impl Factor,
        bias: Tensor<impl Float, impl Shape>,
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Forward, Product::new(input, weights).plus(Some(bias.handle)), &[])
    }

    /// The gradient of an input of `input_shape`. This is the transposed convolution.
    #[track_caller]
    pub fn input_gradient<U: Float>(
        &self,
        output_gradient: impl Factor,
        weights: impl Factor,
        input_shape: &[usize],
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Input, Product::new(output_gradient, weights), input_shape)
    }

    /// The gradient of weights of `weights_shape`.
    #[track_caller]
    pub fn weights_gradient<U: Float>(
        &self,
        input: impl Factor,
        output_gradient: impl Factor,
        weights_shape: &[usize],
    ) -> Tensor<U, AnyShape> {
        self.apply(Pass::Weights, Product::new(input, output_gradient), weights_shape)
    }

    /// Plans one pass ahead of compiling, which then finds the plan in the cache.
    ///
    /// `types` are those of the pass's two operands. A layer without elements needs no plan.
    pub fn plan(
        &self,
        pass: Pass,
        input_shape: &[usize],
        weights_shape: &[usize],
        types: [DType; 2],
        options: &Options,
    ) -> Result<Option<Plan>> {
        if !types.iter().all(|dtype| dtype.is_float() && !dtype.is_wide()) {
            fail!(Graph, "a convolution needs floats, not {} and {}", types[0], types[1]);
        }
        let request = self.pass(pass, input_shape, weights_shape, rounding(types))?.request(types);
        request.check_size()?;
        (!request.is_empty()).then(|| plan_convolution(&request, options)).transpose()
    }

    fn pass(&self, pass: Pass, input: &[usize], weights: &[usize], round: DType) -> Result<Conv> {
        let mut conv = Conv::new(ConvShape::new(input, weights, self.groups, &self.windows)?, pass, round);
        conv.constraints = self.constraints;
        Ok(conv)
    }

    /// Records one pass. `result` is the shape of the gradient that it computes, and is unused in the forward pass.
    #[track_caller]
    pub(crate) fn apply<U: Float, S: Shape>(&self, pass: Pass, product: Product, result: &[usize]) -> Tensor<U, S> {
        product.build("convolution", along_channels, |graph, operands, round, dtype| {
            let [first, second] = operands.map(|operand| graph.shape(operand));
            let (input, weights) = match pass {
                Pass::Forward => (first, second),
                Pass::Input => (result, second),
                _ => (first, result),
            };
            graph.conv(self.pass(pass, input, weights, round)?, operands, dtype)
        })
    }
}

/// Shapes a vector so that it broadcasts along axis 1 of `tensor`.
pub(crate) fn along_channels(graph: &mut compiler::Graph, vector: Value, tensor: Value) -> Result<Value> {
    let channels = graph.shape(vector);
    let shape = graph.shape(tensor);
    if shape.get(1..2) != Some(channels) {
        fail!(
            Graph,
            "{} is {channels:?}, but there must be one value for each channel of {shape:?}",
            graph.describe(vector)
        );
    }
    graph.unsqueeze(vector, &(1..shape.len() - 1).collect::<Vec<_>>())
}
