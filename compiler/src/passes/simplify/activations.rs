//! Activations that were written in pieces. Each has a kernel that is faster than the pieces fused.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use tilewright_codelets::element::Traced;
use tilewright_codelets::expr::Binary::{Add, Div, Minimum, Mul};
use tilewright_codelets::expr::Unary::{Erf, Relu, Sigmoid, Tanh};
use tilewright_codelets::library;

use super::Site;
use super::term::Term;
use crate::graph::Value;

/// `x · ½ · (1 + erf(x / √2))`, with the factors in any order.
pub fn gelu(site: &mut Site<'_>) -> Option<Value> {
    let (x, erf) = site.result()?.either(Mul, |pair, third| {
        let [first, second] = pair.binary(Mul)?;
        let factors = [first, second, third];
        let (x, erf) = factors.iter().find_map(|&factor| one_plus_erf(factor))?;
        let is_whole = factors.contains(&x) && factors.iter().any(|half| *half != x && half.is(0.5));
        is_whole.then_some((x.tensor()?, erf.home()))
    })?;
    let dtype = site.graph.dtype(site.value());
    site.frees(erf).then_some(())?;
    site.graph.map_one(&[x], dtype, |builder, x| Traced::run(builder, [x[0]], |[x]| [library::gelu(x)])[0]).ok()
}

/// `x` and the error function, if `sum` is `1 + erf(x / √2)`.
fn one_plus_erf(sum: Term<'_>) -> Option<(Term<'_>, Term<'_>)> {
    let erf = sum.either(Add, |erf, one| (erf.unary(Erf).is_some() && one.is(1.0)).then_some(erf))?;
    let scaled = erf.unary(Erf)?;
    let quotient = scaled.binary(Div).filter(|[_, root]| root.is(SQRT_2)).map(|[x, _]| x);
    let x = quotient.or_else(|| scaled.either(Mul, |x, factor| factor.is(FRAC_1_SQRT_2).then_some(x)))?;
    Some((x, erf))
}

/// `x · sigmoid(x)`.
pub fn silu(site: &mut Site<'_>) -> Option<Value> {
    let (x, gate) =
        site.result()?.either(Mul, |x, gate| (gate.unary(Sigmoid)? == x).then_some((x.tensor()?, gate.home())))?;
    let dtype = site.graph.dtype(site.value());
    site.frees(gate).then_some(())?;
    site.graph.map_one(&[x], dtype, |builder, x| Traced::run(builder, [x[0]], |[x]| [library::silu(x)])[0]).ok()
}

/// `x · ½ · (1 + tanh(√(2/π) (x + 0.044715 x³)))`, with the factors in any order and the polynomial in any form.
pub fn gelu_tanh(site: &mut Site<'_>) -> Option<Value> {
    let (x, tanh) = site.result()?.either(Mul, |pair, third| {
        let [first, second] = pair.binary(Mul)?;
        let factors = [first, second, third];
        let one_plus_tanh =
            |sum| Term::either(sum, Add, |tanh, one| tanh.unary(Tanh).filter(|_| one.is(1.0)).zip(Some(tanh)));
        let (argument, tanh) = factors.into_iter().find_map(one_plus_tanh)?;
        let expected = [0.0, 1.0, 0.0, 0.044_715].map(|factor| factor * FRAC_2_PI.sqrt());
        let x = factors.into_iter().find(|&x| cubic(argument, x, 0).is_some_and(|own| are_near(own, expected)))?;
        factors.iter().any(|half| *half != x && half.is(0.5)).then_some((x.tensor()?, tanh.home()))
    })?;
    let dtype = site.graph.dtype(site.value());
    site.frees(tanh).then_some(())?;
    site.graph.map_one(&[x], dtype, |builder, x| Traced::run(builder, [x[0]], |[x]| [library::gelu_tanh(x)])[0]).ok()
}

/// `x · clamp(x + 3, 0, 6) / 6`, wherever the division is.
pub fn hard_swish(site: &mut Site<'_>) -> Option<Value> {
    let (product, outer) = site.result()?.unscaled();
    let (x, ramp) = product.either(Mul, |x, gate| {
        let (gate, inner) = gate.unscaled();
        let [ramp, top] = gate.binary(Minimum)?;
        let (line, top) = (cubic(ramp.unary(Relu)?, x, 0)?, top.number().filter(|&top| top > 0.0)?);
        let is_hard_swish = are_near(line.map(|factor| factor / top), [0.5, 1.0 / 6.0, 0.0, 0.0])
            && are_near([top * inner * outer], [1.0]);
        is_hard_swish.then_some((x.tensor()?, ramp.home()))
    })?;
    let dtype = site.graph.dtype(site.value());
    (ramp == site.value() || site.frees(ramp)).then_some(())?;
    site.graph.map_one(&[x], dtype, |builder, x| Traced::run(builder, [x[0]], |[x]| [library::hard_swish(x)])[0]).ok()
}

/// Within the rounding of a few constants of `f32`.
fn are_near<const N: usize>(own: [f64; N], expected: [f64; N]) -> bool {
    own.iter().zip(expected).all(|(own, expected)| (own - expected).abs() <= expected.abs() * 4e-7)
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
