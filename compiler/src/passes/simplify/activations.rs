//! Activations that were written in pieces. Each has a kernel that is faster than the pieces fused.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use tilewright_codelets::element::Traced;
use tilewright_codelets::expr::Binary::{Add, Div, Minimum, Mul};
use tilewright_codelets::expr::Unary::{self, Erf, Relu, Sigmoid, Tanh};
use tilewright_codelets::library;

use super::Site;
use super::term::{Term, is_near};
use crate::graph::Value;

/// The codelet `function` of `x`, in the type of the node's result.
fn applied(site: &mut Site<'_>, x: Value, function: for<'a, 'b> fn(Traced<'a, 'b>) -> Traced<'a, 'b>) -> Option<Value> {
    let dtype = site.graph.dtype(site.value());
    site.graph.map_one(&[x], dtype, |builder, x| Traced::run(builder, [x[0]], |[x]| [function(x)])[0]).ok()
}

/// `x`, if the node is `x · ½ · (1 + gate(y))` with the factors in any order, `fits(y, x)`, and nothing else needs the gate.
fn half_gated(site: &Site<'_>, gate: Unary, fits: for<'a> fn(Term<'a>, Term<'a>) -> bool) -> Option<Value> {
    let (x, gated) = site.result()?.either(Mul, |pair, third| {
        let [first, second] = pair.binary(Mul)?;
        let factors = [first, second, third];
        let one_plus_gate =
            |sum| Term::either(sum, Add, |gated, one| gated.unary(gate).filter(|_| one.is(1.0)).zip(Some(gated)));
        let (y, gated) = factors.into_iter().find_map(one_plus_gate)?;
        let x = factors.into_iter().find(|&x| fits(y, x))?;
        factors.iter().any(|half| *half != x && half.is(0.5)).then_some((x.tensor()?, gated.home()))
    })?;
    site.frees(gated).then_some(x)
}

/// `x · ½ · (1 + erf(x / √2))`.
pub fn gelu(site: &mut Site<'_>) -> Option<Value> {
    let x = half_gated(site, Erf, |y, x| {
        y.binary(Div).is_some_and(|[own, root]| own == x && root.is(SQRT_2))
            || y.either(Mul, |own, factor| (own == x && factor.is(FRAC_1_SQRT_2)).then_some(())).is_some()
    })?;
    applied(site, x, |x| library::gelu(x))
}

/// `x · ½ · (1 + tanh(√(2/π) (x + 0.044715 x³)))`, with the polynomial in any form.
pub fn gelu_tanh(site: &mut Site<'_>) -> Option<Value> {
    let x = half_gated(site, Tanh, |y, x| {
        let expected = [0.0, 1.0, 0.0, 0.044_715].map(|factor| factor * FRAC_2_PI.sqrt());
        cubic(y, x, 0).is_some_and(|own| are_near(own, expected))
    })?;
    applied(site, x, |x| library::gelu_tanh(x))
}

/// `x · sigmoid(x)`.
pub fn silu(site: &mut Site<'_>) -> Option<Value> {
    let (x, gate) =
        site.result()?.either(Mul, |x, gate| (gate.unary(Sigmoid)? == x).then_some((x.tensor()?, gate.home())))?;
    site.frees(gate).then_some(())?;
    applied(site, x, |x| library::silu(x))
}

/// `x · clamp(x + 3, 0, 6) / 6`, wherever the division is.
pub fn hard_swish(site: &mut Site<'_>) -> Option<Value> {
    let (product, outer) = site.result()?.unscaled();
    let (x, ramp) = product.either(Mul, |x, gate| {
        let (gate, inner) = gate.unscaled();
        let [ramp, top] = gate.binary(Minimum)?;
        let (line, top) = (cubic(ramp.unary(Relu)?, x, 0)?, top.number().filter(|&top| top > 0.0)?);
        let is_hard_swish =
            are_near(line.map(|factor| factor / top), [0.5, 1.0 / 6.0, 0.0, 0.0]) && is_near(top * inner * outer, 1.0);
        is_hard_swish.then_some((x.tensor()?, ramp.home()))
    })?;
    (ramp == site.value() || site.frees(ramp)).then_some(())?;
    applied(site, x, |x| library::hard_swish(x))
}

fn are_near(own: [f64; 4], expected: [f64; 4]) -> bool {
    own.into_iter().zip(expected).all(|(own, expected)| is_near(own, expected))
}

/// The coefficients of `term`, from the constant one up, if it is a polynomial in `x` of at most the third degree.
fn cubic(term: Term<'_>, x: Term<'_>, depth: usize) -> Option<[f64; 4]> {
    /// No form of these polynomials is deeper, and the search doubles with each level.
    const MAX_DEPTH: usize = 6;
    let sides = |op| {
        let [a, b] = term.binary(op).filter(|_| depth < MAX_DEPTH)?;
        Some([cubic(a, x, depth + 1)?, cubic(b, x, depth + 1)?])
    };
    if term == x {
        Some([0.0, 1.0, 0.0, 0.0])
    } else if let Some([a, b]) = sides(Add) {
        Some(std::array::from_fn(|power| a[power] + b[power]))
    } else if let Some([a, b]) = sides(Mul) {
        let mut product = [0.0; 7];
        (0..4).for_each(|i| (0..4).for_each(|j| product[i + j] += a[i] * b[j]));
        product.first_chunk().copied().filter(|_| product[4..] == [0.0; 3])
    } else if let Some([a, [divisor, 0.0, 0.0, 0.0]]) = sides(Div) {
        Some(a.map(|factor| factor / divisor))
    } else {
        Some([term.number()?, 0.0, 0.0, 0.0])
    }
}
