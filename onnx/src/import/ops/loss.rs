//! The losses of a classifier.

use super::index::gather_elements;
use super::prelude::*;
use super::reduce::softmax;

table! {
    n;
    "NegativeLogLikelihoodLoss" => loss(n, n.input(0)?.float()?.at_least(2)?),
    "SoftmaxCrossEntropyLoss" => softmax_cross_entropy(n),
}

fn softmax_cross_entropy<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let logits = n.input(0)?.float()?.at_least(2)?;
    let logarithms = softmax(logits.widened()?, 1, true)?;
    Ok(vec![loss(n, logarithms)?, logarithms.cast(logits.dtype())?])
}

fn loss<'a>(n: &Node<'a>, logarithms: Tensor<'a>) -> Result<Tensor<'a>> {
    let shape = logarithms.shape();
    let ignored = n.maybe_int("ignore_index")?;
    let dtype = computed(logarithms.dtype());
    let labels = n.input(1)?.integer()?.shaped(&[&shape[..1], &shape[2..]].concat())?;
    let counts =
        map([labels], DType::Bool, |[label]| !ignored.map_or(label.lt(label), |ignored| label.eq(ignored as f64)))?;
    // A negative label does not count from the end, so it is moved to where the gather refuses it.
    let labels = map([labels, counts], DType::I64, |[label, counts]| {
        let label = label.to(DType::I64);
        counts.select(label.lt(0.0).select(label - shape[1] as f64, label), 0.0)
    })?;
    let weights = match n.optional(2)? {
        Some(weights) => weights.float()?.shaped(&shape[1..2])?.gather(0, labels)?,
        None => n.importer.full(dtype, &[], 1.0)?,
    };
    let weights = map([weights, counts], dtype, |[weight, counts]| counts.select(weight, 0.0))?;
    let picked = gather_elements(logarithms, 1, labels.unsqueeze(1)?)?.at(1, 0)?;
    let losses =
        map([picked, weights, counts], dtype, |[picked, weight, counts]| counts.select(-picked * weight, 0.0))?;
    let total = |terms: Tensor<'a>| terms.sum(&Vec::from_iter(0..terms.rank()))?.scalar();
    match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => total(losses)?.zip(total(weights)?, |loss, weight| loss / weight)?,
        "sum" => total(losses)?,
        _ => losses,
    }
    .cast(n.input(0)?.dtype())
}
