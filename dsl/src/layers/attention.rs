//! Scaled dot-product attention, and the layer around it.

use std::marker::PhantomData;

use tilewright_codelets::expr::{Binary, Op};
use tilewright_compiler::ops::attention::{CachedHeads, Masking};
use tilewright_compiler::{self as compiler, Initial, Value};
use tilewright_runtime::{DType, Float, Integer, Result, fail};

use super::{Affine, CachedLayer, Extension, Mode, no_bias, plain_value};
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyDim, AnyShape, Const, Dim, Shape, Times, dim::Sizes};
use crate::tensor::handle::Handle;
use crate::tensor::product::Product;
use crate::tensor::random::{dropout, drops};
use crate::{Module, Tensor};

/// `softmax(q kᵀ / sqrt(width)) v`, with its masks. A query that may see no key gives zeros, and so do its gradients.
///
/// Both passes take memory that is linear in the lengths. Dropout, a bias that learns and a second derivative each keep
/// all scores, whose memory is quadratic.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    is_causal: bool,
    window: Option<usize>,
    starts: Option<Handle>,
    lengths: Option<Handle>,
    scale: Option<f32>,
    masks: Vec<Handle>,
    biases: Vec<Handle>,
    dropout: Option<(f32, Mode)>,
}

impl Attention {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys after a query's own position. The first query stands at 0, unless it is
    /// [`starting_at`](Self::starting_at) another, or reads a cache.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Hides the keys that are `size` or more positions before a query's own, as a sliding window does.
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// Puts the first query at this position among the keys: a scalar, or one for each sequence.
    pub fn starting_at(self, positions: Tensor<impl Integer, impl Shape>) -> Self {
        Self { starts: Some(positions.handle), ..self }
    }

    /// Reads only so many keys and values: a scalar, or a number for each sequence. The rest cost no time, and may hold
    /// anything. A number above the keys makes the run fail.
    pub fn key_lengths(self, lengths: Tensor<impl Integer, impl Shape>) -> Self {
        Self { lengths: Some(lengths.handle), ..self }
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

    /// Adds `bias` to the scaled scores. It broadcasts as a [`mask`](Self::mask) does, and may learn.
    pub fn bias(mut self, bias: Tensor<impl Float, impl Shape>) -> Self {
        self.biases.push(bias.handle);
        self
    }

    /// Applies [`Tensor::dropout`] to the weights of the values.
    pub fn dropout(self, chance: f32, mode: Mode) -> Self {
        Self { dropout: Some((chance, mode)), ..self }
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

    /// As [`apply`](Self::apply), where each of `G` heads of keys and values serves `H / G` consecutive heads of queries.
    #[track_caller]
    pub fn apply_grouped<T: Float, B: Dim, H: Dim, G: Dim, Q: Dim, K: Dim, D: Dim, E: Dim>(
        &self,
        queries: Tensor<T, (B, H, Q, D)>,
        keys: Tensor<T, (B, G, K, D)>,
        values: Tensor<T, (B, G, K, E)>,
    ) -> Tensor<T, (B, H, Q, E)> {
        self.untyped([queries.handle, keys.handle, values.handle])
    }

    /// As [`apply_grouped`](Self::apply_grouped), for shapes that only the graph checks.
    #[track_caller]
    pub fn apply_any<T: Float>(
        &self,
        queries: Tensor<T, AnyShape>,
        keys: Tensor<T, AnyShape>,
        values: Tensor<T, AnyShape>,
    ) -> Tensor<T, AnyShape> {
        self.untyped([queries.handle, keys.handle, values.handle])
    }

    /// As [`apply_grouped`](Self::apply_grouped), over what a layer of a cache holds. The cache says where the queries
    /// stand, and masks have a column for each position of its capacity.
    ///
    /// A query gets the same bits whether it comes alone or with others. There is no gradient and no dropout.
    #[track_caller]
    pub fn apply_cached<T: Float, B: Dim, H: Dim, G: Dim, Q: Dim, D: Dim>(
        &self,
        queries: Tensor<T, (B, H, Q, D)>,
        held: CachedLayer<B, G, D>,
    ) -> Tensor<T, (B, H, Q, D)> {
        self.cached(queries.handle, held.handles)
    }

    #[track_caller]
    pub(super) fn cached<T, S>(&self, queries: Handle, held: [Handle; 3]) -> Tensor<T, S> {
        Tensor::build("attention", &[&[queries], &held[..], &self.masks, &self.biases].concat(), |graph, x| {
            if self.starts.or(self.lengths).is_some() || self.dropping()?.is_some() {
                fail!(Graph, "a cache has its own positions and lengths, and takes no dropout");
            }
            let masking = Masking { live: Some(x[3]), ..self.masking(graph, x[0], &x[4..])? };
            // Products in bf16 must not round a cache that is more exact.
            let masking = Masking { round: masking.round.filter(|&round| round == graph.dtype(x[1])), ..masking };
            graph.cached_attention(x[0], CachedHeads { keys: x[1], values: x[2] }, masking, self.scale)
        })
    }

    /// The chance of dropout, if there is any.
    fn dropping(&self) -> Result<Option<f32>> {
        self.dropout.map_or(Ok(None), |(chance, mode)| Ok(drops(chance, mode)?.then_some(chance)))
    }

    /// `values` are those of the masks and of the biases.
    fn masking(&self, graph: &mut compiler::Graph, queries: Value, values: &[Value]) -> Result<Masking> {
        let (masks, biases) = values.split_at(self.masks.len());
        let (mask, round) = (combined_mask(graph, masks, biases)?, Some(graph.dtype(queries)));
        Ok(Masking { mask, is_causal: self.is_causal, window: self.window, round, ..Masking::default() })
    }

    #[track_caller]
    fn untyped<T, S>(&self, operands: [Handle; 3]) -> Tensor<T, S> {
        let live = Vec::from_iter(self.starts.into_iter().chain(self.lengths));
        Tensor::build("attention", &[&operands[..], &live, &self.masks, &self.biases].concat(), |graph, x| {
            let operands = [x[0], x[1], x[2]];
            let (live, masks) = x[3..].split_at(live.len());
            let mut masking = self.masking(graph, x[0], masks)?;
            if let (&[batch, _, keys, _], Some(&first), Some(&last)) = (graph.shape(x[1]), live.first(), live.last()) {
                let mut number = |number: usize| graph.table(1, |_| number).and_then(|one| graph.reshape(one, &[]));
                let starts = if self.starts.is_some() { first } else { number(0)? };
                let lengths = if self.lengths.is_some() { last } else { number(keys)? };
                masking.live = Some(graph.live_lengths(starts, lengths, batch)?);
            }
            let Some(chance) = self.dropping()? else { return graph.attention(operands, masking, self.scale) };
            let weights = graph.attention_weights(operands, masking, self.scale)?;
            let kept = dropout(graph, weights, chance)?;
            let values = graph.repeat_heads(x[2], graph.shape(x[0])[1])?;
            graph.matmul(kept, values, graph.dtype(x[0]), graph.dtype(x[0]))
        })
    }
}

/// Whether all masks show a key; or, with biases, their sum where they do and minus infinity elsewhere.
fn combined_mask(graph: &mut compiler::Graph, masks: &[Value], biases: &[Value]) -> Result<Option<Value>> {
    let both =
        |all: &[_]| graph.map_one(all, DType::Bool, |builder, x| x[1..].iter().fold(x[0], |a, &b| builder.both(a, b)));
    let is_shown = Some(masks).filter(|masks| !masks.is_empty()).map(both).transpose()?;
    let Some((&first, others)) = biases.split_first() else { return Ok(is_shown) };
    let sum = others.iter().try_fold(first, |sum, &bias| graph.binary(Binary::Add, sum, bias))?;
    let Some(is_shown) = is_shown else { return Ok(Some(sum)) };
    let hidden = graph.fill(Op::Constant(f32::NEG_INFINITY.to_bits()), DType::F32, &[])?;
    graph.select(is_shown, sum, hidden).map(Some)
}

/// From `[batch, positions, heads × width]` to `[batch, heads, positions, width]`.
#[track_caller]
pub(super) fn split_heads<T>(x: Tensor<T, AnyShape>, heads: usize) -> Tensor<T, AnyShape> {
    Tensor::build("attention", &[x.handle], |graph, x| {
        let shape = graph.shape(x[0]);
        let split = graph.reshape(x[0], &[shape[0], shape[1], heads, shape[2] / heads])?;
        graph.move_axis(split, 2, 1)
    })
}

pub(super) fn head_width(width: usize, heads: usize, key_heads: usize) -> Result<usize> {
    if heads == 0 || width == 0 || !width.is_multiple_of(heads) {
        fail!(Graph, "a width of {width} does not make {heads} equal heads");
    }
    if key_heads == 0 || !heads.is_multiple_of(key_heads) {
        fail!(Graph, "{heads} heads do not make {key_heads} equal groups");
    }
    Ok(width / heads)
}

/// A [`MultiHeadAttentionOf`] with a constant width.
pub type MultiHeadAttention<const D: usize, const HEADS: usize> = MultiHeadAttentionOf<Const<D>, HEADS>;

/// Projects sequences of `[batch, positions, D]` to `HEADS` heads, attends, and projects back.
pub struct MultiHeadAttentionOf<D, const HEADS: usize> {
    input_weight: Handle,
    output_weight: Handle,
    /// That of the input, and that of the output.
    biases: Option<[Handle; 2]>,
    width: PhantomData<fn() -> D>,
}

impl<D: Dim, const HEADS: usize> MultiHeadAttentionOf<D, HEADS> {
    /// A layer that is not yet in any graph.
    pub fn new() -> Self {
        Self {
            input_weight: Handle::UNATTACHED,
            output_weight: Handle::UNATTACHED,
            biases: Some([Handle::UNATTACHED; 2]),
            width: PhantomData,
        }
    }

    /// Drops the biases.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { biases: None, ..self }
    }

    /// The weights of the queries, the keys and the values, one under the other.
    pub fn weight(&self) -> Tensor<f32, (Times<3, D>, D)> {
        Tensor::new(self.input_weight)
    }

    /// Their biases. They are zeros if the layer has none.
    #[track_caller]
    pub fn bias(&self) -> Tensor<f32, (Times<3, D>,)> {
        if let Some([bias, _]) = self.biases { Tensor::new(bias) } else { no_bias(self.input_weight) }
    }

    /// The weight of the last projection.
    pub fn output_weight(&self) -> Tensor<f32, (D, D)> {
        Tensor::new(self.output_weight)
    }

    /// Its bias, likewise.
    #[track_caller]
    pub fn output_bias(&self) -> Tensor<f32, (D,)> {
        if let Some([_, bias]) = self.biases { Tensor::new(bias) } else { no_bias(self.output_weight) }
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
        self.cross_any(x, x, attention)
    }

    /// Lets `x` attend to `memory`.
    #[track_caller]
    pub fn cross<T: Float, B: Dim, Q: Dim, K: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        memory: Tensor<T, (B, K, D)>,
        attention: &Attention,
    ) -> Tensor<T, (B, Q, D)> {
        self.merged(attention.untyped(self.heads(x, memory)), x)
    }

    /// As [`forward`](Self::forward), for the `new` positions of a cache. Their keys and values go to its `layer`.
    #[track_caller]
    pub fn forward_cached<T: Float, C: Float, B: Dim, Q: Dim, W: Dim>(
        &self,
        x: Tensor<T, (B, Q, D)>,
        attention: &Attention,
        new: &Extension<C, B, Const<HEADS>, W, Q>,
        layer: usize,
    ) -> Tensor<T, (B, Q, D)> {
        let [queries, keys, values] = self.heads(x, x);
        let held = new.store_any::<T>(layer, Tensor::new(keys), Tensor::new(values));
        self.merged(attention.cached(queries, held.handles), x)
    }

    /// The queries of `x`, and the keys and the values of `memory`.
    #[track_caller]
    fn heads<T: Float>(&self, x: Tensor<T, impl Shape>, memory: Tensor<T, impl Shape>) -> [Handle; 3] {
        let width = self.output_weight().shape().pop().unwrap_or_default();
        let mut heads = [x.handle, memory.handle, memory.handle];
        for (index, source) in heads.iter_mut().enumerate() {
            let part = index * width..(index + 1) * width;
            let weight = self.weight().slice_range(0, part.clone()).transpose();
            let bias = if self.biases.is_some() { Some(self.bias().slice_range(0, part).handle) } else { None };
            let projected =
                Product::new(Tensor::<T, AnyShape>::new(*source), weight).plus(bias).matmul::<T, _>("attention");
            *source = split_heads(projected, HEADS).handle;
        }
        heads
    }

    /// The last projection of the `heads` that `x` has got.
    #[track_caller]
    fn merged<T: Float, S: Shape>(&self, heads: Tensor<T, AnyShape>, x: Tensor<T, S>) -> Tensor<T, S> {
        Product::new(heads.swap_axes::<1, 2>().reshape_to(&x.shape()), self.output_weight().transpose())
            .plus(self.biases.map(|[_, bias]| bias))
            .matmul("attention")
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
        self.cross(x, memory.fit::<(AnyDim, AnyDim, AnyDim)>().retyped::<(AnyDim, AnyDim, D)>(), attention).retyped()
    }
}

impl<D: Dim, const HEADS: usize> Module for MultiHeadAttentionOf<D, HEADS> {
    fn __register(&mut self, scope: &Scope<'_>) {
        let width = |sizes: &Sizes| {
            let width = sizes.required::<(D,)>()?[0];
            head_width(width, HEADS, HEADS).map(|_| width)
        };
        let uniform = |gain: f32, width: usize| Initial::Uniform { bound: (gain / width as f32).sqrt() };
        scope.matrix("in_proj_weight", &mut self.input_weight, |sizes| {
            width(sizes).map(|width| (vec![width.saturating_mul(3), width], uniform(1.5, width)))
        });
        if let Some([bias, _]) = &mut self.biases {
            scope.variable("in_proj_bias", bias, |sizes| {
                width(sizes).map(|width| (vec![width.saturating_mul(3)], Initial::Zeros))
            });
        }
        scope.matrix("out_proj.weight", &mut self.output_weight, |sizes| {
            width(sizes).map(|width| (vec![width, width], uniform(1.0, width)))
        });
        if let Some([_, bias]) = &mut self.biases {
            scope.variable("out_proj.bias", bias, |sizes| width(sizes).map(|width| (vec![width], Initial::Zeros)));
        }
    }

    fn __parameters(&self, list: &mut ParameterList) {
        for (side, weight) in [self.input_weight, self.output_weight].into_iter().enumerate() {
            Affine { weight, bias: self.biases.map(|biases| biases[side]) }.parameters(list);
        }
    }
}

plain_value!(MultiHeadAttentionOf [D: Dim, const HEADS: usize] [D, HEADS]);
