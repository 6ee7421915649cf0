//! The kernels whose windows slide over a line: depthwise layers, and groups of few channels.

use tilewright::plan::{Constraints, Method};
use tilewright::prelude::*;
use tilewright::{Isa, Optimisation};

use crate::convolution::{Axis, Case};
use crate::harness::{Any, every_isa};
use crate::planner::{constrained, run, square};
use crate::reference::Random;

fn line(size: usize, kernel: usize, stride: usize, padding: [usize; 2]) -> Axis {
    Axis::plain(size, kernel, stride, 1, padding)
}

#[test]
fn every_window_is_exact_with_any_padding() {
    for (kernel, stride) in [(2, 2), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)] {
        // Lines of whole and of partial blocks, a causal one, and one whose first windows lie wholly in the padding.
        for (size, padding) in [(41, [kernel / 2; 2]), (9, [kernel - 1, 0]), (3, [kernel + 9, kernel])] {
            let axes = vec![line(4, 3, stride, [1, 1]), line(size, kernel, stride, padding).flipped(false, size == 9)];
            Case { counts: [2, 21, 1, 1], axes }.check();
        }
    }
}

#[test]
fn any_number_of_axes_is_exact() {
    let last = line(19, 3, 1, [1, 1]);
    for axes in [
        vec![line(700, 5, 1, [2, 2])],
        vec![last, line(1, 1, 1, [0, 0])],
        vec![line(3, 2, 1, [0, 1]), Axis::plain(5, 3, 1, 2, [2, 2]).flipped(true, false), last],
    ] {
        Case { counts: [3, 35, 1, 1], axes }.check();
    }
    // More channels than one vertex takes.
    square([1, 1030, 1, 1], 5, 3).check();
}

#[test]
fn groups_of_few_channels_are_exact() {
    for (groups, inputs, outputs) in [(9, 2, 2), (7, 4, 4), (3, 8, 8), (2, 16, 16), (5, 3, 4), (17, 1, 2)] {
        for stride in [1, 2] {
            let axes = vec![line(5, 3, stride, [1, 1]), line(21, 3, stride, [1, 0])];
            Case { counts: [2, groups, inputs, outputs], axes }.check();
        }
    }
    // These share a vector on every instruction set, in all three passes.
    let case = square([2, 7, 4, 4], 19, 3);
    case.check_with(&constrained(&case, Constraints::new().method(Method::Depthwise)));
}

#[test]
fn tiles_change_no_bit() {
    for case in [square([3, 70, 1, 1], 23, 5), square([2, 12, 4, 4], 30, 3)] {
        for isa in Isa::available() {
            let bits = |tiles: usize| {
                run::<bf16>(&case, &case.convolution(), &Options::new().isa(isa).tiles(tiles)).unwrap().1
            };
            assert!(bits(1) == bits(7) && bits(1) == bits(64), "{case:?} on {isa}");
        }
    }
}

#[test]
fn an_infinity_reaches_only_its_own_windows_and_group() {
    let case = Case { counts: [1, 8, 4, 4], axes: vec![line(13, 3, 1, [0, 0])] };
    let [x_shape, w_shape, y_shape] = case.shapes();
    let mut x = vec![1.0; 32 * 13];
    // The last pixel of channel 5, which is in the second group.
    x[5 * 13 + 12] = f32::INFINITY;
    let graph = Graph::new();
    let x = graph.variable_with_shape::<f32>("x", &x_shape, &x);
    let [w, seed] = [("w", &w_shape), ("seed", &y_shape)]
        .map(|(name, shape)| graph.variable_with_shape::<f32>(name, shape, Init::uniform(1.0)));
    let convolution = constrained(&case, Constraints::new().method(Method::Depthwise));
    let (results, step) =
        graph.fwd(|| [convolution.forward::<f32>(x, w), convolution.weights_gradient(x, seed, &w_shape)]);
    let program = graph.program("both", sequence![step, Step::sequence(results.map(download))]);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        let [y, dw] = results.map(|result| {
            let values = session.read(result).unwrap();
            Vec::from_iter((0..values.len()).filter(|&at| !values[at].is_finite()))
        });
        assert_eq!(y, Vec::from_iter((4..8).map(|channel| channel * 11 + 10)));
        assert_eq!(dw, Vec::from_iter((4..8).map(|channel| (channel * 4 + 1) * 3 + 2)));
    }
}

#[test]
fn epilogues_change_no_bit() {
    type Epilogue = fn(Any<f32>, Any<f32>, Any<f32>) -> Any<f32>;
    let epilogues: [Epilogue; 4] = [
        |sums, bias, _| (sums + bias).silu(),
        |sums, bias, residual| (sums + bias + residual).clamp(0.0, 6.0),
        |sums, bias, residual| (sums * bias).tanh() * residual,
        |sums, bias, _| (sums + bias).cast::<bf16>().cast(),
    ];
    for channels in [16, 45, 530] {
        let graph = Graph::new();
        let case = square([2, channels, 1, 1], 11, 3);
        let [x, w, y] = case.shapes();
        let [x, w, bias, residual] =
            [("x", x), ("w", w), ("bias", vec![channels, 1, 1]), ("residual", y)].map(|(name, shape)| {
                graph.variable_with_shape::<f32>(
                    name,
                    &shape,
                    Random(shape.len() as u64).floats(shape.iter().product()),
                )
            });
        let (results, step) =
            graph.fwd(|| epilogues.map(|then| then(case.convolution().forward(x, w), bias, residual)));
        let program = graph.program("all", sequence![step, Step::sequence(results.map(download))]);
        let values = |options: Options| {
            // Otherwise the four products would become one, which has no epilogue.
            let mut session = graph.compile_with(&options.without(Optimisation::Rewrites)).unwrap();
            session.run(&program, ()).unwrap();
            results.map(|result| session.read(result).unwrap().to_vec())
        };
        for options in every_isa() {
            assert!(values(options.clone()) == values(options.without(Optimisation::Fusion)), "{channels} channels");
        }
    }
}
