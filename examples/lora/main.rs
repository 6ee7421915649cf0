//! Fine-tunes a Llama-style language model with low-rank adapters. It needs the feature `example-llm`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/llama/mod.rs"]
mod llama;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{DataType, Outcome};
use llama::Weights;
use llama::adapters::Adapters;
use llama::config::Config;
use llama::dims::*;
use llama::model::Llama;
use tilewright::Parameters;
use tilewright::prelude::*;

const HELD_OUT_BATCHES: usize = 8;

/// Trains adapters on the first 90% of a text, prints the loss on the rest before and after, and saves them for PEFT and `llm`.
#[derive(Parser)]
struct Arguments {
    /// A model from huggingface.co, such as HuggingFaceTB/SmolLM2-135M-Instruct: config.json, tokenizer.json and safetensors
    folder: PathBuf,
    /// A UTF-8 text
    #[arg(long, value_name = "FILE", required_unless_present = "bench")]
    text: Option<PathBuf>,
    /// The folder for the adapters
    #[arg(long, default_value = "adapters")]
    output: PathBuf,
    /// Training steps
    #[arg(long, default_value_t = 100)]
    steps: u64,
    /// That of Adam [default: 1e-3, or 1e-5 with --bench]
    #[arg(long)]
    learning_rate: Option<f32>,
    /// The pieces of text in a step
    #[arg(long, default_value = "2")]
    batch: NonZeroUsize,
    /// The tokens in each
    #[arg(long, default_value = "128")]
    tokens: NonZeroUsize,
    /// The adapters' rank
    #[arg(long, default_value = "8")]
    rank: NonZeroUsize,
    /// Their results count this much, over the rank
    #[arg(long, default_value_t = 16.0)]
    alpha: f32,
    /// The layers that get adapters
    #[arg(long, value_delimiter = ',', default_value = "q_proj,v_proj")]
    targets: Vec<String>,
    /// The type that products round to
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    data_type: DataType,
    /// How the model's own weights are kept [default: as --data-type]
    #[arg(long, value_enum)]
    weights: Option<Weights>,
    /// The seed of the first adapters and of the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Time one training step on generated data
    #[arg(long)]
    bench: bool,
    /// Print where the time went, and the memory
    #[arg(long)]
    profile: bool,
}

type Batched = Tensor![u32; Batch, Tokens];

fn loss<T: Float>(model: &Llama, tokens: Batched, next: Batched) -> Tensor![f32] {
    model.logits::<T, _>(model.hidden::<T, f32>(tokens, None)).cross_entropy(next)
}

#[program]
fn train<T: Float>(
    model: &Llama,
    adapters: &Parameters,
    adam: &Adam,
    scale: Option<&LossScale>,
    tokens: Tensor![u32; Batch, Tokens],
    next: Tensor![u32; Batch, Tokens],
) -> Tensor![f32] {
    let loss = loss::<T>(model, tokens, next);
    adam.update(scale.map_or_else(|| loss.backward(adapters), |scale| scale.backward(loss, adapters)));
    loss
}

#[program]
fn validate<T: Float>(
    model: &Llama,
    tokens: Tensor![u32; Batch, Tokens],
    next: Tensor![u32; Batch, Tokens],
) -> Tensor![f32] {
    loss::<T>(model, tokens, next)
}

impl Arguments {
    /// The tokens to train on, and those that are held out.
    fn text(&self, config: &Config, random: &mut fastrand::Rng) -> Outcome<[Vec<u32>; 2]> {
        let needed = self.tokens.get().saturating_add(1).saturating_mul(10);
        let mut tokens = match &self.text {
            Some(path) => hub::encode(&hub::tokenizer(&self.folder)?, &hub::read_text(path)?, false)?,
            None => (0..needed).map(|_| random.usize(..config.vocab_size) as u32).collect(),
        };
        if tokens.len() < needed {
            return Err(format!(
                "the text has {} tokens, but needs {needed} or more, or else fewer --tokens",
                tokens.len()
            )
            .into());
        }
        let held_out = tokens.split_off(tokens.len() * 9 / 10);
        Ok([tokens, held_out])
    }

    /// The batch of this index, and the same one token later. Its pieces are spread evenly over the text, at the
    /// multiples of the golden ratio.
    fn batch(&self, text: &[u32], index: usize) -> (Vec<u32>, Vec<u32>) {
        let (rows, length) = (self.batch.get(), self.tokens.get());
        let start =
            |piece: usize| ((piece as f64 * 0.618_033_988_749_895).fract() * (text.len() - length) as f64) as usize;
        let positions = (index * rows..(index + 1) * rows).map(start).flat_map(|start| start..start + length);
        positions.map(|position| (text[position], text[position + 1])).unzip()
    }
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let config = Config::read(&arguments.folder)?;
    if arguments.tokens.get() > config.max_position_embeddings {
        return Err(format!(
            "--tokens is {}, but the model takes {}",
            arguments.tokens, config.max_position_embeddings
        )
        .into());
    }
    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let [training, held_out] = arguments.text(&config, &mut random)?;
    if !arguments.bench {
        let output = &arguments.output;
        std::fs::create_dir_all(output)
            .map_err(|error| format!("cannot make the folder {}: {error}", output.display()))?;
    }

    let graph = Graph::new();
    graph.bind(Batch(arguments.batch.get()));
    graph.bind(Tokens(arguments.tokens.get()));
    let usual = if arguments.data_type == DataType::Bfloat16 { Weights::Bfloat16 } else { Weights::Float };
    arguments.weights.unwrap_or(usual).request(&graph);
    let mut adapters = Adapters::new(arguments.rank.get(), arguments.alpha, &arguments.targets);
    let model = Llama::new(&graph, &config, &mut adapters);
    let parameters = adapters.parameters();
    if let Some(target) = arguments
        .targets
        .iter()
        .find(|target| parameters.iter().all(|(name, _)| !name.contains(&format!(".{target}.lora_"))))
    {
        return Err(format!("the model has no linear layer `{target}`; it has q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj").into());
    }
    let adam = Adam::new(&graph, arguments.learning_rate.unwrap_or(if arguments.bench { 1e-5 } else { 1e-3 }));
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let train = train::<T>(&graph, &model, &parameters, &adam, scale.as_ref());
    let validate = validate::<T>(&graph, &model);
    let mut session = llama::start(&graph, &Options::new().profile(arguments.profile), &arguments.folder)?;
    adapters.initialise(&mut session, &mut random)?;

    let held_out_loss = |session: &mut Session| {
        let losses = (0..HELD_OUT_BATCHES).map(|index| session.run(&validate, arguments.batch(&held_out, index)));
        losses.sum::<Result<f32>>().map(|sum| sum / HELD_OUT_BATCHES as f32)
    };
    let last_line = if arguments.bench {
        let (tokens, next) = arguments.batch(&training, 0);
        common::bench(&mut session, |session| session.run(&train, (&tokens, &next)))?
    } else {
        let before = held_out_loss(&mut session)?;
        let progress = common::progress(arguments.steps);
        for step in progress.wrap_iter(0..arguments.steps as usize) {
            if !session.run(&train, arguments.batch(&training, step))?.is_finite() {
                return Err(format!("the loss is not finite in step {step}: try a lower --learning-rate").into());
            }
        }
        progress.finish_and_clear();
        adapters.save(&mut session, &arguments.output, &arguments.folder)?;
        format!("held-out loss {before:.4} before, {:.4} after", held_out_loss(&mut session)?)
    };
    if arguments.profile {
        println!("{}\n{}", session.profile()?, session.compiled().memory());
    }
    println!("{last_line}");
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::exit_code(match arguments.data_type {
        DataType::Float => run::<f32>(&arguments),
        DataType::Half => run::<f16>(&arguments),
        DataType::Bfloat16 => run::<bf16>(&arguments),
    })
}
