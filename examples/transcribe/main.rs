//! Writes down speech with Whisper. It needs the feature `example-llm`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/hub.rs"]
mod hub;
mod model;
mod sound;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::Outcome;
use model::{SAMPLES, Vocabulary, Whisper};
use serde::Deserialize;
use tilewright::prelude::*;

/// Prints the words of a recording, a line for each 30 seconds.
#[derive(Parser)]
struct Arguments {
    /// A model from huggingface.co, such as openai/whisper-tiny: config.json, generation_config.json, tokenizer.json and safetensors
    folder: PathBuf,
    /// A WAV file, of any rate and any number of channels
    file: PathBuf,
    /// The code of the language, such as en [default: the one that the model hears]
    #[arg(long)]
    language: Option<String>,
    /// Time the way from the samples to the tokens
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

/// The special tokens, from `generation_config.json`. A model for English alone has no languages and no tasks.
#[derive(Deserialize)]
struct Generation {
    decoder_start_token_id: u32,
    eos_token_id: u32,
    no_timestamps_token_id: u32,
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    task_to_id: BTreeMap<String, u32>,
    /// Those that are never written, and those that are not written first.
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
}

type Logits = Tensor![f32; 1, 1, Vocabulary];

struct Transcriber {
    generation: Generation,
    language: Option<u32>,
    max_tokens: usize,
    listen: Program<Tensor![f32; 1, {SAMPLES}], ()>,
    write: Program<Tensor![u32; 1, 1], Logits>,
}

fn likeliest(logits: &[f32], tokens: impl Iterator<Item = u32>) -> Option<u32> {
    let scored = tokens.filter_map(|token| Some((token, logits.get(token as usize)?)));
    scored.min_by(|a, b| b.1.total_cmp(a.1)).map(|(token, _)| token)
}

impl Transcriber {
    /// The likeliest tokens of up to 30 seconds, one after the other.
    fn tokens(&self, session: &mut Session, samples: &[f32]) -> Result<Vec<u32>> {
        let Generation { decoder_start_token_id, eos_token_id, no_timestamps_token_id, lang_to_id, task_to_id, .. } =
            &self.generation;
        let mut padded = samples.to_vec();
        padded.resize(SAMPLES, 0.0);
        session.run(&self.listen, padded)?;

        let mut logits = session.run(&self.write, [*decoder_start_token_id])?.to_vec();
        let language = self.language.or_else(|| likeliest(&logits, lang_to_id.values().copied()));
        let prompt = language.into_iter().chain(task_to_id.get("transcribe").copied()).chain([*no_timestamps_token_id]);
        let mut pending = Vec::from_iter(prompt);
        let mut written = Vec::new();
        for _ in 1 + pending.len()..self.max_tokens {
            for token in pending {
                logits.copy_from_slice(session.run(&self.write, [token])?);
            }
            let at_the_start = self.generation.begin_suppress_tokens.iter().filter(|_| written.is_empty());
            for &token in self.generation.suppress_tokens.iter().chain(at_the_start).flatten() {
                if let Some(logit) = logits.get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
            // The special tokens come after the one that ends the text.
            let Some(token) = likeliest(&logits, 0..=*eos_token_id).filter(|token| token != eos_token_id) else {
                break;
            };
            written.push(token);
            pending = vec![token];
        }
        Ok(written)
    }
}

fn run(Arguments { folder, file, language, bench, profile }: &Arguments) -> Outcome {
    let config: model::Config = hub::read_json(&folder.join("config.json"))?;
    let generation: Generation = hub::read_json(&folder.join("generation_config.json"))?;
    let language = match language.as_deref() {
        Some("en") if generation.lang_to_id.is_empty() => None,
        Some(code) => Some(
            *generation.lang_to_id.get(&format!("<|{code}|>")).ok_or(format!("the model has no language `{code}`"))?,
        ),
        None => None,
    };
    let samples = sound::read(file)?;
    let tokenizer = hub::tokenizer(folder)?;

    let graph = Graph::new();
    let model = Whisper::new(&graph, &config);
    let (listen, write) = (model::listen(&graph, &model), model::write(&graph, &model));
    let transcriber = Transcriber { generation, language, max_tokens: config.max_target_positions, listen, write };
    let mut session = graph.build(&Options::new().profile(*profile))?.without_weights().start()?;
    session.load_weights(hub::weights_path(folder))?;

    for window in samples.chunks(SAMPLES) {
        let tokens = transcriber.tokens(&mut session, window)?;
        println!("{}", tokenizer.decode(&tokens, true).map_err(|error| error.to_string())?.trim());
    }
    let all = |session: &mut Session| {
        samples.chunks(SAMPLES).try_for_each(|window| transcriber.tokens(session, window).map(drop))
    };
    let timing = bench.then(|| common::bench(&mut session, |session| all(session).map(|()| 0.0))).transpose()?;
    if *profile {
        println!("{}", session.profile()?);
    }
    if let Some(line) = timing {
        println!("{line}");
    }
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(run(&Arguments::parse()))
}
