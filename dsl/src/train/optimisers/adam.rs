//! Adam and AdamW.

use tilewright_codelets::expr::{Binary, Builder, Id, Unary};
use tilewright_codelets::{element::Traced, library};
use tilewright_runtime::{DType, Result};

use super::update::{Common, Update};
use super::{Group, Schedule, Setting, common_methods};
use crate::tensor::handle::GraphId;
use crate::{Gradients, Graph, Tensor};

/// A decoupled weight decay shrinks the parameter, and any other is added to its gradient.
fn adam_step(update: &mut Update<'_>, is_decoupled: bool, is_lazy: bool) -> Result {
    let step = update.count_step()?;
    let rate = update.rate_at(step)?;
    let beta1 = update.setting(Setting::Beta1)?;
    let beta2 = update.setting(Setting::Beta2)?;
    let decay = update.setting(Setting::WeightDecay)?;
    let mut epsilon = update.setting(Setting::Epsilon)?;
    // The scalars that every element needs are computed once, in the order of `library::adam`'s arguments.
    let factors = update.graph.map(&[step, rate, beta1, beta2, decay], &[DType::F32; 6], |builder, x| {
        let [step, rate, beta1, beta2, decay] = std::array::from_fn(|index| x[index]);
        let step = builder.cast(step, DType::F32);
        let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
        let mean_bias = one_minus_power(builder, beta1, step);
        let square_bias = one_minus_power(builder, beta2, step);
        let decoupled_decay = if is_decoupled { decay } else { zero };
        let coupled_decay = if is_decoupled { zero } else { decay };
        let root_bias = builder.unary(Unary::Sqrt, square_bias);
        let shrinkage = builder.binary(Binary::Mul, rate, decoupled_decay);
        let step_size = builder.binary(Binary::Div, rate, mean_bias);
        let correction = builder.binary(Binary::Div, one, root_bias);
        let [shrink, mean_rate, square_rate] =
            [shrinkage, beta1, beta2].map(|part| builder.binary(Binary::Sub, one, part));
        vec![step_size, correction, shrink, coupled_decay, mean_rate, square_rate]
    })?;
    if let Some(rows) = update.rows.filter(|_| is_lazy) {
        update.conditions.push(rows);
        // `SparseAdam` adds epsilon before it corrects the bias.
        epsilon = update.graph.binary(Binary::Mul, epsilon, factors[1])?;
    }
    let targets = [update.parameter, update.moment("exp_avg")?, update.moment("exp_avg_sq")?];
    update.assign(&targets, &[&[update.gradient], &factors[..], &[epsilon]].concat(), |builder, x| {
        Traced::run(
            builder,
            std::array::from_fn(|index| x[index]),
            |[x, m, v, g, size, correction, shrink, decay, mean_rate, square_rate, epsilon]| {
                <[_; 3]>::from(library::adam(
                    x,
                    m,
                    v,
                    g,
                    size,
                    correction,
                    shrink,
                    decay,
                    mean_rate,
                    square_rate,
                    epsilon,
                ))
            },
        )
    })
}

/// `1 - beta^step`, as `2t / (1 + t)` with `t = tanh(-step ln(beta) / 2)`, which avoids cancellation for a beta near 1.
fn one_minus_power(builder: &mut Builder, beta: Id, step: Id) -> Id {
    let logarithm = builder.unary(Unary::Ln, beta);
    let [factor, one] = [-0.5, 1.0].map(|number| builder.constant(number));
    let half_log = builder.binary(Binary::Mul, logarithm, factor);
    let angle = builder.binary(Binary::Mul, step, half_log);
    let tangent = builder.unary(Unary::Tanh, angle);
    let [twice, sum] = [tangent, one].map(|other| builder.binary(Binary::Add, tangent, other));
    builder.binary(Binary::Div, twice, sum)
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $base:literal, $default_decay:literal, $is_decoupled:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            common: Common,
            is_lazy: bool,
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of ", $default_decay, ".")]
            #[track_caller]
            pub fn new(graph: &Graph, learning_rate: f32) -> Self {
                let settings = [(Setting::Beta1, 0.9), (Setting::Beta2, 0.999), (Setting::Epsilon, 1e-8), (Setting::WeightDecay, $default_decay)];
                Self { common: Common::new(graph, $base, learning_rate, &settings), is_lazy: false }
            }

            /// Sets how slowly the gradient's mean and its mean square change.
            #[must_use]
            pub fn betas(mut self, first: f32, second: f32) -> Self {
                self.common.settings.extend([(Setting::Beta1, first), (Setting::Beta2, second)]);
                self
            }

            /// Sets what is added to the denominator.
            #[must_use]
            pub fn epsilon(mut self, epsilon: f32) -> Self {
                self.common.settings.push((Setting::Epsilon, epsilon));
                self
            }

            /// Updates only those rows of an embedding that the batch has used, as PyTorch's `SparseAdam` does. The other
            /// rows keep their weights and their moments, and do not decay.
            ///
            /// That holds for each parameter that the loss reads only by gathering along its first axis.
            #[must_use]
            pub fn lazy(self) -> Self {
                Self { is_lazy: true, ..self }
            }

            common_methods!();

            /// Takes one step.
            #[track_caller]
            pub fn update(&self, gradients: Gradients) {
                self.common.update(&gradients, |update| adam_step(update, $is_decoupled, self.is_lazy));
            }
        }
    };
}

adam!(
    /// Adam. Its weight decay is added to the gradient.
    Adam, "adam", 0.0, false
);
adam!(
    /// Adam with a weight decay that shrinks the parameter directly.
    AdamW, "adamw", 0.01, true
);
