//! Models in which an exporter stored equal parameters once. `tests/pytorch/record_merged.py` wrote them.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use tilewright::onnx::{Model, Network};
use tilewright::prelude::*;

use super::builder::*;
use crate::harness::{assert_close, assert_mentions, temporary_file, widen};

const EXPORTS: [(&str, &str); 6] = [
    ("norms", "script"),
    ("norms", "dynamo"),
    ("norms", "bare"),
    ("mixed", "script"),
    ("mixed", "dynamo"),
    ("buffered", "dynamo"),
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn export_path(network: &str, exporter: &str) -> PathBuf {
    fixture(&format!("pytorch/merged/{network}_{exporter}.onnx"))
}

fn recorded(network: &str, name: &str) -> Vec<f32> {
    let bytes = fs::read(fixture(&format!("pytorch/merged/{network}.safetensors"))).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

#[program]
fn descend(net: &Network, sgd: &Sgd, x: Tensor![f32; 2, 4, 4], seed: Tensor![f32; 2, 4, 4]) {
    let y: Tensor![f32; 2, 4, 4] = net.forward(x);
    sgd.update((y * seed).sum_all().backward(net));
}

#[program]
fn adapt(net: &Network, adam: &Adam, x: Tensor![f32; 2, 4, 4]) {
    let y: Tensor![f32; 2, 4, 4] = net.forward(x);
    adam.update((y * y).mean_all().backward(net));
}

#[program]
fn predict(net: &Network, x: Tensor![f32; 2, 4, 4]) -> Tensor![f32; 2, 4, 4] {
    net.forward(x)
}

/// The network and its session after PyTorch's two steps, and its output then.
fn after_two_steps(network: &str, exporter: &str) -> (Network, Session, Vec<f32>) {
    let graph = Graph::new();
    let net = graph.add("", Model::open(export_path(network, exporter)).unwrap().network().unwrap());
    let descend = descend(&graph, &net, &Sgd::new(&graph, 0.01));
    let predict = predict(&graph, &net);
    let mut session = graph.compile().unwrap();
    for _ in 0..2 {
        session.run(&descend, (recorded(network, "input"), recorded(network, "output.grad"))).unwrap();
    }
    let output = session.run(&predict, recorded(network, "input")).unwrap().to_vec();
    (net, session, output)
}

fn infer(model: &Model, weights: Option<&Path>, input: &[f32]) -> Vec<f64> {
    let mut session = model.inference().build(&Options::new()).unwrap().start().unwrap();
    if let Some(weights) = weights {
        session.load_weights(weights).unwrap();
    }
    write(&mut session, "input", input);
    widen(&finish::<f32>(&mut session).unwrap())
}

#[test]
fn merged_parameters_learn_alone_and_tied_ones_together() {
    let folder = tempfile::tempdir().unwrap();
    let weights = folder.path().join("weights.safetensors");
    for (network, exporter) in EXPORTS {
        let what = format!("{network} from {exporter}");
        let input = recorded(network, "input");
        let expected = widen(&recorded(network, "output"));
        let (net, mut session, output) = after_two_steps(network, exporter);
        assert_close(&what, &widen(&output), &expected, 1e-4);

        // What it learnt reaches inference both as a model and as weights.
        let trained = Model::from_bytes(net.trained(&mut session).unwrap().to_bytes().unwrap()).unwrap();
        assert_close(&what, &infer(&trained, None, &input), &expected, 1e-4);
        session.save_weights(&weights).unwrap();
        let original = Model::open(export_path(network, exporter)).unwrap();
        assert_close(&what, &infer(&original, Some(&weights), &input), &expected, 1e-4);
        assert!(trained.weights().eq(original.weights()), "{what}");
    }
}

#[test]
fn separated_weights_have_pytorchs_names_and_statistics_stay() {
    for exporter in ["script", "dynamo"] {
        let (_, mut session, _) = after_two_steps("norms", exporter);
        let mut read = |name: &str| {
            let variable = session.compiled().tensor::<f32, Shape![4]>(name).unwrap();
            widen(session.read(variable).unwrap())
        };
        for name in ["first.weight", "first.bias", "second.weight", "second.bias", "batch.weight", "batch.bias"] {
            assert_close(name, &read(name), &widen(&recorded("norms", name)), 1e-4);
        }
        assert_eq!(read("batch.running_mean"), [0.0; 4]);
        assert_eq!(read("batch.running_var"), [1.0; 4]);
    }
}

#[test]
fn a_merged_model_is_saved_as_it_was_read() {
    let original = Model::open(export_path("mixed", "script")).unwrap().to_bytes().unwrap();
    assert!(original.windows(9).any(|window| window == b"Identity_"));
}

/// The stored files are from one step of `adapt` on a graph in which the merged weights were one variable.
#[test]
fn weights_and_checkpoints_of_the_merged_model_load() {
    let input: Vec<f32> = (0..32).map(|index| (index as f32).sin()).collect();
    for (exporter, expected) in [
        ("script", [-6.5231667, 7.890623, 7.859808, -8.475392]),
        ("dynamo", [-6.50932, 7.890654, 7.8761673, -8.544664]),
    ] {
        let weights = fixture(&format!("stored/merged-{exporter}-weights-1.safetensors"));
        let checkpoint = fixture(&format!("stored/merged-{exporter}-checkpoint-1.safetensors"));
        let model = Model::open(export_path("mixed", exporter)).unwrap();
        assert_close("inference", &infer(&model, Some(&weights), &input)[..4], &expected, 1e-4);

        let graph = Graph::new();
        let net = graph.add("", model.network().unwrap());
        adapt(&graph, &net, &Adam::new(&graph, 0.05));
        let predict = predict(&graph, &net);
        let mut session = graph.compile().unwrap();
        session.load_weights(&weights).unwrap();
        assert_close("the weights", &widen(&session.run(&predict, &input).unwrap()[..4]), &expected, 1e-4);
        session.reset_all().unwrap();
        session.load_checkpoint(&checkpoint).unwrap();
        assert_close("the checkpoint", &widen(&session.run(&predict, &input).unwrap()[..4]), &expected, 1e-4);
    }
}

#[test]
fn a_file_that_lacks_one_separated_weight_is_refused() {
    let file = temporary_file();
    let (_, mut session, _) = after_two_steps("norms", "script");
    session.save_weights(&file).unwrap();
    let bytes = fs::read(&file).unwrap();
    let rest =
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().filter(|(name, _)| name != "second.bias");
    fs::write(&file, safetensors::serialize(rest, None).unwrap()).unwrap();
    assert_mentions(&session.load_weights(&file).unwrap_err().to_string(), &["missing: `second.bias`"]);
}

/// Two layer norms on one weight, of which the second is in a branch.
fn two_norms(weight: &[f32]) -> Model {
    let taken = body("then_branch", &[node("LayerNormalization", "a,w", "b", &[]), output("b")]);
    let other = body("else_branch", &[node("Neg", "a", "c", &[]), output("c")]);
    let nodes = [node("LayerNormalization", "x,w", "a", &[]), node("If", "flag", "y", &[taken, other])].concat();
    model(17, &[input("x", FLOAT, "2"), input("flag", BOOL, ""), floats("w", &[2], weight), nodes, output("y")])
}

#[test]
fn without_notes_only_an_untrained_norm_counts_as_merged() {
    let untrained = two_norms(&[1.0, 1.0]);
    let trained = two_norms(&[1.0, 2.0]);
    assert_eq!(Vec::from_iter(untrained.weights()), ["w", "b.input_1"]);
    assert_eq!(Vec::from_iter(trained.weights()), ["w"]);

    let graph = Graph::new();
    let net = graph.add("net", untrained.network().unwrap());
    let mut session = graph.compile().unwrap();
    net.load_weights(&mut session, &trained).unwrap();
    assert_eq!(session.read(net.weight::<Shape![2]>("b.input_1")).unwrap(), [1.0, 2.0]);
}

#[test]
fn statistics_behind_a_cast_never_learn() {
    let parts = [
        input("x", FLOAT, "2,4,4"),
        floats("scale", &[4], &[1.0, 2.0, 3.0, 4.0]),
        floats("shift", &[4], &[0.0, 1.0, 0.0, 1.0]),
        floats("mean", &[4], &[0.5, 0.0, 0.0, 0.0]),
        floats("variance", &[4], &[2.0, 1.0, 1.0, 1.0]),
        node("Cast", "mean", "m", &[int("to", FLOAT)]),
        node("Identity", "variance", "v", &[]),
        node("BatchNormalization", "x,scale,shift,m,v", "y", &[]),
        output("y"),
    ];
    let graph = Graph::new();
    let net = graph.add("", model(15, &parts).network().unwrap().learning(|_| true));
    let descend = descend(&graph, &net, &Sgd::new(&graph, 0.5));
    let mut session = graph.compile().unwrap();
    session.run(&descend, ([1.0; 32], [1.0; 32])).unwrap();
    let firsts = ["shift", "mean", "variance"].map(|name| session.read(net.weight::<Shape![4]>(name)).unwrap()[0]);
    assert_eq!(firsts, [-4.0, 0.5, 2.0]);
}
