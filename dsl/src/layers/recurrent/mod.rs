//! GRUs, LSTMs and plain RNNs, over sequences of `[steps, batch, features]`.

mod kinds;
mod recurrence;

use std::{fmt, marker::PhantomData};

pub use kinds::{Bidirectional, Cell, Direction, Forward, Gate, GruCell, LstmCell, Reverse, RnnCell};
pub use recurrence::{Recurrence, RecurrentState};
use tilewright_compiler::Initial;
use tilewright_compiler::recurrent::{self, Activation, Kind};
use tilewright_runtime::{Float, fail};

use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyDim, AnyShape, Const, Dim, Shape};
use crate::tensor::handle::Handle;
use crate::{DefaultModule, Graph, Init, Module, Tensor};

macro_rules! aliases {
    ($($name:ident $of:ident $cell:ident $what:literal,)*) => {$(
        #[doc = concat!("A [`", stringify!($of), "`] with constant sizes.")]
        pub type $name<const I: usize, const H: usize, const LAYERS: usize = 1, D = Forward> = $of<Const<I>, Const<H>, LAYERS, D>;
        #[doc = concat!($what, ", from `I` features to `H` hidden units.")]
        pub type $of<I, H, const LAYERS: usize = 1, D = Forward> = RecurrentOf<$cell, I, H, LAYERS, D>;
    )*};
}
aliases!(Gru GruOf GruCell "A gated recurrent unit", Lstm LstmOf LstmCell "A long short-term memory", Rnn RnnOf RnnCell "A plain recurrent layer",);

/// The input weight, the recurrent weight and their biases, for one layer in one direction.
type Weights = [Option<Handle>; 4];

/// `LAYERS` recurrent layers of one [`Cell`], each on the outputs of the one before.
///
/// Products are taken in the input's type. Gates and states are `f32`.
pub struct RecurrentOf<C, I, H, const LAYERS: usize = 1, D = Forward> {
    cell: recurrent::Cell,
    /// By layer, and then by direction.
    weights: Vec<Weights>,
    #[allow(clippy::type_complexity)]
    types: PhantomData<fn() -> (C, I, H, D)>,
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> RecurrentOf<C, I, H, LAYERS, D> {
    /// With both biases, `tanh` and sigmoid gates.
    pub fn new() -> Self {
        const { assert!(LAYERS > 0, "a recurrent layer needs at least one layer") };
        let weights = vec![[Some(Handle::UNATTACHED); 4]; LAYERS * D::PASSES.len()];
        Self { cell: recurrent::Cell::new(C::KIND), weights, types: PhantomData }
    }

    /// Drops the biases.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        self.weights.iter_mut().for_each(|weights| weights[2..].fill(None));
        self
    }

    /// Sets `f`, the function of the candidate state.
    #[must_use]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.cell.activation = activation;
        self
    }

    /// Sets the function of the gates.
    #[must_use]
    pub fn gate_activation(mut self, activation: Activation) -> Self {
        self.cell.gate_activation = activation;
        self
    }

    /// The input weight `[gates × H, I]`, the recurrent weight `[gates × H, H]` and any biases, of each layer and then
    /// each direction.
    pub fn weights(&self) -> Vec<Tensor<f32, AnyShape>> {
        self.weights.iter().flatten().flatten().map(|&handle| Tensor::new(handle)).collect()
    }

    /// Variables that keep the state of `B` rows between runs, for [`Recurrence::carry`]. They start as zeros.
    #[track_caller]
    pub fn state<B: Dim>(&self, graph: &Graph, name: &str) -> RecurrentState<B, H> {
        let mut variables = Vec::new();
        for pass in 0..self.weights.len() {
            for field in &["hidden", "cell"][..self.cell.states()] {
                variables.push(graph.state::<f32, (B, H)>(&format!("{name}.{pass}.{field}"), Init::zeros()).handle);
            }
        }
        RecurrentState::of(variables, self.cell.states())
    }

    /// The outputs of all steps, from a state of zeros.
    #[track_caller]
    pub fn forward<T: Float, L: Dim, B: Dim>(&self, x: Tensor<T, (L, B, I)>) -> Tensor<T, (L, B, D::Width<H>)> {
        self.over(x).outputs()
    }

    /// As [`forward`](Self::forward), for a shape that only the graph checks.
    #[track_caller]
    pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>) -> Tensor<T, AnyShape> {
        self.forward(x.retyped::<(AnyDim, AnyDim, I)>()).retyped()
    }

    /// Starts a use that has more settings, or other results.
    pub fn over<T: Float, L: Dim, B: Dim>(&self, x: Tensor<T, (L, B, I)>) -> Recurrence<C, T, L, B, H, D> {
        Recurrence::new(self.cell, self.weights.clone(), x.handle)
    }

    /// The output for one frame. `state` then holds the next state.
    #[track_caller]
    pub fn step<T: Float, B: Dim>(
        &self,
        x: Tensor<T, (B, I)>,
        state: &RecurrentState<B, H>,
    ) -> Tensor<T, (B, D::Width<H>)> {
        let sequence =
            Tensor::<T, (Const<1>, B, I)>::build("step", &[x.handle], |graph, x| graph.unsqueeze(x[0], &[0]));
        self.over(sequence).carry(state).outputs().at::<0>(0)
    }
}

impl<C: Cell, I: Dim, H: Dim, D: Direction> RecurrentOf<C, I, H, 1, D> {
    /// Uses these tensors in place of weights of its own, in each direction. See [`weights`](Self::weights).
    #[must_use]
    pub fn with_weights(
        self,
        input: Tensor<impl Float, impl Shape>,
        recurrent: Tensor<impl Float, impl Shape>,
    ) -> Self {
        self.with(0, input.handle).with(1, recurrent.handle)
    }

    /// Uses this tensor as the bias of the input's product.
    #[must_use]
    pub fn with_input_bias(self, bias: Tensor<impl Float, impl Shape>) -> Self {
        self.with(2, bias.handle)
    }

    /// Uses this tensor as the bias of the state's product.
    #[must_use]
    pub fn with_recurrent_bias(self, bias: Tensor<impl Float, impl Shape>) -> Self {
        self.with(3, bias.handle)
    }

    fn with(mut self, field: usize, handle: Handle) -> Self {
        self.weights.iter_mut().for_each(|weights| weights[field] = Some(handle));
        self
    }
}

impl<I: Dim, H: Dim, const LAYERS: usize, D: Direction> GruOf<I, H, LAYERS, D> {
    /// Makes the candidate `f(x W + b + (r h) U + e)`, as in the first GRU, and not PyTorch's.
    #[must_use]
    pub fn reset_before(mut self) -> Self {
        self.cell.kind = Kind::Gru { resets_after: false };
        self
    }

    /// Sets the order of the gates in the weights and biases. The default is reset, update, candidate.
    #[must_use]
    pub fn gate_order(mut self, order: [Gate; 3]) -> Self {
        for (slot, gate) in self.cell.slots.iter_mut().zip([Gate::Reset, Gate::Update, Gate::Candidate]) {
            *slot = order.iter().position(|&other| other == gate).unwrap_or(usize::MAX);
        }
        self
    }
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> Module for RecurrentOf<C, I, H, LAYERS, D> {
    fn __register(&mut self, scope: &Scope<'_>) {
        let (gates, passes) = (self.cell.gates(), D::PASSES.len());
        for (index, weights) in self.weights.iter_mut().enumerate() {
            let suffix = format!("l{}{}", index / passes, if index % passes == 1 { "_reverse" } else { "" });
            for (handle, field) in weights.iter_mut().zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"]) {
                let Some(handle) = handle else { continue };
                scope.variable(&format!("{field}_{suffix}"), handle, |sizes| {
                    let [features, hidden] = sizes.required::<(I, H)>()?[..] else {
                        fail!(Internal, "a pair has two sizes")
                    };
                    let shape = match field {
                        "weight_ih" if index < passes => vec![features],
                        "weight_ih" => vec![hidden.saturating_mul(passes)],
                        "weight_hh" => vec![hidden],
                        _ => Vec::new(),
                    };
                    let bound = (hidden.max(1) as f32).sqrt().recip();
                    Ok(([vec![hidden.saturating_mul(gates)], shape].concat(), Initial::Uniform { bound }))
                });
            }
        }
    }

    fn __parameters(&self, list: &mut ParameterList) {
        self.weights.iter().flatten().flatten().for_each(|&handle| list.push(handle));
    }
}

impl<C, I, H, const LAYERS: usize, D> Clone for RecurrentOf<C, I, H, LAYERS, D> {
    fn clone(&self) -> Self {
        Self { weights: self.weights.clone(), ..*self }
    }
}

impl<C, I, H, const LAYERS: usize, D> fmt::Debug for RecurrentOf<C, I, H, LAYERS, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecurrentOf").field("cell", &self.cell).field("layers", &LAYERS).finish_non_exhaustive()
    }
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> Default for RecurrentOf<C, I, H, LAYERS, D> {
    fn default() -> Self {
        Self::new()
    }
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> DefaultModule for RecurrentOf<C, I, H, LAYERS, D> {
    fn default_module() -> Self {
        Self::new()
    }
}
