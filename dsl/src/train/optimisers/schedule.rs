//! Learning rates that follow the step. They are computed in the graph, so they hold inside `repeat` and across checkpoints.

use std::f32::consts::FRAC_PI_2;

use tilewright_codelets::expr::{Binary, Op, Unary};
use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{DType, Result, fail};

/// The factor of an optimiser's learning rate at each step. Steps that loss scaling skips do not count.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    warm_up: u64,
    decay: Option<Cosine>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Cosine {
    /// The step at which the decay ends.
    steps: u64,
    /// The factor from then on.
    floor: f32,
}

impl Schedule {
    /// Always 1.
    pub fn constant() -> Self {
        Self { warm_up: 0, decay: None }
    }

    /// Falls along half a cosine from 1, at the end of any warm-up, to `floor` after `steps` in all.
    pub fn cosine(steps: u64, floor: f32) -> Self {
        Self { warm_up: 0, decay: Some(Cosine { steps, floor }) }
    }

    /// First rises evenly, from `1 / steps` in the first step to 1.
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The rate of a step, which counts from 1.
    pub(super) fn apply(&self, graph: &mut Graph, rate: Value, step: Value) -> Result<Value> {
        if let Some(Cosine { steps, floor }) = self.decay
            && (steps <= self.warm_up || !(0.0..=1.0).contains(&floor))
        {
            fail!(
                Graph,
                "a cosine needs more steps than its warm-up and a floor from 0 to 1, not {steps}, {} and {floor}",
                self.warm_up
            );
        }
        graph.map_one(&[rate, step], DType::F32, |builder, x| {
            let step = builder.cast(x[1], DType::F32);
            let warm_up = builder.constant(self.warm_up.max(1) as f32);
            let rise = builder.binary(Binary::Div, step, warm_up);
            let mut factor = builder.clamp(rise, 0.0, 1.0);
            if let Some(Cosine { steps, floor }) = self.decay {
                let numbers =
                    [self.warm_up as f32 + 1.0, FRAC_PI_2 / (steps - self.warm_up) as f32, 1.0 - floor, floor];
                let [start, pace, span, floor] = numbers.map(|number| builder.constant(number));
                let elapsed = builder.binary(Binary::Sub, step, start);
                let angle = builder.binary(Binary::Mul, elapsed, pace);
                let angle = builder.clamp(angle, 0.0, FRAC_PI_2);
                // (1 + cos 2a) / 2 is cos² a, which avoids cancellation near the end.
                let cosine = builder.unary(Unary::Cos, angle);
                let square = builder.binary(Binary::Mul, cosine, cosine);
                let decay = builder.push(Op::MulAdd, &[square, span, floor]);
                factor = builder.binary(Binary::Mul, factor, decay);
            }
            builder.binary(Binary::Mul, x[0], factor)
        })
    }
}
