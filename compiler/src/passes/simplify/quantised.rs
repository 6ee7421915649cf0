//! Rules that let products and gathers read quantised weights as they are stored.
//!
//! Where the weights' format allows it, a product also rounds its other side to bytes, and is then one of integers.

use std::sync::Arc;

use tilewright_codelets::expr::{Binary, Op};
use tilewright_codelets::quantise::CHUNK_TERMS;
use tilewright_runtime::DType;

use super::Site;
use crate::graph::{Operator, Type, Value};
use crate::ops::conv::{ConvShape, Pass};
use crate::ops::quantised::{
    Bits, Codes, RoundChunks, RoundRotatedRows, RoundRows, RoundedRows, StoredWeights, WidenInRun,
};
use crate::ops::{Primitive, replaced};

/// The rounding of an input is looked for among so many of the latest nodes.
const SEARCHED_NODES: usize = 256;

/// The integers behind `value`, and whether it has their two axes swapped. Some of the rows may have been picked.
fn stored(site: &mut Site<'_>, value: Value) -> Option<(StoredWeights, bool)> {
    let node = site.producer(value)?;
    if let Some(weights) = site.graph.stored_weights(node) {
        return (node.outputs[0] == value).then_some((weights, false));
    }
    let (op, &[source]) = (node.op.clone(), &node.inputs[..]) else { return None };
    let shape = site.graph.shape(value).to_vec();
    match op.primitive()? {
        Primitive::Permute([1, 0]) => stored(site, source).map(|(weights, is_swapped)| (weights, !is_swapped)),
        Primitive::Permute(order) if order.is_sorted() => stored(site, source),
        Primitive::Reshape if site.graph.shape(source) == shape => stored(site, source),
        // A cast. Its rounding is lost in that of the other side.
        Primitive::Map(expr) if expr.nodes.iter().all(|node| matches!(node.op, Op::Input(_) | Op::Round(_))) => {
            stored(site, source).filter(|(weights, _)| weights.format.rounds_inputs)
        }
        Primitive::Slice { axis, start } if shape[axis] > 0 => {
            let (weights, is_swapped) =
                stored(site, source).filter(|&(_, is_swapped)| axis == usize::from(is_swapped))?;
            let rows = |tensor: Value| site.graph.slice(tensor, 0, start..start + shape[axis]).ok();
            let tensors: Vec<Value> = weights.tensors().into_iter().map(rows).collect::<Option<_>>()?;
            Some((StoredWeights::of(weights.format, &tensors), is_swapped))
        }
        _ => None,
    }
}

/// The results of `op` on `x`. Products of one input, such as queries, keys and values, share them.
fn shared(site: &mut Site<'_>, op: impl Operator, x: Value, types: Vec<Type>) -> Option<Vec<Value>> {
    let mut latest = site.graph.nodes.iter().rev().take(SEARCHED_NODES);
    let earlier = latest.find(|node| node.inputs[..] == [x] && op.equals(&*node.op));
    match earlier.and_then(|node| site.producer(node.outputs[0])) {
        Some(node) => Some(node.outputs.to_vec()),
        None => site.graph.add(Arc::new(op), &[x], types, &[]).ok(),
    }
}

/// Whether an integer product can take these weights: they have one scale for each row, and no zero points.
fn are_plain_bytes(site: &Site<'_>, weights: &StoredWeights) -> bool {
    let is_signed = weights.format.bits != Bits::Four && site.graph.dtype(weights.codes) == DType::I8;
    weights.format.rounds_inputs && is_signed && weights.zeros.is_none() && site.graph.shape(weights.scales)[1] == 1
}

/// The product with `x`, of which each row of a matmul or each sample of a convolution is rounded by itself.
fn of_bytes(site: &mut Site<'_>, conv: Option<ConvShape>, x: Value, weights: StoredWeights) -> Option<Value> {
    let shape = site.graph.shape(x).to_vec();
    let rank = shape.len();
    let (row_axes, output_axis) = if conv.is_some() { (1, 1) } else { (rank - 1, rank - 1) };
    let types = RoundRows(row_axes).types(&shape);
    let rounded = match weights.format.bits {
        Bits::Rotated => shared(site, RoundRotatedRows, x, types).filter(|_| conv.is_none()),
        _ => shared(site, RoundRows(row_axes), x, types),
    };
    let RoundedRows { codes, scales, zeros } = RoundedRows::of(&rounded?);

    let dtype = site.graph.dtype(site.value());
    let graph = &mut *site.graph;
    let within_row = Vec::from_iter(row_axes..rank);
    let zero = Some(graph.unsqueeze(zeros, &within_row).ok()?);
    let sums = graph.integer_product(conv, Codes { codes, zero }, Codes { codes: weights.codes, zero: None }).ok()?;
    let per_output = replaced(&vec![1; rank], output_axis, graph.shape(weights.scales)[0]);
    let inputs = [sums, graph.unsqueeze(scales, &within_row).ok()?, graph.reshape(weights.scales, &per_output).ok()?];
    let scaled = graph.map_one(&inputs, dtype, |builder, x| {
        let sums = builder.cast(x[0], DType::F32);
        x[1..].iter().fold(sums, |product, &scale| builder.binary(Binary::Mul, product, scale))
    });
    scaled.ok()
}

/// A matmul or a convolution with quantised weights. Gradients keep their floats.
pub fn product(site: &mut Site<'_>) -> Option<Value> {
    let (conv, round) = match site.node.op.primitive()? {
        Primitive::Matmul { round } if site.node.inputs.len() == 2 => (None, round),
        Primitive::Conv { shape, pass: Pass::Forward, round } if shape.suits_integers() => (Some(shape.clone()), round),
        _ => return None,
    };
    let x = Some(site.node.inputs[0]).filter(|&x| site.graph.ty(x).elements() > 0 && !site.node.is_gradient())?;
    let (weights, _) = stored(site, site.node.inputs[1]).filter(|&(_, is_swapped)| is_swapped == conv.is_none())?;
    let format = weights.format;
    let dtype = site.graph.dtype(site.value());
    if are_plain_bytes(site, &weights) {
        let x = site.graph.cast(x, DType::F32).ok()?;
        of_bytes(site, conv, x, weights)
    } else if conv.is_some() || format.bits == Bits::Rotated {
        None
    } else if format.rounds_inputs && format.bits == Bits::Four && format.group.is_multiple_of(CHUNK_TERMS) {
        let x = site.graph.cast(x, DType::F32).ok()?;
        let chunks = shared(site, RoundChunks, x, RoundChunks.types(site.graph.shape(x)))?[0];
        site.graph.nibble_matmul(chunks, weights).and_then(|sums| site.graph.cast(sums, dtype)).ok()
    } else {
        (round == DType::F32).then(|| site.graph.scaled_matmul(x, weights, dtype).ok())?
    }
}

/// A gradient through a frozen layer widens its weights when it needs them. Kept as floats, they would take several
/// times the memory of the whole model.
pub fn gradient(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Matmul { round }, &[seed, right]) = (site.node.op.primitive()?, &site.node.inputs[..]) else {
        return None;
    };
    (site.node.is_gradient() && site.walk.as_ref()?.is_outermost).then_some(())?;
    let (weights, _) =
        stored(site, right).filter(|(weights, is_swapped)| !is_swapped && site.graph.is_variable(weights.codes))?;
    let (ty, dtype) = (Type::new(DType::F32, site.graph.shape(right)), site.graph.dtype(site.value()));
    let floats = site.graph.apply(WidenInRun(weights.format), &weights.tensors(), ty).ok()?;
    site.graph.matmul(seed, floats, round, dtype).ok()
}

/// Rows of a quantised table are widened after they have been picked.
pub fn gather(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Gather, &[table, indices]) = (site.node.op.primitive()?, &site.node.inputs[..]) else {
        return None;
    };
    let &[_, terms] = site.graph.shape(table) else { return None };
    let count = Some(site.graph.ty(indices).elements()).filter(|&count| count > 0)?;
    let (weights, _) = stored(site, table).filter(|(_, is_swapped)| !is_swapped)?;
    let Type { dtype, shape } = site.graph.ty(site.value()).clone();
    let graph = &mut *site.graph;
    let mut picked = Vec::new();
    for tensor in weights.tensors() {
        let row = graph.shape(tensor)[1];
        let ty = Type::new(graph.dtype(tensor), &[graph.shape(indices), &[row]].concat());
        let rows = graph.add(site.node.op.clone(), &[tensor, indices], vec![ty], &[]).ok()?[0];
        picked.push(graph.reshape(rows, &[count, row]).ok()?);
    }
    let rows = graph.widen(StoredWeights::of(weights.format, &picked), &[count, terms]).ok()?;
    graph.reshape(rows, &shape).and_then(|rows| graph.cast(rows, dtype)).ok()
}
