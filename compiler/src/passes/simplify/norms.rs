//! Norms and softmaxes that were written in pieces. A kernel reads each row once, and the pieces three times.

use tilewright_codelets::expr::Binary::{Add, Div, Mul, Pow, Sub};
use tilewright_codelets::expr::Op;
use tilewright_codelets::expr::Unary::{Exp, Ln, Sqrt};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::DType;

use super::Site;
use super::term::Term;
use crate::graph::Value;
use crate::ops::{Primitive, replaced};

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

/// A norm that lacks its weight or its bias, unless the next node may add one.
pub fn without_parameters(site: &mut Site<'_>) -> Option<Value> {
    let result = site.result()?;
    let weighted = result.either(Mul, |normal, weight| Some((normalised(normal)?, weight.tensor()?, normal.home())));
    let ((rows, epsilon), weight) = match weighted {
        Some((found, weight, normal)) => (site.frees(normal).then_some(found)?, Some(weight)),
        None => (normalised(result)?, None),
    };
    let is_centred = centred(rows).is_some();
    let x = centred(rows).unwrap_or(rows).tensor()?;
    let next = if weight.is_some() { Add } else { Mul };
    (!site.meets_a_row(next) && site.frees(divisor(result)?.home())).then_some(())?;
    let mut constant = |number: f32| site.graph.fill(Op::Constant(number.to_bits()), DType::F32, &[]).ok();
    // Adding -0 changes no number, not even a zero.
    let (weight, bias) = (weight.or_else(|| constant(1.0))?, if is_centred { Some(constant(-0.0)?) } else { None });
    site.graph.norm_with_rows(x, weight, bias, epsilon as f32).ok()
}

/// The root that a norm divides by, whether a weight follows or not.
fn divisor(norm: Term<'_>) -> Option<Term<'_>> {
    let root = |normal| quotient(normal).map(|[_, root]| root).filter(|root| root.unary(Sqrt).is_some());
    root(norm).or_else(|| norm.either(Mul, |normal, _| root(normal)))
}

/// `e / sum(e)` with `e = exp(x - max(x))`, along any axis.
pub fn softmax(site: &mut Site<'_>) -> Option<Value> {
    let [powers, sum] = quotient(site.result()?)?;
    let (x, axis) = shifted(powers.unary(Exp)?)?;
    (reduced(sum, Reduction::Sum)? == (powers, axis) && site.frees(powers.home())).then_some(())?;
    site.graph.softmax(x, axis, false).ok()
}

/// `s - ln(sum(exp(s)))` with `s = x - max(x)`.
pub fn log_softmax(site: &mut Site<'_>) -> Option<Value> {
    let [logits, total] = site.result()?.binary(Sub)?;
    let (x, axis) = shifted(logits)?;
    let (powers, own_axis) = reduced(total.unary(Ln)?, Reduction::Sum)?;
    (own_axis == axis && powers.unary(Exp)? == logits && site.frees(powers.home())).then_some(())?;
    site.graph.softmax(x, axis, true).ok()
}

/// `x` and the axis, if `term` is `x - max(x)`.
fn shifted(term: Term<'_>) -> Option<(Value, usize)> {
    let [x, largest] = term.binary(Sub)?;
    let (own, axis) = reduced(largest.from(Op::Detach).map_or(largest, |[largest]| largest), Reduction::Max)?;
    (own == x).then_some((x.tensor()?, axis))
}

/// `x` and the axis, if `term` is this reduction of `x` along one axis, which it keeps with size 1.
fn reduced(term: Term<'_>, reduction: Reduction) -> Option<(Term<'_>, usize)> {
    let (Primitive::Reduce(own, &[axis]), [x]) = term.unshaped().uncast().unshaped().primitive()? else { return None };
    (own == reduction && term.shape() == replaced(x.shape(), axis, 1)).then_some((x, axis))
}

/// `a` and `b`, if `term` is `a / b` or `a · (1 / b)`.
fn quotient(term: Term<'_>) -> Option<[Term<'_>; 2]> {
    let by_inverse = |a, inverse| Term::binary(inverse, Div).filter(|[one, _]| one.is(1.0)).map(|[_, b]| [a, b]);
    term.binary(Div).or_else(|| term.either(Mul, by_inverse))
}

/// `x` and epsilon, if `term` is `x / sqrt(mean(x · x) + epsilon)` or `x · (1 / sqrt(…))`.
fn normalised(term: Term<'_>) -> Option<(Term<'_>, f64)> {
    let [x, root] = quotient(term)?;
    let (squares, epsilon) =
        root.unary(Sqrt)?.either(Add, |mean, epsilon| Some((averaged(mean)?, epsilon.number()?)))?;
    let is_square =
        squares.binary(Mul) == Some([x, x]) || squares.binary(Pow).is_some_and(|[own, two]| own == x && two.is(2.0));
    (is_square && squares.shape() == x.shape()).then_some((x, epsilon))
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
