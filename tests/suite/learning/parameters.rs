//! A module's parameters as a collection: walking, tying, copying, initialising and keeping them.

use tilewright::optimisers::Group;
use tilewright::prelude::*;
use tilewright::{DefaultModule, Parameters};

use crate::harness::{assert_close, assert_mentions, compile_error, evaluate, widen};
use crate::reference::mean;

#[derive(Module)]
struct Net {
    embed: Embedding<5, 3>,
    norm: BatchNorm<3>,
    head: Linear<3, 5>,
    fixed: Frozen<Linear<2, 2>>,
}

fn names(parameters: &Parameters) -> Vec<&str> {
    parameters.iter().map(|(name, _)| name).collect()
}

#[test]
fn parameters_are_walked_by_name_and_tied_by_name() {
    let graph = Graph::new();
    graph.tie("net.embed.weight", "net.head.weight");
    let net: Net = graph.module("net");
    let all = Parameters::of(&net);
    assert_eq!(names(&all), ["net.head.weight", "net.norm.weight", "net.norm.bias", "net.head.bias"]);
    assert!(all.get("net.fixed.bias").is_some() && all.get("net.nothing").is_none());
    assert_eq!(names(&all.filter(|name, shape| shape.len() == 1 && name.contains("head"))), ["net.head.bias"]);

    // The shared variable starts as its source does, although the embedding came first.
    let mut session = graph.compile().unwrap();
    let shared = session.read(net.embed.weight()).unwrap().to_vec();
    assert_eq!(session.read(net.head.weight()).unwrap(), shared);
    let untied = Graph::new();
    let other: Net = untied.module("net");
    assert_eq!(untied.compile().unwrap().read(other.head.weight()).unwrap(), shared);
}

#[test]
fn wrong_ties_and_groups_are_named() {
    let tied = |name: &'static str, source: &'static str| {
        compile_error(|graph| {
            graph.tie(name, source);
            graph.module::<Net>("");
        })
    };
    assert_mentions(&tied("haed.weight", "embed.weight"), &["`haed.weight`", "`head.weight`", "parameters.rs"]);
    assert_mentions(&tied("head.weight", "embd.weight"), &["`embd.weight`", "`embed.weight`"]);
    assert_mentions(&tied("head.bias", "norm.bias"), &["`head.bias`", "[5]", "[3]"]);
    let late = compile_error(|graph| {
        graph.module::<Net>("");
        graph.tie("head.weight", "embed.weight");
    });
    assert_mentions(&late, &["before its module is added"]);

    let twice = compile_error(|graph| {
        let net: Net = graph.module("");
        let sgd = Sgd::new(graph, 0.1).group(Group::new(&net)).group(Group::new(&net.head));
        let _ = graph.update(|| sgd.update(net.head.weight().sum_all().backward(&net)));
    });
    assert_mentions(&twice, &["`head.weight`", "groups 0 and 1"]);
    let never_added = compile_error(|graph| {
        let _ = graph.fwd(|| Linear::<2, 2>::new().forward(<Tensor![f32; 2]>::zeros()));
    });
    assert_mentions(&never_added, &["Linear at", "parameters.rs", "never added", "graph.add("]);
}

#[test]
fn a_module_is_copied_averaged_and_returned_to() {
    let graph = Graph::new();
    let net: Net = graph.module("net");
    let target: Frozen<Net> = graph.module("target");
    let copy = graph.program("copy", graph.update(|| Parameters::of(&target).copy_from(&net)));
    let average = graph.program("average", graph.update(|| Parameters::of(&target).move_towards(&net, 0.25)));
    let mut session = graph.compile().unwrap();
    session.run(&copy, ()).unwrap();
    let first = session.read(net.fixed.weight()).unwrap().to_vec();
    assert_eq!(session.read(target.fixed.weight()).unwrap(), first);

    let (whole, of_net) = (session.snapshot().unwrap(), session.snapshot_of(&net).unwrap());
    session.write(net.norm.running_mean(), [4.0, 8.0, -4.0]).unwrap();
    session.run(&average, ()).unwrap();
    session.restore(&of_net).unwrap();
    assert_eq!(session.read(net.norm.running_mean()).unwrap(), [0.0; 3]);
    assert_eq!(session.read(target.norm.running_mean()).unwrap(), [1.0, 2.0, -1.0]);
    session.restore(&whole).unwrap();
    assert_eq!(session.read(target.norm.running_mean()).unwrap(), [0.0; 3]);

    let other = Graph::new();
    let layer: Linear<3, 5> = other.module("net.head");
    let mut small = other.compile_with(&Options::new().seed(1)).unwrap();
    assert_mentions(&small.restore(&whole).unwrap_err().to_string(), &["`net.embed.weight`", "no such variable"]);
    small.restore(&session.snapshot_of(&net.head).unwrap()).unwrap();
    assert_eq!(small.read(layer.weight()).unwrap(), session.read(net.head.weight()).unwrap());

    let unlike = compile_error(|graph| {
        let [a, b] = ["a", "b"].map(|name| graph.add(name, Net::default_module()));
        let _ = graph.update(|| Parameters::of(&a.head).copy_from(&b.fixed));
    });
    assert_mentions(&unlike, &["`a.head.weight` is f32 [5, 3]", "`b.fixed.weight` is f32 [2, 2]"]);
}

#[test]
fn gradients_are_split_scaled_and_added() {
    let stepped = evaluate(|graph| {
        let [a, b, c] = ["a", "b", "c"].map(|name| graph.variable::<f32, Shape![]>(name, 1.0));
        let sum = (a * 2 + b * 3).backward((a, b, c)) * 0.5 + (b * 5 + c * 7).backward((b, c)) * a;
        assert_eq!(Vec::from_iter(sum.iter().map(|(name, _)| name)), ["a", "b", "c"]);
        let (first, others) = sum.clip_value(6.75).split(a);
        Sgd::new(graph, 1.0).update(first);
        Sgd::new(graph, 2.0).update(others);
        Tensor::stack::<0, 3>([a, b, c])
    });
    assert_eq!(stepped, [0.0, -12.0, -12.5]);
}

#[program]
fn own_step(weight: &Tensor![f32], scale: &LossScale, slope: Tensor![f32]) {
    scale.backward(*weight * slope, weight).apply("own", |step| {
        let total = step.state_with_shape("total", &[]);
        step.assign(total, total + step.gradient());
        step.assign(step.parameter(), total / step.count() + step.count() - step.count());
    });
}

#[test]
fn an_optimiser_of_the_users_own_skips_what_loss_scaling_skips() {
    let graph = Graph::new();
    let weight = graph.variable("weight", 0.0);
    let step = own_step(&graph, &weight, &LossScale::fixed(&graph, 4.0));
    let mut session = graph.compile().unwrap();
    [1.0, f32::INFINITY, 5.0].into_iter().for_each(|slope| session.run(&step, slope).unwrap());
    assert_eq!(session.read(weight).unwrap(), 3.0);
}

#[test]
fn a_group_has_a_rate_that_can_be_written() {
    let graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.variable::<f32, Shape![]>(name, 0.0));
    let sgd = Sgd::new(&graph, 1.0).group(Group::new(b).learning_rate(2.0));
    let step = graph.program("step", graph.update(|| sgd.update((a + b).backward((a, b)))));
    let rate = sgd.group_learning_rate(0);
    let mut session = graph.compile().unwrap();
    session.run(&step, ()).unwrap();
    session.write(rate, 10.0).unwrap();
    session.run(&step, ()).unwrap();
    assert_eq!([a, b].map(|weight| session.read(weight).unwrap()), [-2.0, -12.0]);
}

/// The first weights of a convolution with a fan in of 360 and a fan out of 720.
fn drawn(init: Init<f32>) -> Vec<f64> {
    widen(&evaluate(|graph| {
        let layers: (Conv2d<40, 80, 3>, LayerNorm<2>) = graph.module("");
        graph.initialise_by(&layers, |name, shape| {
            (name == "0.weight" && shape == [80, 40, 3, 3]).then(|| init.clone())
        });
        layers.0.weight() * layers.1.weight().min_all()
    }))
}

#[test]
fn initialisers_have_their_distributions() {
    let root = 3f64.sqrt();
    let xavier = 2.0 * (2.0f64 / 1080.0).sqrt();
    let kaiming = 2.0 / 360f64.sqrt();
    // Each has a mean, a standard deviation, and how far from the mean it reaches if it is bounded.
    let cases = [
        (Init::xavier_uniform(2.0), 0.0, xavier, Some(xavier * root)),
        (Init::xavier_normal(2.0), 0.0, xavier, None),
        (Init::kaiming_uniform(2.0), 0.0, kaiming, Some(kaiming * root)),
        (Init::kaiming_normal(2.0), 0.0, kaiming, None),
        (Init::between(1.0, 3.0), 2.0, 1.0 / root, Some(1.0)),
        (Init::normal_around(1.0, 0.02), 1.0, 0.02, None),
        (Init::truncated_normal(1.0, 2.0), 0.0, 0.87963, Some(2.0)),
        (Init::truncated_normal(1.0, 0.9), 0.0, 0.49195, Some(0.9)),
    ];
    for (init, centre, deviation, reach) in cases {
        let offsets = Vec::from_iter(drawn(init.clone()).iter().map(|weight| weight - centre));
        let spread = mean(&Vec::from_iter(offsets.iter().map(|offset| offset * offset))).sqrt();
        let furthest = offsets.iter().fold(0.0, |most, offset| offset.abs().max(most));
        assert!(
            mean(&offsets).abs() < 0.02 * deviation && (spread / deviation - 1.0).abs() < 0.015,
            "{init:?}: {spread}"
        );
        assert!(
            reach.map_or(furthest > 3.0 * deviation, |reach| (0.99..=1.0).contains(&(furthest / reach))),
            "{init:?}"
        );
    }

    let rows = drawn(Init::orthogonal(2.0));
    let dot =
        |index: usize| rows[index / 80 * 360..][..360].iter().zip(&rows[index % 80 * 360..]).map(|(a, b)| a * b).sum();
    let identity = Vec::from_iter((0..6400).map(|index| if index % 81 == 0 { 4.0 } else { 0.0 }));
    assert_close("the rows' products", &Vec::from_iter((0..6400).map(dot)), &identity, 1e-5);
    let vector = compile_error(|graph| graph.initialise(graph.module::<Linear<2, 3>>("layer"), Init::orthogonal(1.0)));
    assert_mentions(&vector, &["`layer.bias`", "two axes", "[3]"]);
}
