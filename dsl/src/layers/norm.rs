//! Normalisation layers. Statistics are taken in `f32`.

use std::marker::PhantomData;

use tilewright_codelets::expr::{Binary, Id, Op};
use tilewright_compiler::nn::norm::{Moments, Parameters, Replicas};
use tilewright_compiler::{self as compiler, Initial, Value};
use tilewright_runtime::{DType, Float, Result, fail};
use tilewright_session::BATCH_COUNT;

use super::{no_bias, plain_value};
use crate::layers::module::{ParameterList, Scope};
use crate::shape::{AnyDim, AnyShape, Const, Dim, EndsWith, HasAxis};
use crate::tensor::handle::Handle;
use crate::{Module, Tensor};

/// Whether a layer behaves as in training or as in inference. One set of weights serves both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Use the batch's statistics and update the running ones, and drop elements.
    Train,
    /// Use the running statistics, and drop nothing.
    Infer,
}

/// Makes variables of `C` elements, each with its name and first value.
fn register<C: Dim>(scope: &Scope<'_>, handles: &mut [Handle]) {
    for (handle, (name, value)) in
        handles.iter_mut().zip([("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)])
    {
        scope.variable(name, handle, |sizes| Ok((sizes.required::<(C,)>()?, Initial::Fill(value))));
    }
}

/// Checks the parameters of a norm over the channels of `x`.
fn parameters(graph: &compiler::Graph, x: Value, weight: Value, bias: Value, epsilon: f32) -> Result<Parameters> {
    graph.check_per_channel(bias, x)?;
    if !(epsilon >= 0.0 && epsilon.is_finite()) {
        fail!(Graph, "epsilon is {epsilon}, but must be finite and at least 0");
    }
    Ok(Parameters { weight, bias, epsilon })
}

macro_rules! accessors {
    () => {
        /// Sets what is added to the variance.
        #[must_use]
        pub fn epsilon(self, epsilon: f32) -> Self {
            Self { epsilon, ..self }
        }

        /// The scale of each channel.
        pub fn weight(&self) -> Tensor<f32, (C,)> {
            Tensor::new(self.variables[0])
        }
    };
    (with bias) => {
        accessors!();

        /// The shift of each channel.
        pub fn bias(&self) -> Tensor<f32, (C,)> {
            Tensor::new(self.variables[1])
        }
    };
}

/// A [`BatchNormOf`] with a constant size.
pub type BatchNorm<const C: usize> = BatchNormOf<Const<C>>;

/// Normalises each of `C` channels, which are axis 1, over all other axes.
pub struct BatchNormOf<C> {
    /// The weight, the bias, the running statistics and the number of batches in those.
    variables: [Handle; 5],
    epsilon: f32,
    momentum: f32,
    channels: PhantomData<fn() -> C>,
}

impl<C: Dim> BatchNormOf<C> {
    /// With an epsilon of 1e-5 and a momentum of 0.1.
    pub fn new() -> Self {
        Self { variables: [Handle::UNATTACHED; 5], epsilon: 1e-5, momentum: 0.1, channels: PhantomData }
    }

    accessors!(with bias);

    /// Sets the share that each batch has in the running statistics.
    #[must_use]
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// The running mean.
    pub fn running_mean(&self) -> Tensor<f32, (C,)> {
        Tensor::new(self.variables[2])
    }

    /// The running variance, without bias.
    pub fn running_variance(&self) -> Tensor<f32, (C,)> {
        Tensor::new(self.variables[3])
    }

    /// Applies the layer. In inference after a convolution, it becomes part of that convolution's vertices.
    #[track_caller]
    pub fn forward<T: Float, S: HasAxis<1, Dim = C>>(&self, x: Tensor<T, S>, mode: Mode) -> Tensor<T, S> {
        Tensor::build("BatchNorm", &[&[x.handle], &self.variables[..]].concat(), |graph, values| {
            let &[x, weight, bias, mean, variance, batches] = values else {
                fail!(Internal, "a batch norm has five variables");
            };
            let parameters = parameters(graph, x, weight, bias, self.epsilon)?;
            let mut moments = Moments { mean, variance };
            if mode == Mode::Train {
                moments = self.observe(graph, x, moments)?;
                graph.increment(batches)?;
            }
            graph.batch_norm(x, moments, parameters)
        })
    }

    /// As [`forward`](Self::forward), for a shape that only the graph checks.
    #[track_caller]
    pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>, mode: Mode) -> Tensor<T, AnyShape> {
        self.forward(x.retyped::<(AnyDim, C)>(), mode).retyped()
    }

    /// Returns the batch's statistics, and moves the running ones towards them.
    fn observe(&self, graph: &mut compiler::Graph, x: Value, running: Moments) -> Result<Moments> {
        let shape = graph.shape(x);
        let count = shape[0] * shape[2..].iter().product::<usize>();
        if count < 2 {
            fail!(Graph, "training needs at least 2 values of each channel, but {shape:?} has {count}");
        }
        if !(0.0..=1.0).contains(&self.momentum) {
            fail!(Graph, "the momentum is {}, but must be from 0 to 1", self.momentum);
        }
        let seen = graph.batch_moments(x, Replicas::All)?;
        let replicas = graph.replica_count(true)?;
        let inputs = [running.mean, running.variance, seen.mean, seen.variance, replicas];
        graph.update(&[running.mean, running.variance], &inputs, |builder, x| {
            let [keep, take, one, own] =
                [1.0 - self.momentum, self.momentum, 1.0, count as f32].map(|number| builder.constant(number));
            // The running variance is unbiased, so the batch's is scaled by n / (n - 1), where n counts all replicas.
            let replicas = builder.cast(x[4], DType::F32);
            let all = builder.binary(Binary::Mul, own, replicas);
            let others = builder.binary(Binary::Sub, all, one);
            let correction = builder.binary(Binary::Div, all, others);
            let unbiased = builder.binary(Binary::Mul, take, correction);
            let mut blend = |old: Id, new: Id, share: Id| {
                let kept = builder.binary(Binary::Mul, old, keep);
                let blended = builder.push(Op::MulAdd, &[new, share, kept]);
                builder.push(Op::Detach, &[blended])
            };
            vec![blend(x[0], x[2], take), blend(x[1], x[3], unbiased)]
        })?;
        Ok(seen)
    }
}

impl<C: Dim> Module for BatchNormOf<C> {
    fn __register(&mut self, scope: &Scope<'_>) {
        register::<C>(scope, &mut self.variables);
        scope.variable_of(DType::I64, BATCH_COUNT, &mut self.variables[4], |_| Ok((Vec::new(), Initial::Zeros)));
    }

    fn __parameters(&self, list: &mut ParameterList) {
        list.add(&(self.weight(), self.bias()));
        self.variables[2..].iter().for_each(|&handle| list.other(handle));
    }
}

plain_value!(BatchNormOf [C: Dim] [C]);

/// A [`GroupNormOf`] with a constant size.
pub type GroupNorm<const GROUPS: usize, const C: usize> = GroupNormOf<GROUPS, Const<C>>;

/// Normalises each sample over each group of its `C` channels, which are axis 1, and over the later axes.
pub struct GroupNormOf<const GROUPS: usize, C> {
    variables: [Handle; 2],
    epsilon: f32,
    channels: PhantomData<fn() -> C>,
}

impl<const GROUPS: usize, C: Dim> GroupNormOf<GROUPS, C> {
    /// With an epsilon of 1e-5.
    pub fn new() -> Self {
        Self { variables: [Handle::UNATTACHED; 2], epsilon: 1e-5, channels: PhantomData }
    }

    accessors!(with bias);

    /// Applies the layer.
    #[track_caller]
    pub fn forward<T: Float, S: HasAxis<1, Dim = C>>(&self, x: Tensor<T, S>) -> Tensor<T, S> {
        Tensor::build("GroupNorm", &[x.handle, self.variables[0], self.variables[1]], |graph, values| {
            let parameters = parameters(graph, values[0], values[1], values[2], self.epsilon)?;
            graph.group_norm(values[0], GROUPS, parameters)
        })
    }

    /// As [`forward`](Self::forward), for a shape that only the graph checks.
    #[track_caller]
    pub fn forward_any<T: Float>(&self, x: Tensor<T, AnyShape>) -> Tensor<T, AnyShape> {
        self.forward(x.retyped::<(AnyDim, C)>()).retyped()
    }
}

impl<const GROUPS: usize, C: Dim> Module for GroupNormOf<GROUPS, C> {
    fn __register(&mut self, scope: &Scope<'_>) {
        register::<C>(scope, &mut self.variables);
    }

    fn __parameters(&self, list: &mut ParameterList) {
        list.add(&(self.weight(), self.bias()));
    }
}

plain_value!(GroupNormOf [const GROUPS: usize, C: Dim] [GROUPS, C]);

macro_rules! row_norms {
    ($($(#[$doc:meta])* $name:ident $alias:ident $variables:literal { $($methods:tt)* })*) => {$(
        #[doc = concat!("A [`", stringify!($name), "`] with a constant size.")]
        pub type $alias<const C: usize> = $name<Const<C>>;

        $(#[$doc])*
        pub struct $name<C> {
            variables: [Handle; $variables],
            /// How many of them it uses.
            used: usize,
            epsilon: f32,
            channels: PhantomData<fn() -> C>,
        }

        impl<C: Dim> $name<C> {
            /// With an epsilon of 1e-5.
            pub fn new() -> Self {
                Self { variables: [Handle::UNATTACHED; _], used: $variables, epsilon: 1e-5, channels: PhantomData }
            }

            accessors!();

            $($methods)*

            /// Applies the layer.
            #[track_caller]
            pub fn forward<T: Float, S: EndsWith<C>>(&self, x: Tensor<T, S>) -> Tensor<T, S> {
                Tensor::build(stringify!($alias), &[&[x.handle], &self.variables[..self.used]].concat(), |graph, values| {
                    let mut bias = values.get(2).copied();
                    if self.used < self.variables.len() {
                        bias = Some(graph.zeros(DType::F32, &graph.ty(values[1]).shape.clone())?);
                    }
                    graph.norm(values[0], values[1], bias, self.epsilon)
                })
            }
        }

        impl<C: Dim> Module for $name<C> {
            fn __register(&mut self, scope: &Scope<'_>) {
                register::<C>(scope, &mut self.variables[..self.used]);
            }

            fn __parameters(&self, list: &mut ParameterList) {
                self.variables[..self.used].iter().for_each(|&handle| list.push(handle));
            }
        }

        plain_value!($name [C: Dim] [C]);
    )*};
}

row_norms! {
    /// Gives each row of the last axis, which has `C` channels, a mean of 0 and a variance of 1, then scales and shifts it.
    LayerNormOf LayerNorm 2 {
        /// The shift of each channel. It is zeros if the layer has none.
        #[track_caller]
        pub fn bias(&self) -> Tensor<f32, (C,)> {
            if self.used == 2 { Tensor::new(self.variables[1]) } else { no_bias(self.variables[0]) }
        }

        /// Drops the bias.
        #[must_use]
        pub fn without_bias(self) -> Self {
            Self { used: 1, ..self }
        }
    }
    /// Divides each row of the last axis, which has `C` channels, by its root mean square, then scales it.
    ///
    /// PyTorch's default epsilon is smaller. For its results, set `.epsilon(f32::EPSILON)`.
    RmsNormOf RmsNorm 1 {}
}
