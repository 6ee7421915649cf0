//! A model's `config.json`.

use std::f32::consts::TAU;
use std::path::Path;

use serde::Deserialize;
use tilewright::Graph;
use tilewright::layers::rotary_frequencies;

use super::dims::*;
use crate::common::Outcome;

/// Others have the same names for other formulas, and would give wrong results.
const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
/// The largest models have about a hundred.
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_WIDTH: usize = 1 << 16;

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Newer files have the last two here.
    rope_parameters: Option<Rope>,
    sliding_window: Option<usize>,
    #[serde(default)]
    use_sliding_window: bool,
    /// The layers of a Qwen model that have no window come first.
    #[serde(default)]
    max_window_layers: usize,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Rope {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default")
    }

    /// A frequency, slowed down for a longer context than the model was first trained on.
    fn scaled(&self, frequency: f32) -> f32 {
        match self.kind() {
            "linear" => frequency / self.factor,
            "llama3" => {
                let turns = self.original_max_position_embeddings * frequency / TAU;
                let kept =
                    ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / self.factor + kept * frequency
            }
            _ => frequency,
        }
    }
}

impl Config {
    pub fn read(folder: &Path) -> Outcome<Self> {
        let path = folder.join("config.json");
        let family = crate::hub::read_json::<serde_json::Value>(&path)?["model_type"].take();
        let refusal = |problem: String| Err(format!("{} has {problem}", path.display()).into());
        if !FAMILIES.iter().any(|known| family == *known) {
            return refusal(format!("the model_type {family}, but only {} are supported", FAMILIES.join(", ")));
        }
        let config: Self = crate::hub::read_json(&path)?;
        let rope = config.rope();
        match (config.hidden_act.as_deref(), rope.kind(), config.num_hidden_layers, config.width()) {
            (Some(other), ..) if other != "silu" => {
                refusal(format!("the hidden_act `{other}`, but only silu is supported"))
            }
            (_, other, ..) if !matches!(other, "default" | "linear" | "llama3") => {
                refusal(format!("the rope_type `{other}`, but only default, linear and llama3 are supported"))
            }
            (.., 1..=MAX_LAYERS, 1..=MAX_HEAD_WIDTH) if config.vocab_size > 0 => Ok(config),
            (.., layers, width) => refusal(format!(
                "{} tokens, {layers} layers and heads of width {width}, but needs a token, up to {MAX_LAYERS} layers and a \
                 width from 1 to {MAX_HEAD_WIDTH}",
                config.vocab_size
            )),
        }
    }

    /// Gives the model's dimensions their sizes.
    pub fn bind(&self, graph: &Graph) {
        let key_heads = self.num_key_value_heads.unwrap_or(self.num_attention_heads);
        graph.bind(Vocabulary(self.vocab_size));
        graph.bind(Hidden(self.hidden_size));
        graph.bind(Inner(self.intermediate_size));
        graph.bind(Heads(self.num_attention_heads));
        graph.bind(KeyHeads(key_heads));
        graph.bind(Width(self.width()));
        graph.bind(AllHeads(self.num_attention_heads.saturating_mul(self.width())));
        graph.bind(AllKeyHeads(key_heads.saturating_mul(self.width())));
    }

    pub fn width(&self) -> usize {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    fn rope(&self) -> Rope {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref()).cloned().unwrap_or_default()
    }

    pub fn frequencies(&self) -> Vec<f32> {
        let rope = self.rope();
        let plain = rotary_frequencies(self.width(), rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0));
        plain.into_iter().map(|frequency| rope.scaled(frequency)).collect()
    }

    /// How many keys a query of this layer sees at most.
    pub fn window(&self, layer: usize) -> usize {
        let has_window = self.model_type == "mistral" || self.use_sliding_window && layer >= self.max_window_layers;
        self.sliding_window.filter(|_| has_window).unwrap_or(usize::MAX)
    }

    /// Whether the queries, the keys and the values have biases.
    pub fn has_input_biases(&self) -> bool {
        self.attention_bias || self.model_type == "qwen2"
    }

    /// Whether each head's queries and keys are normalised.
    pub fn has_head_norms(&self) -> bool {
        self.model_type == "qwen3"
    }
}
