//! The attention layer with a projection each for its queries, keys and values.

use std::marker::PhantomData;

use tilewright_runtime::Float;

use super::attention::{head_width, split_heads};
use super::{Affine, AffineShape, Attention, Extension, plain_value};
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyDim, AnyShape, Const, Dim};
use crate::tensor::product::Product;
use crate::{Module, Tensor};

/// A [`GroupedAttentionOf`] with constant widths.
pub type GroupedAttention<const D: usize, const HEADS: usize, const KEY_HEADS: usize = HEADS, const MEMORY: usize = D> =
    GroupedAttentionOf<Const<D>, HEADS, KEY_HEADS, Const<MEMORY>>;

/// Attention from sequences of width `D` to a memory of width `M`, in which `HEADS` heads share `KEY_HEADS` heads of
/// keys and values.
///
/// Its projections are named as in Hugging Face's Llama: `q_proj`, `k_proj`, `v_proj` and `o_proj`.
pub struct GroupedAttentionOf<D, const HEADS: usize, const KEY_HEADS: usize = HEADS, M = D> {
    /// In the order of [`NAMES`].
    projections: [Affine; 4],
    widths: PhantomData<fn() -> (D, M)>,
}

const NAMES: [&str; 4] = ["q_proj", "k_proj", "v_proj", "o_proj"];

impl<D: Dim, const HEADS: usize, const KEY_HEADS: usize, M: Dim> GroupedAttentionOf<D, HEADS, KEY_HEADS, M> {
    /// With biases.
    pub fn new() -> Self {
        Self { projections: [Affine::NEW; 4], widths: PhantomData }
    }

    /// Drops the biases.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        self.projections.iter_mut().for_each(|projection| projection.bias = None);
        self
    }

    /// The weight of the queries. [`Parameters`](crate::Parameters) gives the others by name.
    pub fn weight(&self) -> Tensor<f32, (D, D)> {
        Tensor::new(self.projections[0].weight)
    }

    /// Lets `x` attend to `memory`.
    #[track_caller]
    pub fn cross<T: Float, B: Dim, Q: Dim, K: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        memory: Tensor<T, (B, K, M)>,
        attention: &Attention,
    ) -> Tensor<T, (B, Q, D)> {
        let [queries, keys, values] = self.heads(x.retyped(), memory.retyped());
        self.merged(attention.apply_any(queries, keys, values), x)
    }

    /// The queries of `x`, and the keys and the values of `memory`.
    #[track_caller]
    fn heads<T: Float>(&self, x: Tensor<T, AnyShape>, memory: Tensor<T, AnyShape>) -> [Tensor<T, AnyShape>; 3] {
        let [of_queries, of_keys, of_values, _] = self.projections;
        [
            split_heads(project(x, of_queries), HEADS),
            split_heads(project(memory, of_keys), KEY_HEADS),
            split_heads(project(memory, of_values), KEY_HEADS),
        ]
    }

    /// The last projection of the `heads` that `x` has got.
    #[track_caller]
    fn merged<T: Float, B: Dim, Q: Dim>(
        &self,
        heads: Tensor<T, AnyShape>,
        x: Tensor<T, (B, Q, D)>,
    ) -> Tensor<T, (B, Q, D)> {
        let [.., of_result] = self.projections;
        project(heads.swap_axes::<1, 2>().reshape_to(&x.shape()), of_result).retyped()
    }

    /// As [`cross`](Self::cross), for shapes that only the graph checks.
    #[track_caller]
    pub fn cross_any<T: Float>(
        &self,
        x: Tensor<T, AnyShape>,
        memory: Tensor<T, AnyShape>,
        attention: &Attention,
    ) -> Tensor<T, AnyShape> {
        let x = x.fit::<(AnyDim, AnyDim, AnyDim)>().retyped::<(AnyDim, AnyDim, D)>();
        self.cross(x, memory.fit::<(AnyDim, AnyDim, AnyDim)>().retyped::<(AnyDim, AnyDim, M)>(), attention).retyped()
    }
}

impl<D: Dim, const HEADS: usize, const KEY_HEADS: usize> GroupedAttentionOf<D, HEADS, KEY_HEADS, D> {
    /// Lets a sequence attend to itself.
    #[track_caller]
    pub fn forward<T: Float, B: Dim, Q: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        attention: &Attention,
    ) -> Tensor<T, (B, Q, D)> {
        self.cross(x, x, attention)
    }

    /// As [`forward`](Self::forward), for the `new` positions of a cache. Their keys and values go to its `layer`.
    #[track_caller]
    pub fn forward_cached<T: Float, C: Float, B: Dim, Q: Dim, W: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        attention: &Attention,
        new: &Extension<C, B, Const<KEY_HEADS>, W, Q>,
        layer: usize,
    ) -> Tensor<T, (B, Q, D)> {
        let [queries, keys, values] = self.heads(x.retyped(), x.retyped());
        self.merged(attention.cached(queries.handle, new.store_any(layer, keys, values).handles), x)
    }

    /// As [`forward`](Self::forward), for a shape that only the graph checks.
    #[track_caller]
    pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>, attention: &Attention) -> Tensor<T, AnyShape> {
        self.cross_any(x, x, attention)
    }
}

#[track_caller]
fn project<T: Float>(x: Tensor<T, AnyShape>, projection: Affine) -> Tensor<T, AnyShape> {
    let weight = Tensor::<f32, AnyShape>::new(projection.weight).transpose();
    Product::new(x, weight).plus(projection.bias).matmul("attention")
}

impl<D: Dim, const HEADS: usize, const KEY_HEADS: usize, M: Dim> Module for GroupedAttentionOf<D, HEADS, KEY_HEADS, M> {
    fn __register(&mut self, scope: &Scope<'_>) {
        for (name, projection) in NAMES.into_iter().zip(&mut self.projections) {
            projection.register(&scope.within(name), |sizes| {
                let widths = sizes.required::<(D, M)>()?;
                let key_width = KEY_HEADS * head_width(widths[0], HEADS, KEY_HEADS)?;
                let weight =
                    if matches!(name, "k_proj" | "v_proj") { vec![key_width, widths[1]] } else { vec![widths[0]; 2] };
                Ok(AffineShape { outputs: weight[0], weight })
            });
        }
    }

    fn __parameters(&self, list: &mut ParameterList) {
        self.projections.iter().for_each(|projection| projection.parameters(list));
    }
}

plain_value!(GroupedAttentionOf [D: Dim, const HEADS: usize, const KEY_HEADS: usize, M: Dim] [D, HEADS, KEY_HEADS, M]);
