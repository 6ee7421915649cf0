//! A loop over time with carried state.

use tilewright_compiler::ops::scan::{Settings, Split};
use tilewright_runtime::Integer;

use crate::shape::Shape;
use crate::tensor::handle::{GraphId, Handle};
use crate::{Sequences, Tensor, Tensors};

/// Goes through the first axis of `sequences`. `body` takes the state and one step of each, and gives the next state
/// and that step's outputs. The result is the last state, and the outputs of all steps.
///
/// `body` is called once, and may use any tensor from outside. The scan has a gradient.
///
/// ```
/// # use tilewright::prelude::*;
/// # let graph = Graph::new();
/// let x: Tensor![f32; 5] = graph.input("x");
/// let (total, running_totals) = scan(graph.constant::<f32, Shape![]>([0.0]), x, |sum, x| (sum + x, sum + x));
/// ```
#[track_caller]
pub fn scan<S: Tensors, X: Sequences, Y: Tensors>(
    initial: S,
    sequences: X,
    body: impl FnOnce(S, X::Step) -> (S, Y),
) -> (S, Y::Stacked<X::Shape>) {
    Scan::new().run(initial, sequences, body)
}

/// A [`scan`] with settings.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Scan {
    pub(crate) settings: Settings,
    pub(crate) lengths: Option<Handle>,
}

impl Scan {
    /// From the first step to the last.
    pub fn new() -> Self {
        Self::default()
    }

    /// From the last step to the first. Each output stays at its own step.
    pub fn reversed(mut self) -> Self {
        self.settings.is_reversed = true;
        self
    }

    /// Gives each row of the batch its own number of steps. Beyond those its state stands still, its outputs are
    /// zero, and its inputs are ignored. A length above the number of steps makes the run fail.
    ///
    /// The batch is the first axis of each state, and of a step of each sequence and output.
    pub fn lengths(self, lengths: Tensor<impl Integer, impl Shape>) -> Self {
        Self { lengths: Some(lengths.handle), ..self }
    }

    /// Works on so many runs of steps, one at a time, which divides the scratch memory. The backward pass then
    /// computes each run again. No result changes. The default is 1, or what the memory limit needs.
    pub fn shards(mut self, shards: usize) -> Self {
        self.settings.shards = Some(shards);
        self
    }

    /// Overrules the planner's choice of how tiles share a step. No result changes.
    pub fn split(mut self, split: Split) -> Self {
        self.settings.split = Some(split);
        self
    }

    /// As [`scan`].
    #[track_caller]
    pub fn run<S: Tensors, X: Sequences, Y: Tensors>(
        self,
        initial: S,
        sequences: X,
        body: impl FnOnce(S, X::Step) -> (S, Y),
    ) -> (S, Y::Stacked<X::Shape>) {
        let initial = initial.handles();
        let sequences = sequences.handles();
        let handles = [&initial[..], &sequences, self.lengths.as_slice()].concat();
        let graph = GraphId::of(&handles);
        let opened = graph.record("scan", &handles, |state, values| {
            let (initial, rest) = values.split_at(initial.len());
            let (sequences, lengths) = rest.split_at(sequences.len());
            state.graph.open_scan(initial, sequences, lengths.first().copied())
        });
        let (state, step) = graph.tensors(opened.into_iter().flatten().flatten());
        let handles = body(state, step).handles();
        let closed = graph.record("scan", &handles, |state, values| {
            let (next, outputs) = values.split_at(initial.len());
            state.graph.close_scan(next, outputs, self.settings)
        });
        graph.tensors(closed.into_iter().flatten().flatten())
    }
}
