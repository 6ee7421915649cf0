//! Operations that swap places or merge, so that fewer bytes are touched. No bit changes, except the sign of a zero.

use tilewright_codelets::expr::{Binary, Id, Op, Unary};
use tilewright_runtime::DType;

use super::Site;
use crate::graph::{Type, Value};
use crate::ops::{Primitive, replaced};

/// The inputs of the map that computes `value`, if that is only `op` of them in their order, or only a cast.
fn operands<'a>(site: &'a Site<'_>, value: Value, op: Option<Op>) -> Option<&'a [Value]> {
    let node = site.producer(value)?;
    let Primitive::Map(expr) = node.op.primitive()? else { return None };
    let expected = (0..node.inputs.len()).map(Op::Input).chain(op);
    let is_all = expr.nodes.iter().map(|node| node.op.clone()).eq(expected);
    (is_all && expr.outputs == [Id(expr.nodes.len() - 1)]).then_some(&node.inputs)
}

/// `max_pool(relu(x))` is `relu(max_pool(x))`.
pub fn relu_after_pool(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::MaxPool(axes) = site.node.op.primitive()? else { return None };
    // A dilated window can lie wholly in the padding. Its maximum is then -∞, which a ReLU would change.
    if axes.iter().any(|axis| axis.window.kernel.dilation > 1 && axis.window.input.padding != [0, 0]) {
        return None;
    }
    let rectified = site.node.inputs[0];
    let &[x] = operands(site, rectified, Some(Op::Unary(Unary::Relu)))? else { return None };
    // A gradient that has been taken knows the winners among the rectified elements.
    let has_gradient = site.walk.as_ref().is_some_and(|walk| {
        let winners = site.node.outputs[1];
        walk.is_exported(winners) || walk.users(winners).next().is_some()
    });
    if has_gradient || !site.frees(rectified) || site.graph.dtype(x) != site.graph.dtype(rectified) {
        return None;
    }
    let types = site.node.outputs.iter().map(|&output| site.graph.ty(output).clone()).collect();
    let pooled = site.graph.add(site.node.op.clone(), &[x], types, &[]).ok()?[0];
    site.graph.map_one(&[pooled], site.graph.dtype(pooled), |builder, x| builder.unary(Unary::Relu, x[0])).ok()
}

/// `reduce(x as f32)` is `reduce(x)`, since the kernels widen 16-bit floats as they read them.
pub fn reduce_without_widening(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::Reduce(reduction, axes) = site.node.op.primitive()? else { return None };
    let wide = site.node.inputs[0];
    let &[narrow] = operands(site, wide, None)? else { return None };
    let is_widened =
        site.graph.dtype(wide) == DType::F32 && matches!(site.graph.dtype(narrow), DType::F16 | DType::Bf16);
    is_widened.then(|| site.graph.reduce(reduction, narrow, axes).ok())?
}

/// A matmul reads weights of 8 or 16 bits without their cast to `f32`, so that they stay narrow in memory.
pub fn multiply_without_widening(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Matmul { round }, &[x, right]) = (site.node.op.primitive()?, &site.node.inputs[..]) else {
        return None;
    };
    let transposed =
        site.producer(right).filter(|node| matches!(node.op.primitive(), Some(Primitive::Permute([1, 0]))));
    let wide = transposed.map_or(right, |node| node.inputs[0]);
    let &[narrow] = operands(site, wide, None)? else { return None };
    let is_narrow = site.graph.dtype(narrow).is_fp8() || matches!(site.graph.dtype(narrow), DType::F16 | DType::Bf16);
    if !is_narrow || site.graph.dtype(wide) != DType::F32 || !site.is_invariant(narrow) {
        return None;
    }
    let dtype = site.graph.dtype(site.value());
    let weights = if wide == right { narrow } else { site.graph.transpose(narrow).ok()? };
    site.graph.matmul(x, weights, round, dtype).ok()
}

/// A product that rounds its input to 16 bits gets it rounded by the map that computes it, if nothing else needs that.
/// The tensor between two layers then has half the bytes.
pub fn round_before_storing(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Matmul { round } | Primitive::Conv { round, .. }) = site.node.op.primitive()? else { return None };
    let &[x, weights] = &site.node.inputs[..] else { return None };
    let is_wide = site.graph.dtype(x) == DType::F32 && matches!(round, DType::F16 | DType::Bf16);
    let is_from_map = matches!(site.producer(x)?.op.primitive()?, Primitive::Map(_));
    (is_wide && is_from_map && x != weights && !site.is_invariant(x) && site.frees(x)).then_some(())?;
    let narrow = site.graph.cast(x, round).ok()?;
    let ty = site.graph.ty(site.value()).clone();
    Some(site.graph.add(site.node.op.clone(), &[narrow, weights], vec![ty], &[]).ok()?[0])
}

/// Rows of a table of narrow floats are widened after they have been picked.
pub fn gather_before_widening(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Gather, &[wide, indices]) = (site.node.op.primitive()?, &site.node.inputs[..]) else { return None };
    let &[narrow] = operands(site, wide, None)? else { return None };
    let dtype = Some(site.graph.dtype(narrow)).filter(|dtype| matches!(dtype, DType::F16 | DType::Bf16))?;
    (site.graph.dtype(wide) == DType::F32 && site.is_invariant(narrow)).then_some(())?;
    let ty = Type::new(dtype, site.graph.shape(site.value()));
    let rows = site.graph.add(site.node.op.clone(), &[narrow, indices], vec![ty], &[]).ok()?[0];
    site.graph.cast(rows, DType::F32).ok()
}

/// `[a, 0] + [0, b]` is `[a, b]`, with any number of parts. The gradients of a tensor's slices are such.
pub fn sum_of_padded(site: &mut Site<'_>) -> Option<Value> {
    let &[first, second] = operands(site, site.value(), Some(Op::Binary(Binary::Add)))? else { return None };
    let joined = [site.producer(first)?, site.producer(second)?];
    let axis = joined[0].op.joins().filter(|&axis| joined[1].op.joins() == Some(axis))?;

    // Each part that is not zero, after its start.
    let mut parts = Vec::new();
    for node in joined {
        let mut start = 0;
        for &part in &node.inputs {
            if !site.graph.is_zeros(part) {
                parts.push((start, part));
            }
            start += site.graph.shape(part)[axis];
        }
    }
    parts.sort_unstable();

    let graph = &mut *site.graph;
    let Type { dtype, shape } = graph.ty(first).clone();
    let mut all = Vec::new();
    let mut end = 0;
    for (start, part) in parts {
        let gap = start.checked_sub(end)?;
        all.extend([graph.zeros(dtype, &replaced(&shape, axis, gap)).ok()?, part]);
        end = start + graph.shape(part)[axis];
    }
    all.push(graph.zeros(dtype, &replaced(&shape, axis, shape[axis] - end)).ok()?);
    graph.concat(&all, axis).ok()
}
