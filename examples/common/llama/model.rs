//! A Llama-style language model. Its sizes come from a `Config`, and its names are those of Hugging Face's files.

use tilewright::layers::{Extension, Rotary};
use tilewright::prelude::*;

use super::adapters::{Adapters, Projection};
use super::config::Config;
use super::dims::*;

pub type Hiddens = Tensor![f32; Batch, Tokens, Hidden];
type Headed<H> = Tensor![f32; Batch, H, Tokens, Width];
/// The new positions of a cache that holds `C`.
pub type New<C> = Extension<C, Batch, KeyHeads, Width, Tokens>;

struct Layer {
    attention_norm: RmsNormOf<Hidden>,
    queries: Projection<Hidden, AllHeads>,
    keys: Projection<Hidden, AllKeyHeads>,
    values: Projection<Hidden, AllKeyHeads>,
    /// Those of the queries and of the keys.
    head_norms: Option<[RmsNormOf<Width>; 2]>,
    attention: Attention,
    output: Projection<AllHeads, Hidden>,
    mlp_norm: RmsNormOf<Hidden>,
    gate: Projection<Hidden, Inner>,
    up: Projection<Hidden, Inner>,
    down: Projection<Inner, Hidden>,
}

pub struct Llama {
    embedding: EmbeddingOf<Vocabulary, Hidden>,
    layers: Vec<Layer>,
    norm: RmsNormOf<Hidden>,
    head: Projection<Hidden, Vocabulary>,
    frequencies: Vec<f32>,
}

fn norm<C: Dim>(graph: &Graph, config: &Config, name: &str) -> RmsNormOf<C> {
    graph.add(name, RmsNormOf::new().epsilon(config.rms_norm_eps))
}

fn split<H: Dim>(x: Tensor<f32, (Batch, Tokens, impl Dim)>) -> Headed<H> {
    x.reshape::<(Batch, Tokens, H, Width)>().swap_axes::<1, 2>()
}

impl Layer {
    fn new(graph: &Graph, config: &Config, adapters: &mut Adapters, index: usize) -> Self {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let head_norms = || ["self_attn.q_norm", "self_attn.k_norm"].map(|part| norm(graph, config, &name(part)));
        Self {
            attention_norm: norm(graph, config, &name("input_layernorm")),
            queries: adapters.projection(graph, &name("self_attn.q_proj"), config.has_input_biases()),
            keys: adapters.projection(graph, &name("self_attn.k_proj"), config.has_input_biases()),
            values: adapters.projection(graph, &name("self_attn.v_proj"), config.has_input_biases()),
            head_norms: config.has_head_norms().then(head_norms),
            attention: Attention::new().causal().window(config.window(index)),
            output: adapters.projection(graph, &name("self_attn.o_proj"), config.attention_bias),
            mlp_norm: norm(graph, config, &name("post_attention_layernorm")),
            gate: adapters.projection(graph, &name("mlp.gate_proj"), config.mlp_bias),
            up: adapters.projection(graph, &name("mlp.up_proj"), config.mlp_bias),
            down: adapters.projection(graph, &name("mlp.down_proj"), config.mlp_bias),
        }
    }

    fn forward<T: Float, C: Float>(
        &self,
        x: Hiddens,
        rotary: Rotary<Batch, Tokens>,
        cache: Option<(&New<C>, usize)>,
    ) -> Hiddens {
        let normed = self.attention_norm.forward(x).cast::<T>();
        let mut queries = split::<Heads>(self.queries.forward(normed));
        let mut keys = split::<KeyHeads>(self.keys.forward(normed));
        let values = split::<KeyHeads>(self.values.forward(normed));
        if let Some([of_queries, of_keys]) = &self.head_norms {
            (queries, keys) = (of_queries.forward(queries), of_keys.forward(keys));
        }
        let (queries, keys) = (rotary.apply(queries), rotary.apply(keys));
        let heads = match cache {
            Some((new, layer)) => self.attention.apply_cached(queries, new.store(layer, keys, values)),
            None => self.attention.apply_grouped(queries, keys, values),
        };
        let x = x + self.output.forward(heads.swap_axes::<1, 2>().reshape().cast::<T>());
        let normed = self.mlp_norm.forward(x).cast::<T>();
        x + self.down.forward((self.gate.forward(normed).silu() * self.up.forward(normed)).cast::<T>())
    }
}

impl Llama {
    pub fn new(graph: &Graph, config: &Config, adapters: &mut Adapters) -> Self {
        config.bind(graph);
        if config.tie_word_embeddings {
            graph.tie("lm_head.weight", "model.embed_tokens.weight");
        }
        Self {
            embedding: graph.module("model.embed_tokens"),
            layers: (0..config.num_hidden_layers).map(|index| Layer::new(graph, config, adapters, index)).collect(),
            norm: norm(graph, config, "model.norm"),
            head: adapters.projection(graph, "lm_head", false),
            frequencies: config.frequencies(),
        }
    }

    /// What the layers make of `tokens`, which follow those in the cache if there is one. Products round to `T`.
    pub fn hidden<T: Float, C: Float>(&self, tokens: Tensor![u32; Batch, Tokens], new: Option<&New<C>>) -> Hiddens {
        let rotary = Rotary::new(new.map_or_else(|| tokens.positions::<1>(), New::positions), &self.frequencies);
        let forward = |x, (index, layer): (usize, &Layer)| layer.forward::<T, C>(x, rotary, new.zip(Some(index)));
        self.layers.iter().enumerate().fold(self.embedding.forward(tokens), forward)
    }

    pub fn logits<T: Float, N: Dim>(
        &self,
        hidden: Tensor![f32; Batch, N, Hidden],
    ) -> Tensor![f32; Batch, N, Vocabulary] {
        self.head.forward(self.norm.forward(hidden).cast::<T>())
    }
}
