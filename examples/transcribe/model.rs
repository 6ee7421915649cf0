//! Whisper, from the samples to the logits. Its names are those of Hugging Face's files.

use serde::Deserialize;
use tilewright::layers::{CachedLayer, KeyValueCache};
use tilewright::prelude::*;
use tilewright::signal::{MelFilters, Stft};

pub const SAMPLE_RATE: usize = 16_000;
/// The model hears 30 seconds at a time, as so many spectra.
pub const SAMPLES: usize = 30 * SAMPLE_RATE;
const SPECTRA: usize = 3000;

dim!(pub Vocabulary);
dim!(Bands);
dim!(Frames);
dim!(Positions);
dim!(Hidden);
dim!(Inner);
dim!(Heads);
dim!(Width);

type One = Const<1>;
type Rows<N> = Tensor<f32, (One, N, Hidden)>;
type Headed<N> = Tensor<f32, (One, Heads, N, Width)>;
type Cache = KeyValueCache<f16, One, Heads, Width>;

/// Every Whisper has the same sizes in its encoder and its decoder, except for the number of layers.
#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    num_mel_bins: usize,
    d_model: usize,
    encoder_attention_heads: std::num::NonZeroUsize,
    encoder_ffn_dim: usize,
    encoder_layers: u8,
    decoder_layers: u8,
    pub max_target_positions: usize,
}

#[derive(Module)]
struct Projections {
    q_proj: LinearOf<Hidden, Hidden>,
    k_proj: LinearOf<Hidden, Hidden>,
    v_proj: LinearOf<Hidden, Hidden>,
    out_proj: LinearOf<Hidden, Hidden>,
}

fn split<N: Dim>(x: Rows<N>) -> Headed<N> {
    x.reshape::<(One, N, Heads, Width)>().swap_axes::<1, 2>()
}

impl Projections {
    fn new() -> Self {
        Self { k_proj: LinearOf::new().without_bias(), ..tilewright::DefaultModule::default_module() }
    }

    fn keys_and_values<N: Dim>(&self, x: Rows<N>) -> (Headed<N>, Headed<N>) {
        (split(self.k_proj.forward(x)), split(self.v_proj.forward(x)))
    }

    /// `attend` takes the queries of `x`.
    fn around<N: Dim>(&self, x: Rows<N>, attend: impl FnOnce(Headed<N>) -> Headed<N>) -> Rows<N> {
        self.out_proj.forward(attend(split(self.q_proj.forward(x))).swap_axes::<1, 2>().reshape::<(One, N, Hidden)>())
    }
}

/// Only a layer of the decoder attends to the encoder.
#[derive(Module)]
struct Layer {
    self_attn_layer_norm: LayerNormOf<Hidden>,
    self_attn: Projections,
    encoder_attn_layer_norm: Option<LayerNormOf<Hidden>>,
    encoder_attn: Option<Projections>,
    final_layer_norm: LayerNormOf<Hidden>,
    fc1: LinearOf<Hidden, Inner>,
    fc2: LinearOf<Inner, Hidden>,
}

impl Layer {
    fn new(is_in_decoder: bool) -> Self {
        Self {
            self_attn_layer_norm: LayerNormOf::new(),
            self_attn: Projections::new(),
            encoder_attn_layer_norm: is_in_decoder.then(LayerNormOf::new),
            encoder_attn: is_in_decoder.then(Projections::new),
            final_layer_norm: LayerNormOf::new(),
            fc1: LinearOf::new(),
            fc2: LinearOf::new(),
        }
    }

    /// `attend` takes the queries, the keys and the values of `x`.
    fn forward<N: Dim>(
        &self,
        mut x: Rows<N>,
        attend: impl FnOnce(Headed<N>, Headed<N>, Headed<N>) -> Headed<N>,
        heard: Option<CachedLayer<One, Heads, Width>>,
    ) -> Rows<N> {
        let normed = self.self_attn_layer_norm.forward(x);
        let (keys, values) = self.self_attn.keys_and_values(normed);
        x += self.self_attn.around(normed, |queries| attend(queries, keys, values));
        if let (Some(norm), Some(projections), Some(heard)) = (&self.encoder_attn_layer_norm, &self.encoder_attn, heard)
        {
            x += projections.around(norm.forward(x), |queries| Attention::new().apply_cached(queries, heard));
        }
        x + self.fc2.forward(self.fc1.forward(self.final_layer_norm.forward(x)).gelu())
    }
}

#[derive(Module)]
struct Encoder {
    conv1: ConvOf<1, Bands, Hidden, 3>,
    conv2: ConvOf<1, Hidden, Hidden, 3, Stride<2>, Pad<1, 1>>,
    embed_positions: EmbeddingOf<Frames, Hidden>,
    layers: Vec<Layer>,
    layer_norm: LayerNormOf<Hidden>,
}

#[derive(Module)]
struct Decoder {
    embed_tokens: EmbeddingOf<Vocabulary, Hidden>,
    embed_positions: EmbeddingOf<Positions, Hidden>,
    layers: Vec<Layer>,
    layer_norm: LayerNormOf<Hidden>,
}

pub struct Whisper {
    bands: usize,
    encoder: Encoder,
    decoder: Decoder,
    /// The decoder's keys and values of the encoder's output, and those of its own tokens.
    heard: Cache,
    written: Cache,
}

impl Whisper {
    pub fn new(graph: &Graph, config: &Config) -> Self {
        graph.bind(Vocabulary(config.vocab_size));
        graph.bind(Bands(config.num_mel_bins));
        graph.bind(Frames(SPECTRA / 2));
        graph.bind(Positions(config.max_target_positions));
        graph.bind(Hidden(config.d_model));
        graph.bind(Inner(config.encoder_ffn_dim));
        graph.bind(Heads(config.encoder_attention_heads.get()));
        graph.bind(Width(config.d_model / config.encoder_attention_heads));
        // Each token waits for the decoder's weights to come from memory, and OpenAI released them as f16.
        graph.narrow_weights::<f16>("model.decoder");
        let layers = |count: u8, is_in_decoder: bool| (0..count).map(|_| Layer::new(is_in_decoder)).collect();
        let encoder = Encoder {
            conv1: ConvOf::new(),
            conv2: ConvOf::new(),
            embed_positions: EmbeddingOf::new(),
            layers: layers(config.encoder_layers, false),
            layer_norm: LayerNormOf::new(),
        };
        let decoder = Decoder {
            embed_tokens: EmbeddingOf::new(),
            embed_positions: EmbeddingOf::new(),
            layers: layers(config.decoder_layers, true),
            layer_norm: LayerNormOf::new(),
        };
        Self {
            bands: config.num_mel_bins,
            encoder: graph.add("model.encoder", encoder),
            decoder: graph.add("model.decoder", decoder),
            heard: Cache::new(graph, "heard", config.decoder_layers.into(), SPECTRA / 2),
            written: Cache::new(graph, "written", config.decoder_layers.into(), config.max_target_positions),
        }
    }

    /// The log-mel spectrogram, over a range of 80 decibels.
    fn spectrogram(&self, samples: Tensor![f32; 1, {SAMPLES}]) -> Tensor![f32; 1, Bands, {SPECTRA}] {
        let power = Stft::new(400, SAMPLES / SPECTRA).power(samples).slice::<2, SPECTRA>(0);
        let bands: Tensor![f32; 1, Bands, {SPECTRA}] = match self.bands {
            128 => MelFilters::<128>::new(SAMPLE_RATE as f32).slaney().apply(power).fit(),
            _ => MelFilters::<80>::new(SAMPLE_RATE as f32).slaney().apply(power).fit(),
        };
        let logarithms = bands.maximum(1e-10).ln() * std::f32::consts::LOG10_E;
        (logarithms.maximum(logarithms.max_all() - 8.0) + 4.0) / 4.0
    }
}

/// Encodes the sound for the decoder, which forgets all that came before.
#[program]
pub fn listen(model: &Whisper, samples: Tensor![f32; 1, {SAMPLES}]) {
    let Encoder { conv1, conv2, embed_positions, layers, layer_norm } = &model.encoder;
    let frames = conv2.forward(conv1.forward(model.spectrogram(samples)).gelu()).gelu();
    let mut x = frames.swap_axes::<1, 2>().fit::<(One, Frames, Hidden)>() + embed_positions.weight();
    for layer in layers {
        x = layer.forward(x, |queries, keys, values| Attention::new().apply(queries, keys, values), None);
    }
    let encoded = layer_norm.forward(x);
    model.heard.truncate(Tensor::zeros());
    model.written.truncate(Tensor::zeros());
    let new = model.heard.extend::<Frames>();
    for (index, projections) in model.decoder.layers.iter().flat_map(|layer| &layer.encoder_attn).enumerate() {
        let (keys, values) = projections.keys_and_values(encoded);
        let _ = new.store(index, keys, values);
    }
}

/// Adds a token to what has been written, and gives the logits of the next.
#[program]
pub fn write(model: &Whisper, token: Tensor![u32; 1, 1]) -> Tensor![f32; 1, 1, Vocabulary] {
    let Decoder { embed_tokens, embed_positions, layers, layer_norm } = &model.decoder;
    let new = model.written.extend::<One>();
    let mut x = embed_tokens.forward(token) + embed_positions.forward(new.positions());
    for (index, layer) in layers.iter().enumerate() {
        let attend =
            |queries, keys, values| Attention::new().causal().apply_cached(queries, new.store(index, keys, values));
        x = layer.forward(x, attend, Some(model.heard.layer(index)));
    }
    layer_norm.forward(x).matmul(embed_tokens.weight().transpose())
}
