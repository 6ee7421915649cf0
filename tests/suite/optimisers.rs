//! Optimisers, clipping and accumulation when gradients are huge, tiny or missing.

use tilewright::prelude::*;

use crate::harness::{assert_close, evaluate, every_isa, widen};

type Pair = Tensor![f32; 2];

/// The weights 1 and -2 after `update` has applied each of `gradients`.
fn trained(update: impl Fn(&Graph, Gradients), gradients: &[[f32; 2]], options: &Options) -> Vec<f64> {
    let graph = Graph::new();
    let weight: Pair = graph.variable("weight", [1.0, -2.0]);
    let given: Pair = graph.input("gradient");
    let step = graph.update(|| update(&graph, (weight * given).sum_all().backward(weight)));
    let program = graph.program("step", sequence![upload(given), step]);
    let mut session = graph.compile_with(options).unwrap();
    for gradient in gradients {
        session.write(given, gradient).unwrap();
        session.run(&program, ()).unwrap();
    }
    widen(session.read(weight).unwrap())
}

/// Adam with a rate of 0.1 in `f64`, where nothing overflows.
fn adam_reference(mut weight: f64, gradients: impl Iterator<Item = f32>, decay: f64) -> f64 {
    let mut mean = 0.0;
    let mut square = 0.0;
    for (gradient, step) in gradients.map(f64::from).zip(1..) {
        mean = 0.9 * mean + 0.1 * gradient;
        square = 0.999 * square + 0.001 * gradient * gradient;
        let deviation = (square / (1.0 - 0.999f64.powi(step))).sqrt();
        weight = weight * (1.0 - 0.1 * decay) - 0.1 * mean / (1.0 - 0.9f64.powi(step)) / (deviation + 1e-8);
    }
    weight
}

#[test]
fn optimisers_survive_a_huge_gradient() {
    for (options, huge) in every_isa().flat_map(|isa| [1e20, -1e30, f32::MAX].map(|huge| (isa.clone(), huge))) {
        let gradients = [[1.0, 1.0], [huge, 0.5], [1.0, 2.0], [-1.0, 1.0]];
        let expected = |decay| [0, 1].map(|at| adam_reference([1.0, -2.0][at], gradients.iter().map(|g| g[at]), decay));
        let adam = trained(|graph, gradients| Adam::new(graph, 0.1).update(gradients), &gradients, &options);
        assert_close("Adam's weights", &adam, &expected(0.0), 1e-5);
        let adamw = trained(|graph, gradients| AdamW::new(graph, 0.1).update(gradients), &gradients, &options);
        assert_close("AdamW's weights", &adamw, &expected(0.01), 1e-5);
        let sgd =
            trained(|graph, gradients| Sgd::new(graph, 0.1).momentum(0.5).update(gradients), &gradients, &options);
        assert_close("SGD's weight", &sgd[..1], &[-0.175 * f64::from(huge)], 1e-5);
    }
}

#[test]
fn adam_hides_no_gradient_that_is_not_finite() {
    for options in every_isa() {
        let update = |graph: &Graph, gradients| Adam::new(graph, 0.1).update(gradients);
        let weights = trained(update, &[[f32::INFINITY, f32::NAN]], &options);
        assert!(weights.iter().all(|weight| weight.is_nan()), "{weights:?}");
    }
}

#[test]
fn norms_and_clipping_hold_over_the_whole_range() {
    for size in [1e-30, 1e-12, 1.0, 1e12, 1e20, 8e37] {
        let results = widen(&evaluate(|graph| {
            let [a, b] = ["a", "b"].map(|name| graph.variable::<f32, Shape![1]>(name, [0.0]));
            let empty = graph.variable::<f32, Shape![0]>("empty", Init::zeros());
            let loss = (a * (3.0 * size) - b * (4.0 * size)).sum_all() + empty.sum_all();
            let gradients = loss.backward((a, b, empty));
            let norm = gradients.norm().reshape();
            let unlimited = gradients.clone().clip_norm(f32::INFINITY);
            let clipped = gradients.clip_norm(1e-3);
            Tensor::concat_all(&[clipped.of(a), clipped.of(b), unlimited.of(a), norm], 0)
        }));
        let size = f64::from(size);
        let kept = size.min(1e-3 / 5.0);
        let ratios = [results[0] / kept, results[1] / kept, results[2] / size];
        assert_close(&format!("gradients of {size}"), &ratios, &[3.0, -4.0, 3.0], 1e-6);
        match 5.0 * size <= f64::from(f32::MAX) {
            true => assert_close(&format!("the norm of {size}"), &[results[3] / size], &[5.0], 1e-6),
            false => assert_eq!(results[3], f64::INFINITY),
        }
    }
}

#[test]
fn an_accumulator_gives_no_gradient_to_a_weight_that_had_none() {
    let graph = Graph::new();
    let weights = ["first", "second", "unused"].map(|name| graph.variable::<f32, Shape![2]>(name, [1.0, -2.0]));
    let sums = Accumulator::new(&graph);
    let adamw = AdamW::new(&graph, 0.1).weight_decay(0.5);
    // It is traced before the programs that add.
    let step = graph.program("step", graph.update(|| adamw.update(sums.take(weights))));
    let add = |weight: Pair, slope: f32| {
        graph.program("add", graph.update(|| sums.add((weight * slope).sum_all().backward(weights))))
    };
    let [raise_first, lower_first, zero_second] = [add(weights[0], 1.0), add(weights[0], -1.0), add(weights[1], 0.0)];
    let folder = tempfile::tempdir().unwrap();
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        // A gradient that is zero, or that sums to zero, still makes the weight decay.
        let rounds = [
            (vec![&raise_first, &lower_first], [0.95, 1.0, 1.0]),
            (vec![&zero_second], [0.95, 0.95, 1.0]),
            (vec![], [0.95, 0.95, 1.0]),
            (vec![&zero_second, &lower_first, &raise_first], [0.9025, 0.9025, 1.0]),
        ];
        for (programs, factors) in rounds {
            programs.into_iter().for_each(|program| session.run(program, ()).unwrap());
            session.save_checkpoint(folder.path().join("checkpoint")).unwrap();
            session = graph.compile_with(&options).unwrap();
            session.load_checkpoint(folder.path().join("checkpoint")).unwrap();
            session.run(&step, ()).unwrap();
            for (weight, factor) in weights.into_iter().zip(factors) {
                assert_close("a weight", &widen(session.read(weight).unwrap()), &[factor, -2.0 * factor], 1e-6);
            }
        }
    }
}

#[test]
fn two_optimisers_can_take_from_one_accumulator() {
    #[program]
    fn add(weights: &[Tensor![f32]; 2], sums: &Accumulator, slope: Tensor![f32]) {
        sums.add(((weights[0] + weights[1]) * slope).backward(weights));
    }
    let graph = Graph::new();
    let weights = ["a", "b"].map(|name| graph.variable(name, [0.0]));
    let sums = Accumulator::new(&graph);
    let add = add(&graph, &weights, &sums);
    let both = graph.update(|| {
        Sgd::new(&graph, 1.0).update(sums.take(weights[0]));
        Sgd::new(&graph, 2.0).update(sums.take(weights[1]));
    });
    let step = graph.program("step", both);
    let mut session = graph.compile().unwrap();
    for (slopes, expected) in [(&[1.0, 3.0][..], [-2.0, -4.0]), (&[5.0], [-7.0, -14.0])] {
        slopes.iter().for_each(|slope| session.run(&add, slope).unwrap());
        session.run(&step, ()).unwrap();
        assert_eq!(weights.map(|weight| session.read(weight).unwrap()), expected);
    }
}
