//! A small convolutional network, with an activation of its own, learns handwritten digits.
//!
//! It needs no crate but `tilewright`, so it can start a project of your own.

// A copy of this file may be in a crate that has no feature `onnx`.
#![allow(unexpected_cfgs)]

use std::{env, ffi::OsString, process::exit};

use tilewright::prelude::*;

const USAGE: &str = "Usage: digits [WEIGHTS.safetensors] [--export MODEL.onnx] [--save PROGRAM.tw]";
const BATCH: usize = 32;
const EPOCHS: usize = 20;

dim!(TestRows);

/// Written for one element. Vector code, fusion and the derivative are generated.
#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

#[derive(Module)]
struct Net {
    conv1: Conv2d<1, 16, 3>,
    conv2: Conv2d<16, 32, 3>,
    head: Linear<512, 10>, // With 500, `cargo check` says: 32×4×4 = 512, but the next layer expects 500.
}

#[graph]
fn classify<B: Dim>(net: &Net, x: Tensor![f32; B, 1, 8, 8]) -> Tensor![f32; B, 10] {
    let x = mish(net.conv1.forward(x));
    let x = mish(net.conv2.forward(x)).max_pool::<2>();
    net.head.forward(x.flatten())
}

/// Tensor arguments are uploaded and the result is downloaded: upload, fwd, bwd, update, download.
#[program]
fn train(net: &Net, adam: &Adam, x: Tensor![f32; {BATCH}, 1, 8, 8], y: Tensor![u32; {BATCH}]) -> Tensor![f32] {
    let loss = classify(net, x).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn accuracy(net: &Net, rows: TestRows, x: Tensor![f32; TestRows, 1, 8, 8], y: Tensor![u32; TestRows]) -> Tensor![f32] {
    classify(net, x).argmax::<1>().equal(y).cast::<f32>().mean_all()
}

#[program]
fn predict(net: &Net, x: Tensor![f32; 1, 1, 8, 8]) -> Tensor![f32; 1, 10] {
    classify(net, x).named("logits")
}

/// The pixels, scaled to 0..1, and the label in one line of the file.
fn example(line: &str) -> ([f32; 64], u32) {
    let numbers: Vec<u8> = line.split(',').map(|text| text.parse().expect("the file holds small numbers")).collect();
    (std::array::from_fn(|pixel| f32::from(numbers[pixel]) / 16.0), numbers[64].into())
}

fn batch(rows: &[([f32; 64], u32)]) -> (Vec<[f32; 64]>, Vec<u32>) {
    rows.iter().copied().unzip()
}

fn shuffle<T>(items: &mut [T], state: &mut u64) {
    for index in (1..items.len()).rev() {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        items.swap(index, (*state >> 33) as usize % (index + 1));
    }
}

/// Where the weights go, the network for one picture, and all three programs.
fn paths() -> [Option<OsString>; 3] {
    let [mut weights, mut model, mut programs] = [None, None, None];
    let mut words = env::args_os().skip(1);
    while let Some(word) = words.next() {
        match word.to_str().and_then(|text| text.split_once('=')) {
            Some(("--export", path)) => model = Some(path.into()),
            Some(("--save", path)) => programs = Some(path.into()),
            _ if word == "--export" && words.len() > 0 => model = words.next(),
            _ if word == "--save" && words.len() > 0 => programs = words.next(),
            _ if weights.is_none() && !word.as_encoded_bytes().starts_with(b"-") => weights = Some(word),
            _ if word == "--help" || word == "-h" => {
                println!("{USAGE}");
                exit(0)
            }
            _ => {
                eprintln!("cannot use the argument `{}`\n{USAGE}", word.display());
                exit(2)
            }
        }
    }
    [weights, model, programs]
}

fn main() -> Result<()> {
    let [weights_path, model_path, programs_path] = paths();
    let mut training_rows = Vec::new();
    let mut test_rows = Vec::new();
    for (index, line) in include_str!("digits.csv").lines().enumerate() {
        if index % 5 == 0 { &mut test_rows } else { &mut training_rows }.push(example(line));
    }

    let graph = Graph::new();
    let net: Net = graph.module("net");
    let adam = Adam::new(&graph, 3e-3);
    let train = train(&graph, &net, &adam);
    let accuracy = accuracy(&graph, &net, TestRows(test_rows.len()));
    let predict = predict(&graph, &net);

    let mut session = graph.compile()?;
    let mut random_state = 1;
    for epoch in 1..=EPOCHS {
        shuffle(&mut training_rows, &mut random_state);
        let mut total = 0.0;
        for rows in training_rows.chunks_exact(BATCH) {
            let (pixels, labels) = batch(rows);
            total += session.run(&train, (&pixels, &labels))?;
        }
        println!("epoch {epoch:2}: loss {:.4}", total / (training_rows.len() / BATCH) as f32);
    }
    if let Some(path) = weights_path {
        session.save_weights(path)?;
    }
    if let Some(path) = programs_path {
        session.save(path)?;
    }
    if let Some(path) = model_path {
        #[cfg(feature = "onnx")]
        tilewright::onnx::export(&mut session, &predict)?.save(path)?;
        #[cfg(not(feature = "onnx"))]
        return Err(std::io::Error::other(format!("writing {predict:?} to {path:?} needs the feature `onnx`")).into());
    }
    println!("test accuracy {:.3}", session.run(&accuracy, batch(&test_rows))?);
    Ok(())
}
