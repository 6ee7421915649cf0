//! RNN, GRU and LSTM. This file reads their attributes and operands, and the compiler's `nn` builds the cells.

use tilewright_compiler::nn::activation::Activate;
use tilewright_compiler::nn::recurrent::{Cell, Kind, Layer, Peepholes, Projection};
use tilewright_compiler::ops::scan::Settings;
use tilewright_compiler::{Graph, Value};

use super::element::Activation;
use super::prelude::*;
use super::product::rounding;
use crate::import::term::map_floats;

table! {
    n;
    "RNN" => layer(n, Kind::Plain),
    "GRU" => layer(n, Kind::Gru { resets_after: n.flag("linear_before_reset", false)? }),
    "LSTM" => layer(n, Kind::Lstm { couples_gates: n.flag("input_forget", false)? }),
}

/// The positions of the operators' inputs.
mod input {
    pub const X: usize = 0;
    pub const INPUT_WEIGHT: usize = 1;
    pub const STATE_WEIGHT: usize = 2;
    pub const BIASES: usize = 3;
    pub const LENGTHS: usize = 4;
    /// The first `h`. An LSTM's first `c` follows it.
    pub const INITIAL: usize = 5;
    pub const PEEPHOLES: usize = 7;
}

/// An activation whose input is first clamped between `-clip` and `clip`.
#[derive(Clone, Copy)]
struct Clipped {
    activation: Activation,
    clip: Option<f64>,
}

impl Activate for Clipped {
    fn activate(&self, graph: &mut Graph, value: Value) -> Result<Value> {
        map_floats(graph, value, |x| self.activation.apply(self.clip.map_or(x, |bound| x.max(-bound).min(bound))))
    }
}

/// The activations that the node names, with their parameters. There are at least as many as `defaults`.
fn activations(n: &Node<'_>, defaults: &[&str]) -> Result<Vec<Activation>> {
    let names = n.texts("activations")?.unwrap_or(defaults.iter().map(|name| name.to_string()).collect());
    if names.len() < defaults.len() {
        fail!(Graph, "it needs {} activations, but has {names:?}", defaults.len());
    }
    // These lists have entries only for the activations that take the parameter.
    let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = n.floats("activation_beta")?.unwrap_or_default().into_iter();
    let with_parameters = |name: &String| {
        let count = Activation::new(name, None, None)?.parameter_count;
        let alpha = if count > 0 { alphas.next() } else { None };
        let beta = if count > 1 { betas.next() } else { None };
        Activation::new(name, alpha, beta)
    };
    names.iter().map(with_parameters).collect()
}

/// The cell of each direction.
fn cells(n: &Node<'_>, kind: Kind, directions: usize) -> Result<Vec<Cell<Clipped>>> {
    let defaults: &[&str] = match kind {
        Kind::Plain => &["tanh"],
        Kind::Gru { .. } => &["sigmoid", "tanh"],
        Kind::Lstm { .. } => &["sigmoid", "tanh", "tanh"],
    };
    let gate_blocks = match kind {
        Kind::Plain => [0, 1, 2, 3],
        // ONNX's order is update, reset, candidate.
        Kind::Gru { .. } => [1, 0, 2, 3],
        // ONNX's order is input, output, forget, candidate.
        Kind::Lstm { .. } => [0, 2, 3, 1],
    };
    let clip = n.maybe_float("clip")?;
    let cell = |own: &[Activation]| Cell {
        kind,
        gate_activation: Clipped { activation: own[0], clip },
        activation: Clipped { activation: own[usize::from(kind != Kind::Plain)], clip },
        output_activation: own.get(2).map(|&activation| Clipped { activation, clip: None }),
        gate_blocks,
    };
    Ok(activations(n, &defaults.repeat(directions))?.chunks_exact(defaults.len()).take(directions).map(cell).collect())
}

fn layer<'a>(n: &Node<'a>, kind: Kind) -> Result<Vec<Tensor<'a>>> {
    let importer = n.importer;
    let input = n.input(input::X)?;
    if !is_common_float(input.dtype()) {
        fail!(Graph, "it needs floats of 16 or 32 bits, not {}", input.ty());
    }
    let is_batch_first = n.flag("layout", false)?;
    let with_batch_second = |x: Tensor<'a>| if is_batch_first { x.move_axis(1, 0) } else { Ok(x) };
    let x = with_batch_second(input)?;
    let [_, batch, features] = x.dims()?;
    let [_, _, hidden] = n.input(input::STATE_WEIGHT)?.dims()?;
    if let Some(named) = n.maybe_int("hidden_size")?.filter(|&named| named != hidden as i64) {
        fail!(Graph, "`hidden_size` is {named}, but the weights are for {hidden}");
    }
    let reversals: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let cells = cells(n, kind, reversals.len())?;
    let rows = kind.gates() * hidden;

    let mut sequences = Vec::new();
    let mut last_states = vec![Vec::new(); kind.states()];
    for (direction, (cell, &is_reversed)) in cells.iter().zip(reversals).enumerate() {
        // This direction's part of an operand, as `f32` of `shape`.
        let own = |all: Tensor<'a>, shape: &[usize]| {
            all.like(input)?.shaped(&[&[reversals.len()], shape].concat())?.widened()?.at(0, direction)
        };
        let biases = n.optional(input::BIASES)?.map(|all| own(all, &[2 * rows])?.divide(0, 2)).transpose()?;
        let projection = |weight: usize, columns: usize, bias: usize| -> Result<Projection> {
            let weight = own(n.input(weight)?, &[rows, columns])?.value;
            let bias = biases.map(|biases| biases.at(0, bias)).transpose()?.map(|bias| bias.value);
            Ok(Projection { weight, bias })
        };
        let first = |state: usize| match n.optional(input::INITIAL + state)? {
            Some(all) => own(with_batch_second(all)?, &[batch, hidden]),
            None => importer.full(DType::F32, &[batch, hidden], 0.0),
        };
        let initial: Vec<Tensor<'a>> = (0..kind.states()).map(first).collect::<Result<_>>()?;
        let layer = Layer {
            input: x.value,
            input_projection: projection(input::INPUT_WEIGHT, features, 0)?,
            state_projection: projection(input::STATE_WEIGHT, hidden, 1)?,
            round: rounding(input),
            initial: &values(&initial),
            lengths: n.optional(input::LENGTHS)?.map(|lengths| lengths.value),
            attention: None,
            peepholes: n.optional(input::PEEPHOLES)?.map(|all| peepholes(own(all, &[3 * hidden])?)).transpose()?,
        };
        let settings = Settings { is_reversed, ..Settings::default() };
        let outputs = importer.graph.borrow_mut().recur(cell, layer, settings)?;
        sequences.push(importer.tensor(outputs.sequence));
        for (of_directions, state) in last_states.iter_mut().zip(outputs.last_state) {
            of_directions.push(importer.tensor(state));
        }
    }

    let joined = |of_directions: &[Tensor<'a>], axis: usize| {
        let all = importer.stack(of_directions, axis)?.cast(input.dtype())?;
        if is_batch_first { all.move_axis(all.rank() - 2, 0) } else { Ok(all) }
    };
    [joined(&sequences, 1)].into_iter().chain(last_states.iter().map(|state| joined(state, 0))).collect()
}

/// Splits `[3 × hidden]`, which has the weights of the input, output and forget gates in that order.
fn peepholes(all: Tensor<'_>) -> Result<Peepholes> {
    let rows = all.divide(0, 3)?;
    Ok(Peepholes { input: rows.at(0, 0)?.value, output: rows.at(0, 1)?.value, forget: rows.at(0, 2)?.value })
}
