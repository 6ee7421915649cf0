//! Operators that rearrange elements.

use tilewright_compiler::ops::common_shape;

use super::prelude::*;
use crate::import::quantised::Note;

table! {
    n;
    "Identity" => n.inputs.first().cloned().ok_or_else(|| missing("input")),
    "Shape" => shape(n),
    "Size" => n.input(0).and_then(|x| n.table(&[], |_| x.elements() as i64)),
    "Reshape" => reshape(n),
    "Flatten" => flatten(n),
    "Squeeze" => squeeze(n),
    "Unsqueeze" => unsqueeze(n),
    "Transpose" => transpose(n),
    "Concat" => concat(n),
    "Split" => split_node(n),
    "Slice" => slice(n),
    "Expand" => expand(n),
    "Tile" => tile(n),
    "Pad" => pad(n),
    "CenterCropPad" => centre_crop_or_pad(n),
    "DepthToSpace" => depth_to_space(n),
    "SpaceToDepth" => space_to_depth(n),
    "Trilu" => triangle(n),
}

fn shape<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let shape = n.input(0)?.shape();
    let [start, end] =
        [n.int("start", 0)?, n.int("end", i64::MAX)?].map(|index| within(index, shape.len(), 0, 0) as usize);
    n.importer.table(&[end.saturating_sub(start)], |axis| shape[start + axis] as i64)
}

fn flatten<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let axis = n.int("axis", 1)?;
    let axis = if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? };
    x.merge(axis..x.rank())?.merge(0..axis)
}

fn squeeze<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let axes = n.setting("axes", 1)?.map(|axes| distinct_axes(&axes, x.rank())).transpose()?;
    let is_kept = |axis: &usize| axes.as_ref().map_or(x.size(*axis) != 1, |axes| !axes.contains(axis));
    if let Some(axis) = (0..x.rank()).find(|axis| !is_kept(axis) && x.size(*axis) != 1) {
        fail!(Graph, "axis {axis} of {} cannot be dropped, since its size is not 1", x.ty());
    }
    x.reshape(&Vec::from_iter((0..x.rank()).filter(is_kept).map(|axis| x.size(axis))))
}

fn unsqueeze<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let axes = n.setting("axes", 1)?.ok_or_else(|| missing("axes"))?;
    limits::check_shape(&vec![1; axes.len()])?;
    let mut axes = distinct_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    x.then(|graph, x| graph.unsqueeze(x, &axes))
}

fn transpose<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    x.permute(&n.ints("perm")?.map_or(Ok((0..x.rank()).rev().collect()), |order| distinct_axes(&order, x.rank()))?)
}

fn concat<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let parts = n.inputs_from(0)?;
    let axis = n.maybe_int("axis")?.ok_or_else(|| missing("axis"))?;
    let axis = parts[0].axis(axis)?;
    let joined = n.importer.concat(&parts, axis)?;
    let has_codes = parts.len() > 1 && parts.iter().any(|part| part.affine().is_some());
    Ok(if has_codes { joined.noted(Note::Joined(values(&parts), axis)) } else { joined })
}

fn split_node<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?;
    let count = n.count("num_outputs", Some(n.proto.outputs.len() as i64))?;
    let axis = x.axis(n.int("axis", 0)?)?;
    let sizes = match n.setting("split", 1)? {
        Some(sizes) => limits::sizes(&sizes)?,
        None => {
            // The parts are equal, except that the last may be shorter.
            let each = x.size(axis).div_ceil(count);
            let size = |part: usize| each.min(x.size(axis).saturating_sub(part * each));
            (0..count.min(n.proto.outputs.len())).map(size).collect()
        }
    };
    split(x, axis, &sizes)
}

fn expand<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let shape = limits::sizes(&n.input(1)?.integers()?)?;
    limits::check_shape(&shape)?;
    x.broadcast(&common_shape([&x.shape()[..], &shape])?)
}

fn tile<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mut x = n.input(0)?;
    let counts = limits::sizes(&n.input(1)?.shaped(&[x.rank()])?.integers()?)?;
    for (axis, count) in counts.into_iter().enumerate().filter(|(_, count)| *count != 1) {
        x = x.unsqueeze(axis)?.broadcast_axis(axis, count)?.merge(axis..axis + 2)?;
    }
    Ok(x)
}

fn centre_crop_or_pad<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let sizes = limits::sizes(&n.input(1)?.integers()?)?;
    listed_axes(x, n.ints("axes")?, sizes.len())?.into_iter().zip(sizes).try_fold(x, |x, (axis, size)| {
        let cut = x.size(axis).saturating_sub(size);
        let added = size.saturating_sub(x.size(axis));
        x.slice(axis, cut / 2..cut / 2 + size - added)?.pad_with(axis, [added / 2, added - added / 2], 0.0)
    })
}

fn depth_to_space<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let Blocks { x, block, by_depth } = blocks(n)?;
    let (parts, order) = match x.divide(1, block * block)?.size(2) {
        channels if by_depth => ([block, block, channels], [0, 3, 4, 1, 5, 2]),
        channels => ([channels, block, block], [0, 1, 4, 2, 5, 3]),
    };
    x.regroup(1..2, &parts)?.permute(&order)?.merge(4..6)?.merge(2..4)
}

fn space_to_depth<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let Blocks { x, block, by_depth } = blocks(n)?;
    let x = x.regroup(2..4, &[x.size(2) / block, block, x.size(3) / block, block])?;
    x.permute(&if by_depth { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] })?.merge(1..4)
}

fn triangle<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.at_least(2)?;
    let is_upper = n.flag("upper", true)?;
    let offset = n.optional(1)?.map_or_else(|| n.importer.full(DType::I64, &[], 0.0), Tensor::scalar)?;
    let rows = n.importer.iota(x.size(x.rank() - 2), 1)?;
    let columns = n.importer.iota(x.size(x.rank() - 1), 0)?;
    let is_kept = map([rows, columns, offset], DType::Bool, |[row, column, offset]| {
        let diagonal = column - row;
        if is_upper { diagonal.ge(offset) } else { diagonal.le(offset) }
    })?;
    x.zip(is_kept, |x, is_kept| is_kept.select(x, 0.0))
}

/// The input and the attributes of `DepthToSpace` and `SpaceToDepth`.
struct Blocks<'a> {
    x: Tensor<'a>,
    /// The side of a square of pixels that become channels.
    block: usize,
    /// Whether the position in the block is the outer part of a channel's index, as in the mode `DCR`.
    by_depth: bool,
}

fn blocks<'a>(n: &Node<'a>) -> Result<Blocks<'a>> {
    let x = n.input(0)?;
    x.dims::<4>()?;
    Ok(Blocks { x, block: n.count("blocksize", None)?, by_depth: n.choice("mode", &["DCR", "CRD"])? == "DCR" })
}

/// Resolves an index that may count from the end, and clamps it between `least` and `size + most`.
fn within(index: i64, size: usize, least: i64, most: i64) -> i64 {
    (if index < 0 { index + size as i64 } else { index }).min(size as i64 + most).max(least)
}

/// The axes that `count` settings are for: those that are listed, or else all.
pub(super) fn listed_axes(x: Tensor<'_>, axes: Option<Vec<i64>>, count: usize) -> Result<Vec<usize>> {
    let axes = axes.map_or(Ok((0..x.rank()).collect()), |axes| distinct_axes(&axes, x.rank()))?;
    if axes.len() != count {
        fail!(Graph, "there are settings for {count} axes, but the axes of {} that need one are {axes:?}", x.ty());
    }
    Ok(axes)
}

fn reshape<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let given = n.input(1)?.integers()?;
    let keeps_zero = n.flag("allowzero", false)?;
    limits::check_shape(&vec![1; given.len()])?;
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !keeps_zero => Ok(x.at_least(axis + 1)?.size(axis)),
        -1 if !given[..axis].contains(&-1) => Ok(1),
        size => limits::size(size),
    };
    let mut shape: Vec<usize> = given.iter().enumerate().map(size).collect::<Result<_>>()?;
    if let Some(open) = given.iter().position(|&size| size == -1) {
        shape[open] = x.elements().checked_div(limits::product(&shape)).unwrap_or(0);
    }
    x.reshape(&shape)
}

pub(super) fn split<'a>(x: Tensor<'a>, axis: usize, sizes: &[usize]) -> Result<Vec<Tensor<'a>>> {
    x.importer.spend(sizes.len())?;
    if sizes.iter().sum::<usize>() != x.size(axis) {
        fail!(Graph, "the parts {sizes:?} do not make up axis {axis} of {}", x.ty());
    }
    let mut end = 0;
    let part = |size: &usize| {
        end += size;
        x.slice(axis, end - size..end)
    };
    sizes.iter().map(part).collect()
}

fn slice<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mut x = n.input(0)?;
    let starts = n.setting("starts", 1)?.ok_or_else(|| missing("starts"))?;
    let ends = n.setting("ends", 2)?.ok_or_else(|| missing("ends"))?;
    let axes =
        listed_axes(x, n.setting("axes", 3)?.or_else(|| Some((0..starts.len() as i64).collect())), starts.len())?;
    let steps = n.setting("steps", 4)?.unwrap_or(vec![1; starts.len()]);
    if ends.len() != starts.len() || steps.len() != starts.len() || steps.contains(&0) {
        fail!(
            Graph,
            "each of the starts {starts:?} needs one of the ends {ends:?}, and one of the steps {steps:?} that is not 0"
        );
    }
    for (index, axis) in axes.into_iter().enumerate() {
        let size = x.size(axis);
        let step = steps[index];
        let back = -i64::from(step < 0);
        let start = within(starts[index], size, 0, back);
        let end = within(ends[index], size, back, back);
        let count = ((end - start) * step.signum()).max(0).unsigned_abs().div_ceil(step.unsigned_abs()).min(size as u64)
            as usize;
        x = match step {
            1 => x.slice(axis, start as usize..start as usize + count)?,
            _ => x.take(axis, count, |position| (start + position as i64 * step) as usize)?,
        };
    }
    Ok(x)
}

fn pad<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mut x = n.input(0)?;
    let mode = n.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let pads = n.setting("pads", 1)?.ok_or_else(|| missing("pads"))?;
    let filler = n.optional(2)?.filter(|filler| filler.elements() > 0);
    let filler = filler
        .map_or_else(|| n.importer.full(x.dtype(), &[], n.float("value", 0.0)?), |filler| filler.like(x)?.scalar())?;
    let (before, after) = pads.split_at(pads.len() / 2);
    if before.len() != after.len() {
        fail!(Graph, "the pads {pads:?} must have two numbers for each axis");
    }
    for (index, axis) in listed_axes(x, n.setting("axes", 3)?, before.len())?.into_iter().enumerate() {
        let ends = [before[index], after[index]];
        let cut = limits::sizes(&ends.map(|count| count.saturating_neg().max(0)))?;
        let added = limits::sizes(&ends.map(|count| count.max(0)))?;
        if mode == "constant" {
            x = x.pad(axis, [added[0], added[1]], filler)?;
        }
        x = x.slice(axis, cut[0]..x.size(axis).saturating_sub(cut[1]))?;
        let size = x.size(axis) as i64;
        x = match mode {
            _ if added == [0, 0] || mode == "constant" => x,
            _ if size == 0 => fail!(Graph, "axis {axis} is empty, so it has nothing to pad with"),
            _ => x.take(axis, x.size(axis) + added[0] + added[1], |position| {
                let position = position as i64 - added[0] as i64;
                let period = (2 * size - 2).max(1);
                (match mode {
                    "edge" => position.clamp(0, size - 1),
                    "wrap" => position.rem_euclid(size),
                    _ => position.rem_euclid(period).min(period - position.rem_euclid(period)),
                }) as usize
            })?,
        };
    }
    Ok(x)
}
