//! A convolution's result depends on its own window alone, whichever method computes it.

use tilewright::plan::{Constraints, Method};
use tilewright::prelude::*;

use crate::convolution::{Axis, Case};
use crate::harness::{Any, every_isa, narrow, widen};
use crate::planner::{constrained, square};
use crate::reference::Random;

const CHANNELS: usize = 64;
const STEPS: usize = 400;

/// Checks that no bit before a step changes with what comes from that step on. Time is the last axis.
#[track_caller]
fn check_causal(shape: &[usize], layer: impl Fn(&Graph, Any<f32>) -> Any<f32>) {
    let graph = Graph::new();
    let x = graph.input_with_shape::<f32>("x", shape);
    let (y, step) = graph.fwd(|| layer(&graph, x));
    let program = graph.program("causal", sequence![upload(x), step, download(y)]);
    let clean = Random(1).floats(shape.iter().product());
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        let mut run = |data: &[f32]| {
            session.write(x, data).unwrap();
            session.run(&program, ()).unwrap();
            session.read(y).unwrap().to_vec()
        };
        let expected = run(&clean);
        for (first, future) in [(102, f32::NAN), (101, f32::INFINITY), (103, 1e6)] {
            let mut changed = clean.clone();
            changed.chunks_mut(STEPS).for_each(|signal| signal[first..].fill(future));
            for (got, expected) in run(&changed).chunks(STEPS).zip(expected.chunks(STEPS)) {
                assert!(got[..first] == expected[..first], "{future} from step {first} on reaches the past");
                assert!(got[first] != expected[first]);
            }
        }
    }
}

fn weights(graph: &Graph, kernel: &[usize]) -> Any<f32> {
    graph.variable_with_shape("w", &[&[CHANNELS, CHANNELS], kernel].concat(), Init::uniform(0.1))
}

#[test]
fn a_causal_layer_keeps_the_bits_of_the_past() {
    let line = [1, CHANNELS, STEPS];
    check_causal(&line, |graph, x| {
        let layer: Conv1d<CHANNELS, CHANNELS, 3, Unit, Causal> = graph.module("conv");
        layer.forward(x.fit::<Shape![1, { CHANNELS }, { STEPS }]>()).fit()
    });
    let plain = Convolution::new([Window::new()]);
    check_causal(&line, |graph, x| plain.forward(x.pad::<2, 2, 0>(), weights(graph, &[3])));
    check_causal(&line, |graph, x| plain.forward(x.pad::<2, 4, 0>(), weights(graph, &[5])));
    // A transposed convolution is causal once its tail is cut off.
    check_causal(&line, |graph, x| {
        plain.input_gradient(x, weights(graph, &[3]), &[1, CHANNELS, STEPS + 2]).slice_range(2, 0..STEPS)
    });
    // A spectrogram, with a centred window along its frequencies.
    let planar = Convolution::new([Window::new().input_padding(1, 1), Window::new()]);
    check_causal(&[1, CHANNELS, 8, STEPS], |graph, x| planar.forward(x.pad::<3, 2, 0>(), weights(graph, &[3, 3])));
}

/// Compares the forward pass and the input's gradient with the reference, on data with a few NaN and infinities.
fn check_contained<T: Float>(case: &Case, convolution: &Convolution) {
    let shapes = case.shapes();
    let mut random = Random(3);
    let mut data = shapes.each_ref().map(|shape| random.floats(shape.iter().product()));
    for pixels in [0, 2] {
        for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let position = random.below(data[pixels].len());
            data[pixels][position] = value;
        }
    }
    let data = data.map(|data| narrow::<T>(&data));
    let [input_gradient, _, output] =
        case.reference(data.each_ref().map(|data| widen(data)).each_ref().map(|v| &v[..]));

    let graph = Graph::new();
    let operands @ [x, w, seed] = shapes.each_ref().map(|shape| graph.input_with_shape::<T>("operand", shape));
    // The epilogue would hide a NaN that was repaired too late.
    let hide_nan = |y: Any<f32>| y.less(y.full_like(1e30)).select(y, y.full_like(1e30));
    let (results, step) =
        graph.fwd(|| [hide_nan(convolution.forward(x, w)), convolution.input_gradient(seed, w, &shapes[0])]);
    let output = Vec::from_iter(output.into_iter().map(|y| if y < 1e30 { y } else { f64::from(1e30f32) }));
    let transfers = [Step::sequence(operands.map(upload)), step, Step::sequence(results.map(download))];
    let program = graph.program("both", Step::sequence(transfers));
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        operands.iter().zip(&data).for_each(|(&operand, data)| session.write(operand, data).unwrap());
        session.run(&program, ()).unwrap();
        for (&result, expected) in results.iter().zip([&output, &input_gradient]) {
            for (position, (got, &expected)) in
                widen(session.read(result).unwrap()).into_iter().zip(expected).enumerate()
            {
                let agrees = got == expected || (got - expected).abs() < 1e-2 || got.is_nan() && expected.is_nan();
                assert!(agrees, "element {position} is {got}, not {expected}, in {case:?} with {options:?}");
            }
        }
    }
}

#[test]
fn nan_and_infinity_stay_within_their_windows() {
    let axis = |size, dilation, padding| Axis::plain(size, 3, 1, dilation, padding);
    let planes = [
        square([2, 1, 17, 19], 11, 3),
        Case { counts: [1, 2, 3, 150], axes: vec![axis(9, 2, [2, 1]).flipped(true, false), axis(10, 1, [0, 2])] },
        Case { counts: [1, 1, 5, 18], axes: vec![axis(4, 1, [1, 1]), axis(7, 1, [1, 1]), axis(9, 1, [1, 0])] },
        // These weights are transformed as they are used.
        Case { counts: [1, 1, 291, 230], axes: vec![axis(3, 1, [0, 0]), axis(12, 1, [1, 1])] },
    ];
    let lines = [
        Case { counts: [2, 1, 19, 33], axes: vec![axis(101, 3, [2, 5]).flipped(false, true)] },
        Case { counts: [1, 1, 8, 70], axes: vec![Axis::plain(203, 5, 1, 1, [2, 2])] },
    ];
    let with_method = |case: &Case, method| constrained(case, Constraints::new().method(method));
    for case in &planes {
        check_contained::<f32>(case, &with_method(case, Method::Winograd));
    }
    for case in planes.iter().chain(&lines) {
        check_contained::<f32>(case, &with_method(case, Method::WideWinograd));
    }
    check_contained::<bf16>(&planes[0], &with_method(&planes[0], Method::WideWinograd));
    check_contained::<f16>(&lines[0], &with_method(&lines[0], Method::WideWinograd));
}
