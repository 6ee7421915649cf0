//! A table of learnt vectors.

use std::marker::PhantomData;

use tilewright_compiler::Initial;
use tilewright_runtime::Integer;

use super::plain_value;
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{Append, Const, Dim};
use crate::tensor::handle::Handle;
use crate::{Module, Tensor};

/// An [`EmbeddingOf`] with constant sizes.
pub type Embedding<const N: usize, const D: usize> = EmbeddingOf<Const<N>, Const<D>>;

/// A vector of `D` for each of `N` indices. They start as standard normal numbers.
pub struct EmbeddingOf<N, D> {
    weight: Handle,
    sizes: PhantomData<fn() -> (N, D)>,
}

impl<N: Dim, D: Dim> EmbeddingOf<N, D> {
    /// A table that is not yet in any graph.
    pub fn new() -> Self {
        Self { weight: Handle::UNATTACHED, sizes: PhantomData }
    }

    /// The table.
    pub fn weight(&self) -> Tensor<f32, (N, D)> {
        Tensor::new(self.weight)
    }

    /// The vector of each index. One out of range makes the run fail.
    #[track_caller]
    pub fn forward<S: Append>(&self, indices: Tensor<impl Integer, S>) -> Tensor<f32, S::With<D>> {
        Tensor::build("Embedding", &[self.weight, indices.handle], |graph, x| graph.gather(x[0], 0, x[1]))
    }
}

impl<N: Dim, D: Dim> Module for EmbeddingOf<N, D> {
    fn __register(&mut self, scope: &Scope<'_>) {
        scope.matrix("weight", &mut self.weight, |sizes| {
            Ok((sizes.required::<(N, D)>()?, Initial::Normal { deviation: 1.0 }))
        });
    }

    fn __parameters(&self, list: &mut ParameterList) {
        list.matrix(self.weight);
    }
}

plain_value!(EmbeddingOf [N: Dim, D: Dim] [N, D]);
