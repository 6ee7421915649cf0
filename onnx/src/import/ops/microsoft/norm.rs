//! Layer norms of a sum: of a residual connection, or of embeddings.

use super::fused::biased;
use crate::import::ops::prelude::*;

table! {
    n;
    "SkipLayerNormalization" => skip_norm(n, true),
    "SkipSimplifiedLayerNormalization" => skip_norm(n, false),
    "EmbedLayerNormalization" => embed_norm(n),
}

const EPSILON: f32 = 1e-12;

/// Layer norm over the last axis if there is a `shift`, and otherwise RMS norm.
fn normalised<'a>(n: &Node<'a>, x: Tensor<'a>, scale: Tensor<'a>, shift: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
    let columns = [x.size(x.rank() - 1)];
    let row = |parameter: Tensor<'a>| parameter.float()?.shaped(&columns).map(|row| row.value);
    let scale = row(scale)?;
    let shift = shift.map(row).transpose()?;
    let epsilon = n.float("epsilon", EPSILON)? as f32;
    x.then(|graph, x| graph.norm_with_rows(x, scale, shift, epsilon))
}

/// Gives the norm, each row's mean and inverse deviation, and the sum before the norm.
fn skip_norm<'a>(n: &Node<'a>, centres: bool) -> Result<Vec<Item>> {
    let [x, skip] = n.alike()?;
    let last = x.at_least(1)?.rank() - 1;
    // The bias comes first, so that it and the residual both fit the epilogue of the product that gives `x`.
    let bias = n.optional(if centres { 4 } else { 3 })?;
    let sum = biased(x, bias)?.zip(skip.broadcast(&x.shape())?, |x, skip| x + skip)?;
    let zeros = || n.importer.full(x.dtype(), &[x.size(last)], 0.0);
    let shift = if centres { Some(n.optional(3)?.map_or_else(zeros, Ok)?) } else { None };
    let y = normalised(n, sum, n.input(2)?, shift)?.cast(x.dtype())?;

    let mut statistics = [Item::Absent, Item::Absent];
    if n.gives(1) || n.gives(2) {
        let epsilon = n.float("epsilon", EPSILON)?;
        let mean = sum.mean(&[last])?;
        let mean = if centres { mean } else { n.importer.full(mean.dtype(), &mean.shape(), 0.0)? };
        let variance = sum.zip(mean, |x, mean| (x - mean) * (x - mean))?.mean(&[last])?;
        let inverse = variance.map(|variance| 1.0 / (variance + epsilon).sqrt())?;
        statistics = [mean, inverse].map(|statistic| Item::Tensor(statistic.value));
    }
    let [mean, inverse] = statistics;
    Ok(vec![Item::Tensor(y.value), mean, inverse, Item::Tensor(sum.cast(x.dtype())?.value)])
}

/// The rows of a matrix. Unlike `Gather`, it takes a negative index for an error.
pub(super) fn look_up<'a>(table: Tensor<'a>, indices: Tensor<'a>) -> Result<Tensor<'a>> {
    table.float()?.dims::<2>()?;
    table.then(|graph, table| graph.gather(table, 0, indices.value))
}

/// Gives the norm, each sample's number of tokens, and the sum before the norm.
pub(super) fn embed_norm<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let tokens = n.input(0)?;
    let [batch, length] = tokens.dims()?;
    let words = look_up(n.input(2)?, tokens)?;
    let places = match (n.input(3)?, n.optional(8)?) {
        (table, Some(positions)) => look_up(table, positions.broadcast(&[batch, length])?)?,
        (table, None) => match table.dims()? {
            [rows, _] if rows < length => fail!(Graph, "there are {length} tokens, but only {rows} positions"),
            _ => table.slice(0, 0..length)?,
        },
    };
    let segments = match (n.optional(1)?, n.optional(4)?) {
        (Some(segments), Some(table)) => Some(look_up(table, segments.shaped(&[batch, length])?)?),
        (None, None) => None,
        _ => fail!(Graph, "it must have both the segments and their embeddings, or neither"),
    };
    let mut sum = words.widened()?;
    for term in std::iter::once(places).chain(segments) {
        let width = term.size(term.rank() - 1);
        if width != words.size(2) {
            fail!(Graph, "the words' embeddings have {} columns, but another table has {width}", words.size(2));
        }
        sum = sum.zip(term.like(words)?, |sum, term| sum + term)?;
    }
    let lengths = match n.optional(7)? {
        Some(mask) => map([mask.integer()?.shaped(&[batch, length])?], DType::I32, |[mask]| mask.eq(1.0))?
            .sum(&[1])?
            .reshape(&[batch])?
            .cast(DType::I32)?,
        None => n.importer.full(DType::I32, &[batch], 0.0)?,
    };
    let y = normalised(n, sum, n.input(5)?, Some(n.input(6)?))?;
    Ok(vec![y.cast(words.dtype())?, lengths, sum.cast(words.dtype())?])
}
