//! A small transformer learns to continue a text, one character at a time.

mod common;
#[path = "common/language.rs"]
mod language;
#[path = "common/text.rs"]
mod text;

use std::process::ExitCode;

use clap::Parser;
use common::{DataType, Outcome};
use language::{Arguments, Model};
use tilewright::Parameters;
use tilewright::optimisers::Group;
use tilewright::prelude::*;

const BATCH: usize = 16;
const WINDOW: usize = 128;

/// Trains on the first 90% of a text, then prints a sample and the loss on the rest.
#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    arguments: Arguments,
    /// As GPT-2: tie the head to the embedding, start all matrices small, and let only those decay
    #[arg(long)]
    tied: bool,
}

dim!(Symbols);
dim!(Rows);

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
    adam: &AdamW,
    scale: Option<&LossScale>,
    x: Tensor![u32; Rows, {WINDOW}],
    y: Tensor![u32; Rows, {WINDOW}],
) -> Tensor![f32] {
    let loss = predict::<T, _>(net, x).cross_entropy(y);
    adam.update(scale.map_or_else(|| loss.backward(net), |scale| scale.backward(loss, net)));
    loss
}

#[program]
fn validate<T: Float>(net: &Net, x: Tensor![u32; Rows, {WINDOW}], y: Tensor![u32; Rows, {WINDOW}]) -> Tensor![f32] {
    predict::<T, _>(net, x).cross_entropy(y)
}

#[program]
fn next<T: Float>(net: &Net, x: Tensor![u32; 1, {WINDOW}]) -> Tensor![f32; 1, Symbols] {
    predict::<T, _>(net, x).at::<1>(WINDOW - 1).cast::<f32>().softmax::<1>()
}

fn run<T: Float>(Flags { arguments, tied }: &Flags) -> Outcome {
    let text = arguments.text(WINDOW)?;
    let graph = Graph::new();
    graph.bind(Symbols(text.alphabet.len()));
    graph.bind(Rows(common::shard(BATCH).len()));
    if *tied {
        graph.tie("head.weight", "embed.weight");
    }
    let position = Parameter::new(Init::zeros());
    let blocks = tilewright::DefaultModule::default_module();
    let net = graph
        .add("", Net { embed: EmbeddingOf::new(), position, blocks, norm: LayerNorm::new(), head: LinearOf::new() });
    let scale = arguments.loss_scale(&graph);
    // Without decay, this is Adam.
    let mut adam = AdamW::new(&graph, arguments.learning_rate()).weight_decay(0.0);
    if *tied {
        let matrices = Parameters::of(&net).filter(|_, shape| shape.len() == 2);
        graph.initialise(&matrices, Init::normal(0.02));
        adam = adam.group(Group::new(matrices).weight_decay(0.1));
    }
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let validate = validate::<T>(&graph, &net);
    let model = Model { train, validate, batch: BATCH, window: WINDOW, is_time_major: false };
    let next = next::<T>(&graph, &net);
    arguments.run(&graph, &text, &model, |session, sample| {
        Ok(session.run(&next, &sample[sample.len() - WINDOW..])?.to_vec())
    })
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    common::exit_code(match flags.arguments.data_type {
        DataType::Float => run::<f32>(&flags),
        DataType::Half => run::<f16>(&flags),
        DataType::Bfloat16 => run::<bf16>(&flags),
    })
}
