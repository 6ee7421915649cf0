//! One use of a recurrent layer, and the state that goes in and comes out.

use std::{fmt, marker::PhantomData};

use tilewright_compiler::nn::recurrent::{self, Layer, Projection};
use tilewright_compiler::ops::scan::{Settings, Split};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Integer, Result, fail};

use super::{Cell, Direction, GruCell, Weights};
use crate::layers::module::{ParameterList, Scope};
use crate::shape::Dim;
use crate::tensor::handle::{GraphId, Handle};
use crate::{Module, Scan, Tensor};

/// The state of each layer and direction of a recurrent layer, for `B` rows and `H` hidden units.
///
/// As a [`Module`] it is its tensors, so [`Session::reset`](crate::Session::reset) and gradients can take it.
pub struct RecurrentState<B, H> {
    handles: Vec<Handle>,
    /// The number of tensors for one layer in one direction.
    per_pass: usize,
    sizes: PhantomData<fn() -> (B, H)>,
}

impl<B: Dim, H: Dim> RecurrentState<B, H> {
    pub(super) fn of(handles: Vec<Handle>, per_pass: usize) -> Self {
        Self { handles, per_pass, sizes: PhantomData }
    }

    /// The state of a GRU or a plain RNN: a tensor for each layer, and then each direction.
    pub fn new<T: Float>(hidden: impl IntoIterator<Item = Tensor<T, (B, H)>>) -> Self {
        Self::of(hidden.into_iter().map(|hidden| hidden.handle).collect(), 1)
    }

    /// The state of an LSTM: the hidden state and the cell of each layer, and then each direction.
    pub fn with_cells<T: Float>(pairs: impl IntoIterator<Item = [Tensor<T, (B, H)>; 2]>) -> Self {
        Self::of(pairs.into_iter().flatten().map(|tensor| tensor.handle).collect(), 2)
    }

    /// The hidden state of one layer and direction, counted as in [`new`](Self::new).
    #[track_caller]
    pub fn hidden(&self, index: usize) -> Tensor<f32, (B, H)> {
        self.part("hidden", index, 0)
    }

    /// An LSTM's cell, counted likewise.
    #[track_caller]
    pub fn cell(&self, index: usize) -> Tensor<f32, (B, H)> {
        self.part("cell", index, 1)
    }

    #[track_caller]
    fn part(&self, name: &str, index: usize, field: usize) -> Tensor<f32, (B, H)> {
        let graph = GraphId::of(&self.handles);
        Tensor::new(graph.handle(graph.record(name, &self.handles, |state, values| {
            match values.chunks(self.per_pass).nth(index).and_then(|pass| pass.get(field)) {
                Some(&value) => state.graph.cast(value, DType::F32),
                None => fail!(
                    Graph,
                    "there is no {name} state {index} among {} layers and directions",
                    values.len() / self.per_pass
                ),
            }
        })))
    }
}

impl<B, H> Clone for RecurrentState<B, H> {
    fn clone(&self) -> Self {
        Self { handles: self.handles.clone(), ..*self }
    }
}

impl<B, H> fmt::Debug for RecurrentState<B, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecurrentState").field("tensors", &self.handles.len()).finish_non_exhaustive()
    }
}

impl<B, H> Module for RecurrentState<B, H> {
    fn __register(&mut self, _: &Scope<'_>) {}

    fn __parameters(&self, list: &mut ParameterList) {
        self.handles.iter().for_each(|&handle| list.push(handle));
    }
}

/// A recurrent layer on `L` steps of `B` rows, before its results are asked for.
#[must_use = "ask for `.outputs()`, `.last()` or `.run()`"]
pub struct Recurrence<C, T, L, B, H, D> {
    cell: recurrent::Cell,
    weights: Vec<Weights>,
    input: Handle,
    scan: Scan,
    attention: Option<Handle>,
    initial: Option<Vec<Handle>>,
    carries: bool,
    #[allow(clippy::type_complexity)]
    types: PhantomData<fn() -> (C, T, L, B, H, D)>,
}

impl<C, T, L, B, H, D> fmt::Debug for Recurrence<C, T, L, B, H, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recurrence").field("cell", &self.cell).field("scan", &self.scan).finish_non_exhaustive()
    }
}

impl<T: Float, L: Dim, B: Dim, H: Dim, D: Direction> Recurrence<GruCell, T, L, B, H, D> {
    /// Makes it an AUGRU, whose update gate is scaled by one minus the score of its row and step.
    pub fn attention(self, scores: Tensor<impl Float, (B, L)>) -> Self {
        Self { attention: Some(scores.handle), ..self }
    }
}

impl<C: Cell, T: Float, L: Dim, B: Dim, H: Dim, D: Direction> Recurrence<C, T, L, B, H, D> {
    pub(super) fn new(cell: recurrent::Cell, weights: Vec<Weights>, input: Handle) -> Self {
        Self {
            cell,
            weights,
            input,
            scan: Scan::new(),
            attention: None,
            initial: None,
            carries: false,
            types: PhantomData,
        }
    }

    /// Starts from `state`, and not from zeros.
    pub fn initial(self, state: &RecurrentState<B, H>) -> Self {
        Self { initial: Some(state.handles.clone()), carries: false, ..self }
    }

    /// Starts from the variables of [`state`](super::RecurrentOf::state), and leaves the last state in them. No
    /// gradient passes from one run to the next.
    pub fn carry(self, state: &RecurrentState<B, H>) -> Self {
        Self { carries: true, ..self.initial(state) }
    }

    /// As [`Scan::lengths`].
    pub fn lengths(self, lengths: Tensor<impl Integer, (B,)>) -> Self {
        Self { scan: self.scan.lengths(lengths), ..self }
    }

    /// As [`Scan::shards`].
    pub fn shards(self, shards: usize) -> Self {
        Self { scan: self.scan.shards(shards), ..self }
    }

    /// As [`Scan::split`].
    pub fn split(self, split: Split) -> Self {
        Self { scan: self.scan.split(split), ..self }
    }

    /// The last layer's output at each step.
    #[track_caller]
    pub fn outputs(self) -> Tensor<T, (L, B, D::Width<H>)> {
        self.run().0
    }

    /// The last layer's state after each row's last step. For a reversed pass, that is step 0.
    #[track_caller]
    pub fn last(self) -> Tensor<T, (B, D::Width<H>)> {
        let RecurrentState { handles, per_pass, .. } = self.run().1;
        let top: Vec<Handle> =
            handles[handles.len() - D::PASSES.len() * per_pass..].iter().step_by(per_pass).copied().collect();
        Tensor::build("last", &top, |graph, x| graph.concat(x, 1).and_then(|joined| graph.cast(joined, T::DTYPE)))
    }

    /// The outputs, and the last state of every layer.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn run(self) -> (Tensor<T, (L, B, D::Width<H>)>, RecurrentState<B, H>) {
        let mut handles = vec![self.input];
        handles.extend(self.weights.iter().flat_map(Weights::handles).chain(self.scan.lengths).chain(self.attention));
        handles.extend(self.initial.iter().flatten());
        let graph = GraphId::of(&handles);
        let results = graph.record("the recurrent layer", &handles, |state, values| {
            let value = |handle: Handle| values[handles.iter().take_while(|&&other| other != handle).count()];
            self.build(&mut state.graph, value)
        });
        let result = |index: usize| graph.handle(results.as_ref().map(|results| results[index]));
        let states = (1..=self.weights.len() * self.cell.kind.states()).map(result).collect();
        (Tensor::new(result(0)), RecurrentState::of(states, self.cell.kind.states()))
    }

    /// Returns the last layer's outputs, and then the last states of all layers and directions.
    fn build(&self, graph: &mut compiler::Graph, value: impl Fn(Handle) -> Value) -> Result<Vec<Value>> {
        let per_pass = self.cell.kind.states();
        let given = self.initial.iter().flatten().map(|&handle| value(handle));
        // A copy lets the gradient see the state as it was before this run replaced it.
        let initial: Vec<Value> = given
            .clone()
            .map(|state| if self.carries { graph.detach(state) } else { Ok(state) })
            .collect::<Result<_>>()?;
        if self.initial.is_some() && initial.len() != self.weights.len() * per_pass {
            let passes = self.weights.len();
            fail!(
                Graph,
                "it needs {per_pass} state tensors for each of {passes} layers and directions, but has {}",
                initial.len()
            );
        }
        let attention = self.attention.map(|scores| graph.transpose(value(scores))).transpose()?;
        let lengths = self.scan.lengths.map(&value);
        let projection =
            |weight: Handle, bias: Option<Handle>| Projection { weight: value(weight), bias: bias.map(&value) };
        let mut initial = initial.chunks(per_pass);
        let mut sequence = value(self.input);
        let mut last_states = Vec::new();
        for layer in self.weights.chunks(D::PASSES.len()) {
            let mut of_directions = Vec::new();
            for (weights, &is_reversed) in layer.iter().zip(D::PASSES) {
                let layer = Layer {
                    input: sequence,
                    input_projection: projection(weights.input_weight, weights.input_bias),
                    state_projection: projection(weights.state_weight, weights.state_bias),
                    round: graph.dtype(sequence),
                    initial: initial.next().unwrap_or_default(),
                    lengths,
                    attention,
                    peepholes: None,
                };
                let outputs = graph.recur(&self.cell, layer, Settings { is_reversed, ..self.scan.settings })?;
                of_directions.push(outputs.sequence);
                last_states.extend(outputs.last_state);
            }
            sequence = graph.concat(&of_directions, 2)?;
        }
        if self.carries {
            for (variable, &last) in given.zip(&last_states) {
                let last = graph.detach(last)?;
                graph.assign(variable, last)?;
            }
        }
        Ok([vec![sequence], last_states].concat())
    }
}
