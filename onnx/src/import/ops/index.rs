//! Picking elements by their positions.

use super::prelude::*;

table! {
    n;
    "Gather" => {
        let (x, indices) = (n.input(0)?, n.input(1)?.integer()?);
        let axis = x.axis(n.int("axis", 0)?)?;
        match indices.known().and_then(|index| position("index", index as i64, x.size(axis)).ok()) {
            Some(index) => x.at(axis, index)?.regroup(axis..axis, &indices.shape()),
            None => x.gather(axis, indices),
        }
    },
    "GatherElements" => n.input(0).and_then(|x| gather_elements(x, x.axis(n.int("axis", 0)?)?, n.input(1)?)),
    "GatherND" => {
        let (x, batch_axes) = (n.input(0)?, limits::size(n.int("batch_dims", 0)?)?);
        let (rows, axes) = tuple_positions(x, n.input(1)?, batch_axes)?;
        x.merge(0..axes)?.gather(0, rows)
    },
    "OneHot" => {
        let (indices, depth, pair) = (n.input(0)?.cast(DType::I64)?, limits::size(n.input(1)?.one_integer()?)?, n.input(2)?.shaped(&[2])?);
        let axis = position("axis", n.int("axis", -1)?, indices.rank() + 1)?;
        let (places, back) = ([indices.unsqueeze(axis)?, n.iota(depth, indices.rank() - axis)?], if n.opset < 11 { 0 } else { depth });
        map(places, DType::Bool, |[index, class]| index.eq(class) | (index + back as f64).eq(class))?.select(pair.at(0, 1)?, pair.at(0, 0)?)
    },
    "TopK" => {
        let (x, smallest) = (n.input(0)?.numeric()?, !n.flag("largest", true)?);
        let (axis, last) = (x.axis(n.int("axis", -1)?)?, x.rank() - 1);
        let count = limits::size(n.optional(1)?.map_or_else(|| n.maybe_int("k")?.ok_or_else(|| missing("k")), Tensor::one_integer)?)?;
        let indices = x.move_axis(axis, last)?.then(|graph, rows| graph.top_k(rows, count, smallest))?.move_axis(last, axis)?;
        gather_elements(x, axis, indices).and_then(|picked| Ok(vec![picked, indices.cast(DType::I64)?]))
    },
    "ReverseSequence" => {
        let x = n.input(0)?.at_least(2)?;
        let axes = distinct_axes(&[n.int("time_axis", 0)?, n.int("batch_axis", 1)?], x.rank())?;
        let lengths = n.input(1)?.integer()?.shaped(&[x.size(axes[1])])?.along(axes[1], x.rank())?;
        let sources = n.iota(x.size(axes[0]), x.rank() - 1 - axes[0])?.zip(lengths, |step, length| step.lt(length).select(-step + length - 1.0, step))?;
        gather_elements(x, axes[0], sources.broadcast(&x.shape())?)
    },
    "NonZero" => {
        let x = n.input(0)?;
        let (hits, shape) = (true_positions(x)?, if x.rank() == 0 { vec![1] } else { x.shape() });
        n.table(&[x.rank(), hits.len()], |position| {
            let (axis, hit) = (position / hits.len(), hits[position % hits.len()]);
            (hit / limits::product(&shape[axis + 1..]) % shape[axis]) as i64
        })
    },
    "Compress" => {
        let (x, hits) = (n.input(0)?, true_positions(n.input(1)?)?);
        let (x, axis) = n.maybe_int("axis")?.map_or_else(|| x.merge(0..x.rank()).map(|flat| (flat, 0)), |axis| Ok((x, x.axis(axis)?)))?;
        x.gather(axis, n.table(&[hits.len()], |position| hits[position] as i64)?)
    },
}

fn true_positions(x: Tensor<'_>) -> Result<Vec<usize>> {
    if !x.is_constant() {
        fail!(Graph, "its output size depends on the data, so it is not supported");
    }
    Ok((0..)
        .zip(x.cast(DType::Bool)?.integers()?)
        .filter(|(_, truth)| *truth != 0)
        .map(|(position, _)| position)
        .collect())
}

/// The row-major position in `x` of each element that `indices` name along `axis`.
pub(super) fn element_positions<'a>(x: Tensor<'a>, axis: usize, indices: Tensor<'a>) -> Result<Tensor<'a>> {
    let (shape, own) = (x.shape(), indices.integer()?.shape());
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
    let (last, importer) = (indices.integer()?.at_least(batch_axes + 1)?.rank() - 1, x.importer);
    let (own, axes) = (indices.shape(), batch_axes + indices.size(last));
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
