//! `softmax(masks(scale · q kᵀ)) v` as one operation, which never stores the scores.

use tilewright_codelets::expr::{Binary, Comparison, Op};
use tilewright_runtime::{DType, Result};

use super::Site;
use super::term::Term;
use crate::graph::{Graph, Value};
use crate::ops::Primitive;
use crate::ops::attention::{Masking, Undefined};

/// No model has more between the scores and the softmax, and the search doubles with each.
const MAX_MASKS: usize = 3;

/// One step on the way from the scores to the softmax.
#[derive(Clone, Copy)]
enum Mask {
    /// `scores + term`.
    Added(MaskValue),
    /// The same while the scores have the shape of `sum`, as windows do that have a mask each.
    AddedInOtherShape { term: Value, sum: Value, scores: Value },
    /// The scores where `test` equals `shows`, and elsewhere the filler.
    Chosen { test: Value, shows: bool, filler: MaskValue },
}

#[derive(Clone, Copy)]
enum MaskValue {
    Tensor(Value),
    Number(f32),
}

impl MaskValue {
    fn of(term: Term<'_>) -> Option<Self> {
        term.tensor().map(Self::Tensor).or_else(|| Some(Self::Number(term.number()? as f32)))
    }

    fn as_f32(self, graph: &mut Graph) -> Result<Value> {
        match self {
            Self::Tensor(value) => graph.cast(value, DType::F32),
            Self::Number(number) => graph.fill(Op::Constant(number.to_bits()), DType::F32, &[]),
        }
    }
}

/// The two sides, if `term` is a product of matrices.
fn sides(term: Term<'_>) -> Option<[Term<'_>; 2]> {
    let (Primitive::Matmul { .. }, sides) = term.uncast().primitive()? else { return None };
    Some(sides)
}

/// The type that the sides are rounded to, if `term` is a product of matrices.
fn rounding(term: Term<'_>) -> Option<DType> {
    let (Primitive::Matmul { round }, [_, _]) = term.uncast().primitive()? else { return None };
    Some(round)
}

/// The scores, if `weights` is their softmax along the last axis.
fn scores_of(weights: Term<'_>) -> Option<Term<'_>> {
    let (Primitive::Softmax { axis, logarithm: false }, [scores]) = weights.primitive()? else { return None };
    (axis + 1 == weights.shape().len() && scores.shape() == weights.shape()).then_some(scores)
}

/// `weights` and `x`, if `term` is `if weights.is_nan() { 0 } else { x }`.
fn zero_where_nan(term: Term<'_>) -> Option<[Term<'_>; 2]> {
    let [test, zero, x] = term.from(Op::Select)?;
    let [weights, again] = test.negated()?.from(Op::Compare(Comparison::Equal))?;
    (weights == again && zero.is(0.0) && x.shape() == term.shape()).then_some([weights, x])
}

/// PyTorch exports its softmax for masked rows as `if softmax.is_nan() { 0 } else { softmax }`. Its gradient in such a
/// row is zero, but that of these pieces would be 0 · NaN. So the softmax is taken again, with zeros in those rows.
pub fn safe_softmax(site: &mut Site<'_>) -> Option<Value> {
    let [weights, _] = zero_where_nan(site.result()?).filter(|[weights, x]| weights == x)?;
    let [weights, scores] = [weights.tensor()?, scores_of(weights)?.tensor()?];
    let graph = &mut *site.graph;
    let dtype = graph.dtype(weights);
    let zero_in_those_rows = |graph: &mut Graph, x: Value| {
        graph.map_one(&[weights, x], dtype, |builder, inputs| {
            let is_number = builder.compare(Comparison::Equal, inputs[0], inputs[0]);
            let is_nan = builder.not(is_number);
            let zero = builder.constant(0.0);
            builder.select(is_nan, zero, inputs[1])
        })
    };
    let scores = zero_in_those_rows(graph, scores).ok()?;
    let again = graph.softmax(scores, graph.shape(scores).len() - 1, false).ok()?;
    zero_in_those_rows(graph, again).ok()
}

/// The softmax that `weights` are, and what they have in place of its NaN.
fn softmax_of(weights: Term<'_>) -> Option<(Term<'_>, Undefined)> {
    let Some([softmax, kept]) = zero_where_nan(weights) else { return Some((weights, Undefined::Nan)) };
    let is_safe = || Some(zero_where_nan(scores_of(kept)?)? == [softmax, scores_of(softmax)?]);
    (kept == softmax || is_safe()?).then_some((softmax, Undefined::Zero))
}

/// `inner` and the mask, if `scores` are `reshape(reshape(inner) + term)` and have the shape of `inner`.
fn added_in_other_shape(scores: Term<'_>) -> Option<(Term<'_>, Mask)> {
    let sum = Some(scores.unshaped()).filter(|&sum| sum != scores)?;
    sum.either(Binary::Add, |reshaped, term| {
        let inner = reshaped.unshaped();
        (reshaped.shape() == sum.shape() && inner.shape() == scores.shape()).then_some(())?;
        Some((inner, Mask::AddedInOtherShape { term: term.tensor()?, sum: sum.tensor()?, scores: scores.tensor()? }))
    })
}

/// The scaled product that `scores` come from, and the masks in the order in which they are applied.
fn unmasked(scores: Term<'_>, depth: usize) -> Option<(Term<'_>, Vec<Mask>)> {
    if sides(scores.unscaled().0).is_some() {
        return Some((scores, Vec::new()));
    }
    if let Some((inner, mask)) = added_in_other_shape(scores).filter(|_| depth < MAX_MASKS) {
        let (product, mut masks) = unmasked(inner, depth + 1)?;
        masks.push(mask);
        return Some((product, masks));
    }
    let chosen = |test: Term<'_>, shows, filler| {
        Some(Mask::Chosen { test: test.tensor()?, shows, filler: MaskValue::of(filler)? })
    };
    let added = |term| MaskValue::of(term).map(Mask::Added);
    let readings = match scores.from(Op::Select) {
        Some([test, then, otherwise]) => {
            [(then, chosen(test, true, otherwise)), (otherwise, chosen(test, false, then))]
        }
        None => scores.binary(Binary::Add).map(|[a, b]| [(a, added(b)), (b, added(a))])?,
    };
    let mut possible = readings.into_iter().filter(|(inner, _)| depth < MAX_MASKS && inner.shape() == scores.shape());
    possible.find_map(|(inner, mask)| {
        let (product, mut masks) = unmasked(inner, depth + 1)?;
        masks.push(mask?);
        Some((product, masks))
    })
}

/// Any chain of masks is `if condition { scores + term } else { term }`. A hidden score is replaced and not added to,
/// so neither a NaN nor a gradient passes it.
fn combined(graph: &mut Graph, masks: Vec<Mask>, undefined: Undefined) -> Result<Masking> {
    let mut term = None;
    let mut condition = None;
    for mask in masks {
        let mut add = |graph: &mut Graph, added: MaskValue| -> Result {
            let added = added.as_f32(graph)?;
            term = Some(term.map_or(Ok(added), |term| graph.binary(Binary::Add, term, added))?);
            Ok(())
        };
        match mask {
            Mask::Added(added) => add(graph, added)?,
            Mask::AddedInOtherShape { term, sum, scores } => {
                let [from, to] = [sum, scores].map(|value| graph.shape(value).to_vec());
                let added = graph.broadcast(term, &from).and_then(|whole| graph.reshape(whole, &to))?;
                add(graph, MaskValue::Tensor(added))?;
            }
            Mask::Chosen { test, shows, filler } => {
                let test = graph.cast(test, DType::Bool)?;
                let shown =
                    if shows { test } else { graph.map_one(&[test], DType::Bool, |builder, x| builder.not(x[0]))? };
                let so_far = term.map_or(MaskValue::Number(0.0), MaskValue::Tensor).as_f32(graph)?;
                let filler = filler.as_f32(graph)?;
                term = Some(graph.select(shown, so_far, filler)?);
                let both =
                    |earlier| graph.map_one(&[earlier, shown], DType::Bool, |builder, x| builder.both(x[0], x[1]));
                condition = Some(condition.map_or(Ok(shown), both)?);
            }
        }
    }
    Ok(Masking { mask: term, condition, undefined, ..Masking::default() })
}

pub fn attention(site: &mut Site<'_>) -> Option<Value> {
    let result = site.result()?;
    let [weights, values] = sides(result)?;
    let (softmax, undefined) = softmax_of(weights)?;
    let (scaled, masks) = unmasked(scores_of(softmax)?, 0)?;
    let (product, mut scale) = scaled.unscaled();
    let [queries, keys] = sides(product)?.map(|side| {
        let (side, factor) = side.unscaled();
        scale *= factor;
        side
    });
    let rank = result.shape().len();
    let has_same_batch =
        |side: &Term<'_>| side.shape().len() == rank && side.shape()[..rank - 2] == result.shape()[..rank - 2];
    if !matches!(rank, 3 | 4) || ![queries, keys, values, weights].iter().all(has_same_batch) {
        return None;
    }
    site.frees(softmax.home()).then_some(())?;

    let [queries, keys, values] = [queries.tensor()?, keys.tensor()?, values.tensor()?];
    let round = rounding(product).filter(|&round| rounding(result) == Some(round));
    let shape = result.shape().to_vec();
    let graph = &mut *site.graph;
    let keys = graph.transpose(keys).ok()?;
    let [q, k, v] = [queries, keys, values].map(|side| graph.unsqueeze(side, &[0][..4 - rank]).ok());
    let masking = Masking { round, ..combined(graph, masks, undefined).ok()? };
    let fused = graph.attention([q?, k?, v?], masking, Some(scale as f32)).ok()?;
    graph.reshape(fused, &shape).ok()
}
