//! GRUs, LSTMs and plain RNNs, over sequences of `[steps, batch, features]`.

mod kinds;
mod recurrence;

use std::{fmt, marker::PhantomData};

pub use kinds::{Bidirectional, Cell, Direction, Forward, Gate, GruCell, LstmCell, Reverse, RnnCell};
pub use recurrence::{Recurrence, RecurrentState};
use tilewright_compiler::Initial;
use tilewright_compiler::nn::activation::Activation;
use tilewright_compiler::nn::recurrent::{self, Kind};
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

/// The parameters of one layer in one direction.
#[derive(Clone, Copy)]
struct Weights {
    input_weight: Handle,
    state_weight: Handle,
    input_bias: Option<Handle>,
    state_bias: Option<Handle>,
}

impl Weights {
    const UNATTACHED: Self = Self {
        input_weight: Handle::UNATTACHED,
        state_weight: Handle::UNATTACHED,
        input_bias: Some(Handle::UNATTACHED),
        state_bias: Some(Handle::UNATTACHED),
    };

    /// Its tensors, in PyTorch's order.
    fn handles(&self) -> impl Iterator<Item = Handle> {
        [self.input_weight, self.state_weight].into_iter().chain(self.input_bias).chain(self.state_bias)
    }
}

/// `LAYERS` recurrent layers of one [`Cell`], each on the outputs of the one before.
///
/// Products are taken in the input's type. Gates and states are `f32`.
pub struct RecurrentOf<C, I, H, const LAYERS: usize = 1, D = Forward> {
    cell: recurrent::Cell,
    /// One entry for each pass, which is one layer in one direction. They are ordered by layer, and then by direction.
    weights: Vec<Weights>,
    #[allow(clippy::type_complexity)]
    types: PhantomData<fn() -> (C, I, H, D)>,
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> RecurrentOf<C, I, H, LAYERS, D> {
    /// With both biases, `tanh` and sigmoid gates.
    pub fn new() -> Self {
        const { assert!(LAYERS > 0, "a recurrent layer needs at least one layer") };
        let weights = vec![Weights::UNATTACHED; LAYERS * D::PASSES.len()];
        Self { cell: recurrent::Cell::new(C::KIND), weights, types: PhantomData }
    }

    /// Drops the biases.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        for weights in &mut self.weights {
            weights.input_bias = None;
            weights.state_bias = None;
        }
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
        self.weights.iter().flat_map(Weights::handles).map(Tensor::new).collect()
    }

    /// Variables that keep the state of `B` rows between runs, for [`Recurrence::carry`]. They start as zeros.
    #[track_caller]
    pub fn state<B: Dim>(&self, graph: &Graph, name: &str) -> RecurrentState<B, H> {
        let mut variables = Vec::new();
        for pass in 0..self.weights.len() {
            for field in &["hidden", "cell"][..self.cell.kind.states()] {
                variables.push(graph.state::<f32, (B, H)>(&format!("{name}.{pass}.{field}"), Init::zeros()).handle);
            }
        }
        RecurrentState::of(variables, self.cell.kind.states())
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

    /// Starts applying the layer to `x`. The [`Recurrence`] takes lengths or a first state, and can give the last state.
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
        self.with(|weights| Weights { input_weight: input.handle, state_weight: recurrent.handle, ..weights })
    }

    /// Uses this tensor as the bias of the input's product.
    #[must_use]
    pub fn with_input_bias(self, bias: Tensor<impl Float, impl Shape>) -> Self {
        self.with(|weights| Weights { input_bias: Some(bias.handle), ..weights })
    }

    /// Uses this tensor as the bias of the state's product.
    #[must_use]
    pub fn with_recurrent_bias(self, bias: Tensor<impl Float, impl Shape>) -> Self {
        self.with(|weights| Weights { state_bias: Some(bias.handle), ..weights })
    }

    /// Changes the weights of each direction.
    fn with(mut self, change: impl Fn(Weights) -> Weights) -> Self {
        self.weights.iter_mut().for_each(|weights| *weights = change(*weights));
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
        for (block, gate) in self.cell.gate_blocks.iter_mut().zip([Gate::Reset, Gate::Update, Gate::Candidate]) {
            *block = order.iter().position(|&other| other == gate).unwrap_or(usize::MAX);
        }
        self
    }
}

impl<C: Cell, I: Dim, H: Dim, const LAYERS: usize, D: Direction> Module for RecurrentOf<C, I, H, LAYERS, D> {
    fn __register(&mut self, scope: &Scope<'_>) {
        let gates = self.cell.kind.gates();
        let passes = D::PASSES.len();
        for (index, weights) in self.weights.iter_mut().enumerate() {
            let suffix = format!("l{}{}", index / passes, if index % passes == 1 { "_reverse" } else { "" });
            let fields = [
                ("weight_ih", Some(&mut weights.input_weight)),
                ("weight_hh", Some(&mut weights.state_weight)),
                ("bias_ih", weights.input_bias.as_mut()),
                ("bias_hh", weights.state_bias.as_mut()),
            ];
            for (field, handle) in fields {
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
        self.weights.iter().flat_map(Weights::handles).for_each(|handle| list.push(handle));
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
