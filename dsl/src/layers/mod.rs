//! Layers, with PyTorch's parameter names, layouts and initial values.
//!
//! Parameters are `f32`. A layer computes in its input's type, so a cast at a model's entrance gives mixed precision.

mod attention;
mod cache;
mod conv;
mod embedding;
mod grouped_attention;
mod linear;
pub(crate) mod module;
mod norm;
pub(crate) mod quantised;
mod recurrent;
mod rotary;
pub(crate) mod ties;
mod window;

pub use attention::{Attention, MultiHeadAttention, MultiHeadAttentionOf};
pub use cache::{CachedLayer, Extension, KeyValueCache};
pub use conv::{
    Conv1d, Conv2d, Conv3d, ConvOf, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeOf,
    DepthwiseConv1d, DepthwiseConv2d, DepthwiseConv3d,
};
pub use embedding::{Embedding, EmbeddingOf};
pub use grouped_attention::{GroupedAttention, GroupedAttentionOf};
pub use linear::{Linear, LinearOf};
pub use norm::{BatchNorm, BatchNormOf, GroupNorm, GroupNormOf, LayerNorm, LayerNormOf, Mode, RmsNorm, RmsNormOf};
pub use recurrent::{
    Bidirectional, Cell, Direction, Forward, Gate, Gru, GruCell, GruOf, Lstm, LstmCell, LstmOf, Recurrence,
    RecurrentOf, RecurrentState, Reverse, Rnn, RnnCell, RnnOf,
};
pub use rotary::{Rotary, rotary_frequencies};
use tilewright_compiler::Initial;
pub use tilewright_compiler::nn::activation::Activation;
pub use tilewright_compiler::ops::conv::PaddingMode;
use tilewright_runtime::{DType, Result};
pub use window::{Causal, Pad, Padding, Same, Stride, Striding, Unit, Valid};

use crate::Tensor;
use crate::layers::module::{ParameterList, Scope};
use crate::shape::dim::Sizes;
use crate::tensor::handle::Handle;

/// A weight, and perhaps a bias.
#[derive(Clone, Copy, Debug)]
struct Affine {
    weight: Handle,
    bias: Option<Handle>,
}

impl Affine {
    const NEW: Self = Self { weight: Handle::UNATTACHED, bias: Some(Handle::UNATTACHED) };

    /// Makes the variables. Both start within `1 / sqrt(fan in)` of zero.
    fn register(&mut self, scope: &Scope<'_>, describe: impl Fn(&Sizes) -> Result<AffineShape>) {
        scope.matrix("weight", &mut self.weight, |sizes| {
            let shape = describe(sizes)?;
            let initial = shape.initial();
            Ok((shape.weight, initial))
        });
        if let Some(bias) = &mut self.bias {
            scope.variable("bias", bias, |sizes| describe(sizes).map(|shape| (vec![shape.outputs], shape.initial())));
        }
    }

    fn parameters(self, list: &mut ParameterList) {
        list.matrix(self.weight);
        if let Some(bias) = self.bias {
            list.push(bias);
        }
    }
}

/// Zeros in place of the bias that a layer with this weight does not have.
#[track_caller]
fn no_bias<S>(weight: Handle) -> Tensor<f32, S> {
    Tensor::build("bias", &[weight], |graph, x| graph.zeros(DType::F32, &[graph.shape(x[0])[0]]))
}

struct AffineShape {
    weight: Vec<usize>,
    /// The size of the bias.
    outputs: usize,
}

impl AffineShape {
    fn initial(&self) -> Initial {
        let fan_in: f32 = self.weight[1..].iter().map(|&size| size as f32).product();
        Initial::Uniform { bound: if fan_in == 0.0 { 0.0 } else { fan_in.sqrt().recip() } }
    }
}

/// Implements `Clone`, `Debug` and the defaults for a layer. A derive would require them of its dimensions too.
macro_rules! plain_value {
    ($name:ident [$($generics:tt)*] [$($arguments:tt)*]) => {
        impl<$($generics)*> Clone for $name<$($arguments)*> {
            fn clone(&self) -> Self {
                Self { ..*self }
            }
        }

        impl<$($generics)*> std::fmt::Debug for $name<$($arguments)*> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("weight", &self.weight()).finish_non_exhaustive()
            }
        }

        impl<$($generics)*> Default for $name<$($arguments)*> {
            fn default() -> Self {
                Self::new()
            }
        }

        impl<$($generics)*> $crate::DefaultModule for $name<$($arguments)*> {
            fn default_module() -> Self {
                Self::new()
            }
        }
    };
}
use plain_value;
