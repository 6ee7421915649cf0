//! Reductions, running totals and softmax.

use tilewright_codelets::reduce::Reduction;

use super::prelude::*;

table! {
    n;
    "ReduceSum" => reduce(n, |x, axes| x.numeric()?.sum(axes)),
    "ReduceMean" => reduce(n, |x, axes| x.numeric()?.mean(axes)),
    "ReduceMax" => reduce(n, |x, axes| extreme(x, Reduction::Max, axes)),
    "ReduceMin" => reduce(n, |x, axes| extreme(x, Reduction::Min, axes)),
    "ReduceProd" => reduce(n, |x, axes| axes.iter().try_fold(x.numeric()?.widened()?, |x, &axis| product(x, axis))),
    "ReduceL1" => reduce(n, |x, axes| x.numeric()?.map(|x| x.abs())?.sum(axes)),
    "ReduceSumSquare" => reduce(n, |x, axes| x.numeric()?.widened()?.map(|x| x * x)?.sum(axes)),
    "ReduceL2" => reduce(n, |x, axes| p_norm(real(x)?, 2, |powers| powers.sum(axes))),
    "ReduceLogSum" => reduce(n, |x, axes| real(x)?.sum(axes)?.map(|sum| sum.ln())),
    "ReduceLogSumExp" => reduce(n, |x, axes| log_sum_exp(real(x)?, axes)),
    "ArgMax" => arg_extreme(n, false),
    "ArgMin" => arg_extreme(n, true),
    "Softmax" => by_rows(n, |x, axis| softmax(x, axis, false)),
    "LogSoftmax" => by_rows(n, |x, axis| softmax(x, axis, true)),
    "Hardmax" => hardmax(n),
    "CumSum" => running(n, n.input(1)?.one_integer()?, 0.0, |a, b| a + b),
    "CumProd" => running(n, n.input(1)?.one_integer()?, 1.0, |a, b| a * b),
    "LogCumSumExp" => log_cum_sum_exp(n),
}

fn hardmax<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    by_rows(n, |x, axis| {
        let winners = x.then(|graph, x| graph.arg_extreme(x, axis, false))?.unsqueeze(axis)?;
        map([x.importer.iota(x.size(axis), x.rank() - 1 - axis)?, winners], x.dtype(), |[position, winner]| {
            position.eq(winner)
        })
    })
}

fn log_cum_sum_exp<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    n.input(0)?.float()?;
    running(n, n.int("axis", 0)?, f64::NEG_INFINITY, |a, b| {
        // A tie takes one whole side. Sharing it between `max` and `min` would lose the second derivative.
        let most = a.lt(b).select(b, a);
        let least = a.lt(b).select(a, b);
        a.max(b).is_finite().select(most + (least - most).exp().ln_1p(), a.max(b))
    })
}

/// Casts to floats for arithmetic. Integers become `f64`, which loses least.
fn real(x: Tensor<'_>) -> Result<Tensor<'_>> {
    if x.numeric()?.dtype().is_float() { x.widened() } else { x.cast(DType::F64) }
}

fn reduce<'a>(n: &Node<'a>, keeping: impl FnOnce(Tensor<'a>, &[usize]) -> Result<Tensor<'a>>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let axes = match n.setting("axes", 1)?.unwrap_or_default() {
        none if none.is_empty() && !n.flag("noop_with_empty_axes", false)? => (0..x.rank()).collect(),
        axes => distinct_axes(&axes, x.rank())?,
    };
    dropping(n, keeping(x, &axes)?.cast(x.dtype())?, &axes)
}

fn dropping<'a>(n: &Node<'a>, result: Tensor<'a>, axes: &[usize]) -> Result<Tensor<'a>> {
    let keeps = n.flag("keepdims", true)?;
    result.reshape(&Vec::from_iter(
        (0..result.rank()).filter(|axis| keeps || !axes.contains(axis)).map(|axis| result.size(axis)),
    ))
}

/// The maximum or the minimum over `axes`. That of an empty axis is the opposite end of the type's range.
pub(super) fn extreme<'a>(x: Tensor<'a>, reduction: Reduction, axes: &[usize]) -> Result<Tensor<'a>> {
    let end = usize::from(reduction == Reduction::Min);
    let nothing = match x.dtype() {
        DType::Bool => end as f64,
        dtype if dtype.is_integer() => dtype.bounds()[end] as f64,
        _ => [f64::NEG_INFINITY, f64::INFINITY][end],
    };
    axes.iter()
        .try_fold(x, |x, &axis| x.pad_with(axis, [usize::from(x.size(axis) == 0), 0], nothing))?
        .reduce(reduction, axes)
}

/// The product along `axis`. Its two halves are multiplied until one element is left, so the gradient needs no division.
fn product(mut x: Tensor<'_>, axis: usize) -> Result<Tensor<'_>> {
    while x.size(axis) != 1 {
        let half = x.size(axis).div_ceil(2).max(1);
        let even = x.pad_with(axis, [0, 2 * half - x.size(axis)], 1.0)?;
        x = even.slice(axis, 0..half)?.zip(even.slice(axis, half..2 * half)?, |a, b| a * b)?;
    }
    Ok(x)
}

/// The `p`-th root of what `sum` makes of the `p`-th powers.
pub(super) fn p_norm<'a>(
    x: Tensor<'a>,
    p: usize,
    sum: impl FnOnce(Tensor<'a>) -> Result<Tensor<'a>>,
) -> Result<Tensor<'a>> {
    match p {
        1 => sum(x.map(|x| x.abs())?),
        // The norm of zeros has the gradient zero, as in PyTorch.
        2 => sum(x.map(|x| x * x)?)?.map(|sum| (!sum).select(sum.number(0.0), sum.sqrt())),
        _ => sum(x.map(|x| x.abs().pow(p as f64))?)?.map(|sum| sum.pow(1.0 / p as f64)),
    }
}

fn log_sum_exp<'a>(x: Tensor<'a>, axes: &[usize]) -> Result<Tensor<'a>> {
    let shift = extreme(x, Reduction::Max, axes)?
        .map(|most| most.is_finite().select(most, 0.0))?
        .then(|graph, most| graph.detach(most))?;
    x.zip(shift, |x, shift| (x - shift).exp())?.sum(axes)?.zip(shift, |sum, shift| sum.ln() + shift)
}

fn arg_extreme<'a>(n: &Node<'a>, smallest: bool) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let takes_last = n.flag("select_last_index", false)?;
    let axis = x.axis(n.int("axis", 0)?)?;
    let first = if takes_last { x.flip(axis)? } else { x }.then(|graph, x| graph.arg_extreme(x, axis, smallest))?;
    let last = x.size(axis) as f64 - 1.0;
    dropping(
        n,
        map([first], DType::I64, |[first]| if takes_last { last - first } else { first })?.unsqueeze(axis)?,
        &[axis],
    )
}

/// Before opset 13, a row is all axes from `axis` on.
fn by_rows<'a>(n: &Node<'a>, work: impl FnOnce(Tensor<'a>, usize) -> Result<Tensor<'a>>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?;
    let axis = x.axis(n.int("axis", if n.opset < 13 { 1 } else { -1 })?)?;
    work(if n.opset < 13 { x.merge(axis..x.rank())? } else { x }, axis)?.reshape(&x.shape())
}

pub(super) fn softmax(x: Tensor<'_>, axis: usize, logarithm: bool) -> Result<Tensor<'_>> {
    if x.dtype() != DType::F64 {
        return if x.dtype().is_fp8() { x.widened()? } else { x }.then(|graph, x| graph.softmax(x, axis, logarithm));
    }
    let below = x.zip(extreme(x, Reduction::Max, &[axis])?, |x, most| x - most)?;
    below.zip(below.map(|x| x.exp())?.sum(&[axis])?, |x, sum| if logarithm { x - sum.ln() } else { x.exp() / sum })
}

/// A running total along `axis`, by Hillis and Steele's parallel scan: each pass combines every element with the one
/// twice as far back as the last pass did. `nothing` is the identity of `combine`.
fn running<'a>(
    n: &Node<'a>,
    axis: i64,
    nothing: f64,
    combine: for<'b> fn(Term<'b>, Term<'b>) -> Term<'b>,
) -> Result<Tensor<'a>> {
    let x = n.input(0)?.numeric()?;
    let is_reversed = n.flag("reverse", false)?;
    let axis = x.axis(axis)?;
    let size = x.size(axis);
    let shifted = |x: Tensor<'a>, by: usize| match is_reversed {
        true => x.slice(axis, by..size)?.pad_with(axis, [0, by], nothing),
        false => x.slice(axis, 0..size - by)?.pad_with(axis, [by, 0], nothing),
    };
    let first = shifted(x.widened()?, usize::from(n.flag("exclusive", false)?).min(size))?;
    let mut distances = (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size);
    distances.try_fold(first, |totals, distance| totals.zip(shifted(totals, distance)?, combine))?.cast(x.dtype())
}
