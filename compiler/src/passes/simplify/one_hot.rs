//! An embedding that was written as a product, as JAX and TensorFlow export it.

use tilewright_codelets::expr::{Comparison, IntegerOp, Op};
use tilewright_runtime::DType;

use super::Site;
use super::term::Term;
use crate::graph::Value;
use crate::ops::Primitive;

/// Whether `value` is the constant 0, 1, 2 and so on, along the last axis.
fn counts_up(site: &Site<'_>, value: Value, count: usize) -> bool {
    let ty = site.graph.ty(value);
    let is_row = ty.shape.last() == Some(&count) && ty.elements() == count;
    let mut folder = site.folder.borrow_mut();
    if !is_row || !matches!(ty.dtype, DType::I32 | DType::U32 | DType::I64) || !folder.is_constant(site.graph, value) {
        return false;
    }
    let expected = (0..count as i64).flat_map(|index| index.to_le_bytes().into_iter().take(ty.dtype.bytes()));
    folder.fold(site.graph, value).is_ok_and(|own| own.bytes().is_ok_and(|bytes| bytes.iter().copied().eq(expected)))
}

/// `(labels == [0, 1, 2, …]) w` is the rows of the invariant `w` at the labels, and zeros for a label that is no row.
pub fn product(site: &mut Site<'_>) -> Option<Value> {
    let (Primitive::Matmul { round: DType::F32 }, &[hot, weights]) = (site.node.op.primitive()?, &site.node.inputs[..])
    else {
        return None;
    };
    let &[count, _] = site.graph.shape(weights) else { return None };
    (site.is_invariant(weights) && site.frees(hot)).then_some(())?;
    let cast = site.producer(hot)?;
    let (Primitive::Map(expr), &[truth]) = (cast.op.primitive()?, &cast.inputs[..]) else { return None };
    (expr.nodes.len() == 1 && site.graph.dtype(truth) == DType::Bool).then_some(())?;
    let sides = Term::new(site, truth).from(Op::Integer(IntegerOp::Compare(Comparison::Equal)))?;
    let [Some(a), Some(b)] = sides.map(Term::tensor) else { return None };
    let rows = site.graph.shape(hot).split_last()?.1.to_vec();
    let is_column = |labels: Value| site.graph.shape(labels) == [&rows[..], &[1]].concat();
    let (labels, _) =
        [(a, b), (b, a)].into_iter().find(|&(labels, all)| is_column(labels) && counts_up(site, all, count))?;

    let dtype = site.graph.dtype(site.value());
    let graph = &mut *site.graph;
    let table = graph.pad(weights, 0, [0, 1]).ok()?;
    let labels = graph.reshape(labels, &rows).ok()?;
    let indices = graph.map_one(&[labels], DType::I64, |builder, x| {
        let [zero, beyond] =
            [0, count as i64].map(|number| builder.push(Op::Integer(IntegerOp::Constant(number)), &[]));
        let is_negative = builder.compare(Comparison::Less, x[0], zero);
        let is_row = builder.compare(Comparison::Less, x[0], beyond);
        let limited = builder.select(is_row, x[0], beyond);
        builder.select(is_negative, beyond, limited)
    });
    graph.gather(table, 0, indices.ok()?).and_then(|rows| graph.cast(rows, dtype)).ok()
}
