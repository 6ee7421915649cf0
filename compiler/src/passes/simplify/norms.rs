//! Norms over the last axis that were written in pieces. The kernel reads each row once, and the pieces three times.

use tilewright_codelets::expr::Binary::{Add, Div, Mul, Sub};
use tilewright_codelets::expr::Unary::Sqrt;
use tilewright_codelets::reduce::Reduction;

use super::Site;
use super::term::Term;
use crate::graph::Value;
use crate::ops::Primitive;

/// `normalised(x) · weight`, unless that is the start of a layer norm.
pub fn rms_norm(site: &mut Site<'_>) -> Option<Value> {
    let (x, weight, epsilon, normal) = site.result()?.either(Mul, |normal, weight| {
        let (x, epsilon) = normalised(normal).filter(|(x, _)| centred(*x).is_none())?;
        Some((x.tensor()?, weight.tensor()?, epsilon, normal.home()))
    })?;
    site.frees(normal).then_some(())?;
    site.graph.norm_with_rows(x, weight, None, epsilon as f32).ok()
}

/// `normalised(x - mean(x)) · weight + bias`.
pub fn layer_norm(site: &mut Site<'_>) -> Option<Value> {
    let (x, [weight, bias], epsilon, normal) = site.result()?.either(Add, |scaled, bias| {
        scaled.either(Mul, |normal, weight| {
            let (deviations, epsilon) = normalised(normal)?;
            Some((centred(deviations)?.tensor()?, [weight.tensor()?, bias.tensor()?], epsilon, normal.home()))
        })
    })?;
    site.frees(normal).then_some(())?;
    site.graph.norm_with_rows(x, weight, Some(bias), epsilon as f32).ok()
}

/// `x` and epsilon, if `term` is `x / sqrt(mean(x · x) + epsilon)` or `x · (1 / sqrt(…))`.
fn normalised(term: Term<'_>) -> Option<(Term<'_>, f64)> {
    let by_inverse = |x, inverse| Term::binary(inverse, Div).filter(|[one, _]| one.is(1.0)).map(|[_, root]| [x, root]);
    let [x, root] = term.binary(Div).or_else(|| term.either(Mul, by_inverse))?;
    let (squares, epsilon) =
        root.unary(Sqrt)?.either(Add, |mean, epsilon| Some((averaged(mean)?, epsilon.number()?)))?;
    (squares.binary(Mul)? == [x, x] && squares.shape() == x.shape()).then_some((x, epsilon))
}

/// `x`, if `term` is `x - mean(x)`.
fn centred(term: Term<'_>) -> Option<Term<'_>> {
    let [x, mean] = term.binary(Sub)?;
    (averaged(mean)? == x).then_some(x)
}

/// `x`, if `mean` is its mean along the last axis, which it keeps with size 1.
fn averaged(mean: Term<'_>) -> Option<Term<'_>> {
    let [sum, count] = mean.unshaped().uncast().unshaped().binary(Div)?;
    let sum = sum.unshaped();
    let (Primitive::Reduce(Reduction::Sum, &[axis]), [x]) = sum.primitive()? else { return None };
    let (&columns, rows) = x.shape().split_last()?;
    let is_whole = axis == rows.len() && sum.shape() == rows && mean.shape() == [rows, &[1]].concat();
    (is_whole && count.number()? == columns as f64).then_some(x)
}
