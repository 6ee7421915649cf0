//! A GRU learns to continue a text, and then writes some, one character in each run.

mod common;
#[path = "common/language.rs"]
mod language;
#[path = "common/text.rs"]
mod text;

use std::process::ExitCode;

use clap::Parser;
use common::{DataType, Outcome};
use language::{Arguments, Model};
use tilewright::prelude::*;

const BATCH: usize = 32;
const WINDOW: usize = 100;

dim!(Symbols);
dim!(Rows);

#[derive(Module)]
struct Net {
    embed: EmbeddingOf<Symbols, Const<64>>,
    gru: Gru<64, 256>,
    head: LinearOf<Const<256>, Symbols>,
}

#[graph]
fn predict<T: Float>(net: &Net, symbols: Tensor![u32; {WINDOW}, Rows]) -> Tensor![T; {WINDOW}, Rows, Symbols] {
    net.head.forward(net.gru.forward(net.embed.forward(symbols).cast::<T>()))
}

#[program]
fn train<T: Float>(
    net: &Net,
    adam: &Adam,
    scale: Option<&LossScale>,
    x: Tensor![u32; {WINDOW}, Rows],
    y: Tensor![u32; {WINDOW}, Rows],
) -> Tensor![f32] {
    let loss = predict::<T>(net, x).cross_entropy(y);
    adam.update(scale.map_or_else(|| loss.backward(net), |scale| scale.backward(loss, net)));
    loss
}

#[program]
fn validate<T: Float>(net: &Net, x: Tensor![u32; {WINDOW}, Rows], y: Tensor![u32; {WINDOW}, Rows]) -> Tensor![f32] {
    predict::<T>(net, x).cross_entropy(y)
}

/// The state stays in the session from one run to the next.
#[program]
fn next<T: Float>(
    net: &Net,
    state: &RecurrentState<Const<1>, Const<256>>,
    x: Tensor![u32; 1],
) -> Tensor![f32; 1, Symbols] {
    net.head.forward(net.gru.step(net.embed.forward(x).cast::<T>(), state)).cast::<f32>().softmax::<1>()
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let text = arguments.text(WINDOW)?;
    let graph = Graph::new();
    graph.bind(Symbols(text.alphabet.len()));
    graph.bind(Rows(common::shard(BATCH).len()));
    let net: Net = graph.module("");
    let scale = arguments.loss_scale(&graph);
    let adam = Adam::new(&graph, arguments.learning_rate());
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let validate = validate::<T>(&graph, &net);
    let next = next::<T>(&graph, &net, &net.gru.state(&graph, "stream"));
    let mut seen = 0;
    let model = Model { train, validate, batch: BATCH, window: WINDOW, is_time_major: true };
    arguments.run(&graph, &text, &model, |session, sample| {
        let new = &sample[std::mem::replace(&mut seen, sample.len())..];
        new.iter().try_fold(Vec::new(), |_, symbol| Ok(session.run(&next, symbol)?.to_vec()))
    })
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::exit_code(match arguments.data_type {
        DataType::Float => run::<f32>(&arguments),
        DataType::Half => run::<f16>(&arguments),
        DataType::Bfloat16 => run::<bf16>(&arguments),
    })
}
