//! A convolutional network learns MNIST, in any float type.

mod curve;
mod idx;

use std::{error::Error, path::PathBuf, process::ExitCode, time::Instant};

use clap::{Parser, ValueEnum};
use idx::{Digits, PIXELS};
use indicatif::{ProgressBar, ProgressStyle};
use tilewright::prelude::*;

const BATCH: usize = 64;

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
    /// Time one training step on generated data
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DataType {
    Float,
    Half,
    Bfloat16,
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
    x: Tensor![f32; {BATCH}, 1, 28, 28],
    y: Tensor![u8; {BATCH}],
) -> Tensor![f32] {
    let loss = classify::<T, _>(net, x).cross_entropy(y);
    adam.update(match scale {
        Some(scale) => scale.backward(loss, net),
        None => loss.backward(net),
    });
    loss
}

#[program]
fn predict<T: Float>(net: &Net, x: Tensor![f32; {BATCH}, 1, 28, 28]) -> Tensor![u32; {BATCH}] {
    classify::<T, _>(net, x).argmax::<1>()
}

/// A linear congruential generator, which is enough to shuffle.
fn random(state: &mut u64) -> usize {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (*state >> 33) as usize
}

/// Warms up for 0.3 s, then gives the median of the runs of one second.
fn median_milliseconds(mut run: impl FnMut() -> Result<f32>) -> Result<f64> {
    let mut times = Vec::new();
    for (seconds, least) in [(0.3, 1), (1.0, 5)] {
        let start = Instant::now();
        times.clear();
        while start.elapsed().as_secs_f64() < seconds || times.len() < least {
            let before = Instant::now();
            run()?;
            times.push(before.elapsed());
        }
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}

fn run<T: Float>(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let graph = Graph::new();
    let net: Net = graph.module("");
    // A timed step repeats one batch, and a low rate keeps it from being learnt by heart.
    let rate = if arguments.bench { 1e-5 } else { 2e-3 };
    let adam = Adam::new(&graph, rate);
    // Small gradients would vanish in f16.
    let scale = (arguments.data_type == DataType::Half).then(|| LossScale::dynamic(&graph, 1024.0));
    let (train, predict) = (train::<T>(&graph, &net, &adam, scale.as_ref()), predict::<T>(&graph, &net));
    let mut session = graph.compile_with(&Options::new().profile(arguments.profile))?;
    let mut state = 1;

    let Some(folder) = arguments.data.as_ref().filter(|_| !arguments.bench) else {
        let pixels: Vec<f32> = (0..BATCH * PIXELS).map(|_| (random(&mut state) % 4096) as f32 / 1024.0 - 2.0).collect();
        let labels: Vec<u8> = (0..BATCH).map(|_| (random(&mut state) % 10) as u8).collect();
        let median = median_milliseconds(|| session.run(&train, (&pixels, &labels)))?;
        if arguments.profile {
            println!("{session}\n{}", session.profile()?);
        }
        println!("{{\"median_ms\": {median}}}");
        return Ok(());
    };

    let (training, test) = (Digits::read(folder, "train")?, Digits::read(folder, "t10k")?);
    let mut order: Vec<usize> = (0..training.labels.len()).collect();
    let steps = arguments.epochs.saturating_mul(order.len().div_ceil(BATCH));
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left, {msg}")?;
    let (progress, mut losses) = (ProgressBar::new(steps as u64).with_style(style), Vec::new());
    for _ in 0..arguments.epochs {
        (1..order.len()).rev().for_each(|index| order.swap(index, random(&mut state) % (index + 1)));
        for rows in order.chunks(BATCH) {
            session.write(adam.learning_rate(), rate * (1.0 - losses.len() as f32 / steps as f32))?;
            let loss = session.run(&train, training.batch(rows, BATCH))?;
            losses.push(loss);
            progress.set_message(format!("loss {loss:.3}"));
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    if arguments.profile {
        println!("{}", session.profile()?);
    }
    let written = std::fs::write(&arguments.curve, curve::svg(&losses));
    if written.is_ok() {
        println!("the loss curve is in {}", arguments.curve.display());
    }

    let mut right = 0;
    for rows in (0..test.labels.len()).collect::<Vec<_>>().chunks(BATCH) {
        let guesses = session.run(&predict, test.batch(rows, BATCH).0)?;
        right += rows.iter().zip(guesses).filter(|&(&row, &guess)| u32::from(test.labels[row]) == guess).count();
    }
    println!("test accuracy {:.3}", right as f64 / test.labels.len() as f64);
    Ok(written.map_err(|error| format!("cannot write {}: {error}", arguments.curve.display()))?)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.data_type {
        DataType::Float => run::<f32>(&arguments),
        DataType::Half => run::<f16>(&arguments),
        DataType::Bfloat16 => run::<bf16>(&arguments),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
