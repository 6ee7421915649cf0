//! Sums of very many terms stay accurate, and have the same bits however the work is split.

use tilewright::plan::{Constraints, Method, Pass};
use tilewright::prelude::*;

use crate::harness::{Any, every_isa, narrow, widen};
use crate::reference::Random;

/// One `f32` accumulator errs by 2e-3 on 4,000,000 positive terms.
const TOLERANCE: f64 = 2e-5;

/// Numbers between 0 and 1, so that no error cancels.
fn positive(seed: u64, count: usize) -> Vec<f32> {
    Random(seed).floats(count).into_iter().map(|value| value / 4.0 + 0.5).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Compares what `build` makes with `expected` on every instruction set, and with itself on one tile. Gives the results.
#[track_caller]
fn check<T: Float>(
    operands: &[(&[usize], &[T])],
    build: impl Fn(&[Any<T>]) -> Any<f32>,
    expected: &[f64],
) -> Vec<Vec<f32>> {
    let graph = Graph::new();
    let inputs: Vec<Any<T>> = operands.iter().map(|(shape, _)| graph.input_with_shape("x", shape)).collect();
    let (result, step) = graph.fwd(|| build(&inputs));
    let uploads = Step::sequence(inputs.iter().copied().map(upload));
    let program = graph.program("sum", sequence![uploads, step, download(result)]);
    let run = |options: &Options| {
        let mut session = graph.compile_with(options).unwrap();
        inputs.iter().zip(operands).for_each(|(&input, &(_, data))| session.write(input, data).unwrap());
        session.run(&program, ()).unwrap();
        session.read(result).unwrap().to_vec()
    };
    let mut results = Vec::new();
    for options in every_isa() {
        let sums = run(&options);
        assert_eq!(sums.len(), expected.len());
        for (position, (&sum, expected)) in sums.iter().zip(expected).enumerate() {
            let error = (f64::from(sum) / expected - 1.0).abs();
            assert!(error <= TOLERANCE, "element {position} is {sum}, not {expected}, with {options:?}");
        }
        assert!(run(&options.tiles(1).threads(1)) == sums, "one tile gives other bits");
        results.push(sums);
    }
    results
}

#[test]
fn a_dot_product_of_four_million_terms() {
    const TERMS: usize = 4_000_000;
    let a = positive(1, TERMS);
    let b = positive(2, TERMS);
    let expected = [dot(&a, &b)];
    check(&[(&[1, TERMS], &a), (&[TERMS, 1], &b)], |x| x[0].matmul(x[1]), &expected);
    check(&[(&[TERMS], &a), (&[TERMS], &b)], |x| (x[0] * x[1]).sum_over(&[0]), &expected);
}

#[test]
fn matrix_products_with_their_epilogues() {
    fn check_as<T: Float>([rows, depth, columns]: [usize; 3]) {
        // With one value, every addition rounds the same way, so a drift shows at a modest depth.
        let a = narrow::<T>(&Vec::from_iter((0..rows * depth).map(|at| 0.1 * (1 + at / depth) as f32)));
        let b = narrow::<T>(&positive(3, columns).repeat(depth));
        let term = |at: usize| f64::from(a[at / columns * depth].to_f32()) * f64::from(b[at % columns].to_f32());
        let sums = Vec::from_iter((0..rows * columns).map(|at| term(at) * depth as f64));
        let operands: &[(&[usize], &[T])] = &[(&[rows, depth], &a), (&[depth, columns], &b)];
        // A convolution of one pixel is a matrix product whose result can be `f32`.
        let product = |x: &[Any<T>]| Convolution::new([]).forward::<f32>(x[0], x[1].transpose());
        check(operands, product, &sums);
        check(operands, |x| product(x).sqrt(), &Vec::from_iter(sums.iter().map(|sum| sum.sqrt())));
        if T::DTYPE == tilewright::DType::F32 {
            let shifted = Vec::from_iter(sums.iter().map(|sum| sum + 3.0));
            check(operands, |x| (x[0].matmul(x[1]).cast::<f32>() + 3.0).relu(), &shifted);
        }
    }
    check_as::<f32>([13, 20_011, 83]);
    check_as::<f32>([1, 20_011, 37]);
    check_as::<f32>([7, 16 * 9_001, 2]);
    check_as::<bf16>([7, 40_002, 19]);
}

#[test]
fn reductions_along_outer_axes_norms_and_softmax() {
    const TERMS: usize = 2_000_003;
    let x = positive(4, TERMS);
    let wide = widen(&x);
    let columns = [0, 1].map(|column| wide[column..TERMS - 1].iter().step_by(2).sum());
    check(&[(&[TERMS / 2, 2], &x[..TERMS - 1])], |x| x[0].sum_over(&[0]), &columns);

    // Two values in turn round the same way in every step.
    let x = Vec::from_iter((0..TERMS).map(|at| [0.1f32, 0.7][at % 2]));
    let wide = widen(&x);
    let first_two = |y: Any<f32>| y.slice_range(1, 0..2);
    let powers: f64 = wide.iter().map(|x| x.exp()).sum();
    check(&[(&[1, TERMS], &x)], |x| first_two(x[0].softmax::<1>()), &[0, 1].map(|at| wide[at].exp() / powers));

    let mean = wide.iter().sum::<f64>() / TERMS as f64;
    let variance = wide.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / TERMS as f64;
    let graph = Graph::new();
    let norm: LayerNorm<TERMS> = graph.module("norm");
    let input: Tensor![f32; 1, { TERMS }] = graph.input("x");
    let (normal, step) = graph.fwd(|| norm.forward(input));
    let program = graph.program("norm", sequence![upload(input), step, download(normal)]);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.write(input, &x).unwrap();
        session.run(&program, ()).unwrap();
        let first = f64::from(session.read(normal).unwrap()[0]);
        let expected = (wide[0] - mean) / (variance + 1e-5).sqrt();
        assert!((first / expected - 1.0).abs() <= TOLERANCE, "{first} is not {expected}");
    }
}

#[test]
fn the_weight_gradient_of_a_convolution() {
    // Winograd's method cuts its sums in its own way, and its transforms would take a constant signal to zero.
    let cases = [
        (Method::Depthwise, vec![0.3; 1_000_002], vec![0.7; 1_000_000]),
        (Method::WideWinograd, positive(5, 540_002), positive(6, 540_000)),
    ];
    for (method, x, seed) in cases {
        let convolution = Convolution::new([Window::new()]).constrain(Pass::Weights, Constraints::new().method(method));
        let expected = [0, 1, 2].map(|tap| dot(&x[tap..], &seed));
        let operands: &[(&[usize], &[f32])] = &[(&[1, 1, x.len()], &x), (&[1, 1, seed.len()], &seed)];
        check(operands, |x| convolution.weights_gradient(x[0], x[1], &[1, 1, 3]), &expected);
    }
}

#[test]
fn the_weight_gradient_of_a_scan_on_any_shards() {
    fn check_shards(scan: Scan, [steps, rows]: [usize; 2], shards: [usize; 2]) {
        let x = positive(7, steps * rows * 2);
        let ones = vec![1.0; rows * 2];
        let expected = [0, 1].map(|column| widen(&x)[column..].iter().step_by(2).sum());
        let results = shards.map(|shards| {
            let gradient = |x: &[Any<f32>]| {
                let weights = x[2];
                let (_, outputs) = scan.shards(shards).run(x[1], x[0], |state, input| {
                    // The state stays one, and keeps the product in the loop.
                    (state, (input * state).matmul(weights))
                });
                outputs.sum_all().backward(weights).of(weights)
            };
            check(&[(&[steps, rows, 2], &x), (&[rows, 2], &ones), (&[2, 1], &[0.5, 0.25])], gradient, &expected)
        });
        assert!(results[0] == results[1]);
    }
    check_shards(Scan::new(), [20_011, 150], [1, 7]);
    // Some of these shards lie within one span.
    check_shards(Scan::new().reversed(), [1_003, 10], [3, 150]);
}

#[test]
fn shards_change_no_bit_of_a_long_sum_of_pairs() {
    let gradients = |shards: usize| {
        let graph = Graph::new();
        let gru: Gru<3, 5> = graph.module("gru");
        let x = graph.variable::<f32, Shape![301, 30, 3]>("x", Init::uniform(1.0));
        let (results, step) = graph.fwd(|| {
            let outputs = gru.over(x.cast::<bf16>()).shards(shards).outputs().cast::<f32>();
            let gradients = outputs.sum_all().backward(&gru);
            Vec::from_iter(gru.weights().into_iter().map(|weight| gradients.of(weight)))
        });
        let program = graph.program("train", sequence![step, Step::sequence(results.iter().copied().map(download))]);
        let mut session = graph.compile().unwrap();
        session.run(&program, ()).unwrap();
        Vec::from_iter(results.iter().map(|&result| session.read(result).unwrap().to_vec()))
    };
    assert_eq!(gradients(1), gradients(7));
}
