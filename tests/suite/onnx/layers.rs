//! What ONNX's recurrent layers and norms have beyond the DSL's, against the formulas of ONNX's specification.

use super::builder::*;
use crate::harness::{assert_close, every_isa, widen};

const STEPS: usize = 3;
const BATCH: usize = 2;
const FEATURES: usize = 2;
const HIDDEN: usize = 5;
const CLIP: f64 = 0.9;

fn wave(count: usize, phase: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * 7 + phase) as f32 * 0.83).sin()).collect()
}

/// A bidirectional layer. Its activations take parameters, and differ between the directions.
#[derive(Clone, Copy, Debug)]
enum Layer {
    Rnn,
    Gru { resets_after: bool },
    Lstm { couples_gates: bool },
}

impl Layer {
    fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// The names and shapes of its operands.
    fn operands(self) -> Vec<(&'static str, Vec<usize>)> {
        let rows = self.gates() * HIDDEN;
        let mut operands = vec![
            ("x", vec![STEPS, BATCH, FEATURES]),
            ("w", vec![2, rows, FEATURES]),
            ("r", vec![2, rows, HIDDEN]),
            ("b", vec![2, 2 * rows]),
            ("h", vec![2, BATCH, HIDDEN]),
        ];
        if let Self::Lstm { .. } = self {
            operands.extend([("c", vec![2, BATCH, HIDDEN]), ("p", vec![2, 3 * HIDDEN])]);
        }
        operands
    }

    fn node(self) -> Bytes {
        let common = [
            text("direction", "bidirectional"),
            float("clip", CLIP as f32),
            float_list("activation_alpha", &[0.75, 0.25]),
            float_list("activation_beta", &[1.5, 0.375]),
        ]
        .concat();
        match self {
            Self::Rnn => node("RNN", "x,w,r,b,,h", "y", &[common, texts("activations", "ScaledTanh,Affine")]),
            Self::Gru { resets_after } => {
                let activations = texts("activations", "Sigmoid,ScaledTanh,Affine,Tanh");
                node("GRU", "x,w,r,b,,h", "y", &[common, activations, int("linear_before_reset", resets_after.into())])
            }
            Self::Lstm { couples_gates } => {
                let activations = texts("activations", "Sigmoid,ScaledTanh,Softsign,Affine,Tanh,Sigmoid");
                node("LSTM", "x,w,r,b,,h,c,p", "y", &[common, activations, int("input_forget", couples_gates.into())])
            }
        }
    }

    /// The functions that [`Self::node`] names.
    fn activations(self, direction: usize) -> Vec<fn(f64) -> f64> {
        let sigmoid: fn(f64) -> f64 = |x| 1.0 / (1.0 + (-x).exp());
        let scaled_tanh: fn(f64) -> f64 = |x| 0.75 * (1.5 * x).tanh();
        let affine: fn(f64) -> f64 = |x| 0.25 * x + 0.375;
        match (self, direction) {
            (Self::Rnn, 0) => vec![scaled_tanh],
            (Self::Rnn, _) => vec![affine],
            (Self::Gru { .. }, 0) => vec![sigmoid, scaled_tanh],
            (Self::Gru { .. }, _) => vec![affine, f64::tanh],
            (Self::Lstm { .. }, 0) => vec![sigmoid, scaled_tanh, |x| x / (1.0 + x.abs())],
            (Self::Lstm { .. }, _) => vec![affine, f64::tanh, sigmoid],
        }
    }

    /// `y`, as `[steps, directions, batch, hidden]`.
    fn reference(self, operands: &[Vec<f64>]) -> Vec<f64> {
        let mut y = vec![0.0; STEPS * 2 * BATCH * HIDDEN];
        for direction in 0..2 {
            for row in 0..BATCH {
                let first = |all: &Vec<f64>| all[(direction * BATCH + row) * HIDDEN..][..HIDDEN].to_vec();
                let mut h = first(&operands[4]);
                let mut c = operands.get(5).map(first).unwrap_or_default();
                for step in (0..STEPS).map(|step| if direction == 0 { step } else { STEPS - 1 - step }) {
                    let x = &operands[0][(step * BATCH + row) * FEATURES..][..FEATURES];
                    h = self.step(operands, direction, x, &h, &mut c);
                    y[((step * 2 + direction) * BATCH + row) * HIDDEN..][..HIDDEN].copy_from_slice(&h);
                }
            }
        }
        y
    }

    /// Returns the next `h`, and updates `c`.
    fn step(self, operands: &[Vec<f64>], direction: usize, x: &[f64], h: &[f64], c: &mut [f64]) -> Vec<f64> {
        let rows = self.gates() * HIDDEN;
        // Side 0 projects the input, and side 1 the state.
        let project = |side: usize, vector: &[f64], gate: usize, unit: usize| {
            let row = gate * HIDDEN + unit;
            let weights = &operands[1 + side][(direction * rows + row) * vector.len()..];
            vector.iter().zip(weights).map(|(a, b)| a * b).sum::<f64>()
                + operands[3][(direction * 2 + side) * rows + row]
        };
        let sum = |gate: usize, unit: usize| project(0, x, gate, unit) + project(1, h, gate, unit);
        let functions = self.activations(direction);
        let clipped = |function: usize, x: f64| functions[function](x.clamp(-CLIP, CLIP));
        let next = |unit: usize| match self {
            Self::Rnn => clipped(0, sum(0, unit)),
            Self::Gru { resets_after } => {
                let update = clipped(0, sum(0, unit));
                let reset = |unit: usize| clipped(0, sum(1, unit));
                let recurrent = if resets_after {
                    reset(unit) * project(1, h, 2, unit)
                } else {
                    project(1, &Vec::from_iter((0..HIDDEN).map(|other| reset(other) * h[other])), 2, unit)
                };
                (1.0 - update) * clipped(1, project(0, x, 2, unit) + recurrent) + update * h[unit]
            }
            Self::Lstm { couples_gates } => {
                let peephole = |gate: usize| operands[6][(direction * 3 + gate) * HIDDEN + unit];
                let gate = |gate: usize, c: f64| clipped(0, sum(gate, unit) + peephole(gate) * c);
                let input = gate(0, c[unit]);
                let forget = if couples_gates { 1.0 - input } else { gate(2, c[unit]) };
                c[unit] = forget * c[unit] + input * clipped(1, sum(3, unit));
                gate(1, c[unit]) * functions[2](c[unit])
            }
        };
        (0..HIDDEN).map(next).collect()
    }
}

#[test]
fn recurrent_layers_take_parameters_clipping_peepholes_and_coupled_gates() {
    const SLOPE: f32 = 0.03125;
    let grus = [false, true].map(|resets_after| Layer::Gru { resets_after });
    let lstms = [false, true].map(|couples_gates| Layer::Lstm { couples_gates });
    for layer in [Layer::Rnn].into_iter().chain(grus).chain(lstms) {
        let operands = layer.operands();
        let data =
            Vec::from_iter(operands.iter().zip(0..).map(|((_, shape), phase)| wave(shape.iter().product(), phase)));
        let given =
            Vec::from_iter(operands.iter().zip(&data).map(|((name, shape), data)| (*name, &shape[..], &data[..])));
        let declared = operands.iter().flat_map(|(name, shape)| {
            input(name, FLOAT, &Vec::from_iter(shape.iter().map(usize::to_string)).join(","))
        });
        let model = model(14, &[declared.collect(), layer.node(), output("y")]);

        let exact = Vec::from_iter(data.iter().map(|data| widen(data)));
        let shifted_loss = |operand: usize, index: usize, shift: f64| {
            let mut operands = exact.clone();
            operands[operand][index] += shift;
            let y = layer.reference(&operands);
            y.iter().zip(0..).map(|(y, position)| y * (1.0 + f64::from(SLOPE) * f64::from(position))).sum::<f64>()
        };
        let mut expected = vec![layer.reference(&exact)];
        for (operand, elements) in exact.iter().enumerate() {
            let slope = |index| (shifted_loss(operand, index, 1e-6) - shifted_loss(operand, index, -1e-6)) / 2e-6;
            expected.push((0..elements.len()).map(slope).collect());
        }
        for options in every_isa() {
            let got = differentiate(model.network().unwrap(), &given, given.len(), SLOPE, &options);
            for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
                assert_close(&format!("result {index} of {layer:?}"), &widen(got), expected, 2e-5);
            }
        }
    }
}

#[test]
fn norms_of_doubles_keep_their_precision() {
    const SAMPLES: usize = 3;
    const CHANNELS: usize = 4;
    const EPSILON: f32 = 1e-3;
    let weight = [0.5, -1.25, 2.0, 1.0 / 3.0];
    let bias = [0.1, 0.2, -0.3, 0.4];
    // Elements share their moments if they have the same key, which comes from their sample and their channel.
    type Key = fn(usize, usize) -> [usize; 2];
    let cases: [(&str, &str, Bytes, Key); 3] = [
        ("BatchNormalization", "x,w,b,b,w", int("training_mode", 1), |_, channel| [0, channel]),
        ("GroupNormalization", "x,w,b", int("num_groups", 2), |sample, channel| [sample, channel / 2]),
        ("InstanceNormalization", "x,w,b", Bytes::new(), |sample, channel| [sample, channel]),
    ];
    for (op, operands, attribute, key) in cases {
        for (shape, pixels) in [("3,4", 1), ("3,4,7", 7)] {
            // `f32` would keep few digits of the deviations from so large a mean.
            let x = Vec::from_iter(wave(SAMPLES * CHANNELS * pixels, 0).into_iter().map(|x| 1e5 + f64::from(x)));
            let channel = |index: usize| index / pixels % CHANNELS;
            let key = |index: usize| key(index / pixels / CHANNELS, channel(index));
            let normalised = |index: usize| {
                let peers =
                    Vec::from_iter((0..x.len()).filter(|&other| key(other) == key(index)).map(|other| x[other]));
                let mean = peers.iter().sum::<f64>() / peers.len() as f64;
                let variance = peers.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / peers.len() as f64;
                (x[index] - mean) / (variance + f64::from(EPSILON)).sqrt() * weight[channel(index)]
                    + bias[channel(index)]
            };
            let declared = [input("x", DOUBLE, shape), input("w", DOUBLE, "4"), input("b", DOUBLE, "4")].concat();
            let norm = node(op, operands, "y", &[attribute.clone(), float("epsilon", EPSILON)]);
            let model = model(21, &[declared, norm, output("y")]);
            let got = run(model.inference(), &[("x", &x), ("w", &weight), ("b", &bias)]);
            assert_close(&format!("{op} of [{shape}]"), &got, &Vec::from_iter((0..x.len()).map(normalised)), 1e-8);
        }
    }
}
