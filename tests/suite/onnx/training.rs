//! Imported models as modules.

use safetensors::SafeTensors;
use tilewright::onnx::{Model, Network};
use tilewright::prelude::*;

use super::builder::*;
use crate::harness::{Any, assert_close, assert_mentions, compile_error, every_isa, test_file, widen};

/// A shape, and the elements.
type Recorded = (Vec<usize>, Vec<f32>);

pub fn recorded(name: &str) -> (Model, impl Fn(&str) -> Option<Recorded>) {
    let bytes = test_file(&format!("pytorch/{name}.safetensors"));
    let tensor = move |name: &str| {
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).ok()?;
        Some((
            view.shape().to_vec(),
            view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        ))
    };
    (Model::from_bytes(test_file(&format!("pytorch/{name}.onnx"))).unwrap(), tensor)
}

#[test]
fn values_and_gradients_match_pytorch() {
    for name in ["vision", "text", "text_dynamo", "elements", "recurrent"] {
        let (model, tensor) = recorded(name);
        let graph = Graph::new();
        let [x, seed] = ["input", "output.grad"]
            .map(|name| tensor(name).map(|(shape, data)| graph.variable_with_shape(name, &shape, data)).unwrap());
        let net = graph.add("", model.network().unwrap());
        let (results, step) = graph.fwd(|| {
            let y: Any<f32> = net.forward(x);
            let gradients = y.backward_with(seed, (&net, x));
            let weights = model
                .weights()
                .map(|name| (format!("{name}.grad"), net.weight(name)))
                .filter(|(name, _)| tensor(name).is_some());
            let leaves = weights.chain([("input.grad".into(), x)]);
            Vec::from_iter(leaves.map(|(name, leaf)| (name, gradients.of(leaf))).chain([("output".into(), y)]))
        });
        assert!(name == "elements" || results.len() > 8, "{name} has only {results:?}");
        let program =
            graph.program("both", sequence![step, Step::sequence(results.iter().map(|(_, result)| download(*result)))]);
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            for (key, result) in &results {
                assert_close(
                    &format!("{key} of {name}"),
                    &widen(session.read(*result).unwrap()),
                    &widen(&tensor(key).unwrap().1),
                    2e-5,
                );
            }
        }
    }
}

#[test]
fn what_exporters_took_apart_is_fused_again() {
    for name in ["text", "text_dynamo"] {
        let phases = recorded(name).0.inference().build(&Options::new()).unwrap().to_string();
        assert_mentions(&phases, &["attention", "layer_norm", "gelu"]);
    }
}

#[test]
fn a_lower_precision_rounds_a_little() {
    let (model, tensor) = recorded("vision");
    let results = [model.inference(), model.inference().precision::<bf16>()].map(|inference| {
        let mut session = inference.build(&Options::new()).unwrap().start().unwrap();
        write(&mut session, "input", &tensor("input").unwrap().1);
        widen(&finish::<f32>(&mut session).unwrap())
    });
    assert_close("the logits", &results[1], &results[0], 3e-2);
    assert_ne!(results[0], results[1]);
}

/// `y = relu(x * first) * second`.
fn chain(first: &[f32], second: f32) -> Model {
    let nodes =
        [node("Mul", "x,first", "a", &[]), node("Relu", "a", "b", &[]), node("Mul", "b,second", "y", &[])].concat();
    model(
        13,
        &[
            input("x", FLOAT, "n,2"),
            floats("first", &[first.len() as i64], first),
            floats("second", &[1], &[second]),
            nodes,
            output("y"),
        ],
    )
}

#[program]
fn descend(net: &Network, sgd: &Sgd, x: Tensor![f32; 1, 2]) -> Tensor![f32; 1, 2] {
    let y: Tensor![f32; 1, 2] = net.forward(x);
    sgd.update(y.sum_all().backward(net));
    y
}

#[test]
fn chosen_weights_learn_and_are_written_back_and_reloaded() {
    let graph = Graph::new();
    let net = graph.add("net", chain(&[1.0, 2.0], 3.0).network().unwrap().learning(|name| name == "second"));
    let descend = descend(&graph, &net, &Sgd::new(&graph, 0.5));
    let mut session = graph.compile().unwrap();
    assert_eq!(session.run(&descend, [1.0, 1.0]).unwrap(), [3.0, 6.0]);
    assert_eq!(net.trained(&mut session).unwrap().to_bytes().unwrap(), chain(&[1.0, 2.0], 1.5).to_bytes().unwrap());

    let error = net.load_weights(&mut session, &chain(&[1.0; 3], 7.0)).unwrap_err();
    assert_mentions(&error.to_string(), &["`first`", "[3]", "[2]"]);
    assert_eq!(session.run(&descend, [1.0, 1.0]).unwrap(), [1.5, 3.0]);
    net.load_weights(&mut session, &chain(&[4.0, 5.0], 2.0)).unwrap();
    assert_eq!(session.run(&descend, [1.0, 1.0]).unwrap(), [8.0, 10.0]);
}

#[test]
fn a_model_can_be_cut_at_any_tensor() {
    let results = crate::harness::evaluate(|graph| {
        let net = graph.add("", chain(&[1.0, 2.0], 3.0).network().unwrap());
        let x = graph.constant::<f32, Shape![1, 2]>([-1.0, 5.0]);
        type Half = Tensor![f32; 1, 2];
        let top: Half = net.call().with("x", x).get("a");
        let bottom: Half = net.call().with("b", x).get("y");
        top + bottom
    });
    assert_eq!(results, [-1.0 - 3.0, 10.0 + 15.0]);
}

#[test]
fn a_wrong_use_names_the_tensor_and_both_shapes() {
    let error = |using: fn(&Network, &Graph)| {
        compile_error(|graph| using(&graph.add("", chain(&[1.0, 2.0], 3.0).network().unwrap()), graph))
    };
    let wide = error(|net, graph| _ = net.forward::<Any<f32>>(graph.input::<f32, Shape![1, 3]>("x")));
    assert_mentions(&wide, &["`x`", "[n, 2]", "[1, 3]", "training.rs"]);
    let result = error(|net, graph| _ = net.forward::<Tensor![f32; 2, 2]>(graph.input::<f32, Shape![1, 2]>("x")));
    assert_mentions(&result, &["`y`", "[1, 2]", "[2, 2]"]);
    assert_mentions(&error(|net, _| _ = net.call().get::<f32, AnyShape>("b")), &["`x` is neither given"]);
}

#[test]
fn a_gradient_does_not_stop_silently_at_f64() {
    let nodes = [
        node("Cast", "x", "wide", &[int("to", DOUBLE)]),
        node("Cast", "wide", "back", &[int("to", FLOAT)]),
        node("Add", "back,x", "y", &[]),
    ];
    let net = model(13, &[input("x", FLOAT, ""), nodes.concat(), output("y")]).network().unwrap();
    let error = compile_error(|graph| {
        let x: Tensor![f32] = graph.input("x");
        _ = net.forward::<Tensor![f32]>(x).backward(x);
    });
    assert_mentions(&error, &["f64", "Cast"]);
}
