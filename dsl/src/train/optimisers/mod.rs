//! Optimisers, with PyTorch's formulas and defaults.

mod schedule;

pub use schedule::Schedule;
use tilewright_codelets::expr::{Binary, Builder, Id, Op, Unary};
use tilewright_codelets::{element::Traced, library};
use tilewright_compiler::{self as compiler, Initial, Origin, Role, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use crate::tensor::handle::{GraphId, Handle};
use crate::train::state::{for_parameter, new_owner, scalar};
use crate::{Gradients, Graph, Tensor};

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

/// The variables and settings that all optimisers have.
#[derive(Clone, Debug)]
struct Common {
    name: String,
    rate: Handle,
    steps: Handle,
    /// The first value of each setting. A later entry replaces an earlier one.
    settings: Vec<(Setting, f32)>,
    schedule: Option<Schedule>,
}

/// The update of one parameter.
struct Update<'a> {
    graph: &'a mut compiler::Graph,
    common: &'a Common,
    parameter: Value,
    gradient: Value,
    rate: Value,
    /// A scalar that is false in the runs that must skip the update.
    is_usable: Option<Value>,
}

impl Common {
    #[track_caller]
    fn new(graph: &Graph, base: &str, rate: f32, settings: &[(Setting, f32)]) -> Self {
        let made = graph.id.record(base, &[], |state, _| {
            check_setting("the learning rate", rate, f32::INFINITY)?;
            let (rate, name) = new_owner(&mut state.graph, base, "learning_rate", rate)?;
            Ok(((rate, scalar(&mut state.graph, &format!("{name}.steps"), DType::I64, 0.0)?), name))
        });
        let (variables, name) = made.unzip();
        let (rate, steps) = variables.unzip();
        Self {
            name: name.unwrap_or_default(),
            rate: graph.id.handle(rate),
            steps: graph.id.handle(steps),
            settings: settings.into(),
            schedule: None,
        }
    }

    fn first_value(&self, setting: Setting) -> Option<f32> {
        self.settings.iter().rfind(|(listed, _)| *listed == setting).map(|(_, value)| *value)
    }

    /// The variable of a setting. Clones of an optimiser share it if they have the same first value.
    fn variable(&self, graph: &mut compiler::Graph, setting: Setting) -> Result<Value> {
        let Some(value) = self.first_value(setting) else { fail!(Graph, "`{}` has no setting {setting:?}", self.name) };
        setting.check(value)?;
        let mut name = format!("{}.{}", self.name, setting.field());
        while let Some(known) = graph.variable_named(&name) {
            if matches!(graph.values()[known.0].origin, Origin::Variable(Initial::Fill(first)) if first == value) {
                return Ok(known);
            }
            name.push('_');
        }
        graph.variable(&name, Type::new(DType::F32, &[]), Initial::Fill(value), Role::State)
    }

    #[track_caller]
    fn update(&self, gradients: &Gradients, rule: impl Fn(&mut Update<'_>) -> Result) {
        let handles = [self.rate, self.steps, gradients.graph.handle(None)];
        GraphId::of(&handles).record("update", &handles, |state, values| {
            let graph = &mut state.graph;
            let step = std::mem::replace(&mut graph.step, "update");
            for (parameter, gradient) in gradients.present() {
                if !graph.is_variable(parameter) {
                    fail!(Graph, "{} is not a parameter or a variable, so it cannot learn", graph.describe(parameter));
                }
                let is_usable = gradients.condition(parameter);
                rule(&mut Update { graph, common: self, parameter, gradient, rate: values[0], is_usable })?;
            }
            graph.increment(values[1])?;
            graph.step = step;
            Ok(())
        });
    }
}

impl Update<'_> {
    fn state(&mut self, field: &str, ty: Type) -> Result<Value> {
        for_parameter(self.graph, &self.common.name, self.parameter, field, ty)
    }

    fn moment(&mut self, field: &str) -> Result<Value> {
        self.state(field, Type::new(DType::F32, self.graph.shape(self.parameter)))
    }

    fn setting(&mut self, setting: Setting) -> Result<Value> {
        self.common.variable(self.graph, setting)
    }

    /// Counts this step of the parameter, and returns the variable that holds the count.
    fn count_step(&mut self) -> Result<Value> {
        let step = self.state("step", Type::new(DType::I64, &[]))?;
        self.assign(&[step], &[], |builder, x| vec![builder.successor(x[0])])?;
        Ok(step)
    }

    /// The learning rate at `step`, after any schedule.
    fn rate_at(&mut self, step: Value) -> Result<Value> {
        match &self.common.schedule {
            Some(schedule) => schedule.apply(self.graph, self.rate, step),
            None => Ok(self.rate),
        }
    }

    /// Assigns `targets` the results of `rule`, unless the step is skipped. `rule` takes the targets, and then `others`.
    fn assign(
        &mut self,
        targets: &[Value],
        others: &[Value],
        rule: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>,
    ) -> Result {
        let inputs: Vec<Value> = targets.iter().chain(others).chain(&self.is_usable).copied().collect();
        let dtypes: Vec<DType> = targets.iter().map(|&target| self.graph.dtype(target)).collect();
        self.graph.update(targets, &inputs, |builder, x| {
            let mut results = rule(builder, x);
            for ((result, &old), dtype) in results.iter_mut().zip(x).zip(dtypes) {
                if self.is_usable.is_some() {
                    *result = builder.select(x[x.len() - 1], *result, old);
                }
                if dtype.is_float() {
                    *result = builder.push(Op::Detach, &[*result]);
                }
            }
            results
        })
    }
}

macro_rules! common_methods {
    () => {
        /// Sets the weight decay.
        #[must_use]
        pub fn weight_decay(mut self, weight_decay: f32) -> Self {
            self.common.settings.push((Setting::WeightDecay, weight_decay));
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
            graph.tensors(
                graph
                    .record("setting", &[self.common.rate], |state, _| self.common.variable(&mut state.graph, setting)),
            )
        }

        /// The variable that counts the runs of [`update`](Self::update), skipped ones too.
        pub fn steps(&self) -> Tensor<i64, ()> {
            Tensor::new(self.common.steps)
        }

        /// The variable that holds the learning rate. [`Session::write`](crate::Session::write) changes it between runs.
        pub fn learning_rate(&self) -> Tensor<f32, ()> {
            Tensor::new(self.common.rate)
        }
    };
}

/// Stochastic gradient descent, with momentum if you set it.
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
            let mut targets = vec![update.parameter];
            let mut others = vec![update.gradient, rate, update.setting(Setting::WeightDecay)?];
            if self.common.first_value(Setting::Momentum).is_some() {
                targets.push(update.moment("momentum_buffer")?);
                others.push(update.setting(Setting::Momentum)?);
            }
            update.assign(&targets, &others, |builder, x| {
                let inputs = match *x {
                    [parameter, gradient, rate, decay, ..] if targets.len() == 1 => {
                        let zero = builder.constant(0.0);
                        [parameter, zero, gradient, rate, zero, decay]
                    }
                    [parameter, velocity, gradient, rate, decay, momentum, ..] => {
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

/// A decoupled weight decay shrinks the parameter, and any other is added to its gradient.
fn adam_step(update: &mut Update<'_>, is_decoupled: bool) -> Result {
    let step = update.count_step()?;
    let rate = update.rate_at(step)?;
    let beta1 = update.setting(Setting::Beta1)?;
    let beta2 = update.setting(Setting::Beta2)?;
    let decay = update.setting(Setting::WeightDecay)?;
    let epsilon = update.setting(Setting::Epsilon)?;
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
        }

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of ", $default_decay, ".")]
            #[track_caller]
            pub fn new(graph: &Graph, learning_rate: f32) -> Self {
                let settings = [(Setting::Beta1, 0.9), (Setting::Beta2, 0.999), (Setting::Epsilon, 1e-8), (Setting::WeightDecay, $default_decay)];
                Self { common: Common::new(graph, $base, learning_rate, &settings) }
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

            common_methods!();

            /// Takes one step.
            #[track_caller]
            pub fn update(&self, gradients: Gradients) {
                self.common.update(&gradients, |update| adam_step(update, $is_decoupled));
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
