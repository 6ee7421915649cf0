//! Picking elements by their positions.

use super::prelude::*;
use crate::import::Importer;

table! {
    n;
    "Gather" => gather(n),
    "GatherElements" => n.input(0).and_then(|x| gather_elements(x, x.axis(n.int("axis", 0)?)?, n.input(1)?)),
    "GatherND" => gather_nd(n),
    "OneHot" => one_hot(n),
    "TopK" => top_k(n),
    "ReverseSequence" => reverse_sequence(n),
    "NonZero" => non_zero(n),
    "Compress" => compress(n),
    "NonMaxSuppression" | "Unique" => sized_by_data::<Item>(n.importer),
}

/// One constant index needs no copy: the result is a view.
fn gather<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let indices = n.input(1)?.integer()?;
    let axis = x.axis(n.int("axis", 0)?)?;
    match indices.known().and_then(|index| position("index", index as i64, x.size(axis)).ok()) {
        Some(index) => x.at(axis, index)?.regroup(axis..axis, &indices.shape()),
        None if axis == 0 => x.as_stored_rows()?.gather(axis, indices),
        None => x.gather(axis, indices),
    }
}

fn gather_nd<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let batch_axes = limits::size(n.int("batch_dims", 0)?)?;
    let (rows, axes) = tuple_positions(x, n.input(1)?, batch_axes)?;
    x.merge(0..axes)?.gather(0, rows)
}

fn one_hot<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let indices = n.input(0)?.cast(DType::I64)?;
    let depth = limits::size(n.input(1)?.one_integer()?)?;
    let off_and_on = n.input(2)?.shaped(&[2])?;
    let axis = position("axis", n.int("axis", -1)?, indices.rank() + 1)?;
    // From opset 11 on, a negative index counts from the end.
    let wrap = if n.opset < 11 { 0.0 } else { depth as f64 };
    let operands = [indices.unsqueeze(axis)?, n.importer.iota(depth, indices.rank() - axis)?];
    let is_hot = map(operands, DType::Bool, |[index, class]| index.eq(class) | (index + wrap).eq(class))?;
    is_hot.select(off_and_on.at(0, 1)?, off_and_on.at(0, 0)?)
}

fn top_k<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.numeric()?;
    let smallest = !n.flag("largest", true)?;
    let axis = x.axis(n.int("axis", -1)?)?;
    let last = x.rank() - 1;
    let count = limits::size(match n.optional(1)? {
        Some(count) => count.one_integer()?,
        None => n.maybe_int("k")?.ok_or_else(|| missing("k"))?,
    })?;
    let rows = x.move_axis(axis, last)?;
    let indices = rows.then(|graph, rows| graph.top_k(rows, count, smallest))?.move_axis(last, axis)?;
    Ok(vec![gather_elements(x, axis, indices)?, indices.cast(DType::I64)?])
}

fn reverse_sequence<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.at_least(2)?;
    let axes = distinct_axes(&[n.int("time_axis", 0)?, n.int("batch_axis", 1)?], x.rank())?;
    let time_axis = axes[0];
    let batch_axis = axes[1];
    let lengths = n.input(1)?.integer()?.shaped(&[x.size(batch_axis)])?.along(batch_axis, x.rank())?;
    let steps = n.importer.iota(x.size(time_axis), x.rank() - 1 - time_axis)?;
    let sources = steps.zip(lengths, |step, length| step.lt(length).select(-step + length - 1.0, step))?;
    gather_elements(x, time_axis, sources.broadcast(&x.shape())?)
}

fn non_zero<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let hits = true_positions(x)?;
    let shape = if x.rank() == 0 { vec![1] } else { x.shape() };
    n.importer.table(&[x.rank(), hits.len()], |position| {
        let axis = position / hits.len();
        let hit = hits[position % hits.len()];
        (hit / limits::product(&shape[axis + 1..]) % shape[axis]) as i64
    })
}

fn compress<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let hits = true_positions(n.input(1)?)?;
    let indices = n.importer.table(&[hits.len()], |position| hits[position] as i64)?;
    match n.maybe_int("axis")? {
        Some(axis) => x.gather(x.axis(axis)?, indices),
        None => x.merge(0..x.rank())?.gather(0, indices),
    }
}

/// A predictor takes this error as the sign to run the node on the host.
fn sized_by_data<T>(importer: &Importer) -> Result<T> {
    importer.lacks_elements.set(true);
    fail!(Graph, "its output size depends on the data, so only a predictor or `tilewright run` can run it");
}

fn true_positions(x: Tensor<'_>) -> Result<Vec<usize>> {
    if !x.is_constant() {
        return sized_by_data(x.importer);
    }
    Ok((0..)
        .zip(x.cast(DType::Bool)?.integers()?)
        .filter(|(_, truth)| *truth != 0)
        .map(|(position, _)| position)
        .collect())
}

/// The row-major position in `x` of each element that `indices` name along `axis`.
pub(super) fn element_positions<'a>(x: Tensor<'a>, axis: usize, indices: Tensor<'a>) -> Result<Tensor<'a>> {
    let shape = x.shape();
    let own = indices.integer()?.shape();
    if own.len() != shape.len() || (0..shape.len()).any(|other| other != axis && own[other] > shape[other]) {
        fail!(Graph, "the indices {own:?} along axis {axis} do not lie within {shape:?}");
    }
    let stride = |axis: usize| limits::product(&shape[axis + 1..]) as f64;
    let positions = map([indices], DType::I64, |[index]| index.index(shape[axis]) * stride(axis))?;
    (0..shape.len()).filter(|&other| other != axis && own[other] > 1).try_fold(positions, |positions, other| {
        positions.zip(x.importer.iota(own[other], shape.len() - 1 - other)?, |position, index| {
            position + index * stride(other)
        })
    })
}

pub(super) fn gather_elements<'a>(x: Tensor<'a>, axis: usize, indices: Tensor<'a>) -> Result<Tensor<'a>> {
    x.merge(0..x.rank())?.gather(0, element_positions(x, axis, indices)?)
}

/// For each tuple of `indices`, its row-major position in the first axes of `x`; and how many axes those are.
pub(super) fn tuple_positions<'a>(
    x: Tensor<'a>,
    indices: Tensor<'a>,
    batch_axes: usize,
) -> Result<(Tensor<'a>, usize)> {
    let last = indices.integer()?.at_least(batch_axes + 1)?.rank() - 1;
    let importer = x.importer;
    let own = indices.shape();
    let axes = batch_axes + indices.size(last);
    let shape = x.at_least(axes)?.shape();
    if shape[..batch_axes] != own[..batch_axes] {
        fail!(Graph, "the data {shape:?} and the indices {own:?} must agree in their first {batch_axes} axes");
    }
    let mut positions = importer.full(DType::I64, &own[..last], 0.0)?;
    for (axis, &size) in shape[..axes].iter().enumerate() {
        let index = match axis.checked_sub(batch_axes) {
            Some(part) => indices.at(last, part)?,
            None => importer.iota(size, last - 1 - axis)?,
        };
        positions = positions.zip(index, |position, index| position * size as f64 + index.index(size))?;
    }
    Ok((positions, axes))
}
