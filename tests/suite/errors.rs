//! Mistakes that only the graph or the session can see.

use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::{Any, assert_mentions, compile_error};

#[test]
fn the_graph_names_the_place_and_the_values() {
    let x = |g: &Graph, shape: &[usize]| -> Any<f32> { g.input_with_shape("x", shape) };
    let line = line!() + 1;
    let message = compile_error(|g| _ = x(g, &[32, 512]).matmul(x(g, &[500, 10])).exp().sum::<7>());
    let cause = "the left side [32, 512] has 512 columns, but the right side [500, 10] has 500 rows";
    assert_eq!(message, format!("matmul at {}:{line}: {cause}", file!()));

    type Mistake = fn(Any<f32>) -> Any<f32>;
    let mistakes: [(Mistake, &[&str]); 10] = [
        (|x| x + x.transpose(), &["add at", "[2, 3]", "[3, 2]"]),
        (|x| x.reshape_to(&[4, usize::MAX]), &["has 6 elements"]),
        (|x| x.fit::<Shape![3, 2]>().fit(), &["[2, 3]", "[3, 2]"]),
        (|x| x.sum::<2>(), &["no axis 2"]),
        (|x| x.slice::<1, 2>(2), &["2..4", "3 elements"]),
        (|x| x.permute(&[0, 0]), &["[0, 0]"]),
        (|x| x.broadcast_to(&[2, 4]), &["[2, 4]"]),
        (|x| x.slice_range(0, 0..0).max::<0>(), &["empty"]),
        (|x| x.max_pool::<2>().max_pool::<9>().transpose().reshape_to(&[1, 2, 3]).max_pool::<4>(), &["max_pool at"]),
        (|x| Tensor::concat_all(&[x, x.transpose()], 0), &["[2, 3]", "[3, 2]", "axis 0"]),
    ];
    for (mistake, parts) in mistakes {
        assert_mentions(&compile_error(|g| _ = mistake(x(g, &[2, 3]))), &[parts, &[file!()]].concat());
    }
}

#[test]
fn misplaced_things_are_refused() {
    let variable = |g: &Graph| g.variable::<f32, Shape![2]>("v", Init::zeros());
    assert_mentions(&compile_error(|g| _ = (variable(g), variable(g))), &["already a variable named `v`"]);
    assert_mentions(&compile_error(|g| _ = g.constant::<f32, Shape![2]>([1.0; 3])), &["2 elements", "3 were given"]);
    assert_mentions(&compile_error(|g| variable(g).assign(g.constant([1.0; 2]))), &["`v`", "outside any step"]);
    assert_mentions(
        &compile_error(|g| _ = g.update(|| g.input::<f32, ()>("x").assign(Tensor::zeros()))),
        &["`x` is not a variable"],
    );
    assert_mentions(&compile_error(|g| _ = g.fwd(|| g.fwd(|| ()))), &["inside another step"]);
    assert_mentions(&compile_error(|g| _ = Linear::<2, 2>::new().forward(variable(g))), &["`graph.add`"]);
    assert_mentions(
        &compile_error(|g| _ = g.program("p", download(g.fwd(|| variable(g).exp()).0))),
        &["in no program"],
    );
    assert_mentions(&compile_error(|g| _ = Adam::new(g, f32::NAN)), &["learning rate is NaN"]);
}

#[test]
fn a_tensor_or_program_of_another_graph_is_named() {
    let other = Graph::new();
    let stranger: Tensor![f32; 2] = other.variable("stranger", Init::zeros());
    let foreign = other.program("foreign", download(stranger));
    assert_mentions(
        &compile_error(|g| _ = g.input::<f32, Shape![2]>("x") + stranger),
        &["`stranger`", "another graph"],
    );
    assert_mentions(&compile_error(|g| _ = g.update(|| stranger.assign(stranger))), &["`stranger`", "another graph"]);
    assert_mentions(&compile_error(|g| _ = g.program("p", download(stranger))), &["`stranger`", "another graph"]);

    let graph = Graph::new();
    let mut session = graph.compile().unwrap();
    assert_mentions(&session.run(&foreign, ()).unwrap_err().to_string(), &["`foreign`", "another graph"]);
    assert_mentions(&session.read(stranger).unwrap_err().to_string(), &["`stranger`", "another graph"]);
    let late: Tensor![f32] = graph.input("late");
    assert_mentions(&session.write(late, 1.0).unwrap_err().to_string(), &["`late`", "after this session"]);
    assert_mentions(
        &session.run(&graph.program("later", upload(late)), ()).unwrap_err().to_string(),
        &["`later`", "after this session"],
    );
}

#[test]
fn bad_data_are_named_and_change_nothing() {
    #[program]
    fn train(table: &Embedding<5, 3>, sgd: &Sgd, words: Tensor![i32; 2], labels: Tensor![u32; 2]) {
        sgd.update(table.forward(words).cross_entropy(labels).backward(table));
    }
    let graph = Graph::new();
    let table = graph.module("table");
    let train = train(&graph, &table, &Sgd::new(&graph, 0.1));
    let mut session = graph.compile().unwrap();
    let before = session.read(table.weight()).unwrap().to_vec();
    let cases: [(&[i32], &[u32], &[&str]); 4] = [
        (&[0], &[0, 1], &["`words`", "2 elements", "1 were given"]),
        (&[0, 5], &[0, 1], &["`words` holds 5 at position 1", "5 rows"]),
        (&[-1, 0], &[0, 1], &["`words` holds -1 at position 0"]),
        (&[0, 1], &[3, 1], &["`labels` holds 3 at position 0", "3 classes"]),
    ];
    for (words, labels, parts) in cases {
        let error = session.run(&train, (words, labels)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_mentions(&error.to_string(), parts);
        assert!(error.to_string().matches(file!()).count() <= 1, "the location is repeated: {error}");
        assert_eq!(session.read(table.weight()).unwrap(), before);
    }
    session.run(&train, ([0, 1], [2, 1])).unwrap();
    assert_ne!(session.read(table.weight()).unwrap(), before);
}

#[test]
fn an_integer_division_by_zero_is_an_error() {
    #[program]
    fn divide(x: Tensor![i32]) -> Tensor![i32] {
        12 / x
    }
    let graph = Graph::new();
    let divide = divide(&graph);
    let mut session = graph.compile().unwrap();
    assert_mentions(&session.run(&divide, 0).unwrap_err().to_string(), &["divisor 0"]);
    assert_eq!(session.run(&divide, -5).unwrap(), -2);
}

#[test]
fn options_and_sizes_are_checked() {
    let graph = Graph::new();
    for options in [Options::new().tiles(0), Options::new().threads(0), Options::new().threads(usize::MAX)] {
        assert_eq!(graph.compile_with(&options).unwrap_err().kind(), ErrorKind::Options);
    }
    for size in [1 << 22, 1 << (usize::BITS * 5 / 8)] {
        let graph = Graph::new();
        graph.program("huge", download(graph.variable_with_shape::<f32>("huge", &[size, size], Init::fill(1.0)).exp()));
        assert_eq!(graph.compile().unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_failed_run_keeps_the_running_statistics() {
    #[program]
    fn loss(norm: &BatchNorm<2>, x: Tensor![f32; 2, 2], y: Tensor![u32; 2]) -> Tensor![f32] {
        norm.forward(x, Mode::Train).cross_entropy(y)
    }
    let graph = Graph::new();
    let norm = graph.module("norm");
    let loss = loss(&graph, &norm);
    let mut session = graph.compile().unwrap();
    session.run(&loss, ([1.0, 2.0, 3.0, 4.0], [0, 9])).unwrap_err();
    assert_eq!(session.read(norm.running_mean()).unwrap(), [0.0, 0.0]);
}
