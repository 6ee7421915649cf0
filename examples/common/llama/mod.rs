//! What the examples `llm` and `lora` share: a Llama-style model, and its files.

// Each example uses a part of it.
#![allow(dead_code)]

pub mod adapters;
pub mod config;
pub mod model;

use std::path::Path;

use tilewright::Quantisation;
use tilewright::prelude::*;

use crate::common::Outcome;

pub mod dims {
    use tilewright::dim;

    dim!(pub Batch);
    dim!(pub Tokens);
    dim!(pub Vocabulary);
    dim!(pub Hidden);
    dim!(pub Inner);
    dim!(pub Heads);
    dim!(pub KeyHeads);
    dim!(pub Width);
    dim!(pub AllHeads);
    dim!(pub AllKeyHeads);
    dim!(pub Rank);
}

/// How the model's matrices are kept in memory.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Weights {
    Float,
    Bfloat16,
    Int8,
    Int4,
}

impl Weights {
    /// Call it before the model is added.
    pub fn request(self, graph: &Graph) {
        for module in ["model", "lm_head"] {
            match self {
                Self::Float => {}
                Self::Bfloat16 => graph.narrow_weights::<bf16>(module),
                Self::Int8 | Self::Int4 => graph.quantise(module, Quantisation::int8_rotated()),
            }
        }
        // Four bits in the embedding and the head would cost much more accuracy than they do in the layers.
        if self == Self::Int4 {
            graph.quantise("model.layers", Quantisation::int4());
        }
    }
}

/// Compiles the graph, and gives it the model's weights. Any adapters are still missing.
pub fn start(graph: &Graph, options: &Options, folder: &Path) -> Outcome<Session> {
    let mut session = graph.build(options)?.without_weights().start()?;
    let path = crate::hub::weights_path(folder);
    let mismatch = session.load_matching_weights(&path)?;
    // Older files also hold the rotary frequencies, which follow from the configuration.
    let fits = mismatch.missing().all(|name| name.starts_with(adapters::PREFIX))
        && mismatch.extra().all(|name| name.ends_with("inv_freq"))
        && mismatch.misshapen().next().is_none();
    if !fits || mismatch.untied().next().is_some() {
        return Err(format!("{} does not fit its config.json: {mismatch}", path.display()).into());
    }
    Ok(session)
}
