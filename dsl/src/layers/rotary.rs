//! The rotary embedding, at positions that come from a tensor.

use std::{fmt, marker::PhantomData};

use tilewright_codelets::expr::{Binary, Unary};
use tilewright_compiler::{Initial, Origin, Type};
use tilewright_runtime::{DType, Float, Integer, fail};

use crate::Tensor;
use crate::shape::{AnyShape, Dim};
use crate::tensor::handle::Handle;

/// The angles by which the queries and the keys at `Q` positions of `B` sequences turn. Make it once for all layers.
///
/// With `n` frequencies, columns `i` and `i + n` of a head turn together, by `position × frequencies[i]`, and any
/// columns from `2n` on stay as they are. That is the layout of Hugging Face's models. Angles are `f32`, as theirs are.
#[must_use]
pub struct Rotary<B, Q> {
    /// `[B, Q, n]`.
    cosines: Handle,
    sines: Handle,
    sizes: PhantomData<fn() -> (B, Q)>,
}

/// The usual frequencies of a [`Rotary`] for heads of this width: `base^(-2i / width)`.
pub fn rotary_frequencies(width: usize, base: f32) -> Vec<f32> {
    (0..width / 2).map(|pair| base.powf((2 * pair) as f32 / width as f32).recip()).collect()
}

impl<B: Dim, Q: Dim> Rotary<B, Q> {
    /// For rows at these `positions`. [`rotary_frequencies`] gives the usual `frequencies`.
    #[track_caller]
    pub fn new(positions: Tensor<impl Integer, (B, Q)>, frequencies: &[f32]) -> Self {
        let table = |function: Unary| {
            Handle::build("Rotary", &[positions.handle], |state, x| {
                if let Some(frequency) = frequencies.iter().find(|frequency| !frequency.is_finite()) {
                    fail!(Graph, "a frequency is {frequency}, but all must be finite");
                }
                let bytes = Vec::from_iter(frequencies.iter().flat_map(|frequency| frequency.to_ne_bytes()));
                let ty = Type::new(DType::F32, &[frequencies.len()]);
                let graph = &mut state.graph;
                let frequencies = graph.leaf(None, ty, Origin::Constant(Initial::Bytes(bytes.into())))?;
                let positions = graph.cast(x[0], DType::F32).and_then(|floats| graph.unsqueeze(floats, &[2]))?;
                graph.map_one(&[positions, frequencies], DType::F32, |builder, x| {
                    let angle = builder.binary(Binary::Mul, x[0], x[1]);
                    builder.unary(function, angle)
                })
            })
        };
        Self { cosines: table(Unary::Cos), sines: table(Unary::Sin), sizes: PhantomData }
    }

    /// Turns the rows of every head.
    #[track_caller]
    pub fn apply<T: Float, H: Dim, D: Dim>(&self, heads: Tensor<T, (B, H, Q, D)>) -> Tensor<T, (B, H, Q, D)> {
        Tensor::build("Rotary", &[heads.handle, self.cosines, self.sines], |graph, x| graph.rotary(x[0], x[1], x[2]))
    }
}

impl<B, Q> Clone for Rotary<B, Q> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B, Q> Copy for Rotary<B, Q> {}

impl<B, Q> fmt::Debug for Rotary<B, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rotary").field("cosines", &Tensor::<f32, AnyShape>::new(self.cosines)).finish_non_exhaustive()
    }
}
