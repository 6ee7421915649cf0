//! Compares a model's values and gradients with those of a formula in `f64`.

use tilewright::onnx::Model;

use super::builder::*;
use crate::harness::{assert_close, every_isa, widen};

const SLOPE: f32 = 0.01;
/// The most elements of one input whose gradients are checked.
const PROBES: usize = 40;

/// Numbers from -1 to 1, with no pattern that a wrong index could keep.
pub fn noise(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| (((index + 1) * (index + 31 * seed + 7) % 1009) as f32 * 1.7).sin()).collect()
}

/// Checks `y` of these parts of a graph, and its gradient for each of `inputs`, which are filled with noise.
#[track_caller]
pub fn check_against(parts: &[Bytes], inputs: &[(&str, &[usize])], formula: impl Fn(&[Vec<f64>]) -> Vec<f64>) {
    let data = Vec::from_iter(inputs.iter().zip(0..).map(|((_, shape), seed)| noise(shape.iter().product(), seed)));
    let given = Vec::from_iter(inputs.iter().zip(&data).map(|(&(name, shape), data)| (name, shape, &data[..])));
    check_at(parts, &given, formula);
}

#[track_caller]
pub fn check_at(parts: &[Bytes], given: &[Given<'_>], formula: impl Fn(&[Vec<f64>]) -> Vec<f64>) {
    let exact = Vec::from_iter(given.iter().map(|(_, _, data)| widen(data)));
    let loss = |operand: usize, index: usize, shift: f64| {
        let mut operands = exact.clone();
        operands[operand][index] += shift;
        formula(&operands).iter().zip(0..).map(|(y, at)| y * (1.0 + f64::from(SLOPE) * f64::from(at))).sum::<f64>()
    };
    let probes = |operand: usize| (0..exact[operand].len()).step_by(exact[operand].len().div_ceil(PROBES) | 1);
    let slopes = |operand: usize| {
        Vec::from_iter(probes(operand).map(|index| (loss(operand, index, 1e-5) - loss(operand, index, -1e-5)) / 2e-5))
    };
    let slopes = Vec::from_iter((0..given.len()).map(slopes));
    let model = with_inputs(parts, given);
    for options in every_isa() {
        let got = differentiate(model.network().unwrap(), given, given.len(), SLOPE, &options);
        assert_close("y", &widen(&got[0]), &formula(&exact), 2e-5);
        for (operand, (name, ..)) in given.iter().enumerate() {
            let gradient = Vec::from_iter(probes(operand).map(|index| f64::from(got[1 + operand][index])));
            assert_close(&format!("the gradient of `{name}`"), &gradient, &slopes[operand], 1e-4);
        }
    }
}

/// The model of `parts`, which takes floats of these shapes and gives `y`.
pub fn with_inputs(parts: &[Bytes], given: &[Given<'_>]) -> Model {
    let declared = given.iter().flat_map(|(name, shape, _)| {
        input(name, FLOAT, &shape.iter().map(|size| format!("{size},")).collect::<String>())
    });
    model(19, &[declared.collect(), parts.concat(), output("y")])
}

/// Why a graph with inputs of these shapes is refused.
#[track_caller]
pub fn refusal_of(parts: &[Bytes], inputs: &[(&str, &[usize])]) -> String {
    let given = Vec::from_iter(inputs.iter().map(|&(name, shape)| (name, shape, &[][..])));
    refusal(with_inputs(parts, &given).inference())
}

/// The elements of a row-major tensor, from their indices.
pub fn tabulate<const N: usize>(shape: [usize; N], element: impl Fn([usize; N]) -> f64) -> Vec<f64> {
    let index = |position: usize| {
        std::array::from_fn(|axis| position / shape[axis + 1..].iter().product::<usize>() % shape[axis])
    };
    (0..shape.iter().product()).map(|position| element(index(position))).collect()
}

pub fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}
