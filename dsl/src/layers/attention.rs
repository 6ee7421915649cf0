//! Scaled dot-product attention, and the layer around it.

use std::marker::PhantomData;

use tilewright_compiler::Initial;
use tilewright_compiler::ops::attention::Masking;
use tilewright_runtime::{DType, Float, fail};

use super::plain_value;
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyDim, AnyShape, Const, Dim, Shape, Times, dim::Sizes};
use crate::tensor::handle::Handle;
use crate::tensor::product::Product;
use crate::{Module, Tensor};

/// `softmax(q kᵀ / sqrt(width)) v`, with its masks. Both passes take memory that is linear in the lengths.
///
/// A query that may see no key gives zeros, and so do its gradients.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    is_causal: bool,
    scale: Option<f32>,
    masks: Vec<Handle>,
}

impl Attention {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys after a query's own position. Both count from the start.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Replaces `1 / sqrt(width)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides a key from a query where `is_seen` is false. It broadcasts to `[batch, heads, queries, keys]` by NumPy's rule.
    pub fn mask(mut self, is_seen: Tensor<bool, impl Shape>) -> Self {
        self.masks.push(is_seen.handle);
        self
    }

    /// Hides the keys of each sequence for which `is_seen` is false, such as its padding.
    #[track_caller]
    pub fn key_mask(self, is_seen: Tensor<bool, (impl Dim, impl Dim)>) -> Self {
        self.mask(Tensor::<_, AnyShape>::build("key_mask", &[is_seen.handle], |graph, x| {
            graph.unsqueeze(x[0], &[1, 2])
        }))
    }

    /// Attends, in each of `H` heads, from `Q` queries to `K` keys and values.
    #[track_caller]
    pub fn apply<T: Float, B: Dim, H: Dim, Q: Dim, K: Dim, D: Dim, E: Dim>(
        &self,
        queries: Tensor<T, (B, H, Q, D)>,
        keys: Tensor<T, (B, H, K, D)>,
        values: Tensor<T, (B, H, K, E)>,
    ) -> Tensor<T, (B, H, Q, E)> {
        self.untyped([queries.handle, keys.handle, values.handle])
    }

    /// As [`apply`](Self::apply), for shapes that only the graph checks.
    #[track_caller]
    pub fn apply_any<T: Float>(
        &self,
        queries: Tensor<T, AnyShape>,
        keys: Tensor<T, AnyShape>,
        values: Tensor<T, AnyShape>,
    ) -> Tensor<T, AnyShape> {
        self.untyped([queries.handle, keys.handle, values.handle])
    }

    #[track_caller]
    fn untyped<T, S>(&self, operands: [Handle; 3]) -> Tensor<T, S> {
        Tensor::build("attention", &[&operands[..], &self.masks].concat(), |graph, x| {
            let both = |all: &[_]| {
                graph.map_one(all, DType::Bool, |builder, x| x[1..].iter().fold(x[0], |a, &b| builder.both(a, b)))
            };
            let mask = Some(&x[3..]).filter(|masks| !masks.is_empty()).map(both).transpose()?;
            let masking =
                Masking { mask, is_causal: self.is_causal, round: Some(graph.dtype(x[0])), ..Masking::default() };
            graph.attention([x[0], x[1], x[2]], masking, self.scale)
        })
    }
}

/// A [`MultiHeadAttentionOf`] with a constant width.
pub type MultiHeadAttention<const D: usize, const HEADS: usize> = MultiHeadAttentionOf<Const<D>, HEADS>;

/// Projects sequences of `[batch, positions, D]` to `HEADS` heads, attends, and projects back.
pub struct MultiHeadAttentionOf<D, const HEADS: usize> {
    input_weight: Handle,
    input_bias: Handle,
    output_weight: Handle,
    output_bias: Handle,
    width: PhantomData<fn() -> D>,
}

impl<D: Dim, const HEADS: usize> MultiHeadAttentionOf<D, HEADS> {
    /// A layer that is not yet in any graph.
    pub fn new() -> Self {
        Self {
            input_weight: Handle::UNATTACHED,
            input_bias: Handle::UNATTACHED,
            output_weight: Handle::UNATTACHED,
            output_bias: Handle::UNATTACHED,
            width: PhantomData,
        }
    }

    /// The weights of the queries, the keys and the values, one under the other.
    pub fn weight(&self) -> Tensor<f32, (Times<3, D>, D)> {
        Tensor::new(self.input_weight)
    }

    /// Their biases.
    pub fn bias(&self) -> Tensor<f32, (Times<3, D>,)> {
        Tensor::new(self.input_bias)
    }

    /// The weight of the last projection.
    pub fn output_weight(&self) -> Tensor<f32, (D, D)> {
        Tensor::new(self.output_weight)
    }

    /// Its bias.
    pub fn output_bias(&self) -> Tensor<f32, (D,)> {
        Tensor::new(self.output_bias)
    }

    /// Lets a sequence attend to itself.
    #[track_caller]
    pub fn forward<T: Float, B: Dim, Q: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        attention: &Attention,
    ) -> Tensor<T, (B, Q, D)> {
        self.cross(x, x, attention)
    }

    /// As [`forward`](Self::forward), for a shape that only the graph checks.
    #[track_caller]
    pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>, attention: &Attention) -> Tensor<T, AnyShape> {
        let x = x.fit::<(AnyDim, AnyDim, AnyDim)>();
        self.forward(x.retyped::<(AnyDim, AnyDim, D)>(), attention).retyped()
    }

    /// Lets `x` attend to `memory`.
    #[track_caller]
    pub fn cross<T: Float, B: Dim, Q: Dim, K: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        memory: Tensor<T, (B, K, D)>,
        attention: &Attention,
    ) -> Tensor<T, (B, Q, D)> {
        let width = self.output_bias().shape().iter().product::<usize>();
        let mut heads = [x.handle, memory.handle, memory.handle];
        for (index, source) in heads.iter_mut().enumerate() {
            let part = index * width..(index + 1) * width;
            let weight = self.weight().slice_range(0, part.clone()).transpose();
            let bias = self.bias().slice_range(0, part);
            let projected = Product::new(Tensor::<T, AnyShape>::new(*source), weight)
                .plus(Some(bias.handle))
                .matmul::<T, AnyShape>("attention");
            *source = Handle::build("attention", &[projected.handle], |state, x| {
                let shape = [&state.graph.shape(x[0])[..2], &[HEADS, width / HEADS]].concat();
                let split = state.graph.reshape(x[0], &shape)?;
                state.graph.move_axis(split, 2, 1)
            });
        }
        let merged = attention.untyped::<T, AnyShape>(heads).swap_axes::<1, 2>().reshape_to(&x.shape());
        Product::new(merged, self.output_weight().transpose()).plus(Some(self.output_bias)).matmul("attention")
    }
}

impl<D: Dim, const HEADS: usize> Module for MultiHeadAttentionOf<D, HEADS> {
    fn __register(&mut self, scope: &Scope<'_>) {
        let width = |sizes: &Sizes| {
            let width = sizes.required::<(D,)>()?[0];
            if HEADS == 0 || width == 0 || !width.is_multiple_of(HEADS) {
                fail!(Graph, "a width of {width} does not make {HEADS} equal heads");
            }
            Ok(width)
        };
        let uniform = |gain: f32, width: usize| Initial::Uniform { bound: (gain / width as f32).sqrt() };
        scope.variable("in_proj_weight", &mut self.input_weight, |sizes| {
            width(sizes).map(|width| (vec![width.saturating_mul(3), width], uniform(1.5, width)))
        });
        scope.variable("in_proj_bias", &mut self.input_bias, |sizes| {
            width(sizes).map(|width| (vec![width.saturating_mul(3)], Initial::Zeros))
        });
        scope.variable("out_proj.weight", &mut self.output_weight, |sizes| {
            width(sizes).map(|width| (vec![width, width], uniform(1.0, width)))
        });
        scope.variable("out_proj.bias", &mut self.output_bias, |sizes| {
            width(sizes).map(|width| (vec![width], Initial::Zeros))
        });
    }

    fn __parameters(&self, list: &mut ParameterList) {
        for handle in [self.input_weight, self.input_bias, self.output_weight, self.output_bias] {
            list.push(handle);
        }
    }
}

plain_value!(MultiHeadAttentionOf [D: Dim, const HEADS: usize] [D, HEADS]);
