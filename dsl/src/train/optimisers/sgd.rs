//! Stochastic gradient descent.

use tilewright_codelets::expr::{Binary, Op};
use tilewright_codelets::{element::Traced, library};
use tilewright_compiler::Value;
use tilewright_runtime::{DType, Result};

use super::update::{Common, Update};
use super::{Group, Schedule, Setting, common_methods};
use crate::tensor::handle::GraphId;
use crate::{Gradients, Graph, Tensor};

/// Stochastic gradient descent, with momentum if you set it.
///
/// Without momentum and weight decay, it touches only those rows of an embedding that the batch has used.
#[derive(Clone, Debug)]
pub struct Sgd {
    common: Common,
}

impl Sgd {
    /// Without momentum or weight decay.
    #[track_caller]
    pub fn new(graph: &Graph, learning_rate: f32) -> Self {
        Self { common: Common::new(graph, "sgd", learning_rate, &[(Setting::WeightDecay, 0.0)]) }
    }

    /// Sets the momentum.
    #[must_use]
    pub fn momentum(mut self, momentum: f32) -> Self {
        self.common.settings.push((Setting::Momentum, momentum));
        self
    }

    common_methods!();

    /// Takes one step.
    #[track_caller]
    pub fn update(&self, gradients: Gradients) {
        self.common.update(&gradients, |update| {
            let mut rate = update.rate;
            if self.common.schedule.is_some() {
                let step = update.count_step()?;
                rate = update.rate_at(step)?;
            }
            let has_momentum = self.common.first_value(Setting::Momentum).is_some();
            if update.rows.is_some() && !has_momentum {
                return step_by_rows(update, rate);
            }
            let mut targets = vec![update.parameter];
            let mut others = vec![update.gradient, rate, update.setting(Setting::WeightDecay)?];
            if has_momentum {
                targets.push(update.moment("momentum_buffer")?);
                others.push(update.setting(Setting::Momentum)?);
            }
            update.assign(&targets, &others, |builder, x| {
                let inputs = match *x {
                    [parameter, gradient, rate, decay] => {
                        let zero = builder.constant(0.0);
                        [parameter, zero, gradient, rate, zero, decay]
                    }
                    [parameter, velocity, gradient, rate, decay, momentum] => {
                        [parameter, velocity, gradient, rate, momentum, decay]
                    }
                    _ => unreachable!("the rule takes the targets and the others"),
                };
                let mut results = Traced::run(builder, inputs, |[x, v, g, rate, momentum, decay]| {
                    <[_; 2]>::from(library::momentum_sgd(x, v, g, rate, momentum, decay))
                });
                results.truncate(targets.len());
                results
            })
        });
    }
}

/// A step without momentum, in two parts. The decay runs only while it is not zero, and the other part leaves every row
/// without a gradient as it is, so that the compiler can skip those.
fn step_by_rows(update: &mut Update<'_>, rate: Value) -> Result {
    let decay = update.setting(Setting::WeightDecay)?;
    let decays = update.graph.map_one(&[&[decay], &update.conditions[..]].concat(), DType::Bool, |builder, x| {
        let is_set = builder.cast(x[0], DType::Bool);
        x[1..].iter().fold(is_set, |all, &condition| builder.both(all, condition))
    })?;
    update.graph.update_when(decays, update.parameter, &[update.parameter, rate, decay], |builder, x| {
        let pull = builder.binary(Binary::Mul, x[2], x[0]);
        let change = builder.binary(Binary::Mul, x[1], pull);
        let shrunk = builder.binary(Binary::Sub, x[0], change);
        builder.push(Op::Detach, &[shrunk])
    })?;
    update.assign(&[update.parameter], &[update.gradient, rate], |builder, x| {
        let change = builder.binary(Binary::Mul, x[2], x[1]);
        vec![builder.binary(Binary::Sub, x[0], change)]
    })
}
