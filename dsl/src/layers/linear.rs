//! The fully connected layer.

use std::marker::PhantomData;

use tilewright_runtime::Float;

use super::{Affine, AffineShape, plain_value};
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{Const, Dim, EndsWith};
use crate::tensor::product::Product;
use crate::{Module, Tensor};

/// A [`LinearOf`] with constant sizes.
pub type Linear<const I: usize, const O: usize> = LinearOf<Const<I>, Const<O>>;

/// `x · weightᵀ + bias` over the last axis, from `I` features to `O`.
pub struct LinearOf<I, O> {
    affine: Affine,
    sizes: PhantomData<fn() -> (I, O)>,
}

impl<I: Dim, O: Dim> LinearOf<I, O> {
    /// With a bias.
    pub fn new() -> Self {
        Self { affine: Affine::NEW, sizes: PhantomData }
    }

    /// Drops the bias.
    #[must_use]
    pub fn without_bias(mut self) -> Self {
        self.affine.bias = None;
        self
    }

    /// The weight.
    pub fn weight(&self) -> Tensor<f32, (O, I)> {
        Tensor::new(self.affine.weight)
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<Tensor<f32, (O,)>> {
        self.affine.bias.map(Tensor::new)
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward<T: Float, S: EndsWith<I>>(&self, x: Tensor<T, S>) -> Tensor<T, S::With<O>> {
        let weight = Tensor::<f32, (I, O)>::build("Linear", &[self.affine.weight], |graph, x| graph.transpose(x[0]));
        Product::new(x, weight).plus(self.affine.bias).matmul("Linear")
    }
}

impl<I: Dim, O: Dim> Module for LinearOf<I, O> {
    fn __register(&mut self, scope: &Scope<'_>) {
        self.affine.register(scope, |sizes| {
            sizes.required::<(O, I)>().map(|weight| AffineShape { outputs: weight[0], weight })
        });
    }

    fn __parameters(&self, list: &mut ParameterList) {
        self.affine.parameters(list);
    }
}

plain_value!(LinearOf [I: Dim, O: Dim] [I, O]);
