//! GRUs, LSTMs and plain RNNs.

use safetensors::SafeTensors;
use tilewright::layers::{Cell, Gate, GruCell, LstmCell, RecurrentOf};
use tilewright::prelude::*;

use crate::harness::*;
use crate::reference::Random;

/// Compares the outputs and all gradients with those that `tests/pytorch/record.py` stored.
pub fn matches_pytorch<S: Shape>(
    bytes: &[u8],
    graph: &Graph,
    weights: &[(String, Any<f32>)],
    forward: impl FnOnce(Tensor<f32, S>) -> Any<f32>,
) {
    let file = SafeTensors::deserialize(bytes).unwrap();
    let stored = |name: &str| -> Vec<f32> {
        file.tensor(name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    };
    let x = graph.variable::<f32, S>("input", stored("input"));
    let leaves = [weights, &[("input".into(), x.fit())]].concat();
    let (results, step) = graph.fwd(|| {
        let y = forward(x);
        let seed = graph.constant_with_shape(&y.shape(), stored("output.grad"));
        let gradients = y.backward_with(seed, leaves.iter().map(|(_, leaf)| *leaf).collect::<Vec<_>>());
        let of_leaves = leaves.iter().map(|(name, leaf)| (format!("{name}.grad"), gradients.of(*leaf)));
        of_leaves.chain([("output".into(), y)]).collect::<Vec<_>>()
    });
    let program =
        graph.program("check", sequence![step, Step::sequence(results.iter().map(|(_, result)| download(*result)))]);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        weights.iter().for_each(|(name, weight)| session.write(*weight, stored(name)).unwrap());
        session.run(&program, ()).unwrap();
        for (name, result) in &results {
            assert_close(name, &widen(session.read(*result).unwrap()), &widen(&stored(name)), 1e-5);
        }
    }
}

/// Two layers both ways, with lengths. The last states are added to every step's output.
fn check_stack<C: Cell>(bytes: &[u8], layer: RecurrentOf<C, Const<3>, Const<5>, 2, Bidirectional>, has_cells: bool) {
    let graph = Graph::new();
    let layer = graph.add("", layer);
    let names = ["l0", "l0_reverse", "l1", "l1_reverse"]
        .into_iter()
        .flat_map(|pass| ["weight_ih", "weight_hh", "bias_ih", "bias_hh"].map(|field| format!("{field}_{pass}")));
    let weights: Vec<_> = names.zip(layer.weights()).collect();
    weights.iter().for_each(|(name, weight)| assert_mentions(&format!("{weight:?}"), &[&format!("`{name}`")]));
    matches_pytorch::<Shape![6, 3, 3]>(bytes, &graph, &weights, |x| {
        let pass = || layer.over(x).lengths(graph.constant::<u32, Shape![3]>([6, 2, 4]));
        let (outputs, state) = pass().run();
        let first = if has_cells { [state.cell(0), state.cell(1)] } else { [state.hidden(0), state.hidden(1)] };
        (outputs + pass().last()).fit::<AnyShape>() + Tensor::concat_all(&first, 1)
    });
}

#[test]
fn stacks_match_pytorch() {
    check_stack(include_bytes!("../pytorch/gru.safetensors"), Gru::new(), false);
    check_stack(include_bytes!("../pytorch/lstm.safetensors"), Lstm::new(), true);
    check_stack(include_bytes!("../pytorch/rnn.safetensors"), Rnn::new().activation(Activation::Relu), false);
}

#[test]
fn attention_matches_pytorch() {
    let graph = Graph::new();
    let layer: MultiHeadAttention<12, 3> = graph.module("");
    let names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"].map(String::from);
    let weights: Vec<_> = names
        .into_iter()
        .zip([
            layer.weight().fit::<AnyShape>(),
            layer.bias().fit(),
            layer.output_weight().fit(),
            layer.output_bias().fit(),
        ])
        .collect();
    let is_seen = graph.constant::<bool, Shape![2, 7]>((0..14).map(|key| key < 11).collect::<Vec<_>>());
    matches_pytorch::<Shape![2, 7, 12]>(include_bytes!("../pytorch/attention.safetensors"), &graph, &weights, |x| {
        layer.forward(x, &Attention::new().causal().key_mask(is_seen)).fit()
    });
}

/// One unit whose weights are all 0.5.
fn tiny_gru<const STEPS: usize>(inputs: [f32; STEPS], candidate_bias: f32, resets_after: bool) -> Vec<f64> {
    let graph = Graph::new();
    let weight = graph.constant_with_shape::<f32>(&[3, 1], Init::fill(0.5));
    let gru = Gru::<1, 1>::new()
        .without_bias()
        .with_weights(weight, weight)
        .with_recurrent_bias(graph.constant::<f32, Shape![3]>([0.0, 0.0, candidate_bias]));
    let y = if resets_after { gru } else { gru.reset_before() }
        .forward(graph.constant::<f32, Shape![{ STEPS }, 1, 1]>(inputs));
    let program = graph.program("run", download(y));
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    widen(session.read(y).unwrap())
}

#[test]
fn the_state_is_carried_and_no_bias_is_skipped() {
    assert_close("the outputs", &tiny_gru([1.0, 2.0, 3.0], 0.0, true), &[0.17447, 0.32908, 0.42428], 2e-5);
    assert_close("reset-after", &tiny_gru([0.0; 2], 1.0, true), &[0.23106, 0.37184], 2e-5);
    assert_close("reset-before", &tiny_gru([0.0; 2], 1.0, false), &[0.38080, 0.57142], 2e-5);
}

#[test]
fn a_reversed_layer_is_a_forward_one_on_the_reversed_sequence() {
    let differences = evaluate(|graph| {
        let forward = graph.add("lstm", Lstm::<3, 9>::new().without_bias());
        let weights = forward.weights();
        let backward = Lstm::<3, 9, 1, Reverse>::new().without_bias().with_weights(weights[0], weights[1]);
        let x = graph.variable::<f32, Shape![4, 2, 3]>("x", Init::uniform(1.0));
        let order = graph.constant::<u32, Shape![4]>([3, 2, 1, 0]);
        let start = RecurrentState::with_cells([[0.5, -1.0].map(|value| graph.constant::<f32, _>(Init::fill(value)))]);
        backward.over(x).initial(&start).outputs()
            - forward.over(x.gather::<0, _>(order)).initial(&start).outputs().gather::<0, _>(order)
    });
    assert_eq!(differences, [0.0; 72]);
}

#[test]
fn frames_one_by_one_give_the_bits_of_the_whole_sequence() {
    fn check<C: Cell, T: Float>() {
        let graph = Graph::new();
        let layer: RecurrentOf<C, Const<6>, Const<34>, 2> = graph.module("layer");
        let state = layer.state(&graph, "stream");
        let x = graph.input::<T, Shape![5, 2, 6]>("x");
        let frame = graph.input::<T, Shape![2, 6]>("frame");
        let y = layer.forward(x);
        let (output, step) = graph.fwd(|| layer.step(frame, &state));
        let whole = graph.program("whole", sequence![upload(x), download(y)]);
        let one = graph.program("one", sequence![upload(frame), step, download(output)]);
        let data = narrow::<T>(&Random(1).floats(60));
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            session.write(x, &data).unwrap();
            session.run(&whole, ()).unwrap();
            let expected = session.read(y).unwrap().to_vec();
            for _ in 0..2 {
                for (data, expected) in data.chunks(12).zip(expected.chunks(68)) {
                    session.write(frame, data).unwrap();
                    session.run(&one, ()).unwrap();
                    assert_eq!(session.read(output).unwrap(), expected);
                }
                session.reset(&state).unwrap();
            }
        }
    }
    check::<GruCell, f32>();
    check::<GruCell, bf16>();
    check::<LstmCell, f16>();
}

#[program]
fn learn(
    gru: &Gru<1, 2>,
    state: &RecurrentState<Const<3>, Const<2>>,
    sgd: &Sgd,
    lengths: Tensor![i32; 3],
) -> Tensor![f32] {
    let x = Tensor::<f32, Shape![4, 3, 1]>::constant(Init::fill(1.0));
    let loss = gru.over(x).lengths(lengths).carry(state).last().sum_all();
    sgd.update(loss.backward(gru));
    loss
}

#[test]
fn a_length_beyond_the_sequence_names_its_row_and_changes_nothing() {
    let graph = Graph::new();
    let gru: Gru<1, 2> = graph.module("gru");
    let learn = learn(&graph, &gru, &gru.state(&graph, "state"), &Sgd::new(&graph, 0.1));
    let [mut session, mut untroubled] = [(); 2].map(|()| graph.compile().unwrap());
    for (lengths, parts) in [
        ([4, 5, 0], ["`lengths`", "row 1", "length 5", "4 steps"]),
        ([1, 1, -1], ["`lengths`", "row 2", "length -1", "4 steps"]),
    ] {
        assert_mentions(&session.run(&learn, lengths).unwrap_err().to_string(), &parts);
        assert_eq!(session.run(&learn, [4, 0, 2]).unwrap(), untroubled.run(&learn, [4, 0, 2]).unwrap());
    }
}

#[test]
fn wrong_weights_states_and_orders_are_named() {
    let run = |graph: &Graph, gru: Gru<1, 2>, states: usize| {
        let state = RecurrentState::new(vec![graph.constant::<f32, _>(Init::zeros()); states]);
        let _ = graph.add("gru", gru).over(graph.input::<f32, Shape![4, 3, 1]>("x")).initial(&state).outputs();
    };
    assert_mentions(&compile_error(|graph| run(graph, Gru::new(), 2)), &["1 state tensors", "has 2"]);
    assert_mentions(
        &compile_error(|graph| run(graph, Gru::new().gate_order([Gate::Reset; 3]), 1)),
        &["each of them once"],
    );
    let misshapen = compile_error(|graph| {
        let weight: Tensor![f32; 6, 2] = graph.input("w");
        run(graph, Gru::new().without_bias().with_weights(weight, weight), 1)
    });
    assert_mentions(&misshapen, &["input weight", "[6, 1]", "f32 [6, 2]"]);
}
