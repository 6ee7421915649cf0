//! Activations that were written in pieces. Each has a kernel that is faster than the pieces fused.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use tilewright_codelets::element::Traced;
use tilewright_codelets::expr::Binary::{Add, Div, Mul};
use tilewright_codelets::expr::Unary::{Erf, Sigmoid};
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
