//! Winograd's method in all its forms.

use tilewright::plan::{Constraints, Method};
use tilewright::prelude::*;

use crate::convolution::{Axis, Case};
use crate::harness::{every_isa, narrow, widen};
use crate::planner::{constrained, run, square};
use crate::reference::Random;

/// The error that a sum may have, as a share of its terms' magnitudes.
const SHARE: f64 = 1.0 / (1 << 18) as f64;

fn axis(size: usize, dilation: usize, padding: [usize; 2]) -> Axis {
    Axis::plain(size, 3, 1, dilation, padding)
}

/// With a 3×3 kernel on the last two axes.
fn planar_cases() -> impl Iterator<Item = Case> {
    let cases = [
        ([1, 1, 1, 1], vec![axis(3, 1, [0, 0]); 2]),
        ([3, 1, 17, 37], vec![axis(9, 1, [1, 1]), axis(12, 1, [0, 3])]),
        ([1, 3, 5, 21], vec![axis(11, 2, [2, 2]), axis(14, 3, [1, 0])]),
        ([3, 1, 4, 150], vec![axis(7, 2, [0, 1]).flipped(true, false), axis(6, 1, [2, 1]).flipped(false, true)]),
        ([1, 2, 20, 3], vec![axis(5, 1, [1, 1]).flipped(true, true), axis(301, 1, [1, 1])]),
        ([7, 1, 3, 5], vec![axis(30, 1, [1, 1]); 2]),
        // These weights are transformed as they are used.
        ([1, 1, 291, 230], vec![axis(3, 1, [1, 0]); 2]),
        ([1, 1, 130, 180], vec![axis(3, 1, [0, 0]), axis(3, 1, [0, 1]), axis(3, 1, [0, 0])]),
        ([2, 2, 9, 18], vec![axis(4, 1, [1, 1]), axis(7, 1, [1, 1]), axis(6, 2, [0, 2])]),
        (
            [2, 1, 16, 5],
            vec![Axis::plain(8, 2, 3, 2, [4, 1]).flipped(true, false), axis(5, 1, [1, 0]), axis(9, 1, [1, 1])],
        ),
    ];
    cases.into_iter().map(|(counts, axes)| Case { counts, axes })
}

/// The three passes on the operands that `run` uses, after `change`.
fn expected<T: Float>(case: &Case, change: fn(f64) -> f64) -> [Vec<f64>; 3] {
    let drawn = |shape: Vec<usize>| widen(&narrow::<T>(&Random(2).floats(shape.iter().product())));
    let data = case.shapes().map(|shape| drawn(shape).into_iter().map(change).collect::<Vec<_>>());
    let [input, weights, output] = case.reference(data.each_ref().map(Vec::as_slice));
    [output, input, weights]
}

#[test]
fn the_small_form_is_exact_on_small_integers() {
    planar_cases().for_each(|case| case.check_with(&constrained(&case, Constraints::new().method(Method::Winograd))));
}

#[test]
fn the_wide_forms_match_the_reference_with_the_same_bits_on_any_tiles() {
    fn check<T: Float>(case: &Case) {
        let convolution = constrained(case, Constraints::new().method(Method::WideWinograd));
        // These cases are too thin for the planner, so a result is held to the bound of the fullest sum.
        let bounds = expected::<T>(case, f64::abs).map(|magnitudes| magnitudes.into_iter().fold(0.0, f64::max) * SHARE);
        let expected = expected::<T>(case, |value| value);
        for options in every_isa() {
            let results = run::<T>(case, &convolution, &options).unwrap().1;
            for ((result, expected), bound) in results.iter().zip(&expected).zip(bounds) {
                let is_close = widen(result).iter().zip(expected).all(|(got, value)| (got - value).abs() <= bound);
                assert!(is_close && result.len() == expected.len(), "{case:?}");
            }
            assert!(run::<T>(case, &convolution, &options.tiles(1)).unwrap().1 == results);
        }
    }
    let lines = [
        ([1, 1, 1, 1], axis(3, 1, [0, 0])),
        ([2, 2, 19, 33], axis(1001, 3, [2, 5]).flipped(false, true)),
        ([1, 1, 8, 70], Axis::plain(2003, 5, 1, 1, [4, 0])),
        ([3, 1, 35, 2], Axis::plain(41, 5, 1, 2, [1, 4]).flipped(true, false)),
    ];
    for case in planar_cases().chain(lines.map(|(counts, axis)| Case { counts, axes: vec![axis] })) {
        check::<f32>(&case);
        check::<f16>(&case);
        check::<bf16>(&case);
    }
}

#[test]
fn it_is_chosen_unless_it_is_forbidden_and_errs_by_a_small_share_of_the_terms() {
    let line = Case { counts: [1, 1, 64, 64], axes: vec![Axis::plain(900, 5, 1, 1, [2, 2])] };
    for case in [square([2, 1, 64, 64], 24, 3), line] {
        let values = expected::<f32>(&case, |value| value);
        let magnitudes = expected::<f32>(&case, f64::abs);
        for options in every_isa() {
            let (fast, results) = run::<f32>(&case, &case.convolution(), &options).unwrap();
            assert!(fast.compiled().plans().all(|plan| plan.method() == Method::WideWinograd));
            for ((result, value), magnitude) in results.concat().iter().zip(values.concat()).zip(magnitudes.concat()) {
                assert!((f64::from(*result) - value).abs() <= magnitude * SHARE, "{result} is not {value}");
            }
            let (plain, _) = run::<f32>(&case, &case.convolution(), &options.winograd(false)).unwrap();
            assert!(plain.compiled().plans().all(|plan| plan.method() == Method::Direct));
        }
    }
}
