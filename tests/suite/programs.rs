//! Steps, variables and sessions.

use tilewright::prelude::*;

use crate::harness::{assert_mentions, compile_error, evaluate, ramp};

#[test]
fn steps_compose_by_hand() {
    let graph = Graph::new();
    let layer: Linear<2, 1> = graph.module("layer");
    let sgd = Sgd::new(&graph, 0.25);
    let x: Tensor![f32; 1, 2] = graph.input("x");
    let dy = graph.input("dy");
    let (y, fwd) = graph.fwd(|| layer.forward(x));
    let (gradients, bwd) = graph.bwd(y, dy, &layer);
    let update = graph.update(|| sgd.update(gradients));
    let load = graph.program("load", sequence![upload(x), upload(dy)]);
    let learn = graph.program("learn", repeat(4, sequence![fwd, bwd, update]));
    let fetch = graph.program("fetch", sequence![fwd, download(y)]);

    let mut session = graph.compile().unwrap();
    session.write(layer.weight(), [1.0, 1.0]).unwrap();
    session.write(layer.bias().unwrap(), [0.0]).unwrap();
    assert_mentions(&session.run(&load, ()).unwrap_err().to_string(), &["`load`", "`x`", "`write`"]);
    session.write(x, [1.0, 2.0]).unwrap();
    session.write(dy, [1.0]).unwrap();
    assert_mentions(&session.run(&learn, ()).unwrap_err().to_string(), &["`learn` needs `x`"]);
    assert_mentions(&session.read(y).unwrap_err().to_string(), &["has not been downloaded"]);
    for program in [&load, &learn, &fetch] {
        session.run(program, ()).unwrap();
    }
    assert_eq!(session.read(layer.weight()).unwrap(), [0.0, -1.0]);
    assert_eq!(session.read(y).unwrap(), [-3.0]);
}

#[test]
fn packed_weights_follow_every_change() {
    #[program]
    fn apply(w: &Tensor![f32; 2, 2], x: Tensor![f32; 1, 2]) -> Tensor![f32; 1, 2] {
        x.matmul(*w * 2.0)
    }
    let graph = Graph::new();
    let w = graph.variable("w", ramp(4));
    let apply = apply(&graph, &w);
    let negate = graph.program("negate", graph.update(|| w.assign(-w)));
    let mut session = graph.compile().unwrap();
    assert_mentions(&session.to_string(), &["prepare: pack"]);
    assert_eq!(session.run(&apply, [1.0, 0.0]).unwrap(), [2.0, 4.0]);
    session.run(&negate, ()).unwrap();
    assert_eq!(session.run(&apply, [1.0, 0.0]).unwrap(), [-2.0, -4.0]);
    session.write(w, [5.0; 4]).unwrap();
    assert_eq!(session.run(&apply, [1.0, 0.0]).unwrap(), [10.0, 10.0]);
}

#[test]
fn assignments_keep_program_order() {
    let around_an_assignment = |g: &Graph| {
        let v: Tensor![f32; 2, 2] = g.variable("v", ramp(4));
        let view = v.transpose();
        let doubled = v * 2.0;
        let product = v.matmul(v);
        v.assign(v.transpose() + 10.0);
        Tensor::concat_all(&[view + 0.0, doubled + 0.0, product + 0.0, v], 0)
    };
    let expected = [[1.0, 3.0, 2.0, 4.0], [2.0, 4.0, 6.0, 8.0], [7.0, 10.0, 15.0, 22.0], [11.0, 13.0, 12.0, 14.0]];
    assert_eq!(evaluate(around_an_assignment), expected.concat());
}

#[test]
fn a_big_variable_can_be_assigned_its_own_transpose() {
    let transposed = |g: &Graph| {
        let v: Tensor![f32; 300, 300] = g.variable("v", ramp(90_000));
        v.assign(v.transpose());
        v
    };
    assert_eq!(evaluate(transposed), (0..90_000).map(|at| (at % 300 * 300 + at / 300 + 1) as f32).collect::<Vec<_>>());
}

#[test]
fn a_step_leaves_its_results_as_they_were() {
    let graph = Graph::new();
    let v: Tensor![f32; 3] = graph.variable("v", ramp(3));
    let (tail, fwd) = graph.fwd(|| v.slice::<0, 2>(1));
    let loose = v * 10.0;
    let program =
        graph.program("all", sequence![fwd, graph.update(|| v.assign(loose)), download(tail), download(loose)]);
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    assert_eq!(session.read(tail).unwrap(), [2.0, 3.0]);
    assert_eq!(session.read(loose).unwrap(), [100.0, 200.0, 300.0]);
}

#[test]
fn named_dimensions_are_bound_by_each_program() {
    dim!(Batch, Words);
    #[program]
    fn look_up(
        table: &EmbeddingOf<Words, Const<2>>,
        batch: Batch,
        words: Tensor![u32; Batch],
    ) -> (Tensor![f32; Batch, 2], Tensor![f32]) {
        let vectors = table.forward(words);
        (vectors, vectors.sum_all())
    }
    let graph = Graph::new();
    graph.bind(Words(3));
    let table = graph.module("table");
    let one = look_up(&graph, &table, Batch(1));
    let two = look_up(&graph, &table, Batch(2));
    let mut session = graph.compile().unwrap();
    session.write(table.weight(), ramp(6)).unwrap();
    assert_eq!(session.run(&one, [2]).unwrap(), (&[5.0, 6.0][..], 11.0));
    assert_eq!(session.run(&two, [1, 0]).unwrap(), (&[3.0, 4.0, 1.0, 2.0][..], 10.0));
    assert_mentions(&compile_error(|g| _ = g.input::<f32, Shape![Batch]>("x")), &["`Batch` has no size"]);
}

#[test]
fn ordinary_rust_stays_ordinary_in_a_graph_function() {
    #[graph]
    fn total<B: Dim>(x: Tensor![f32; B, 2, 2], extras: Vec<Option<f32>>) -> Tensor![f32; B, 4] {
        let words = [vec![1], vec![2, 3]].concat();
        let Some(first) = Some(extras.first().copied()).flatten().flatten() else { return x.flatten() };
        let extra: f32 = extras.into_iter().flatten().sum();
        (x + (extra + first + words.len() as f32)).flatten()
    }
    assert_eq!(
        evaluate(|g| total::<Const<1>>(g.constant(ramp(4)), vec![Some(1.0), None, Some(2.0)])),
        [8.0, 9.0, 10.0, 11.0]
    );
}

#[test]
fn weights_are_saved_with_pytorchs_names_and_layouts() {
    #[derive(Module)]
    struct Net {
        stem: Conv2d<2, 3, 2>,
        blocks: [(Linear<2, 2>, BatchNorm<2>); 1],
        gain: Option<Parameter<Shape![2]>>,
        #[module(skip)]
        _note: String,
    }
    let graph = Graph::new();
    let net = Net {
        stem: Conv2d::new().without_bias(),
        blocks: Default::default(),
        gain: Some(Parameter::new([1.0, 2.0])),
        _note: String::new(),
    };
    let net = graph.add("", net);
    let adam = Adam::new(&graph, 0.1);
    let image: Tensor![f32; 1, 2, 3, 3] = graph.constant(Init::fill(1.0));
    graph.program("train", graph.update(|| adam.update(net.stem.forward(image).sum_all().backward(&net))));
    let mut session = graph.compile().unwrap();
    session.write(net.stem.weight(), ramp(24)).unwrap();

    let folder = tempfile::tempdir().unwrap();
    session.save_weights(folder.path().join("net")).unwrap();
    let bytes = std::fs::read(folder.path().join("net")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut names = file.names();
    names.sort_unstable();
    let blocks =
        ["0.bias", "0.weight", "1.bias", "1.num_batches_tracked", "1.running_mean", "1.running_var", "1.weight"]
            .map(|name| format!("blocks.0.{name}"));
    assert_eq!(names, blocks.iter().map(String::as_str).chain(["gain", "stem.weight"]).collect::<Vec<_>>());
    let stem = file.tensor("stem.weight").unwrap();
    assert_eq!(stem.shape(), [3, 2, 2, 2]);
    assert_eq!(stem.data(), ramp(24).iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
    std::fs::write(folder.path().join("no"), "a file, where a folder is needed").unwrap();
    assert_mentions(
        &session.save_weights(folder.path().join("no/such")).unwrap_err().to_string(),
        &["cannot write", "no/such"],
    );
}

#[test]
fn an_operation_that_changes_nothing_still_takes_the_old_contents() {
    let results = |g: &Graph| {
        let v: Tensor![i32; 1] = g.variable("v", [3]);
        let old =
            [v.slice::<0, 1>(0), v.cast(), v.detach(), v.reshape(), v.permute(&[0]), Tensor::concat_all(&[v], 0).fit()];
        v.assign(v * 100);
        Tensor::concat_all(&old, 0)
    };
    assert_eq!(evaluate(results), [3; 6]);
}

#[test]
fn a_function_of_any_shape_can_use_scalars() {
    fn centred<S: Shape>(mut x: Tensor<f32, S>) -> Tensor<f32, S> {
        x -= x.mean_all();
        x * x + x
    }
    assert_eq!(evaluate(|g| centred::<Shape![3]>(g.constant(ramp(3)))), [0.0, 0.0, 2.0]);
}
