//! The helpers that test and time a user's codelet find what they should.

use tilewright::prelude::*;
use tilewright::simd::{Integers, lanes, load_or};
use tilewright::testing::{Case, check, time};

use crate::harness::assert_mentions;

#[codelet]
fn kinked(x: f32, y: f32) -> f32 {
    x.abs() * y.sqrt()
}

#[codelet(derivative = nearly_cosine)]
fn sine(x: f32) -> f32 {
    x.sin()
}

#[codelet]
fn nearly_cosine(x: f32, gradient: f32) -> f32 {
    1.05 * gradient * x.cos()
}

/// Adds each element's position to it. A careless one forgets the last, partial vector.
#[codelet]
fn numbered(simd: impl Simd, x: &[f32], y: &mut [f32], is_careless: bool) {
    fn positions<S: Simd>(simd: S, first: usize) -> S::Vector {
        (Integers::lane_numbers(simd) + Integers::splat(simd, first as i32)).to_floats()
    }
    let step = lanes(simd);
    let add = |first: usize| simd.add(load_or(simd, &x[first..], 0.0), positions(simd, first));
    let end = if is_careless { x.len() / step * step } else { x.len() };
    (0..end).step_by(step).for_each(|first| simd.store(add(first), &mut y[first..]));
}

fn rows(case: &Case, is_careless: bool) -> Tensor<f32, AnyShape> {
    let shape = [case.size(), case.size()];
    let x = case.constant::<f32>(&shape);
    case.expect(x + case.data(&shape[1..], |position| position as f32));
    numbered::rows(x, is_careless)
}

#[test]
fn right_codelets_pass() {
    check(|case| {
        let shape = [case.size(), case.size()];
        kinked(case.input(&shape), case.input_in(&shape, 0.5..4.0))
    })
    .unwrap();
    check(|case| rows(case, false)).unwrap();
}

#[test]
fn each_kind_of_fault_is_found() {
    let fault = |build: &dyn Fn(&Case) -> Tensor<f32, AnyShape>| check(build).unwrap_err().to_string();
    assert_mentions(
        &fault(&|case| sine(case.input(&[case.size()]))),
        &["with inputs of [[1]]", "gradient 0", "finite differences"],
    );
    assert_mentions(&fault(&|case| rows(case, true)), &["of the result is 0", "the expected one"]);
    assert_mentions(&fault(&|case| kinked(1.0, case.input(&[9]))), &["is NaN"]);
    assert_mentions(&fault(&|case| numbered::rows(case.input(&[2]), false)), &["no derivative"]);
}

#[test]
fn only_a_codelet_with_inputs_has_a_backward_time() {
    let with_inputs = time(&Options::new(), |case| sine(case.input(&[64, 64]))).unwrap();
    assert_eq!(with_inputs.backward().map(|backward| backward + with_inputs.forward()), Some(with_inputs.total()));
    assert_eq!(time(&Options::new(), |case| rows(case, false)).unwrap().backward(), None);
}
