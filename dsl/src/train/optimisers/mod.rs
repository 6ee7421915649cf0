//! Optimisers, with PyTorch's formulas and defaults. [`Gradients::apply`](crate::Gradients::apply) takes your own.

mod adam;
mod custom;
mod group;
mod schedule;
mod sgd;
mod update;

pub use adam::{Adam, AdamW};
pub use custom::ParameterStep;
pub use group::Group;
pub use schedule::Schedule;
pub use sgd::Sgd;
use tilewright_runtime::{Result, fail};

/// A setting of an optimiser that can change between runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Setting {
    /// The weight decay of any optimiser.
    WeightDecay,
    /// The momentum of an [`Sgd`] that was given one.
    Momentum,
    /// Adam's first beta.
    Beta1,
    /// Adam's second beta.
    Beta2,
    /// Adam's epsilon.
    Epsilon,
}

impl Setting {
    /// The last part of its variable's name, which checkpoints hold.
    fn field(self) -> &'static str {
        match self {
            Self::WeightDecay => "weight_decay",
            Self::Momentum => "momentum",
            Self::Beta1 => "beta1",
            Self::Beta2 => "beta2",
            Self::Epsilon => "epsilon",
        }
    }

    fn check(self, value: f32) -> Result {
        match self {
            Self::WeightDecay => check_setting("the weight decay", value, f32::INFINITY),
            Self::Momentum => check_setting("the momentum", value, f32::INFINITY),
            Self::Beta1 | Self::Beta2 => check_setting("a beta", value, 1.0),
            Self::Epsilon => check_setting("epsilon", value, f32::INFINITY),
        }
    }
}

fn check_setting(name: &str, value: f32, limit: f32) -> Result {
    if !(0.0..limit).contains(&value) {
        fail!(Graph, "{name} is {value}, but must be at least 0 and below {limit}");
    }
    Ok(())
}

macro_rules! common_methods {
    () => {
        /// Sets the weight decay.
        #[must_use]
        pub fn weight_decay(mut self, weight_decay: f32) -> Self {
            self.common.settings.push((Setting::WeightDecay, weight_decay));
            self
        }

        /// Adds a group of parameters with settings of their own.
        #[must_use]
        pub fn group(mut self, group: Group) -> Self {
            self.common.groups.push(group);
            self
        }

        /// Multiplies the learning rate by a factor that depends on the step.
        #[must_use]
        pub fn schedule(mut self, schedule: Schedule) -> Self {
            self.common.schedule = Some(schedule);
            self
        }

        /// The variable that holds a setting, as [`learning_rate`](Self::learning_rate) does.
        #[track_caller]
        pub fn setting(&self, setting: Setting) -> Tensor<f32, ()> {
            let graph = GraphId::of(&[self.common.rate]);
            graph.tensors(graph.record("setting", &[self.common.rate], |state, _| {
                self.common.setting(&mut state.graph, setting, None)
            }))
        }

        /// The variable that counts the runs of [`update`](Self::update), skipped ones too.
        pub fn steps(&self) -> Tensor<i64, ()> {
            Tensor::new(self.common.steps)
        }

        /// The variable that holds the learning rate. [`Session::write`](crate::Session::write) changes it between runs.
        pub fn learning_rate(&self) -> Tensor<f32, ()> {
            Tensor::new(self.common.rate)
        }

        /// As [`learning_rate`](Self::learning_rate), for the groups in the order in which they were added.
        #[track_caller]
        pub fn group_learning_rate(&self, group: usize) -> Tensor<f32, ()> {
            let graph = GraphId::of(&[self.common.rate]);
            graph.tensors(graph.record("group_learning_rate", &[self.common.rate], |state, rate| {
                self.common.group_rate(&mut state.graph, group).map(|own| own.unwrap_or(rate[0]))
            }))
        }
    };
}

use common_methods;
