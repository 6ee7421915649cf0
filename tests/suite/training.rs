//! Optimisers, and training that gives the same bits however it is spread.

use tilewright::Isa;
use tilewright::prelude::*;

use crate::harness::{assert_close, widen};
use crate::reference::Random;

#[derive(Module)]
struct Net {
    first: Conv2d<3, 20, 3>,
    norm: BatchNorm<20>,
    depthwise: DepthwiseConv2d<20, 3>,
    second: Conv2d<20, 34, 3, Stride<2>>,
    hidden: Linear<306, 70>,
    head: Linear<70, 5>,
}

#[program]
fn train<T: Float>(net: &Net, adam: &Adam, x: Tensor![f32; 18, 3, 12, 12], y: Tensor![u32; 18]) -> Tensor![f32] {
    let x = net.norm.forward(net.first.forward(x.cast::<T>()), Mode::Train).gelu();
    let x = net.second.forward(net.depthwise.forward(x)).relu().max_pool::<2>();
    let loss = net.head.forward(net.hidden.forward(x.flatten()).tanh()).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

fn same_bits_everywhere<T: Float>() {
    let graph = Graph::new();
    let net: Net = graph.module("net");
    let train = train::<T>(&graph, &net, &Adam::new(&graph, 3e-3));
    let pixels = Random(1).floats(18 * 3 * 144);
    let labels = std::array::from_fn::<_, 18, _>(|row| row as u32 % 5);
    let trained = |options: Options| {
        let mut session = graph.compile_with(&options).unwrap();
        let losses: Vec<f32> = (0..4).map(|_| session.run(&train, (&pixels, &labels)).unwrap()).collect();
        assert!(losses[3] < 0.8 * losses[0], "{losses:?}");
        let mut weights = Vec::new();
        session.save_weights_to(&mut weights).unwrap();
        weights
    };
    for isa in Isa::available() {
        let first = trained(Options::new().isa(isa).threads(1).tiles(1));
        for (threads, tiles) in [1, 2, 3, 8].into_iter().flat_map(|threads| [1, 7, 64].map(|tiles| (threads, tiles))) {
            assert!(
                trained(Options::new().isa(isa).threads(threads).tiles(tiles)) == first,
                "{isa}, {threads} threads, {tiles} tiles"
            );
        }
        assert!(trained(Options::new().isa(isa).seed(1)) != first);
    }
}

#[test]
fn f32_weights_do_not_depend_on_threads_or_tiles() {
    same_bits_everywhere::<f32>();
}

#[test]
fn bf16_weights_do_not_depend_on_threads_or_tiles() {
    same_bits_everywhere::<bf16>();
}

const START: [f32; 3] = [1.0, -2.0, 0.5];
const STEPS: i32 = 6;

/// Minimises the sum of fourth powers, and compares with `rule`, which takes a weight, its gradient, state and step.
fn check_optimiser<O>(
    make: impl Fn(&Graph) -> O,
    update: impl Fn(&O, Gradients),
    rule: impl Fn(f64, f64, &mut [f64; 2], i32) -> f64,
) {
    let graph = Graph::new();
    let w: Tensor![f32; 3] = graph.variable("w", START);
    let optimiser: O = make(&graph);
    // Two programs share the optimiser's state.
    let programs = ["a", "b"]
        .map(|name| graph.program(name, graph.update(|| update(&optimiser, (w * w * w * w).sum_all().backward(w)))));
    let mut session = graph.compile().unwrap();
    (0..STEPS).for_each(|step| session.run(&programs[step as usize % 2], ()).unwrap());
    let expected = START.map(|start| {
        let mut state = [0.0; 2];
        (1..=STEPS).fold(f64::from(start), |w, step| rule(w, 4.0 * w.powi(3), &mut state, step))
    });
    assert_close("the weights", &widen(session.read(w).unwrap()), &expected, 2e-6);
}

#[test]
fn sgd_follows_its_formula() {
    check_optimiser(|g| Sgd::new(g, 0.01), Sgd::update, |w, gradient, _, _| w - 0.01 * gradient);
    check_optimiser(
        |g| Sgd::new(g, 0.01).momentum(0.9).weight_decay(0.1),
        Sgd::update,
        |w, gradient, [velocity, _], _| {
            *velocity = 0.9 * *velocity + gradient + 0.1 * w;
            w - 0.01 * *velocity
        },
    );
}

#[test]
fn adam_and_adamw_follow_their_formulas() {
    let direction = |gradient: f64, [mean, square]: &mut [f64; 2], step, [first, second, epsilon]: [f64; 3]| {
        *mean = first * *mean + (1.0 - first) * gradient;
        *square = second * *square + (1.0 - second) * gradient * gradient;
        *mean / (1.0 - first.powi(step)) / ((*square / (1.0 - second.powi(step))).sqrt() + epsilon)
    };
    check_optimiser(
        |g| Adam::new(g, 0.1),
        Adam::update,
        |w, gradient, state, step| w - 0.1 * direction(gradient, state, step, [0.9, 0.999, 1e-8]),
    );
    check_optimiser(
        |g| Adam::new(g, 0.1).betas(0.0, 0.5).epsilon(0.1).weight_decay(0.3),
        Adam::update,
        |w, gradient, state, step| w - 0.1 * direction(gradient + 0.3 * w, state, step, [0.0, 0.5, 0.1]),
    );
    check_optimiser(
        |g| AdamW::new(g, 0.1).weight_decay(0.3),
        AdamW::update,
        |w, gradient, state, step| w * (1.0 - 0.1 * 0.3) - 0.1 * direction(gradient, state, step, [0.9, 0.999, 1e-8]),
    );
}

#[test]
fn loss_scaling_saves_small_gradients_and_skips_overflows() {
    #[program]
    fn step(w: &Tensor![f32], sgd: &Sgd, scale: &LossScale, factor: Tensor![f32]) {
        sgd.update(
            scale.backward((w.cast::<f16>() * 0.5).cast::<f32>().cast::<f16>().tanh().cast::<f32>() * factor, w),
        );
    }
    let graph = Graph::new();
    let w = graph.variable("w", [0.0]);
    let sgd = Sgd::new(&graph, 1.0);
    let fixed = LossScale::fixed(&graph, 2f32.powi(20));
    let dynamic = LossScale::dynamic(&graph, 1024.0).growth_interval(2);
    let with_fixed = step(&graph, &w, &sgd, &fixed);
    let with_dynamic = step(&graph, &w, &sgd, &dynamic);
    let mut session = graph.compile().unwrap();
    session.run(&with_fixed, 2f32.powi(-30)).unwrap();
    assert_eq!(session.read(w).unwrap(), -2f32.powi(-31));

    session.write(w, 0.0).unwrap();
    let mut scales = Vec::new();
    for factor in [1e3, 0.0, 1e3, 0.0, 0.0, 0.0] {
        session.run(&with_dynamic, factor).unwrap();
        scales.push(session.read(dynamic.scale()).unwrap());
    }
    assert_eq!(scales, [512.0, 512.0, 256.0, 256.0, 512.0, 512.0]);
    assert_eq!(session.read(w).unwrap(), 0.0);
}

#[test]
fn the_small_tasks_of_many_parameters_are_balanced_and_change_no_bit() {
    #[program]
    fn train(net: &[Linear<3, 3>; 20], adam: &Adam, x: Tensor![f32; 2, 3], y: Tensor![u32; 2]) -> Tensor![f32] {
        let loss = net.iter().fold(x, |x, layer| x + layer.forward(x).tanh()).cross_entropy(y);
        adam.update(loss.backward(net));
        loss
    }
    let graph = Graph::new();
    let train = train(&graph, &graph.module("net"), &Adam::new(&graph, 1e-2));
    let [alone, balanced] = [1, 8].map(|tiles| {
        let mut session = graph.compile_with(&Options::new().threads(2).tiles(tiles)).unwrap();
        ([(); 4].map(|()| session.run(&train, ([0.5; 6], [0, 2])).unwrap()), session.to_string())
    });
    assert!(alone.0 == balanced.0 && balanced.1.contains("adam, on tile 4"), "{}", balanced.1);
}
