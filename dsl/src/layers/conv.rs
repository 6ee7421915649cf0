//! Convolution layers of one to three spatial axes.

use std::marker::PhantomData;

use tilewright_compiler::ops::conv::{self, Pass};
use tilewright_runtime::{Float, Result, fail};

use super::{Affine, AffineShape, Padding, PaddingMode, Same, Striding, Unit, plain_value};
use crate::layers::module::{ParameterList, Scope};
use crate::plan::Constraints;
use crate::shape::{AnyDim, AnyShape, Const, Dim, dim::Sizes};
use crate::tensor::product::Product;
use crate::{Convolution, Module, Tensor, Window};

macro_rules! aliases {
    ($($rank:literal $plain:ident $depthwise:ident $transposed:ident),*) => {$(
        #[doc = concat!("A ", $rank, "-D [`ConvOf`] with constant channels.")]
        pub type $plain<const I: usize, const O: usize, const K: usize, S = Unit, P = Same, const DILATION: usize = 1, const GROUPS: usize = 1> =
            ConvOf<$rank, Const<I>, Const<O>, K, S, P, DILATION, GROUPS>;

        #[doc = concat!("A ", $rank, "-D [`ConvOf`] that filters each of `C` channels alone.")]
        pub type $depthwise<const C: usize, const K: usize, S = Unit, P = Same, const DILATION: usize = 1> =
            ConvOf<$rank, Const<C>, Const<C>, K, S, P, DILATION, C>;

        #[doc = concat!("A ", $rank, "-D [`ConvTransposeOf`] with constant channels.")]
        pub type $transposed<const I: usize, const O: usize, const K: usize, S = Unit, P = Same, const DILATION: usize = 1, const GROUPS: usize = 1> =
            ConvTransposeOf<$rank, Const<I>, Const<O>, K, S, P, DILATION, GROUPS>;
    )*};
}
aliases!(1 Conv1d DepthwiseConv1d ConvTranspose1d, 2 Conv2d DepthwiseConv2d ConvTranspose2d, 3 Conv3d DepthwiseConv3d ConvTranspose3d);

/// The weight's shape, whose first axis is the whole of `A` and whose second is one group of `B`.
fn weight_shape<A: Dim, B: Dim>(sizes: &Sizes, kernel: &[usize], groups: usize) -> Result<Vec<usize>> {
    let channels = sizes.required::<(A, B)>()?;
    if groups == 0 || channels.iter().any(|count| !count.is_multiple_of(groups)) {
        fail!(Graph, "{} and {} channels do not make {groups} equal groups", channels[1], channels[0]);
    }
    Ok([&[channels[0], channels[1] / groups], kernel].concat())
}

macro_rules! layers {
    ($($(#[$doc:meta])* $name:ident, weight [$first:ident $second:ident] $weight_doc:literal;)*) => {$(
        $(#[$doc])*
        pub struct $name<const RANK: usize, I, O, const K: usize, S = Unit, P = Same, const DILATION: usize = 1, const GROUPS: usize = 1> {
            affine: Affine,
            mode: PaddingMode,
            constraints: [conv::Constraints; 3],
            types: PhantomData<fn() -> (I, O, S, P)>,
        }

        impl<const R: usize, I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize> $name<R, I, O, K, S, P, L, G> {
            const OVERHANG: usize = K.saturating_sub(1).saturating_mul(L);

            /// With a bias.
            pub fn new() -> Self {
                Self { affine: Affine::NEW, mode: PaddingMode::Zeros, constraints: Default::default(), types: PhantomData }
            }

            /// Drops the bias.
            #[must_use]
            pub fn without_bias(mut self) -> Self {
                self.affine.bias = None;
                self
            }

            /// As [`Convolution::constrain`].
            #[must_use]
            pub fn constrain(mut self, pass: Pass, constraints: Constraints) -> Self {
                self.constraints[pass as usize] = constraints.0;
                self
            }

            #[doc = $weight_doc]
            pub fn weight(&self) -> Tensor<f32, AnyShape> {
                Tensor::new(self.affine.weight)
            }

            /// The bias, if there is one.
            pub fn bias(&self) -> Option<Tensor<f32, (O,)>> {
                self.affine.bias.map(Tensor::new)
            }

            fn convolution(&self) -> Convolution {
                let [lower, upper] = P::ends(Self::OVERHANG);
                let window = Window::new().stride(S::STEP).kernel_dilation(L).input_padding(lower, upper).padding_mode(self.mode);
                [Pass::Forward, Pass::Input, Pass::Weights].into_iter().fold(
                    Convolution::new([window; R]).groups(G),
                    |convolution, pass| convolution.constrain(pass, Constraints(self.constraints[pass as usize])),
                )
            }
        }

        impl<const R: usize, I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize> Module
            for $name<R, I, O, K, S, P, L, G>
        {
            fn __register(&mut self, scope: &Scope<'_>) {
                self.affine.register(scope, |sizes| {
                    let weight = weight_shape::<$first, $second>(sizes, &[K; R], G)?;
                    Ok(AffineShape { weight, outputs: sizes.required::<(O,)>()?[0] })
                });
            }

            fn __parameters(&self, list: &mut ParameterList) {
                self.affine.parameters(list);
            }
        }

        plain_value!(
            $name [const R: usize, I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize]
            [R, I, O, K, S, P, L, G]
        );
    )*};
}

layers! {
    /// A convolution over `RANK` spatial axes, from `I` channels to `O`, with a kernel of `K` along each axis.
    ///
    /// `S` is [`Unit`] or a [`Stride`](super::Stride), and `P` a [`Padding`]. For unequal axes, use [`Convolution`].
    ConvOf, weight [O I] "The weight, of shape `[O, I / GROUPS, K…]`.";
    /// The transpose of a [`ConvOf`] from `O` channels to `I`. With [`Same`] padding, it multiplies sizes by the stride.
    ConvTransposeOf, weight [I O] "The weight, of shape `[I, O / GROUPS, K…]`.";
}

impl<const R: usize, I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize>
    ConvOf<R, I, O, K, S, P, L, G>
{
    /// Sets what the padding holds. The input is not copied for it.
    #[must_use]
    pub fn padding_mode(self, mode: PaddingMode) -> Self {
        Self { mode, ..self }
    }
}

/// Gives `AnyDim` once for each axis that a macro repeats over.
macro_rules! any_dim {
    ($axis:ident) => {
        AnyDim
    };
}

macro_rules! forward {
    ($($rank:literal [$($field:ident)*])*) => {$(
        #[allow(clippy::type_complexity)]
        impl<I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize> ConvOf<$rank, I, O, K, S, P, L, G> {
            /// Applies the layer.
            #[track_caller]
            pub fn forward<T: Float, B: Dim, $($field: Dim),*>(
                &self,
                x: Tensor<T, (B, I, $($field),*)>,
            ) -> Tensor<T, (B, O, $(S::Down<P::Down<K, L, $field>>),*)> {
                self.convolution().apply(Pass::Forward, Product::new(x, self.weight()).plus(self.affine.bias), &[])
            }

            /// As [`forward`](Self::forward), for a shape that only the graph checks.
            #[track_caller]
            pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>) -> Tensor<T, AnyShape> {
                let x = x.fit::<(AnyDim, AnyDim, $(any_dim!($field)),*)>();
                self.forward(x.retyped::<(AnyDim, I, $(any_dim!($field)),*)>()).retyped()
            }
        }

        #[allow(clippy::type_complexity)]
        impl<I: Dim, O: Dim, const K: usize, S: Striding, P: Padding, const L: usize, const G: usize>
            ConvTransposeOf<$rank, I, O, K, S, P, L, G>
        {
            /// Applies the layer.
            #[track_caller]
            pub fn forward<T: Float, B: Dim, $($field: Dim),*>(
                &self,
                x: Tensor<T, (B, I, $($field),*)>,
            ) -> Tensor<T, (B, O, $(P::Up<K, L, S, $field>),*)> {
                let size = |(axis, (input, weight)): (usize, (usize, usize))| match axis {
                    0 => input,
                    1 => weight * G,
                    _ => P::transposed_size(input, Self::OVERHANG, S::STEP),
                };
                let shape: Vec<usize> = x.shape().into_iter().zip(self.weight().shape()).enumerate().map(size).collect();
                self.convolution().apply(Pass::Input, Product::new(x, self.weight()).plus(self.affine.bias), &shape)
            }

            /// As [`forward`](Self::forward), for a shape that only the graph checks.
            #[track_caller]
            pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>) -> Tensor<T, AnyShape> {
                let x = x.fit::<(AnyDim, AnyDim, $(any_dim!($field)),*)>();
                self.forward(x.retyped::<(AnyDim, I, $(any_dim!($field)),*)>()).retyped()
            }
        }
    )*};
}
forward!(1 [W] 2 [H W] 3 [D H W]);
