//! Weights of eight and sixteen bits that are floats.

use tilewright::prelude::*;

use crate::harness::{Any, every_isa};
use crate::reference::Random;

/// The product must have the bits of that with the same weights as `f32`.
fn check<T: Element<Sum: Float>>(
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
    multiply: fn(Any<f32>, Any<T>) -> Any<f32>,
) {
    for [rows, terms, outputs] in [[1, 1, 1], [1, 67, 131], [2, 300, 17], [3, 33, 70], [29, 130, 65]] {
        let mut random = Random(rows as u64);
        let [x, weights, bias] = [rows * terms, terms * outputs, outputs].map(|count| random.floats(count));
        // A product of mixed types rounds both sides.
        let x = Vec::from_iter(x.into_iter().map(narrow).map(widen));
        let weights = Vec::from_iter(weights.into_iter().map(narrow));
        let wide = Vec::from_iter(weights.iter().copied().map(widen));
        let graph = Graph::new();
        let input: Any<f32> = graph.input_with_shape("x", &[rows, terms]);
        let stored: Any<T> = graph.variable_with_shape("narrow", &[terms, outputs], weights);
        let wide: Any<f32> = graph.variable_with_shape("wide", &[terms, outputs], wide);
        let bias: Any<f32> = graph.variable_with_shape("bias", &[outputs], bias);
        // A small model would be widened ahead of the runs.
        let _ = graph.variable_with_shape::<f32>("other weights", &[1 << 20], Init::zeros());
        let (results, step) =
            graph.fwd(|| [multiply(input, stored), input.matmul(wide)].map(|sums| (sums + bias).relu()));
        let program = graph.program("main", sequence![upload(input), step, Step::sequence(results.map(download))]);
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            let listing = session.to_string();
            let packings = listing.lines().filter(|line| line.contains(": pack,"));
            let bytes: Vec<usize> = packings.filter_map(|line| line.rsplit(' ').nth(1)?.parse().ok()).collect();
            assert!(matches!(bytes[..], [narrow, wide] if narrow < wide), "{listing}");
            session.write(input, &x).unwrap();
            session.run(&program, ()).unwrap();
            let [got, expected] = results.map(|result| session.read(result).unwrap().to_vec());
            assert_eq!(got, expected, "{rows} × {terms} × {outputs} of {} with {options:?}", T::DTYPE);
        }
    }
}

#[test]
fn they_give_the_bits_of_their_wide_selves() {
    check(f16::from_f32, f16::to_f32, |x, weights| x.matmul_as(weights));
    // `dpbf16` adds the two terms of a pair in the other order. Sums of these multiples of 1/32 are exact in any.
    check(|value| bf16::from_f32((value * 32.0).round() / 32.0), bf16::to_f32, |x, weights| x.matmul_as(weights));
    check(|weight| E4M3::from_f32(weight, Overflow::Saturate), E4M3::to_f32, |x, weights| x.matmul_as(weights));
    check(|weight| E5M2::from_f32(weight, Overflow::Saturate), E5M2::to_f32, |x, weights| x.matmul_as(weights));
}

#[test]
fn a_cast_does_not_widen_them_in_memory() {
    check(f16::from_f32, f16::to_f32, |x, weights| x.matmul(weights.cast()));
    check(bf16::from_f32, bf16::to_f32, |x, weights| x.matmul(weights.transpose().cast().transpose()));
}
