//! Training with simulated rounding, and around frozen layers.

use tilewright::Quantisation;
use tilewright::prelude::*;

use super::reference::WIDTHS;
use crate::harness::{assert_mentions, every_isa};
use crate::reference::Random;

#[derive(Module)]
struct Net {
    first: Conv1d<12, 8, 3>,
    hidden: Linear<40, 33>,
    last: Linear<33, 2>,
}

#[graph]
fn forward(net: &Net, x: Tensor![f32; 9, 12, 5]) -> Tensor![f32; 9, 2] {
    let features = net.first.forward(x).relu().reshape::<Shape![9, 40]>();
    net.last.forward(net.hidden.forward(features).gelu())
}

#[program]
fn train(net: &Net, adam: &Adam, x: Tensor![f32; 9, 12, 5], targets: Tensor![f32; 9, 2]) -> Tensor![f32; 9, 2] {
    let y = forward(net, x);
    adam.update(y.mean_squared_error(targets).backward(net));
    y
}

#[program]
fn predict(net: &Net, x: Tensor![f32; 9, 12, 5]) -> Tensor![f32; 9, 2] {
    forward(net, x)
}

fn data() -> (Vec<f32>, Vec<f32>) {
    (Random(1).floats(9 * 12 * 5), Random(2).floats(9 * 2))
}

fn error(y: &[f32], targets: &[f32]) -> f32 {
    y.iter().zip(targets).map(|(y, target)| (y - target).powi(2)).sum()
}

#[test]
fn a_model_runs_as_integers_with_the_results_that_training_saw() -> Result {
    let (x, targets) = data();
    for (width, options) in WIDTHS.into_iter().flat_map(|width| every_isa().map(move |options| (width, options))) {
        let graph = Graph::new();
        graph.quantise("net", width.quantisation().simulated());
        let step = train(&graph, &graph.module("net"), &Adam::new(&graph, 0.01));
        let mut session = graph.compile_with(&options)?;
        let errors: Vec<f32> =
            (0..60).map(|_| Ok(error(session.run(&step, (&x, &targets))?, &targets))).collect::<Result<_>>()?;
        assert!(errors[59] < 0.02 * errors[0], "{errors:?}");
        let mut file = Vec::new();
        session.save_weights_to(&mut file)?;
        let seen = session.run(&step, (&x, &targets))?.to_vec();

        let graph = Graph::new();
        graph.quantise("net", width.quantisation());
        let program = predict(&graph, &graph.module("net"));
        let mut session = graph.compile_with(&options)?;
        assert_mentions(&session.to_string(), &["int8 conv", width.product()]);
        session.load_weights_from(&file[..])?;
        assert_eq!(session.run(&program, &x)?, seen, "{width:?}");
    }
    Ok(())
}

#[test]
fn a_layer_learns_through_frozen_ones() -> Result {
    let (x, targets) = data();
    let floats = Graph::new();
    predict(&floats, &floats.module("net"));
    let mut file = Vec::new();
    floats.compile()?.save_weights_to(&mut file)?;

    let graph = Graph::new();
    graph.quantise("net", Quantisation::int4().except("first"));
    let net: Net = graph.module("net");
    let step = train(&graph, &net, &Adam::new(&graph, 0.03));
    let mut session = graph.compile()?;
    session.load_weights_from(&file[..])?;
    let codes = session.compiled().tensor::<u8, AnyShape>("net.hidden.weight")?;
    let before = session.read(codes)?.to_vec();
    let errors: Vec<f32> =
        (0..100).map(|_| Ok(error(session.run(&step, (&x, &targets))?, &targets))).collect::<Result<_>>()?;
    assert!(errors[99] < 0.05 * errors[0], "{errors:?}");
    assert_eq!(session.read(codes)?, before);
    Ok(())
}
