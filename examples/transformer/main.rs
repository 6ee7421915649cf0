//! A small transformer learns to continue a text, one character at a time.

#[path = "../common/mod.rs"]
mod common;
mod text;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use common::{DataType, Outcome, random};
use indicatif::ProgressBar;
use text::{Text, windows};
use tilewright::prelude::*;

const BATCH: usize = 16;
const WINDOW: usize = 128;
const VALIDATION_BATCHES: usize = 16;
const SAMPLE_LENGTH: usize = 300;

dim!(Symbols);

/// Trains a transformer on the first 90% of a text.
#[derive(Parser)]
struct Arguments {
    /// A UTF-8 text [default: Tilewright's manual]
    #[arg(long)]
    text: Option<PathBuf>,
    /// Training steps
    #[arg(long, default_value_t = 500)]
    steps: u64,
    /// The type that the layers compute in
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    data_type: DataType,
    /// Time one training step on generated data
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

#[derive(Module)]
struct Block {
    norm1: LayerNorm<128>,
    self_attn: MultiHeadAttention<128, 4>,
    norm2: LayerNorm<128>,
    linear1: Linear<128, 512>,
    linear2: Linear<512, 128>,
}

#[derive(Module)]
struct Net {
    embed: EmbeddingOf<Symbols, Const<128>>,
    position: Parameter<Shape![{ WINDOW }, 128]>,
    blocks: [Block; 4],
    norm: LayerNorm<128>,
    head: LinearOf<Const<128>, Symbols>,
}

#[graph]
fn predict<T: Float, B: Dim>(net: &Net, symbols: Tensor![u32; B, {WINDOW}]) -> Tensor![T; B, {WINDOW}, Symbols] {
    let mut x = (net.embed.forward(symbols) + net.position.tensor()).cast::<T>();
    for block in &net.blocks {
        x += block.self_attn.forward(block.norm1.forward(x), &Attention::new().causal());
        x += block.linear2.forward(block.linear1.forward(block.norm2.forward(x)).gelu());
    }
    net.head.forward(net.norm.forward(x))
}

#[program]
fn train<T: Float>(
    net: &Net,
    adam: &Adam,
    scale: Option<&LossScale>,
    x: Tensor![u32; {BATCH}, {WINDOW}],
    y: Tensor![u32; {BATCH}, {WINDOW}],
) -> Tensor![f32] {
    let loss = predict::<T, _>(net, x).cross_entropy(y);
    adam.update(scale.map_or_else(|| loss.backward(net), |scale| scale.backward(loss, net)));
    loss
}

#[program]
fn validate<T: Float>(
    net: &Net,
    x: Tensor![u32; {BATCH}, {WINDOW}],
    y: Tensor![u32; {BATCH}, {WINDOW}],
) -> Tensor![f32] {
    predict::<T, _>(net, x).cross_entropy(y)
}

#[program]
fn next<T: Float>(net: &Net, x: Tensor![u32; 1, {WINDOW}]) -> Tensor![f32; 1, Symbols] {
    predict::<T, _>(net, x).at::<1>(WINDOW - 1).cast::<f32>().softmax::<1>()
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let text = if arguments.bench { Text::noise(65) } else { Text::read(arguments.text.as_deref(), WINDOW)? };
    let graph = Graph::new();
    graph.bind(Symbols(text.alphabet.len()));
    let (position, blocks) = (Parameter::new(Init::zeros()), tilewright::DefaultModule::default_module());
    let net = graph
        .add("", Net { embed: EmbeddingOf::new(), position, blocks, norm: LayerNorm::new(), head: LinearOf::new() });
    let adam = Adam::new(&graph, if arguments.bench { 1e-5 } else { 2e-3 });
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let (validate, next) = (validate::<T>(&graph, &net), next::<T>(&graph, &net));
    let mut session = graph.compile_with(&Options::new().profile(arguments.profile))?;

    let mut state = 1;
    let mut batch =
        || windows(&text.training, (0..BATCH).map(|_| random(&mut state) % (text.training.len() - WINDOW)), WINDOW);
    let mut timing = None;
    if arguments.bench {
        let (x, y) = batch();
        timing = Some(common::bench(|| session.run(&train, (&x, &y)))?);
    } else {
        let progress = ProgressBar::new(arguments.steps);
        progress.wrap_iter(0..arguments.steps).try_for_each(|_| session.run(&train, batch()).map(drop))?;
        progress.finish_and_clear();
    }
    if arguments.profile {
        println!("{}", session.profile()?);
    }
    if let Some(line) = timing {
        println!("{line}");
        return Ok(());
    }

    let mut sample = text.validation[..WINDOW].to_vec();
    for _ in 0..SAMPLE_LENGTH {
        let mut left = (random(&mut state) % 10_000) as f32 / 10_000.0;
        let picked = session.run(&next, &sample[sample.len() - WINDOW..])?.iter().position(|chance| {
            left -= chance;
            left < 0.0
        });
        sample.push(picked.unwrap_or(0) as u32);
    }
    println!("{}\n", sample[WINDOW..].iter().map(|&symbol| text.alphabet[symbol as usize]).collect::<String>());

    let start = |row: usize| row * (text.validation.len() - WINDOW) / (VALIDATION_BATCHES * BATCH);
    let loss = |index: usize| {
        session.run(&validate, windows(&text.validation, (index * BATCH..(index + 1) * BATCH).map(start), WINDOW))
    };
    let total: f32 = (0..VALIDATION_BATCHES).map(loss).sum::<Result<f32>>()?;
    println!("validation loss {:.3}", total / VALIDATION_BATCHES as f32);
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
