//! Layers that pass their results on through the cache, or write them where they are joined. No bit may change.

use tilewright::Optimisation;
use tilewright::prelude::*;

use crate::harness::{Any, every_isa, narrow};
use crate::reference::Random;

/// Compares `build` with and without fusion on several numbers of tiles, and returns the fused program's listings.
fn check<T: Float>(shape: &[usize], build: impl FnOnce(&Graph, Any<T>) -> Any<T>) -> Vec<String> {
    let graph = Graph::new();
    let x: Any<T> = graph.input_with_shape("x", shape);
    let (y, step) = graph.fwd(|| build(&graph, x).cast::<f32>());
    let program = graph.program("forward", sequence![upload(x), step, download(y)]);
    let data = narrow::<T>(&Random(3).floats(shape.iter().product()));
    let run = |options: Options| {
        let mut session = graph.compile_with(&options.winograd(false)).unwrap();
        session.write(x, &data).unwrap();
        session.run(&program, ()).unwrap();
        (session.read(y).unwrap().to_vec(), session.compiled().to_string())
    };
    let mut listings = Vec::new();
    for options in every_isa() {
        let (expected, _) = run(options.clone().without(Optimisation::Fusion));
        assert!(expected.iter().any(|&value| value != expected[0]));
        for (threads, tiles) in [(1, 1), (2, 11)] {
            let (values, listing) = run(options.clone().threads(threads).tiles(tiles));
            assert!(values == expected, "{tiles} tiles with {options:?}");
            listings.push(listing);
        }
    }
    listings
}

/// A convolution with a bias, to so many channels.
fn layer<T: Float>(graph: &Graph, x: Any<T>, channels: usize, groups: usize, kernel: usize, window: Window) -> Any<T> {
    let shape = x.shape();
    let rank = shape.len() - 2;
    let weights = [vec![channels, shape[1] / groups], vec![kernel; rank]].concat();
    let name = format!("{shape:?} {weights:?}");
    let weights = graph.variable_with_shape::<f32>(&name, &weights, Init::uniform(0.3));
    let bias = graph.variable_with_shape::<f32>(&(name + " bias"), &[channels], Init::uniform(0.3));
    Convolution::new(vec![window; rank]).groups(groups).forward_with_bias(x, weights, bias)
}

fn pointwise<T: Float>(graph: &Graph, x: Any<T>, channels: usize) -> Any<T> {
    layer(graph, x, channels, 1, 1, Window::new())
}

#[track_caller]
fn assert_bands(listings: &[String]) {
    assert!(listings.iter().all(|listing| listing.contains("in bands")), "{}", listings[0]);
}

// The tensors between these layers have over 4 MiB, so that they are large beside any second-level cache.
#[test]
fn an_inverted_residual_block_passes_in_bands() {
    assert_bands(&check::<f32>(&[3, 5, 230, 23], |graph, x| {
        let wide = pointwise(graph, x, 70).silu();
        let mixed = layer(graph, wide, 70, 70, 5, Window::new().input_padding(2, 2)).tanh();
        pointwise(graph, mixed, 5) + x
    }));
    assert_bands(&check::<bf16>(&[2, 4, 1001, 29], |graph, x| {
        let wide = pointwise(graph, x, 40).relu();
        layer(graph, wide, 40, 40, 3, Window::new().input_padding(1, 0).stride(2))
    }));
}

#[test]
fn a_sequence_passes_in_bands_with_any_window() {
    for window in [Window::new().kernel_dilation(50).input_padding(100, 0), Window::new().flip_input(true).stride(5)] {
        assert_bands(&check::<f32>(&[2, 2, 40_001], |graph, x| {
            layer(graph, pointwise(graph, x, 16).relu(), 3, 1, 3, window)
        }));
    }
}

#[test]
fn products_write_the_channels_that_are_joined_in_place() {
    let listings = check::<f32>(&[2, 5, 9, 13], |graph, x| {
        let parts = [pointwise(graph, x, 19).silu(), layer(graph, x, 40, 1, 3, Window::new().input_padding(1, 1))];
        pointwise(graph, Tensor::concat_all(&parts, 1), 7)
    });
    assert!(listings.iter().all(|listing| !listing.contains("concat")), "{}", listings[0]);
    // The other parts are copied: an input, a product that is needed again, and one that is the same in every run.
    for batch in [1, 3] {
        check::<bf16>(&[batch, 5, 1, 1], |graph, x| {
            let shared = pointwise(graph, x, 1);
            let fixed = graph.variable_with_shape::<f32>("fixed", &[batch, 2, 1, 1], Init::uniform(1.0)).cast();
            let parts = [x, pointwise(graph, x, 33).tanh(), shared, pointwise(graph, fixed, 6)];
            Tensor::concat_all(&parts, 1) * shared
        });
    }
}

#[test]
fn joins_that_extend_one_another_share_their_memory() {
    let dense_block = |graph: &Graph, x: Any<f32>| {
        let mut parts = vec![pointwise(graph, x, 19).silu()];
        let mut joins = vec![parts[0]];
        for channels in [8, 2, 33, 5] {
            let joined = joins[joins.len() - 1];
            parts.push(pointwise(graph, joined.tanh(), channels) + pointwise(graph, joined, 1));
            joins.push(Tensor::concat_all(&parts, 1));
        }
        // One that leaves the chain, and an early one that is read after the chain has grown.
        let other = Tensor::concat_all(&[parts[0], parts[3]], 1);
        pointwise(graph, joins[4], 7) * pointwise(graph, other, 7) + joins[1].reshape_to(&[2, 27 * 9 * 13]).sum_all()
    };
    let listings = check::<f32>(&[2, 5, 9, 13], dense_block);
    assert!(listings.iter().all(|listing| listing.matches("onto an earlier").count() == 3), "{}", listings[0]);
    // A join may be a part of the one that extends it.
    for batch in [1, 3] {
        check::<bf16>(&[batch, 5, 1, 1], |graph, x| {
            let parts = [pointwise(graph, x, 3), pointwise(graph, x, 9).tanh()];
            let first = Tensor::concat_all(&parts, 1);
            pointwise(graph, Tensor::concat_all(&[parts[0], parts[1], first], 1), 7)
        });
    }
}
