//! The layer and its gradients in naive `f64`, one row at a time.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, TAU};

use tilewright::layers::{Activation, Gate};

use super::Flags;
use crate::data::Tensors;

type Values = HashMap<&'static str, Vec<f64>>;

/// What a step's gradient needs. Each array is by reset, update and candidate.
struct Step {
    state: Vec<f64>,
    /// What each gate's recurrent weights multiply, and the results with their bias.
    sources: [Vec<f64>; 3],
    recurrent: [Vec<f64>; 3],
    sums: [Vec<f64>; 3],
    gates: [Vec<f64>; 3],
    /// One minus the score.
    damping: f64,
}

struct Reference<'a> {
    flags: &'a Flags,
    operands: Values,
    slots: [usize; 3],
    activations: [Activation; 3],
}

/// The output, and the gradient of each operand under the operand's name.
pub fn evaluate(flags: &Flags, tensors: &Tensors) -> Values {
    let operands: Values =
        tensors.iter().map(|(name, array)| (*name, array.values.iter().map(|&value| value.into()).collect())).collect();
    let mut results: Values = operands.iter().map(|(name, values)| (*name, vec![0.0; values.len()])).collect();
    let slots = [Gate::Reset, Gate::Update, Gate::Candidate]
        .map(|gate| flags.cell_order.iter().take_while(|&&other| other != gate).count());
    let activations = [flags.recurrent_activation, flags.recurrent_activation, flags.activation];
    let reference = Reference { flags, operands, slots, activations };
    (0..flags.batch_size).for_each(|row| reference.row(row, &mut results));
    results
}

fn part<'a>(values: &'a Values, name: &str, index: usize, length: usize) -> &'a [f64] {
    &values[name][index * length..][..length]
}

/// Adds `terms` to one of the equal parts of a result, if there is such a result.
fn add(results: &mut Values, name: &str, index: usize, terms: impl ExactSizeIterator<Item = f64>) {
    let sums = results.get_mut(name).map_or(&mut [][..], |sums| &mut sums[index * terms.len()..]);
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

fn each(length: usize, element: impl Fn(usize) -> f64) -> Vec<f64> {
    (0..length).map(element).collect()
}

impl Reference<'_> {
    fn row(&self, row: usize, results: &mut Values) {
        let [steps, rows, _, hidden] = self.flags.sizes();
        let gives_all = self.flags.output_all_sequence;
        let length = self.operands.get("lengths").map_or(steps, |lengths| lengths[row] as usize);
        let mut state = part(&self.operands, "initial_state", row, hidden).to_vec();
        let mut history = Vec::new();
        for time in 0..length {
            let step = self.forward(row, time, state);
            let [_, update, candidate] = &step.gates;
            state = each(hidden, |unit| {
                candidate[unit] + step.damping * update[unit] * (step.state[unit] - candidate[unit])
            });
            if gives_all {
                add(results, "output", time * rows + row, state.iter().copied());
            }
            history.push(step);
        }
        if !gives_all {
            add(results, "output", row, state.into_iter());
        }
        if !self.operands.contains_key("output_grad") {
            return;
        }
        let seed = |index: usize| part(&self.operands, "output_grad", index, hidden);
        let mut gradient = if gives_all { vec![0.0; hidden] } else { seed(row).to_vec() };
        for (time, step) in history.iter().enumerate().rev() {
            let total =
                each(hidden, |unit| gradient[unit] + if gives_all { seed(time * rows + row)[unit] } else { 0.0 });
            gradient = self.backward(row, time, step, &total, results);
        }
        add(results, "initial_state", row, gradient.into_iter());
    }

    /// `source · weights + bias` for one gate.
    fn project(&self, gate: usize, source: &[f64], [weights, bias]: [&str; 2]) -> Vec<f64> {
        let slot = self.slots[gate];
        let hidden = self.flags.output_size;
        let mut sums = each(hidden, |unit| self.operands.get(bias).map_or(0.0, |bias| bias[slot * hidden + unit]));
        for (term, value) in source.iter().enumerate() {
            let weights = part(&self.operands, weights, slot * source.len() + term, hidden);
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += value * weight);
        }
        sums
    }

    /// Adds the gradients of the weights and the bias, and gives that of `source`.
    fn unproject(
        &self,
        gate: usize,
        source: &[f64],
        [weights, bias]: [&str; 2],
        seed: &[f64],
        results: &mut Values,
    ) -> Vec<f64> {
        add(results, bias, self.slots[gate], seed.iter().copied());
        let of_term = |(term, value): (usize, &f64)| {
            let index = self.slots[gate] * source.len() + term;
            add(results, weights, index, seed.iter().map(|seed| seed * value));
            part(&self.operands, weights, index, seed.len()).iter().zip(seed).map(|(weight, seed)| weight * seed).sum()
        };
        source.iter().enumerate().map(of_term).collect()
    }

    fn forward(&self, row: usize, time: usize, state: Vec<f64>) -> Step {
        let [steps, rows, features, hidden] = self.flags.sizes();
        let resets_after = self.flags.reset_after;
        let damping = self.operands.get("attention").map_or(1.0, |scores| 1.0 - scores[row * steps + time]);
        let [sources, recurrent, sums, gates] = Default::default();
        let mut step = Step { state, sources, recurrent, sums, gates, damping };
        for gate in 0..3 {
            let reset = |unit: usize, applies: bool| if gate == 2 && applies { step.gates[0][unit] } else { 1.0 };
            step.sources[gate] = each(hidden, |unit| step.state[unit] * reset(unit, !resets_after));
            step.recurrent[gate] = self.project(gate, &step.sources[gate], ["recurrent_weights", "recurrent_bias"]);
            let fed = self.project(
                gate,
                part(&self.operands, "input", time * rows + row, features),
                ["input_weights", "bias"],
            );
            step.sums[gate] = each(hidden, |unit| fed[unit] + step.recurrent[gate][unit] * reset(unit, resets_after));
            step.gates[gate] = activate(self.activations[gate], &step.sums[gate]);
        }
        step
    }

    /// Gives the gradient of the state before the step.
    fn backward(&self, row: usize, time: usize, step: &Step, seed: &[f64], results: &mut Values) -> Vec<f64> {
        let [steps, rows, features, hidden] = self.flags.sizes();
        let resets_after = self.flags.reset_after;
        let Step { state, gates: [reset, update, candidate], damping, .. } = step;
        let position = time * rows + row;
        let of_mix = each(hidden, |unit| seed[unit] * (state[unit] - candidate[unit]));
        let of_score: f64 = (0..hidden).map(|unit| -of_mix[unit] * update[unit]).sum();
        add(results, "attention", row * steps + time, [of_score].into_iter());
        let mut of_state = each(hidden, |unit| seed[unit] * damping * update[unit]);
        let mut of_gates =
            [Vec::new(), each(hidden, |unit| of_mix[unit] * damping), each(hidden, |unit| seed[unit] - of_state[unit])];
        for gate in (0..3).rev() {
            let of_sums = slope(self.activations[gate], &step.sums[gate], &step.gates[gate], &of_gates[gate]);
            let input = part(&self.operands, "input", position, features);
            let of_input = self.unproject(gate, input, ["input_weights", "bias"], &of_sums, results);
            add(results, "input", position, of_input.into_iter());
            let scale = |unit: usize, applies: bool| if gate == 2 && applies { reset[unit] } else { 1.0 };
            let of_recurrent = each(hidden, |unit| of_sums[unit] * scale(unit, resets_after));
            let of_source = self.unproject(
                gate,
                &step.sources[gate],
                ["recurrent_weights", "recurrent_bias"],
                &of_recurrent,
                results,
            );
            of_state = each(hidden, |unit| of_state[unit] + of_source[unit] * scale(unit, !resets_after));
            if gate == 2 {
                of_gates[0] = each(hidden, |unit| {
                    if resets_after { of_sums[unit] * step.recurrent[2][unit] } else { of_source[unit] * state[unit] }
                });
            }
        }
        of_state
    }
}

fn activate(activation: Activation, sums: &[f64]) -> Vec<f64> {
    if activation != Activation::Softmax {
        return sums.iter().map(|&x| scalar(activation, x)[0]).collect();
    }
    let largest = sums.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = sums.iter().map(|x| (x - largest).exp()).sum();
    sums.iter().map(|x| (x - largest).exp() / total).collect()
}

fn slope(activation: Activation, sums: &[f64], results: &[f64], seeds: &[f64]) -> Vec<f64> {
    let mean: f64 = results.iter().zip(seeds).map(|(result, seed)| result * seed).sum();
    each(sums.len(), |unit| match activation {
        Activation::Softmax => results[unit] * (seeds[unit] - mean),
        _ => seeds[unit] * scalar(activation, sums[unit])[1],
    })
}

/// The value and the derivative.
fn scalar(activation: Activation, x: f64) -> [f64; 2] {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Sigmoid => [sigmoid, sigmoid * (1.0 - sigmoid)],
        Activation::Relu => [x.max(0.0), f64::from(x > 0.0)],
        Activation::HardSigmoid => [(0.2 * x + 0.5).clamp(0.0, 1.0), 0.2 * f64::from(x.abs() <= 2.5)],
        Activation::Silu => [x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))],
        Activation::Gelu => {
            let below = (1.0 + erf(x * FRAC_1_SQRT_2)) / 2.0;
            [x * below, below + x * (-x * x / 2.0).exp() / TAU.sqrt()]
        }
        Activation::GeluTanh => {
            let bent = (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh();
            let inner_slope = FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044_715 * x * x);
            [x * (1.0 + bent) / 2.0, (1.0 + bent + x * (1.0 - bent * bent) * inner_slope) / 2.0]
        }
        _ => [x.tanh(), 1.0 - x.tanh().powi(2)],
    }
}

/// By a series whose terms all have one sign.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (0..150).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 3))));
    terms.sum::<f64>() * FRAC_2_SQRT_PI * (-x * x).exp()
}
