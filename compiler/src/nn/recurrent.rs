//! Plain RNNs, GRUs and LSTMs, as a cell in the body of a scan.
//!
//! Gates and states are `f32`, whatever the input's type. In the formulas, `x` is a step of the input, `h` the hidden
//! state, `W` and `b` the input's weight and bias, and `U` and `e` the state's. The cell projects `x` in every step:
//! the pass that expands scans moves that out of the loop, as one product for all steps.

use tilewright_codelets::expr::{Binary, Op};
use tilewright_runtime::{DType, Result, fail};

use super::activation::{Activate, Activation};
use crate::ops::scan::Settings;
use crate::{Graph, Value};

/// What a step computes. `g` is the activation of the gates, and `f` that of the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `h = f(x W + b + h U + e)`.
    Plain,
    /// `h = update h + (1 - update) candidate`.
    Gru {
        /// Whether the reset gate scales `h U + e`, as in PyTorch. Otherwise it scales `h` before the product.
        resets_after: bool,
    },
    /// `c = forget c + input candidate`, and `h = output f(c)`.
    Lstm {
        /// Whether the forget gate is `1 - input`. Its weights are then unused.
        couples_gates: bool,
    },
}

impl Kind {
    /// The number of blocks of `hidden` rows in the weights: one for each gate, and one for the candidate.
    pub fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// The number of tensors in the state: `h`, and for an LSTM also `c`.
    pub fn states(self) -> usize {
        if matches!(self, Self::Lstm { .. }) { 2 } else { 1 }
    }
}

/// A GRU's gates, as indices into [`Cell::gate_blocks`].
mod gru {
    pub const RESET: usize = 0;
    pub const UPDATE: usize = 1;
    pub const CANDIDATE: usize = 2;
}

/// An LSTM's gates, as indices into [`Cell::gate_blocks`].
mod lstm {
    pub const INPUT: usize = 0;
    pub const FORGET: usize = 1;
    pub const CANDIDATE: usize = 2;
    pub const OUTPUT: usize = 3;
}

/// A cell with its settings.
#[derive(Clone, Copy, Debug)]
pub struct Cell<A = Activation> {
    /// Its formula.
    pub kind: Kind,
    /// The activation of the candidate state.
    pub activation: A,
    /// The activation of the gates.
    pub gate_activation: A,
    /// What an LSTM applies to `c` on its way to `h`, if that differs from `activation`.
    pub output_activation: Option<A>,
    /// Which block of the weights and biases each gate has. The gates are listed in PyTorch's order: reset, update and
    /// candidate for a GRU, and input, forget, candidate and output for an LSTM.
    pub gate_blocks: [usize; 4],
}

impl Cell {
    /// With PyTorch's settings.
    pub const fn new(kind: Kind) -> Self {
        Self {
            kind,
            activation: Activation::Tanh,
            gate_activation: Activation::Sigmoid,
            output_activation: None,
            gate_blocks: [0, 1, 2, 3],
        }
    }
}

/// The parameters of `value · weightᵀ + bias`, for all gates at once.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    /// `[gates × hidden, columns of the value]`.
    pub weight: Value,
    /// `[gates × hidden]`.
    pub bias: Option<Value>,
}

/// The weights by which an LSTM's gates see `c`. Each is `[hidden]`.
#[derive(Clone, Copy, Debug)]
pub struct Peepholes {
    /// The input gate's, for the previous `c`.
    pub input: Value,
    /// The forget gate's, for the previous `c`.
    pub forget: Value,
    /// The output gate's, for the new `c`.
    pub output: Value,
}

/// The operands of one layer in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    /// `[steps, batch, features]`.
    pub input: Value,
    /// `W` and `b`.
    pub input_projection: Projection,
    /// `U` and `e`.
    pub state_projection: Projection,
    /// The type that the operands of the products are rounded to.
    pub round: DType,
    /// The first state, with `[batch, hidden]` for each of its tensors. Those that are missing start as zeros.
    pub initial: &'a [Value],
    /// `[batch]`: the number of steps of each row.
    pub lengths: Option<Value>,
    /// `[steps, batch]`. A GRU's update gate is scaled by one minus this score.
    pub attention: Option<Value>,
    /// For an LSTM.
    pub peepholes: Option<Peepholes>,
}

/// The results of one layer in one direction.
#[derive(Clone, Debug)]
pub struct Outputs {
    /// `h` after each step, as `[steps, batch, hidden]` in the input's type.
    pub sequence: Value,
    /// The state after the last step, as `f32`.
    pub last_state: Vec<Value>,
}

impl Graph {
    /// Runs `cell` over the steps of a layer's input.
    pub fn recur(&mut self, cell: &Cell<impl Activate>, layer: Layer<'_>, settings: Settings) -> Result<Outputs> {
        let [batch, hidden] = self.check_layer(cell, &layer)?;
        let dtype = self.dtype(layer.input);
        let first = |index: usize| match layer.initial.get(index) {
            Some(&state) => self.cast(state, DType::F32),
            None => self.zeros(DType::F32, &[batch, hidden]),
        };
        let initial: Vec<Value> = (0..cell.kind.states()).map(first).collect::<Result<_>>()?;
        let sequences: Vec<Value> = [layer.input].into_iter().chain(layer.attention).collect();

        let [state, step] = self.open_scan(&initial, &sequences, layer.lengths)?;
        let mut builder = StepBuilder { graph: self, cell, layer, hidden };
        let next = builder.next_state(&state, step[0], step.get(1).copied()).inspect_err(|_| self.abandon_scan())?;
        let output = self.cast(next[0], dtype)?;
        let [last_state, outputs] = self.close_scan(&next, &[output], settings)?;
        Ok(Outputs { sequence: outputs[0], last_state })
    }

    /// Checks the types of all operands, and returns the shape of a state.
    fn check_layer<A>(&self, cell: &Cell<A>, layer: &Layer<'_>) -> Result<[usize; 2]> {
        let input = self.shape(layer.input);
        let recurrent = self.shape(layer.state_projection.weight);
        let (&[steps, batch, features], &[_, hidden]) = (input, recurrent) else {
            fail!(
                Graph,
                "it needs an input of [steps, batch, features] and matrices of weights, not {input:?} and {recurrent:?}"
            );
        };
        let gates = cell.kind.gates();
        if (0..gates).any(|block| !cell.gate_blocks[..gates].contains(&block)) {
            fail!(Graph, "the order of the gates must name each of them once");
        }
        let check = |name: &str, operand: Option<Value>, shape: &[usize]| {
            if let Some(ty) = operand.map(|value| self.ty(value))
                && (ty.shape != shape || !matches!(ty.dtype, DType::F32 | DType::F16 | DType::Bf16))
            {
                fail!(
                    Graph,
                    "with an input of {input:?} and {hidden} hidden units, the {name} must be floats of {shape:?}, not {ty}"
                );
            }
            Ok(())
        };
        let rows = gates * hidden;
        check("input", Some(layer.input), &[steps, batch, features])?;
        check("input weight", Some(layer.input_projection.weight), &[rows, features])?;
        check("recurrent weight", Some(layer.state_projection.weight), &[rows, hidden])?;
        check("input bias", layer.input_projection.bias, &[rows])?;
        check("recurrent bias", layer.state_projection.bias, &[rows])?;
        check("attention", layer.attention, &[steps, batch])?;
        for &state in layer.initial {
            check("initial state", Some(state), &[batch, hidden])?;
        }
        if let Some(Peepholes { input, forget, output }) = layer.peepholes {
            for weights in [input, forget, output] {
                check("peephole weights", Some(weights), &[hidden])?;
            }
        }
        Ok([batch, hidden])
    }
}

/// Adds the nodes of one step to the body of the scan.
struct StepBuilder<'a, A> {
    graph: &'a mut Graph,
    cell: &'a Cell<A>,
    layer: Layer<'a>,
    hidden: usize,
}

impl<A: Activate> StepBuilder<'_, A> {
    fn next_state(&mut self, state: &[Value], x: Value, score: Option<Value>) -> Result<Vec<Value>> {
        self.merge_biases()?;
        let from_input = self.project(x, self.layer.input_projection)?;
        match self.cell.kind {
            Kind::Plain => {
                let sums = self.plus_projected_state(from_input, state[0])?;
                Ok(vec![self.cell.activation.activate(self.graph, sums)?])
            }
            Kind::Gru { resets_after } => Ok(vec![self.gru(from_input, state[0], score, resets_after)?]),
            Kind::Lstm { couples_gates } => {
                let sums = self.plus_projected_state(from_input, state[0])?;
                self.lstm(sums, state[1], couples_gates)
            }
        }
    }

    /// Adds the state's bias to the input's, which is applied outside the loop. A reset gate that scales the state's
    /// bias rules that out.
    fn merge_biases(&mut self) -> Result {
        if self.cell.kind != (Kind::Gru { resets_after: true })
            && let Some(input_bias) = self.layer.input_projection.bias
            && let Some(state_bias) = self.layer.state_projection.bias.take()
        {
            self.layer.input_projection.bias = Some(self.graph.binary(Binary::Add, input_bias, state_bias)?);
        }
        Ok(())
    }

    /// Returns the next `h`.
    fn gru(&mut self, from_input: Value, h: Value, score: Option<Value>, resets_after: bool) -> Result<Value> {
        let Cell { activation, gate_activation, .. } = self.cell;
        // One product serves all gates, unless the candidate's has to wait for the reset gate.
        let from_state = if resets_after { Some(self.project(h, self.layer.state_projection)?) } else { None };
        let mut gate = |gate: usize| {
            let recurrent = match from_state {
                Some(all) => self.block(all, 1, gate)?,
                None => self.project_state_for(gate, h)?,
            };
            self.activate_sum(gate_activation, from_input, gate, recurrent)
        };
        let reset = gate(gru::RESET)?;
        let mut update = gate(gru::UPDATE)?;
        let recurrent = match from_state {
            Some(all) => {
                let projected = self.block(all, 1, gru::CANDIDATE)?;
                self.graph.binary(Binary::Mul, reset, projected)?
            }
            None => {
                let scaled = self.graph.binary(Binary::Mul, reset, h)?;
                self.project_state_for(gru::CANDIDATE, scaled)?
            }
        };
        let candidate = self.activate_sum(activation, from_input, gru::CANDIDATE, recurrent)?;
        if let Some(score) = score {
            let score = self.graph.unsqueeze(score, &[1])?;
            let removed = self.graph.binary(Binary::Mul, score, update)?;
            update = self.graph.binary(Binary::Sub, update, removed)?;
        }
        // `update (h - candidate) + candidate`.
        self.graph.map_one(&[h, candidate, update], DType::F32, |builder, x| {
            let change = builder.binary(Binary::Sub, x[0], x[1]);
            builder.push(Op::MulAdd, &[x[2], change, x[1]])
        })
    }

    /// Returns the next `h` and `c`. `sums` holds both projections of all gates.
    fn lstm(&mut self, sums: Value, c: Value, couples_gates: bool) -> Result<Vec<Value>> {
        let peepholes = self.layer.peepholes;
        let input = self.lstm_gate(sums, lstm::INPUT, peepholes.map(|weights| weights.input), c)?;
        let forget = if couples_gates {
            self.graph.map_one(&[input], DType::F32, |builder, x| {
                let one = builder.constant(1.0);
                builder.binary(Binary::Sub, one, x[0])
            })?
        } else {
            self.lstm_gate(sums, lstm::FORGET, peepholes.map(|weights| weights.forget), c)?
        };
        let candidate = self.block(sums, 1, lstm::CANDIDATE)?;
        let candidate = self.cell.activation.activate(self.graph, candidate)?;
        // `forget c + input candidate`.
        let c = self.graph.map_one(&[input, candidate, forget, c], DType::F32, |builder, x| {
            let added = builder.binary(Binary::Mul, x[0], x[1]);
            builder.push(Op::MulAdd, &[x[2], x[3], added])
        })?;
        let output = self.lstm_gate(sums, lstm::OUTPUT, peepholes.map(|weights| weights.output), c)?;
        let output_activation = self.cell.output_activation.as_ref().unwrap_or(&self.cell.activation);
        let activated = output_activation.activate(self.graph, c)?;
        Ok(vec![self.graph.binary(Binary::Mul, output, activated)?, c])
    }

    /// `g(sum + peephole c)`, for one gate's block of `sums`.
    fn lstm_gate(&mut self, sums: Value, gate: usize, peephole: Option<Value>, c: Value) -> Result<Value> {
        let mut sum = self.block(sums, 1, gate)?;
        if let Some(peephole) = peephole {
            sum = self.graph.map_one(&[peephole, c, sum], DType::F32, |builder, x| builder.push(Op::MulAdd, x))?;
        }
        self.cell.gate_activation.activate(self.graph, sum)
    }

    /// `value · weightᵀ + bias`.
    fn project(&mut self, value: Value, Projection { weight, bias }: Projection) -> Result<Value> {
        let weight = self.graph.transpose(weight)?;
        let sums = self.graph.matmul(value, weight, self.layer.round, DType::F32)?;
        let Some(bias) = bias else { return Ok(sums) };
        let bias = self.graph.cast(bias, DType::F32)?;
        self.graph.binary(Binary::Add, sums, bias)
    }

    /// `from_input + h U + e`.
    fn plus_projected_state(&mut self, from_input: Value, h: Value) -> Result<Value> {
        let from_state = self.project(h, self.layer.state_projection)?;
        self.graph.binary(Binary::Add, from_input, from_state)
    }

    /// `h U + e`, for one gate only.
    fn project_state_for(&mut self, gate: usize, h: Value) -> Result<Value> {
        let Projection { weight, bias } = self.layer.state_projection;
        let weight = self.block(weight, 0, gate)?;
        let bias = bias.map(|bias| self.block(bias, 0, gate)).transpose()?;
        self.project(h, Projection { weight, bias })
    }

    /// One gate's block of a tensor that has all gates along `axis`.
    fn block(&mut self, all: Value, axis: usize, gate: usize) -> Result<Value> {
        let start = self.cell.gate_blocks[gate] * self.hidden;
        self.graph.slice(all, axis, start..start + self.hidden)
    }

    /// The activation of `recurrent` plus one gate's block of `from_input`.
    fn activate_sum(&mut self, activation: &A, from_input: Value, gate: usize, recurrent: Value) -> Result<Value> {
        let block = self.block(from_input, 1, gate)?;
        let sum = self.graph.binary(Binary::Add, block, recurrent)?;
        activation.activate(self.graph, sum)
    }
}
