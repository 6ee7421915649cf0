//! RNN, GRU and LSTM, as cells on a scan.

use super::control::scan;
use super::element::Activation;
use super::prelude::*;
use super::product::rounding;

table! {
    n;
    "RNN" => layer(n, 1, &["tanh"]),
    "GRU" => layer(n, 3, &["sigmoid", "tanh"]),
    "LSTM" => layer(n, 4, &["sigmoid", "tanh", "tanh"]),
}

/// One direction of a layer. All is `f32`.
struct Cell<'a> {
    weights: [Tensor<'a>; 2],
    biases: [Option<Tensor<'a>>; 2],
    peepholes: Option<Tensor<'a>>,
    activations: Vec<Activation>,
    hidden: usize,
    round: DType,
    clip: Option<f64>,
    resets_after: bool,
    couples_gates: bool,
}

fn activations(n: &Node<'_>, defaults: Vec<&str>) -> Result<Vec<Activation>> {
    let names = n.texts("activations")?.unwrap_or(defaults.iter().map(|name| name.to_string()).collect());
    if names.len() < defaults.len() {
        fail!(Graph, "it needs {} activations, but has {names:?}", defaults.len());
    }
    let (mut alphas, mut betas) = (
        n.floats("activation_alpha")?.unwrap_or_default().into_iter(),
        n.floats("activation_beta")?.unwrap_or_default().into_iter(),
    );
    let with_parameters = |name: &String| {
        let uses = Activation::new(name, None, None)?.uses;
        Activation::new(name, (uses > 0).then(|| alphas.next()).flatten(), (uses > 1).then(|| betas.next()).flatten())
    };
    names.iter().map(with_parameters).collect()
}

fn layer<'a>(n: &Node<'a>, gates: usize, defaults: &[&str]) -> Result<Vec<Tensor<'a>>> {
    let (input, importer, is_batch_first) = (n.input(0)?, n.importer, n.flag("layout", false)?);
    if !is_common_float(input.dtype()) {
        fail!(Graph, "it needs floats of 16 or 32 bits, not {}", input.ty());
    }
    let swapped = |x: Tensor<'a>| if is_batch_first { x.move_axis(1, 0) } else { Ok(x) };
    let x = swapped(input)?;
    let ([_, batch, features], [_, _, hidden]) = (x.dims()?, n.input(2)?.dims()?);
    if let Some(named) = n.maybe_int("hidden_size")?.filter(|&named| named != hidden as i64) {
        fail!(Graph, "`hidden_size` is {named}, but the weights are for {hidden}");
    }
    let reversals: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let (functions, rows, mut results) =
        (activations(n, defaults.repeat(reversals.len()))?, gates * hidden, Vec::new());
    for (direction, &is_reversed) in reversals.iter().enumerate() {
        let own = |all: Tensor<'a>, shape: &[usize]| {
            all.like(input)?.shaped(&[&[reversals.len()], shape].concat())?.widened()?.at(0, direction)
        };
        let biases = n.optional(3)?.map(|all| own(all, &[2 * rows])?.divide(0, 2)).transpose()?;
        let mut cell = Cell {
            weights: [own(n.input(1)?, &[rows, features])?, own(n.input(2)?, &[rows, hidden])?],
            biases: [
                biases.map(|biases| biases.at(0, 0)).transpose()?,
                biases.map(|biases| biases.at(0, 1)).transpose()?,
            ],
            peepholes: n.optional(7)?.map(|all| own(all, &[3 * hidden])).transpose()?,
            activations: functions[direction * defaults.len()..].into(),
            hidden,
            round: rounding(input),
            clip: n.maybe_float("clip")?,
            resets_after: n.flag("linear_before_reset", false)?,
            couples_gates: n.flag("input_forget", false)?,
        };
        if let (false, [Some(first), Some(second)]) = (cell.resets_after, cell.biases) {
            cell.biases = [Some(first.zip(second, |a, b| a + b)?), None];
        }
        let first = |index| {
            n.optional(index)?.map_or_else(
                || importer.full(DType::F32, &[batch, hidden], 0.0),
                |all| own(swapped(all)?, &[batch, hidden]),
            )
        };
        let initial: Vec<Tensor<'a>> = (5..if gates == 4 { 7 } else { 6 }).map(first).collect::<Result<_>>()?;
        let [last, all] = scan(importer, &initial, &[x], n.optional(4)?, is_reversed, |states, step| {
            let fed = cell.project(step[0], cell.weights[0], cell.biases[0])?;
            let next = if gates == 3 { vec![cell.gru(fed, states[0])?] } else { cell.plain_or_lstm(fed, states)? };
            Ok([next.clone(), next[..1].into()])
        })?;
        results.push([all, last].concat());
    }
    let joined = |index: usize| {
        let parts: Vec<Tensor<'a>> = results.iter().map(|own| own[index]).collect();
        let all = importer.stack(&parts, usize::from(index == 0))?.cast(input.dtype())?;
        if is_batch_first { all.move_axis(all.rank() - 2, 0) } else { Ok(all) }
    };
    (0..results[0].len()).map(joined).collect()
}

impl<'a> Cell<'a> {
    fn project(&self, x: Tensor<'a>, weights: Tensor<'a>, bias: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
        let weights = weights.transpose()?.value;
        let sums = x.then(|graph, x| graph.matmul(x, weights, self.round, DType::F32))?;
        bias.map_or(Ok(sums), |bias| sums.zip(bias, |sum, bias| sum + bias))
    }

    fn gate(&self, all: Tensor<'a>, axis: usize, gate: usize) -> Result<Tensor<'a>> {
        all.slice(axis, gate * self.hidden..(gate + 1) * self.hidden)
    }

    fn activate<'b>(&self, function: usize, x: Term<'b>) -> Term<'b> {
        self.activations[function].apply(self.clip.map_or(x, |bound| x.max(-bound).min(bound)))
    }

    /// The gates are update, reset and candidate.
    fn gru(&self, fed: Tensor<'a>, state: Tensor<'a>) -> Result<Tensor<'a>> {
        let all = self.resets_after.then(|| self.project(state, self.weights[1], self.biases[1])).transpose()?;
        let back = |gate: usize, state| {
            all.map_or_else(
                || self.project(state, self.gate(self.weights[1], 0, gate)?, None),
                |all| self.gate(all, 1, gate),
            )
        };
        let open = |function: usize, gate: usize, back| {
            self.gate(fed, 1, gate)?.zip(back, |fed, back| self.activate(function, fed + back))
        };
        let (update, reset) = (open(0, 0, back(0, state)?)?, open(0, 1, back(1, state)?)?);
        let scaled = if self.resets_after {
            reset.zip(back(2, state)?, |a, b| a * b)?
        } else {
            back(2, reset.zip(state, |a, b| a * b)?)?
        };
        map([state, open(1, 2, scaled)?, update], DType::F32, |[state, candidate, update]| {
            update * (state - candidate) + candidate
        })
    }

    /// An LSTM's gates are input, output, forget and candidate.
    fn plain_or_lstm(&self, fed: Tensor<'a>, states: &[Tensor<'a>]) -> Result<Vec<Tensor<'a>>> {
        let sums = fed.zip(self.project(states[0], self.weights[1], self.biases[1])?, |fed, back| fed + back)?;
        let &[_, memory] = states else { return Ok(vec![sums.map(|sum| self.activate(0, sum))?]) };
        let open = |gate: usize, memory: Tensor<'a>| match (self.gate(sums, 1, gate)?, self.peepholes) {
            (sum, Some(all)) => map([sum, self.gate(all, 0, gate)?, memory], DType::F32, |[sum, weight, memory]| {
                self.activate(0, sum + weight * memory)
            }),
            (sum, None) => sum.map(|sum| self.activate(0, sum)),
        };
        let input = open(0, memory)?;
        let forget = if self.couples_gates { input.map(|input| 1.0 - input)? } else { open(2, memory)? };
        let parts = [forget, memory, input, self.gate(sums, 1, 3)?];
        let memory =
            map(parts, DType::F32, |[forget, memory, input, sum]| forget * memory + input * self.activate(1, sum))?;
        Ok(vec![open(1, memory)?.zip(memory, |output, memory| output * self.activations[2].apply(memory))?, memory])
    }
}
