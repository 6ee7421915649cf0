//! `softmax(masks(scale · q kᵀ)) v` as one operation.

use tilewright_compiler::ops::attention::{Masking, Undefined};
use tilewright_runtime::{DType, Result};

use crate::import::Tensor;
use crate::import::ops::{fused_attention, softmax};

/// No model has more between the scores and the softmax, and the search doubles with each.
const MAX_MASKS: usize = 3;

/// One step on the way from the scores to the softmax.
#[derive(Clone, Copy)]
enum Mask<'a> {
    /// `scores + term`.
    Added(Tensor<'a>),
    /// The scores where `test` equals `shows`, and elsewhere the filler.
    Chosen { test: Tensor<'a>, shows: bool, filler: Tensor<'a> },
}

/// The scaled product that `scores` come from, and the masks in the order in which they are applied.
fn unmasked(scores: Tensor<'_>, depth: usize) -> Option<(Tensor<'_>, Vec<Mask<'_>>)> {
    if scores.unscaled().0.from::<2>("MatMul").is_some() {
        return Some((scores, Vec::new()));
    }
    let readings = match scores.from("Where") {
        Some([test, then, otherwise]) => [
            (then, Mask::Chosen { test, shows: true, filler: otherwise }),
            (otherwise, Mask::Chosen { test, shows: false, filler: then }),
        ],
        None => scores.from("Add").map(|[a, b]| [(a, Mask::Added(b)), (b, Mask::Added(a))])?,
    };
    let mut possible = readings.into_iter().filter(|(inner, _)| depth < MAX_MASKS && inner.shape() == scores.shape());
    possible.find_map(|(inner, mask)| {
        let (product, mut masks) = unmasked(inner, depth + 1)?;
        masks.push(mask);
        Some((product, masks))
    })
}

/// Any chain of masks is `Where(condition, scores + term, term)`. A hidden score is replaced and not added to, so
/// neither a NaN nor a gradient passes it.
fn combined(masks: Vec<Mask<'_>>, undefined: Undefined) -> Result<Masking> {
    let mut term: Option<Tensor<'_>> = None;
    let mut condition: Option<Tensor<'_>> = None;
    for mask in masks {
        match mask {
            Mask::Added(added) => {
                term = Some(term.map_or_else(|| added.widened(), |term| term.zip(added, |a, b| a + b))?);
            }
            Mask::Chosen { test, shows, filler } => {
                let shown = if shows { test } else { test.map(|test| !test)? };
                let so_far = term.map_or_else(|| test.importer.full(DType::F32, &[], 0.0), Ok)?;
                term = Some(shown.select(so_far, filler.widened()?)?);
                condition = Some(condition.map_or(Ok(shown), |earlier| earlier.zip(shown, |a, b| a & b))?);
            }
        }
    }
    let [mask, condition] = [term, condition].map(|tensor| tensor.map(|tensor| tensor.value));
    Ok(Masking { mask, condition, is_causal: false, undefined })
}

/// `weights`, if `result` is `Where(IsNaN(weights), 0, weights)`.
fn without_nan(result: Tensor<'_>) -> Option<Tensor<'_>> {
    let [test, zero, weights] = result.from("Where")?;
    (test.from("IsNaN")? == [weights] && zero.is(0.0) && weights.shape() == result.shape()).then_some(weights)
}

/// PyTorch writes its softmax for masked rows as `Where(IsNaN(softmax), 0, softmax)`. Its gradient in such a row is
/// zero, but that of these pieces would be 0 · NaN. So the softmax is taken again, with zeros in those rows.
pub(super) fn safe_softmax(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    let weights = without_nan(result)?;
    let [scores] = weights.from("Softmax")?;
    let zero_in_those_rows = |x| Tensor::zip(x, weights, |x, weight| (!weight.is_nan()).select(x, 0.0));
    Some(zero_in_those_rows(scores).and_then(|scores| zero_in_those_rows(softmax(scores, scores.rank() - 1, false)?)))
}

pub(super) fn attention(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    let [weights, values] = result.from("MatMul")?;
    let (weights, undefined) = without_nan(weights).map_or((weights, Undefined::Nan), |inner| (inner, Undefined::Zero));
    let [scores] = weights.from("Softmax")?;
    let (scaled, masks) = unmasked(scores, 0)?;
    let (product, mut scale) = scaled.unscaled();
    let [queries, keys] = product.from("MatMul")?.map(|side| {
        let (side, factor) = side.unscaled();
        scale *= factor;
        side
    });
    let shape = weights.shape();
    let rank = shape.len();
    let has_same_batch = |side: &Tensor<'_>| side.rank() == rank && side.shape()[..rank - 2] == shape[..rank - 2];
    if !matches!(rank, 3 | 4) || ![queries, keys, values].iter().all(has_same_batch) {
        return None;
    }
    let fused = || {
        let [q, k, v] = [queries, keys.transpose()?, values].map(|side| side.regroup(0..0, &vec![1; 4 - rank]));
        fused_attention([q?, k?, v?], combined(masks, undefined)?, scale)?.reshape(&result.shape())
    };
    Some(fused())
}
