//! Maps read and write their tensors in place. These are the ways in which that could go wrong.

use tilewright::prelude::*;

use crate::harness::{Any, every_isa, ramp};

#[test]
fn rows_with_gaps_are_read_at_any_width() {
    for width in [1, 15, 16, 17, 31, 100, 513] {
        let graph = Graph::new();
        let pitch = 2 * width + 3;
        let x: Any<f32> = graph.variable_with_shape("x", &[2, 9, pitch], ramp(18 * pitch));
        let (y, step) = graph.fwd(|| {
            let rows = x.slice_range(1, 1..8);
            rows.slice_range(2, 1..1 + width) * 2.0 - rows.slice_range(2, pitch - width..pitch).at::<1>(0).at::<0>(1)
        });
        let program = graph.program("difference", sequence![step, download(y)]);
        let data = ramp(18 * pitch);
        let element = |at: usize| {
            let (row, column) = (at / width, at % width);
            data[(row / 7 * 9 + row % 7 + 1) * pitch + 1 + column] * 2.0 - data[11 * pitch - width + column]
        };
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            assert_eq!(session.read(y).unwrap(), Vec::from_iter((0..14 * width).map(element)), "{width} columns");
        }
    }
}

#[test]
fn an_assignment_changes_each_element_once() {
    for length in [5, 16, 23, 512, 1031] {
        let graph = Graph::new();
        let [a, b]: [Any<f32>; 2] = ["a", "b"].map(|name| graph.variable_with_shape(name, &[length], ramp(length)));
        // The first is one instruction, and the second reads its old value after the first of several.
        let ((), step) = graph.fwd(|| {
            a.assign(a + a);
            b.assign((b + 1.0) * b);
        });
        let program = graph.program("update", sequence![step, download(a), download(b)]);
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            assert_eq!(session.read(a).unwrap(), Vec::from_iter(ramp(length).iter().map(|x| x + x)));
            assert_eq!(session.read(b).unwrap(), Vec::from_iter(ramp(length).iter().map(|x| (x + 1.0) * x)));
        }
    }
}

#[test]
fn a_few_planes_are_interleaved() {
    for (planes, pixels) in [(2, 7), (3, 300), (4, 129), (5, 40)] {
        let graph = Graph::new();
        let data = ramp(2 * planes * pixels);
        let x: Any<f32> = graph.variable_with_shape("x", &[2, planes, pixels], &data);
        let (y, step) = graph.fwd(|| x.swap_axes::<1, 2>().reshape_to(&[2 * pixels * planes]));
        let program = graph.program("interleave", sequence![step, download(y)]);
        let element = |at: usize| data[(at / (planes * pixels) * planes + at % planes) * pixels + at / planes % pixels];
        for options in every_isa() {
            let mut session = graph.compile_with(&options).unwrap();
            session.run(&program, ()).unwrap();
            assert_eq!(session.read(y).unwrap(), Vec::from_iter((0..data.len()).map(element)));
        }
    }
}
