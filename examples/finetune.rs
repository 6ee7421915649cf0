//! The last block and a new head of an imported ResNet-18 learn new classes, and the result is exported.

#[path = "common/picture.rs"]
mod picture;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use tilewright::onnx::{self, Model, Network};
use tilewright::prelude::*;

const BATCH: usize = 8;
const SIDE: usize = 224;

dim!(Classes);

/// Fine-tunes a ResNet-18, and writes it as ONNX.
#[derive(Parser)]
struct Arguments {
    /// A ResNet-18 as ONNX
    model: PathBuf,
    /// A folder with one folder of JPEG or PNG pictures for each class [default: stripes in four directions]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// Where the result goes
    #[arg(long, value_name = "FILE", default_value = "finetuned.onnx")]
    export: PathBuf,
    /// Training steps, of 8 pictures each
    #[arg(long, default_value_t = 30)]
    steps: usize,
    /// The start of the names of the weights that learn
    #[arg(long, value_name = "PREFIX", default_value = "layer4.1.")]
    learn: String,
}

#[derive(Module)]
struct Classifier {
    resnet: Network,
    head: LinearOf<Const<512>, Classes>,
    /// The names of the model's input, and of the tensor where it is cut.
    #[module(skip)]
    ends: [String; 2],
}

#[graph]
fn classify<B: Dim>(net: &Classifier, x: Tensor![f32; B, 3, {SIDE}, {SIDE}]) -> Tensor![f32; B, Classes] {
    let features: Tensor![f32; B, 512, 7, 7] = net.resnet.call().with(&net.ends[0], x).get(&net.ends[1]);
    net.head.forward(features.mean::<3>().mean::<2>())
}

#[program]
fn train(
    net: &Classifier,
    adam: &Adam,
    x: Tensor![f32; {BATCH}, 3, {SIDE}, {SIDE}],
    y: Tensor![u32; {BATCH}],
) -> Tensor![f32] {
    let loss = classify(net, x).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn predict(net: &Classifier, x: Tensor![f32; 1, 3, {SIDE}, {SIDE}]) -> Tensor![f32; 1, Classes] {
    classify(net, x).named("logits")
}

/// The pixels of each picture of each class.
type Pictures = Vec<Vec<Vec<f32>>>;

fn stripes() -> Pictures {
    let picture = |class: usize, index: usize| {
        let (down, across) = (class as f32 * std::f32::consts::FRAC_PI_4).sin_cos();
        let pitch = 2.0 + index as f32 * 0.2;
        (0..3 * SIDE * SIDE)
            .map(|at| (((at / SIDE % SIDE) as f32 * down + (at % SIDE) as f32 * across) / pitch + index as f32).sin())
            .collect()
    };
    (0..4).map(|class| (0..25).map(|index| picture(class, index)).collect()).collect()
}

fn read_folders(folder: &Path) -> Result<Pictures, Box<dyn Error>> {
    let listing = |folder: &Path| -> Result<Vec<PathBuf>, String> {
        let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = entries.map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
        paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
        paths.sort();
        Ok(paths)
    };
    let mut classes = Pictures::new();
    for class in listing(folder)?.iter().filter(|path| path.is_dir()) {
        println!("class {}: {}", classes.len(), class.display());
        let read =
            |path: &PathBuf| picture::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
        classes.push(listing(class)?.iter().map(read).collect::<Result<_, _>>()?);
    }
    if classes.len() < 2 || classes.iter().any(|pictures| pictures.len() < 2) {
        return Err(
            format!("{} must have at least two folders, with at least two pictures each", folder.display()).into()
        );
    }
    Ok(classes)
}

fn run(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let model = Model::open(&arguments.model)?;
    let learns = |name: &str| name.starts_with(&arguments.learn);
    if !model.weights().any(learns) {
        return Err(format!(
            "no weight's name starts with `{}`: `tilewright inspect --show tensors` lists them",
            arguments.learn
        )
        .into());
    }
    let input = model.inputs().first().ok_or("the model has no input")?.name().to_string();
    let last_block =
        model.tensors().filter(|own| own.operator() == "Relu").last().ok_or("the model has no Relu")?.name();
    let mut pictures = arguments.data.as_deref().map_or_else(|| Ok(stripes()), read_folders)?;
    // Every fifth picture is kept for the test.
    let held_out =
        |all: &mut Vec<Vec<f32>>| Vec::from_iter((0..all.len()).step_by(5).rev().map(|index| all.remove(index)));
    let tests: Pictures = pictures.iter_mut().map(held_out).collect();

    let graph = Graph::new();
    graph.bind(Classes(pictures.len()));
    let resnet = model.network()?.learning(learns).any_sizes();
    let net = graph.add("", Classifier { resnet, head: LinearOf::new(), ends: [input, last_block.into()] });
    let train = train(&graph, &net, &Adam::new(&graph, 3e-4));
    let predict = predict(&graph, &net);
    let mut session = graph.compile()?;

    for step in 0..arguments.steps {
        let samples =
            (step * BATCH..(step + 1) * BATCH).map(|sample| (sample % pictures.len(), sample / pictures.len()));
        let (pixels, labels): (Vec<&[f32]>, Vec<u32>) =
            samples.map(|(class, index)| (&pictures[class][index % pictures[class].len()][..], class as u32)).unzip();
        println!("step {:3}: loss {:.4}", step + 1, session.run(&train, (pixels.concat(), labels))?);
    }
    onnx::export(&mut session, &predict)?.save(&arguments.export)?;
    println!("the model is in {}", arguments.export.display());

    let mut right = 0;
    for (class, pictures) in tests.iter().enumerate() {
        for pixels in pictures {
            let logits = session.run(&predict, pixels)?;
            right += usize::from(logits.iter().all(|logit| *logit <= logits[class]));
        }
    }
    println!("test accuracy {:.3}", right as f64 / tests.iter().map(Vec::len).sum::<usize>() as f64);
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
