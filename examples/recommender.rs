//! A recommender learns which items its users click. A step touches only the rows of its batch, so it takes as long for
//! ten million users as for a hundred thousand.

mod common;

use std::cell::Cell;
use std::process::ExitCode;

use clap::Parser;
use common::{DataType, Outcome, random};
use tilewright::prelude::*;

const BATCH: usize = 1024;
/// Each user likes one of so many genres, and each item has one.
const GENRES: u32 = 4;

/// Trains on generated clicks, and prints the accuracy on new pairs of a user and an item.
#[derive(Parser)]
struct Arguments {
    /// The rows of the table of users
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    users: u32,
    /// The rows of the table of items
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    items: u32,
    /// Training steps
    #[arg(long, default_value_t = 3000)]
    steps: u64,
    /// The type that the layers compute in
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    data_type: DataType,
    /// Time one training step, on rows that are drawn evenly
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

dim!(Users);
dim!(Items);

#[derive(Module)]
struct Net {
    users: EmbeddingOf<Users, Const<64>>,
    items: EmbeddingOf<Items, Const<64>>,
    hidden: Linear<128, 128>,
    head: Linear<128, 1>,
}

#[graph]
fn logits<T: Float, B: Dim>(net: &Net, users: Tensor![u32; B], items: Tensor![u32; B]) -> Tensor![T; B] {
    let pairs = net.users.forward(users).cast::<T>().concat::<1>(net.items.forward(items).cast::<T>());
    net.head.forward(net.hidden.forward(pairs).relu()).at::<1>(0)
}

#[program]
fn train<T: Float>(
    net: &Net,
    adam: &Adam,
    scale: Option<&LossScale>,
    users: Tensor![u32; {BATCH}],
    items: Tensor![u32; {BATCH}],
    clicks: Tensor![f32; {BATCH}],
) -> Tensor![f32] {
    let loss = logits::<T, _>(net, users, items).binary_cross_entropy(clicks);
    adam.update(scale.map_or_else(|| loss.backward(net), |scale| scale.backward(loss, net)));
    loss
}

#[program]
fn accuracy<T: Float>(
    net: &Net,
    users: Tensor![u32; {BATCH}],
    items: Tensor![u32; {BATCH}],
    clicks: Tensor![f32; {BATCH}],
) -> Tensor![f32] {
    logits::<T, _>(net, users, items).greater(0).equal(clicks.greater(0.5)).cast::<f32>().mean_all()
}

/// The users, the items, and whether each user clicks that item.
fn batch(arguments: &Arguments, state: &mut u64) -> (Vec<u32>, Vec<u32>, Vec<f32>) {
    let mut draw = |rows: u32| {
        let number = random(state);
        // As in real logs, row `n` is about `n` times rarer than the first.
        let popular = || f64::from(rows).powf((number % 1_000_000) as f64 / 1e6) as u32 - 1;
        if arguments.bench { number as u32 % rows } else { popular() }
    };
    let (users, items): (Vec<u32>, Vec<u32>) =
        (0..BATCH).map(|_| (draw(arguments.users), draw(arguments.items))).unzip();
    let clicks = users.iter().zip(&items).map(|(user, item)| f32::from(user % GENRES == item % GENRES)).collect();
    (users, items, clicks)
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let graph = Graph::new();
    graph.bind(Users(arguments.users as usize));
    graph.bind(Items(arguments.items as usize));
    let net: Net = graph.module("");
    graph.initialise((&net.users, &net.items), Init::uniform(0.05));
    let adam = Adam::new(&graph, if arguments.bench { 1e-5 } else { 1e-2 }).lazy();
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let accuracy = accuracy::<T>(&graph, &net);
    let mut session = graph.compile_with(&Options::new().profile(arguments.profile))?;

    let state = Cell::new(1);
    let next_batch = || {
        let mut own = state.get();
        let data = batch(arguments, &mut own);
        state.set(own);
        data
    };
    let report = if arguments.bench {
        common::bench(&mut session, |session| session.run(&train, next_batch()))?
    } else {
        let progress = common::progress(arguments.steps);
        progress.wrap_iter(0..arguments.steps).try_for_each(|_| session.run(&train, next_batch()).map(drop))?;
        progress.finish_and_clear();
        let tests = (0..16).map(|_| session.run(&accuracy, next_batch()));
        format!("test accuracy {:.3}", tests.sum::<Result<f32>>()? / 16.0)
    };
    if arguments.profile {
        println!("{}", session.profile()?);
    }
    println!("{report}");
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
