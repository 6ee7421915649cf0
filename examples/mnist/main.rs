//! A convolutional network learns MNIST, in any float type.

#[path = "../common/mod.rs"]
mod common;
mod curve;
mod idx;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use common::{DataType, Outcome, random};
use idx::{Digits, PIXELS};
use indicatif::ProgressStyle;
use tilewright::prelude::*;

const BATCH: usize = 64;
const CHECKPOINT_STEPS: usize = 100;

dim!(Rows);

/// Trains a convolutional network on MNIST.
#[derive(Parser)]
struct Arguments {
    /// The folder of MNIST's four IDX files, gzipped or not
    #[arg(long, required_unless_present = "bench")]
    data: Option<PathBuf>,
    /// Passes over the training set
    #[arg(long, default_value_t = 1)]
    epochs: usize,
    /// The type that the layers compute in
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    data_type: DataType,
    /// Where the loss curve is written
    #[arg(long, default_value = "mnist-loss.svg")]
    curve: PathBuf,
    /// Resume from this file if it exists, and save to it every 100 steps and at the end
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Write the trained weights as safetensors, which PyTorch loads
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Time one training step on generated data
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

#[derive(Module)]
struct Net {
    conv1: Conv2d<1, 32, 3>,
    conv2: Conv2d<32, 64, 3>,
    hidden: Linear<3136, 128>,
    head: Linear<128, 10>,
}

#[graph]
fn classify<T: Float, B: Dim>(net: &Net, x: Tensor![f32; B, 1, 28, 28]) -> Tensor![T; B, 10] {
    let x = net.conv1.forward(x.cast::<T>()).relu().max_pool::<2>();
    let x = net.conv2.forward(x).relu().max_pool::<2>();
    net.head.forward(net.hidden.forward(x.flatten()).relu())
}

#[program]
fn train<T: Float>(
    net: &Net,
    adam: &Adam,
    scale: Option<&LossScale>,
    x: Tensor![f32; Rows, 1, 28, 28],
    y: Tensor![u8; Rows],
) -> Tensor![f32] {
    let loss = classify::<T, _>(net, x).cross_entropy(y);
    adam.update(match scale {
        Some(scale) => scale.backward(loss, net),
        None => loss.backward(net),
    });
    loss
}

#[program]
fn predict<T: Float>(net: &Net, x: Tensor![f32; Rows, 1, 28, 28]) -> Tensor![u32; Rows] {
    classify::<T, _>(net, x).argmax::<1>()
}

fn run<T: Float>(arguments: &Arguments) -> Outcome {
    let graph = Graph::new();
    let own = common::shard(BATCH);
    graph.bind(Rows(own.len()));
    let net: Net = graph.module("");
    // A timed step repeats one batch, and a low rate keeps it from being learnt by heart.
    let rate = if arguments.bench { 1e-5 } else { 2e-3 };
    let adam = Adam::new(&graph, rate);
    // Small gradients would vanish in f16.
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let train = train::<T>(&graph, &net, &adam, scale.as_ref());
    let predict = predict::<T>(&graph, &net);
    let mut session = graph.compile_with(&common::options(arguments.profile))?;
    let mut state = 1;

    let Some(folder) = arguments.data.as_ref().filter(|_| !arguments.bench) else {
        let pixels: Vec<f32> =
            (0..own.len() * PIXELS).map(|_| (random(&mut state) % 4096) as f32 / 1024.0 - 2.0).collect();
        let labels: Vec<u8> = own.map(|_| (random(&mut state) % 10) as u8).collect();
        let line = common::bench(&mut session, |session| session.run(&train, (&pixels, &labels)))?;
        if common::is_first() {
            if arguments.profile {
                println!("{}", session.profile()?);
            }
            println!("{line}");
        }
        return Ok(());
    };

    let training = Digits::read(folder, "train")?;
    let test = Digits::read(folder, "t10k")?;
    let mut order: Vec<usize> = (0..training.labels.len()).collect();
    let steps = arguments.epochs.saturating_mul(order.len().div_ceil(BATCH));
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left, {msg}")?;
    if let Some(path) = arguments.checkpoint.as_ref().filter(|path| path.exists()) {
        session.load_checkpoint(path)?;
        if common::is_first() {
            println!("resuming after step {}", session.read(adam.steps())?);
        }
    }
    let done = session.read(adam.steps())? as usize;
    let mut step = 0;
    let progress = common::progress(steps as u64).with_style(style);
    let mut losses = Vec::new();
    for _ in 0..arguments.epochs {
        (1..order.len()).rev().for_each(|index| order.swap(index, random(&mut state) % (index + 1)));
        for rows in order.chunks(BATCH) {
            step += 1;
            if step <= done {
                continue;
            }
            session.write(adam.learning_rate(), rate * (1.0 - (step - 1) as f32 / steps as f32))?;
            let own_rows: Vec<usize> = own.clone().map(|row| rows[row % rows.len()]).collect();
            let loss = session.run(&train, training.batch(&own_rows, own.len()))?;
            losses.push(loss);
            progress.set_message(format!("loss {loss:.3}"));
            progress.set_position(step as u64);
            if let Some(path) = arguments.checkpoint.as_ref().filter(|_| step % CHECKPOINT_STEPS == 0 || step == steps)
            {
                session.save_checkpoint(path)?;
            }
        }
    }
    if !common::is_first() {
        return Ok(());
    }
    arguments.weights.iter().try_for_each(|path| session.save_weights(path))?;
    progress.finish_and_clear();
    if arguments.profile {
        println!("{}", session.profile()?);
    }
    let draw = |writer: &mut dyn std::io::Write| Ok(writer.write_all(curve::svg(&losses).as_bytes())?);
    let written = if losses.is_empty() { Ok(()) } else { tilewright::replace_file(&arguments.curve, draw) };
    if written.is_ok() && !losses.is_empty() {
        println!("the loss curve is in {}", arguments.curve.display());
    }

    let mut right = 0;
    for rows in (0..test.labels.len()).collect::<Vec<_>>().chunks(own.len()) {
        let guesses = session.run(&predict, test.batch(rows, own.len()).0)?;
        right += rows.iter().zip(guesses).filter(|&(&row, &guess)| u32::from(test.labels[row]) == guess).count();
    }
    println!("test accuracy {:.3}", right as f64 / test.labels.len() as f64);
    Ok(written?)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::exit_code(match arguments.data_type {
        DataType::Float => run::<f32>(&arguments),
        DataType::Half => run::<f16>(&arguments),
        DataType::Bfloat16 => run::<bf16>(&arguments),
    })
}
