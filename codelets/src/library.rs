//! Built-in element codelets: optimiser steps and activations, which would be slow one operation at a time.

use tilewright_macros::codelet;

/// The normal distribution's density at zero: `1 / sqrt(2π)`.
const DENSITY_AT_ZERO: f32 = 0.398_942_3;

/// Zero in place of a value that is about to turn subnormal, which would slow every later step.
#[codelet]
fn flushed(x: f32) -> f32 {
    if x.abs() < 1e-36 { 0.0 } else { x }
}

/// Limits a finite `x` so that its square is finite. An infinity or a NaN gives NaN, so that a fault stays visible.
///
/// Adam's step hardly depends on the size of a huge gradient, but a second moment that overflows never recovers.
#[codelet]
fn squarable(x: f32) -> f32 {
    const LIMIT: f32 = 1.8e19;
    x.mul_add(0.0, x.clamp(-LIMIT, LIMIT))
}

/// One step of Adam: the new parameter and its two moments.
///
/// `shrink` is the decoupled weight decay's factor, and `pull` the coupled one's. `step_size` and `correction`
/// include the bias corrections.
#[codelet]
#[allow(clippy::too_many_arguments)]
pub fn adam(
    parameter: f32,
    mean: f32,
    square: f32,
    gradient: f32,
    step_size: f32,
    correction: f32,
    shrink: f32,
    pull: f32,
    mean_rate: f32,
    square_rate: f32,
    epsilon: f32,
) -> (f32, f32, f32) {
    let gradient = squarable(pull.mul_add(parameter, gradient));
    let mean = flushed((gradient - mean).mul_add(mean_rate, mean));
    let square = flushed(gradient.mul_add(gradient, -square).mul_add(square_rate, square));
    (parameter * shrink - step_size * mean / square.sqrt().mul_add(correction, epsilon), mean, square)
}

/// One step of SGD with momentum: the new parameter and its velocity.
#[codelet]
pub fn momentum_sgd(parameter: f32, velocity: f32, gradient: f32, rate: f32, momentum: f32, decay: f32) -> (f32, f32) {
    let velocity = flushed(velocity.mul_add(momentum, decay.mul_add(parameter, gradient)));
    (parameter - rate * velocity, velocity)
}

/// The normal distribution's cumulative probability, and `exp(-x² / 2)`.
///
/// The tail is that exponential times a minimax polynomial in `1 / (1 + 0.34 |x|)`. The fit is within 2e-8, and
/// within 1e-5 of the tail itself. Beyond `|x|` of 12.6 both are cut to zero, before they turn subnormal and slow.
#[codelet(derivative = normal_slope)]
fn normal(x: f32) -> (f32, f32) {
    let exponent = x * x * -0.5;
    let t = 1.0 / x.abs().mul_add(0.340_625, 1.0);
    let bell = if exponent < -80.0 { 0.0 } else { exponent.max(-80.0).exp() };
    let high = t.mul_add(0.044_604_633, -0.198_406_25).mul_add(t, 0.258_347_5).mul_add(t, -0.025_684_806);
    let tail = high.mul_add(t, 0.154_362_57).mul_add(t, 0.130_552_86).mul_add(t, 0.136_223_51) * (t * bell);
    (if x < 0.0 { tail } else { 1.0 - tail }, bell)
}

/// The exact derivative of [`normal`]. That of its approximation would be wrong at 0, where `abs` has no slope.
#[codelet]
fn normal_slope(x: f32, probability_gradient: f32, bell_gradient: f32) -> f32 {
    let bell = (x * x * -0.5).exp();
    bell * DENSITY_AT_ZERO * probability_gradient - bell * x * bell_gradient
}

/// `x` times the normal distribution's cumulative probability at `x`.
#[codelet(derivative = gelu_slope)]
pub fn gelu(x: f32) -> f32 {
    x * normal(x).0
}

#[codelet]
fn gelu_slope(x: f32, gradient: f32) -> f32 {
    let (below, bell) = normal(x);
    gradient * (x * DENSITY_AT_ZERO).mul_add(bell, below)
}

/// GELU's approximation by `tanh`.
#[codelet]
pub fn gelu_tanh(x: f32) -> f32 {
    const TWICE_ROOT_OF_TWO_OVER_PI: f32 = 1.595_769;
    x * (x * (x * x).mul_add(0.044_715, 1.0) * TWICE_ROOT_OF_TWO_OVER_PI).sigmoid()
}

/// `x * sigmoid(x)`.
#[codelet(derivative = silu_slope)]
pub fn silu(x: f32) -> f32 {
    x * x.sigmoid()
}

#[codelet]
fn silu_slope(x: f32, gradient: f32) -> f32 {
    let gate = x.sigmoid();
    gradient * gate * x.mul_add(1.0 - gate, 1.0)
}

/// `x` times a ramp from 0 at −3 to 1 at 3.
#[codelet]
pub fn hard_swish(x: f32) -> f32 {
    x * ((x + 3.0).clamp(0.0, 6.0) * (1.0 / 6.0))
}

#[cfg(test)]
mod tests {
    use tilewright_runtime::{Cpu, DType};

    use super::*;
    use crate::element::{Argument, Codelet, Value, trace};
    use crate::expr::{Expr, Function};
    use crate::strip::{Program, STRIP, Slot};

    /// An argument type that makes a call return the codelet's [`Function`] instead of running it.
    #[derive(Clone, Copy)]
    struct Quoted(Option<fn() -> Function>);

    impl Value for Quoted {
        type Handle = ();

        fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(_: [Argument<()>; I]) -> [Self; O] {
            [Self(Some(trace::<C, I, O>)); O]
        }
    }

    impl crate::element::Operand<Self> for Quoted {
        fn into_argument(self) -> Argument<()> {
            Argument::Varying(())
        }
    }

    impl<Other> crate::element::Join<Other> for Quoted {
        type Output = Self;
    }

    fn bits(cpu: Cpu, function: Function, inputs: usize) -> Vec<u32> {
        let inputs = vec![DType::F32; inputs];
        let outputs = vec![DType::F32; function.body.outputs.len()];
        let expr = Expr::new(&inputs, |builder, inputs| builder.call(function, inputs));
        let program = Program::new(&expr, &vec![(DType::F32, false); inputs.len()], &outputs);
        let mut scratch = vec![0u64; program.scratch_bytes() / size_of::<u64>()];
        let mut load = |input: usize, slot: Slot<'_>| {
            let Slot::Float(register) = slot else { unreachable!() };
            register.iter_mut().zip(0u16..).for_each(|(value, at)| *value = 9.0 * (f32::from(at) + input as f32).sin());
        };
        let mut machine = program.start(cpu, bytemuck::cast_slice_mut(&mut scratch), STRIP, &mut load).unwrap();
        machine.run(STRIP, &mut load).unwrap();
        let output = |index| match machine.output(index) {
            Slot::Float(register) => {
                register[..STRIP].iter().map(|value| if value.is_nan() { 0 } else { value.to_bits() }).collect()
            }
            Slot::Integer(_) => Vec::new(),
        };
        (0..outputs.len()).flat_map(output).collect()
    }

    #[test]
    fn vector_code_and_expressions_give_the_same_bits() {
        let x = Quoted(None);
        let codelets =
            [(gelu(x), 1), (gelu_slope(x, x), 2), (silu(x), 1), (adam(x, x, x, x, x, x, x, x, x, x, x).0, 11)];
        for (codelet, inputs) in codelets {
            let function = codelet.0.unwrap();
            assert!(function().native.is_some(), "this crate is built without debug assertions");
            for cpu in Cpu::all() {
                assert_eq!(bits(cpu, function(), inputs), bits(cpu, Function { native: None, ..function() }, inputs));
            }
        }
    }
}
