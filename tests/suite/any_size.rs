//! Programs for any size, against programs that were compiled for each size.

use ndarray::Array2;
use tilewright::prelude::*;
use tilewright::{ErrorKind, Inputs};

use crate::harness::{assert_mentions, compile_error, every_isa, ramp};

dim!(Batch);
dim!(Time);

#[derive(Module)]
struct Net {
    conv: Conv2d<2, 8, 3>,
    norm: BatchNorm<8>,
    head: Linear<128, 3>,
}

#[program]
fn train(
    net: &Net,
    adam: &Adam,
    batch: Batch,
    x: Tensor![f32; Batch, 2, 4, 4],
    y: Tensor![u32; Batch],
) -> Tensor![f32] {
    let features = net.norm.forward(net.conv.forward(x), Mode::Train).relu();
    let loss = net.head.forward(features.flatten()).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn predict(net: &Net, batch: Batch, x: Tensor![f32; Batch, 2, 4, 4]) -> Tensor![f32; Batch, 3] {
    net.head.forward(net.norm.forward(net.conv.forward(x), Mode::Infer).relu().flatten())
}

const BATCHES: [usize; 8] = [4, 1, 7, 4, 2, 33, 1, 7];

fn labels(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| index % 3).collect()
}

#[test]
fn training_at_any_size_has_the_bits_of_programs_for_each_size() {
    for options in every_isa().chain([Options::new().plan_cache(0)]) {
        let graph = Graph::new();
        let (net, adam): (Net, _) = (graph.module("net"), Adam::new(&graph, 1e-2));
        let any_train = graph.for_any_size(Batch(4), |graph, batch| train(graph, &net, &adam, batch));
        let any_predict = graph.for_any_size(Batch(4), |graph, batch| predict(graph, &net, batch));
        let mut any = graph.compile_with(&options).unwrap();

        let graph = Graph::new();
        let (net, adam): (Net, _) = (graph.module("net"), Adam::new(&graph, 1e-2));
        let each_train = graph.for_sizes(BATCHES, |rows| train(&graph, &net, &adam, Batch(rows)));
        let each_predict = graph.for_sizes(BATCHES, |rows| predict(&graph, &net, Batch(rows)));
        let mut each = graph.compile_with(&options).unwrap();

        for (rows, tested) in BATCHES.into_iter().zip(BATCHES.into_iter().rev()) {
            let data = (ramp(rows * 32), labels(rows));
            assert_eq!(any.run(&any_train, data.clone()).unwrap(), each.run(&each_train, data).unwrap());
            let x = ramp(tested * 32);
            assert_eq!(any.run(&any_predict, &x).unwrap(), each.run(&each_predict, &x).unwrap());
        }
    }
}

#[program]
fn noise(batch: Batch, x: Tensor![f32; Batch]) -> Tensor![f32; Batch] {
    x.dropout(0.5, Mode::Train)
}

#[test]
fn random_numbers_go_on_from_size_to_size() {
    let graph = Graph::new();
    let noise = graph.for_any_size(Batch(1), noise);
    let mut session = graph.compile().unwrap();
    let state = session.random_state().unwrap();
    let first = session.run(&noise, [1.0; 64]).unwrap().to_vec();
    assert_ne!(session.run(&noise, [1.0; 65]).unwrap()[..64], first);
    session.set_random_state(&state).unwrap();
    assert_eq!(session.run(&noise, [1.0; 64]).unwrap(), first);
}

#[program]
fn row_sums(batch: Batch, time: Time, x: Tensor![f32; Batch, Time]) -> Tensor![f32; Batch] {
    x.sum::<1>()
}

#[program]
fn weighted(batch: Batch, time: Time, x: Tensor![f32; Batch, Time], w: Tensor![f32; Time]) -> Tensor![f32; Batch] {
    (x * w).sum::<1>()
}

#[program]
fn total(time: Time, x: Tensor![f32; Time, Times<2, Time>]) -> Tensor![f32] {
    x.sum_all()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.err().expect("it is refused");
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    assert_mentions(&error.to_string(), parts);
}

#[test]
fn sizes_come_from_shapes_from_other_inputs_or_from_the_caller() {
    let graph = Graph::new();
    let first = (Batch(1), Time(1));
    let row_sums = graph.for_any_size(first, |graph, (batch, time)| row_sums(graph, batch, time));
    let weighted = graph.for_any_size(first, |graph, (batch, time)| weighted(graph, batch, time));
    let total = graph.for_any_size(Time(1), total);
    let mut session = graph.compile().unwrap();
    drop(graph);
    let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

    assert_refused(session.run(&row_sums, x), &["`row_sums`", "`Batch`", "`at`"]);
    assert_eq!(session.run(&row_sums.at((Batch(2), Time(3))), x).unwrap(), [6.0, 15.0]);
    assert_refused(session.run(&row_sums.at((Batch(2), Time(4))), x), &["[2, 4]", "6 were given"]);
    let array = Array2::from_shape_vec([3, 2], x.to_vec()).unwrap();
    assert_eq!(session.run_arrays(&row_sums, &array).unwrap(), ndarray::array![3.0, 7.0, 11.0]);

    assert_eq!(session.run(&weighted, (x, [1.0, 0.0, 2.0])).unwrap(), [7.0, 16.0]);
    assert_refused(session.run(&weighted, (x, [1.0; 4])), &["6 elements for `x`", "not 4 times"]);
    assert_eq!(session.run(&total, [1.0; 18]).unwrap(), 18.0);
    assert_refused(session.run(&total, [1.0; 20]), &["20 elements", "power 2"]);
}

#[test]
fn plans_are_warmed_bounded_and_refused_beyond_a_limit() {
    let graph = Graph::new();
    let unlimited = graph.for_any_size((Batch(1), Time(1)), |graph, (batch, time)| row_sums(graph, batch, time));
    let sums = unlimited.clone().up_to((Batch(500), Time(8)));
    let mut session = graph.compile_with(&Options::new().plan_cache(100_000)).unwrap();
    session.warm(&sums, (Batch(2), Time(3))).unwrap();
    session.run(&sums.at((Batch(2), Time(3))), [1.0; 6]).unwrap();
    assert_eq!(session.plan_count(), 1);

    let refusal = session.run(&sums.at((Batch(2), Time(9))), [1.0; 18]);
    assert_refused(refusal, &["Batch(2), Time(9)", "up to Batch(500), Time(8)"]);
    let error = session.warm(&unlimited, (Batch(1 << 20), Time(1 << 20))).unwrap_err();
    assert_mentions(&error.to_string(), &["1048576"]);
    assert_eq!(session.plan_count(), 1);

    for rows in 1..=300 {
        assert_eq!(session.run(&sums.at((Batch(rows), Time(2))), vec![1.0; 2 * rows]).unwrap(), vec![2.0; rows]);
    }
    assert!((2..100).contains(&session.plan_count()), "{} plans", session.plan_count());
}

#[program]
fn tail(batch: Batch, x: Tensor![f32; Batch]) -> Tensor![f32] {
    x.at::<0>(2)
}

#[program]
fn shifted(graph: &Graph, batch: Batch, x: Tensor![f32; Batch]) -> Tensor![f32; Batch] {
    let bias: Tensor![f32; Batch] = graph.variable("bias", Init::zeros());
    x + bias
}

#[test]
fn a_size_that_the_program_cannot_have_harms_no_other() {
    let graph = Graph::new();
    let tail = graph.for_any_size(Batch(3), tail);
    let shifted = graph.for_any_size(Batch(1), |graph, batch| shifted(graph, graph, batch));
    let mut session = graph.compile().unwrap();
    assert_mentions(&session.run(&tail, [1.0, 2.0]).unwrap_err().to_string(), &["`tail` at Batch(2)", "any_size.rs"]);
    assert_mentions(&session.run(&shifted, [1.0, 2.0]).unwrap_err().to_string(), &["`bias`", "f32 [2]"]);
    assert_eq!(session.run(&tail, [1.0, 2.0, 3.0, 4.0]).unwrap(), 3.0);
    assert!(graph.compile().is_ok());

    let message = compile_error(|graph| {
        let earlier = noise(graph, Batch(1));
        _ = graph.for_any_size(Batch(1), |_, _| earlier.clone());
    });
    assert_mentions(&message, &["must add a new program"]);
}

#[test]
fn a_predictor_has_the_weights_of_the_moment_at_any_size() {
    let graph = Graph::new();
    let (net, adam) = (std::sync::Arc::new(graph.module::<Net>("net")), Adam::new(&graph, 1e-2));
    let train = train(&graph, &net, &adam, Batch(4));
    let fixed = graph.for_sizes([2, 5], |rows| predict(&graph, &net, Batch(rows)));
    let any = graph.for_any_size(Batch(2), move |graph, batch| predict(graph, &net, batch)).up_to(Batch(9));
    let mut session = graph.compile().unwrap();
    session.run(&train, (ramp(128), labels(4))).unwrap();
    let expected = Vec::from_iter((1..10).map(|rows| session.run(&any, ramp(rows * 32)).unwrap().to_vec()));
    let [any, fixed] = [session.predictor(&any).unwrap(), session.predictor(&fixed).unwrap()];
    session.run(&train, (ramp(128), labels(4))).unwrap();
    drop((session, graph));

    let run = |predictor: &tilewright::Predictor, rows: usize| {
        let outputs = predictor.run(&Inputs::new().with("x", [rows, 2, 4, 4], &ramp(rows * 32)))?;
        let (logits, shape) = outputs.get::<f32>("output")?;
        assert_eq!(shape, [rows, 3]);
        Ok(logits.to_vec())
    };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (1..10).for_each(|rows| assert_eq!(run(&any, rows).unwrap(), expected[rows - 1])));
        }
    });
    assert_refused(run(&any, 10), &["up to Batch(9)"]);
    assert_eq!(run(&fixed, 5).unwrap(), expected[4]);
    assert_refused(run(&fixed, 3), &["[[2, 2, 4, 4]] or [[5, 2, 4, 4]]", "[3, 2, 4, 4] for `x`"]);
    assert_refused(any.run(&Inputs::new().with("x", [1, 2, 4, 5], &ramp(40))), &["`x` must be f32 [1, 2, 4, 4]"]);
    assert_refused(any.run(&Inputs::new()), &["`x` is missing"]);
}
