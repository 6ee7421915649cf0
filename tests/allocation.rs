//! Counts allocations on every thread, so it has a binary of its own.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tilewright::prelude::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

type Net = (Conv2d<3, 16, 3>, Linear<1024, 10>);

#[codelet]
fn reverse(x: &[f32], y: &mut [f32]) {
    y.iter_mut().zip(x.iter().rev()).for_each(|(y, x)| *y = *x);
}

#[program]
fn train(
    net: &Net,
    adam: &Adam,
    x: Tensor![f32; 16, 3, 16, 16],
    y: Tensor![u32; 16],
) -> (Tensor![f32], Tensor![bf16; 16, 10]) {
    let logits = net.1.forward(net.0.forward(reverse::rows(x).cast::<bf16>()).gelu().max_pool::<2>().flatten());
    let (total, ()) = scan(Tensor::zeros(), logits, |sum: Tensor![bf16; 10], row| ((sum + row).tanh(), ()));
    let loss = (logits + total).cross_entropy(y);
    adam.update(loss.backward(net));
    (loss, logits.softmax::<1>())
}

dim!(Rows);

#[program]
fn score(layer: &Linear<64, 40>, rows: Rows, x: Tensor![f32; Rows, 64]) -> Tensor![f32; Rows, 40] {
    layer.forward(x).softmax::<1>()
}

/// Another test would allocate meanwhile, so there is only one.
#[test]
fn warm_runs_allocate_only_their_results() {
    a_run_allocates_nothing();
    warm_sizes_allocate_nothing();
    a_predictor_allocates_its_outputs();
}

/// How often `work` allocates.
fn allocations(work: impl FnOnce()) -> usize {
    let region = Region::new(ALLOCATOR);
    work();
    region.change().allocations + region.change().reallocations
}

fn warm_sizes_allocate_nothing() {
    let graph = Graph::new();
    let layer = graph.module("layer");
    let score = graph.for_any_size(Rows(1), |graph, rows| score(graph, &layer, rows));
    let mut session = graph.compile().unwrap();
    let sizes = [300, 1, 7];
    assert!(allocations(|| sizes.iter().for_each(|&rows| session.warm(&score, Rows(rows)).unwrap())) > 0);
    let x = vec![0.5; 300 * 64];
    assert_eq!(allocations(|| sizes.iter().for_each(|rows| _ = session.run(&score, &x[..rows * 64]).unwrap())), 0);
}

fn a_predictor_allocates_its_outputs() {
    let predictor = tilewright::onnx::Model::open("tests/pytorch/vision.onnx").unwrap().predictor().unwrap();
    let pixels = [0.5f32; 540];
    let inputs = tilewright::Inputs::new().with("input", [2, 3, 10, 9], &pixels);
    predictor.run(&inputs).unwrap();
    // The list of outputs, and the shape and the elements of its only one.
    assert!(allocations(|| _ = predictor.run(&inputs).unwrap()) <= 3);
}

fn a_run_allocates_nothing() {
    let graph = Graph::new();
    let train = train(&graph, &graph.module("net"), &Adam::new(&graph, 1e-3));
    let pixels = vec![0.5; 16 * 3 * 256];
    let labels = [3; 16];
    for threads in [1, 2, 8] {
        let compiling = Region::new(ALLOCATOR);
        let mut session = graph.compile_with(&Options::new().threads(threads).profile(threads == 2)).unwrap();
        assert!(compiling.change().allocations > 0);
        let running = Region::new(ALLOCATOR);
        (0..5).for_each(|_| _ = session.run(&train, (&pixels, &labels)).unwrap());
        assert_eq!((running.change().allocations, running.change().reallocations), (0, 0), "with {threads} threads");
    }
}
