//! Taking gradients, and arithmetic on all of them at once.

use std::ops::{Add, Mul};

use tilewright_codelets::expr::Binary;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use crate::layers::module::ParameterList;
use crate::shape::{AnyShape, Shape};
use crate::tensor::handle::{GraphId, Handle};
use crate::{Module, Operand, Tensor};

/// The gradient of each parameter of a module.
///
/// Two can be added with `+`, and `*` scales one by a number or a scalar tensor.
#[derive(Clone, Debug)]
#[must_use = "gradients change nothing until an optimiser applies them"]
pub struct Gradients {
    pub(crate) graph: GraphId,
    pub(crate) entries: Vec<Entry>,
    /// Under loss scaling, a scalar that is false when the optimiser should skip the step.
    pub(crate) is_finite: Option<Value>,
}

/// The gradient of one parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub parameter: Value,
    /// `None` if the loss does not depend on the parameter.
    pub gradient: Option<Value>,
    /// If the gradient is a list of rows, a mark for each row of the parameter. It is zero in the unmarked ones.
    pub rows: Option<Value>,
    /// If there is a gradient only in some runs, a scalar that is true in those. It is zero in the others.
    pub is_present: Option<Value>,
}

#[derive(Clone, Copy)]
enum Logic {
    And,
    Or,
}

/// `op` of two truth values, of which a missing one is true.
fn logical(graph: &mut compiler::Graph, op: Logic, sides: [Option<Value>; 2]) -> Result<Option<Value>> {
    Ok(match (op, sides) {
        (Logic::And, [Some(a), Some(b)]) => {
            Some(graph.map_one(&[a, b], DType::Bool, |builder, x| builder.both(x[0], x[1]))?)
        }
        (Logic::Or, [Some(a), Some(b)]) => {
            Some(graph.map_one(&[a, b], DType::Bool, |builder, x| builder.either(x[0], x[1]))?)
        }
        (Logic::And, [a, b]) => a.or(b),
        (Logic::Or, _) => None,
    })
}

/// The squares of gradients stay well within `f32` if the largest is between this and its reciprocal.
const SAFE_MAGNITUDE: f32 = (1u64 << 32) as f32;
/// Brings any other largest gradient near that range. As a power of two, it adds no rounding error.
const RESCALING: f32 = (1u128 << 80) as f32;

impl Gradients {
    /// The entries that have a gradient, with it.
    pub(crate) fn present(&self) -> impl Iterator<Item = (&Entry, Value)> {
        self.entries.iter().filter_map(|entry| Some((entry, entry.gradient?)))
    }

    /// A scalar that is false in the runs in which the gradient of `entry` must not be applied.
    pub(crate) fn condition(&self, graph: &mut compiler::Graph, entry: &Entry) -> Result<Option<Value>> {
        logical(graph, Logic::And, [self.is_finite, entry.is_present])
    }

    /// A scalar that is false in the runs in which no gradient may be applied.
    pub(crate) fn any_condition(&self, graph: &mut compiler::Graph) -> Result<Option<Value>> {
        let mut entries = self.present().map(|(entry, _)| entry.is_present);
        let first = entries.next().flatten();
        let has_any = entries.try_fold(first, |any, own| logical(graph, Logic::Or, [any, own]))?;
        logical(graph, Logic::And, [self.is_finite, has_any])
    }

    /// Multiplies every gradient by each of the scalar `factors` in turn, and rounds only at the end.
    pub(crate) fn multiply(&mut self, graph: &mut compiler::Graph, factors: &[Value]) -> Result {
        for gradient in self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut()) {
            *gradient = graph.map_one(&[&[*gradient], factors].concat(), graph.dtype(*gradient), |builder, x| {
                x[1..].iter().fold(x[0], |product, &factor| builder.binary(Binary::Mul, product, factor))
            })?;
        }
        Ok(())
    }

    /// The Euclidean norm of all gradients together. It is finite whenever an `f32` can hold it.
    #[track_caller]
    pub fn norm(&self) -> Tensor<f32, ()> {
        let (scaled_norm, scale) = self.scaled_norm();
        scaled_norm / scale
    }

    /// The norm times a scale that keeps the squares from overflowing or vanishing, and that scale.
    #[track_caller]
    fn scaled_norm(&self) -> (Tensor<f32, ()>, Tensor<f32, ()>) {
        let zero = Tensor::<f32, ()>::build("gradients.norm", &[self.graph.handle(None)], |graph, _| {
            graph.zeros(DType::F32, &[])
        });
        let mut gradients = Vec::new();
        for (_, gradient) in self.present() {
            gradients.push(Tensor::as_f32(self.graph.handle(Some(gradient))));
        }
        let mut largest = zero;
        for gradient in gradients.iter().filter(|gradient| !gradient.shape().contains(&0)) {
            largest = largest.maximum(gradient.max_all()).maximum(-gradient.min_all());
        }
        let growth = largest.less(SAFE_MAGNITUDE.recip()).select(RESCALING, 1.0);
        let scale = largest.greater(SAFE_MAGNITUDE).select(RESCALING.recip(), growth);
        let mut total = zero;
        for gradient in gradients {
            total += (gradient * scale).square().sum_all();
        }
        (total.sqrt(), scale)
    }

    /// Scales all gradients alike, so that their [`norm`](Self::norm) is at most `limit`.
    ///
    /// Finite gradients keep their direction, however large they are.
    #[track_caller]
    pub fn clip_norm(mut self, limit: f32) -> Self {
        let (scaled_norm, scale) = self.scaled_norm();
        let divisor = scaled_norm + scale * 1e-6;
        let is_within = divisor.less_equal(scale * limit);
        // The product of the two may be too small for an `f32`.
        let factors = [is_within.select(1.0, scale).handle, is_within.select(1.0, limit / divisor).handle];
        GraphId::of(&factors).record("clip_norm", &factors, |state, factors| {
            check_limit(limit)?;
            self.multiply(&mut state.graph, factors)
        });
        self
    }

    /// Holds every element between `-limit` and `limit`.
    #[track_caller]
    pub fn clip_value(mut self, limit: f32) -> Self {
        let handles = [self.graph.handle(None)];
        GraphId::of(&handles).record("clip_value", &handles, |state, _| {
            check_limit(limit)?;
            for gradient in self.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut()) {
                let dtype = state.graph.dtype(*gradient);
                *gradient =
                    state.graph.map_one(&[*gradient], dtype, |builder, x| builder.clamp(x[0], -limit, limit))?;
            }
            Ok(())
        });
        self
    }

    /// Those of the parameters of `module`, and all others. Each part can go to an optimiser of its own.
    #[track_caller]
    pub fn split(self, module: impl Module) -> (Self, Self) {
        let handles = [vec![self.graph.handle(None)], ParameterList::of(module).all].concat();
        let members = GraphId::of(&handles).record("split", &handles, |state, values| {
            Ok(Vec::from_iter(values[1..].iter().map(|&value| state.graph.underlying_input(value))))
        });
        let members = members.unwrap_or_default();
        let (own, others) = self.entries.iter().partition(|entry| members.contains(&entry.parameter));
        (Self { entries: own, ..self }, Self { entries: others, ..self })
    }

    /// The name of each parameter that the loss depends on, with its gradient.
    pub fn iter(&self) -> impl Iterator<Item = (String, Tensor<f32, AnyShape>)> {
        self.present().map(|(entry, gradient)| {
            let name = self.graph.handle(Some(entry.parameter)).inspect(|graph, value| graph.name(value).to_string());
            (name.unwrap_or_default(), Tensor::as_f32(self.graph.handle(Some(gradient))))
        })
    }

    /// The gradient of a parameter or another tensor that was asked for. It is zero if nothing depends on that.
    #[track_caller]
    pub fn of<T: Float, S: Shape>(&self, tensor: Tensor<T, S>) -> Tensor<T, S> {
        Tensor::new(Handle::build("gradients.of", &[tensor.handle, self.graph.handle(None)], |state, values| {
            let graph = &mut state.graph;
            let value = graph.underlying_input(values[0]);
            match self.entries.iter().find(|entry| entry.parameter == value) {
                Some(&Entry { gradient: Some(gradient), .. }) => Ok(gradient),
                Some(_) => graph.zeros(T::DTYPE, &graph.ty(value).shape.clone()),
                None => fail!(Graph, "{} is not among the tensors whose gradients were taken", graph.describe(value)),
            }
        }))
    }
}

fn check_limit(limit: f32) -> Result {
    if limit.is_nan() || limit <= 0.0 {
        fail!(Graph, "the limit is {limit}, but must be above 0");
    }
    Ok(())
}

impl<R: Operand<f32, (), Shape = ()>> Mul<R> for Gradients {
    type Output = Self;

    #[track_caller]
    fn mul(mut self, factor: R) -> Self {
        let handles = [self.graph.scalar(factor).handle, self.graph.handle(None)];
        GraphId::of(&handles).record("mul", &handles, |state, values| self.multiply(&mut state.graph, &values[..1]));
        self
    }
}

/// The sum has the parameters of both sides. Under loss scaling, a step is skipped if either side would skip it.
impl Add for Gradients {
    type Output = Self;

    #[track_caller]
    fn add(mut self, other: Self) -> Self {
        let handles = [self.graph.handle(None), other.graph.handle(None)];
        GraphId::of(&handles).record("add", &handles, |state, _| {
            let graph = &mut state.graph;
            self.is_finite = logical(graph, Logic::And, [self.is_finite, other.is_finite])?;
            for new in other.entries {
                let Some(own) = self.entries.iter_mut().find(|own| own.parameter == new.parameter) else {
                    self.entries.push(new);
                    continue;
                };
                match (own.gradient, new.gradient) {
                    (_, None) => {}
                    (None, _) => *own = new,
                    (Some(a), Some(b)) => {
                        own.gradient = Some(graph.add_gradients(a, b)?);
                        own.rows = logical(graph, Logic::Or, [own.rows, new.rows])?;
                        own.is_present = logical(graph, Logic::Or, [own.is_present, new.is_present])?;
                    }
                }
            }
            Ok(())
        });
        self
    }
}

impl<T: Float> Tensor<T, ()> {
    /// The gradients of this loss for the parameters of `module`, which may also be or hold inputs and computed tensors.
    #[track_caller]
    pub fn backward(self, module: impl Module) -> Gradients {
        self.backward_with(self.full_like(1.0), module)
    }
}

impl<T: Float, S: Shape> Tensor<T, S> {
    /// The gradients of `sum(self * seed)` for the parameters of `module`.
    #[track_caller]
    pub fn backward_with(self, seed: Self, module: impl Module) -> Gradients {
        let handles = [&[self.handle, seed.handle], &ParameterList::of(module).trainable[..]].concat();
        let id = GraphId::of(&handles);
        let entries = id.record("backward", &handles, |state, values| {
            let graph = &mut state.graph;
            // Generic code may have cast an input to the type that it has already.
            let leaves: Vec<Value> = values[2..].iter().map(|&leaf| graph.underlying_input(leaf)).collect();
            let gradients = graph.gradients(values[0], values[1], &leaves)?;
            let entry = |(parameter, gradient): (Value, Option<Value>)| {
                let of_variable = gradient.filter(|_| graph.is_variable(parameter));
                let rows = of_variable.map_or(Ok(None), |gradient| graph.gathered_rows(gradient))?;
                Ok(Entry { parameter, gradient, rows, is_present: None })
            };
            leaves.into_iter().zip(gradients).map(entry).collect()
        });
        Gradients { graph: id, entries: entries.unwrap_or_default(), is_finite: None }
    }
}

/// What no shape is. Its message is the error for a loss that is not a scalar.
#[diagnostic::on_unimplemented(
    message = "`backward` needs a scalar loss, but this tensor has the shape `{Self}`",
    label = "write `.mean_all()` or `.sum_all()` before this",
    note = "an `AnyShape` that is a scalar needs `.fit()`, and `backward_with(seed, module)` takes any shape"
)]
pub trait ScalarLoss {}

/// Gives a tensor of any other shape a `backward` that fails with a helpful message. Taking `&mut self` makes it the
/// last method that the compiler tries.
pub trait BackwardOfOtherShapes<S> {
    /// It cannot be called.
    fn backward(&mut self, module: impl Module) -> Gradients
    where
        S: ScalarLoss;
}

#[doc(hidden)]
impl<T: Float, S: Shape> BackwardOfOtherShapes<S> for Tensor<T, S> {
    fn backward(&mut self, module: impl Module) -> Gradients {
        self.sum_all().backward(module)
    }
}
