//! Slices whose start comes from data. They touch only their own positions.

use serde::{Deserialize, Serialize};
use tilewright_codelets::index::CopyAt;
use tilewright_runtime::{Result, SetKind, fail};

use super::{Operator, Primitive, replaced};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, read, write};

/// Takes a tensor and the start along this axis.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SliceAt(usize);

/// Takes a tensor, the start along this axis, and the part that replaces what is there.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct WithSliceAt(usize);

/// Takes the start along this axis and a part, which it writes to a variable.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AssignSliceAt(pub usize);

impl Graph {
    /// So many positions of `axis`, from the integer `start` on. A run fails if they are not all there.
    pub fn slice_at(&mut self, x: Value, axis: usize, start: Value, length: usize) -> Result<Value> {
        let ty = self.part_type(x, axis, start, length)?;
        self.apply(SliceAt(axis), &[x, start], ty)
    }

    /// `x` with `part` in place of such a slice.
    pub fn with_slice_at(&mut self, x: Value, axis: usize, start: Value, part: Value) -> Result<Value> {
        if *self.ty(part) != self.part_type(x, axis, start, self.check_axis(part, axis)?)? {
            fail!(Graph, "{} and {} may differ only in axis {axis}", self.ty(x), self.ty(part));
        }
        self.apply(WithSliceAt(axis), &[x, start, part], self.ty(x).clone())
    }

    fn part_type(&self, x: Value, axis: usize, start: Value, length: usize) -> Result<Type> {
        if !self.dtype(start).is_integer() || !self.shape(start).is_empty() {
            fail!(Graph, "the start must be one integer, not {}", self.ty(start));
        }
        if length > self.check_axis(x, axis)? {
            fail!(Graph, "{length} positions do not fit axis {axis} of {:?}", self.shape(x));
        }
        Ok(Type::new(self.dtype(x), &replaced(self.shape(x), axis, length)))
    }
}

/// Copies to `part` from `whole`, or the other way if it `stores`. Both are dense in `order`.
fn copy_at(
    lowering: &mut Lowering<'_>,
    axis: usize,
    start: Value,
    order: &[usize],
    [whole, part]: [&BufferView; 2],
    stores: bool,
) {
    let start = lowering.view_of(start).clone();
    let dtype = whole.dtype;
    let (size, length) = (whole.shape[axis], part.shape[axis]);
    let shape = whole.permuted(order).shape;
    let (outer, inner) = shape.split_at(order.iter().take_while(|&&own| own != axis).count());
    let position = inner[1..].iter().product::<usize>();
    let name = if stores { "write slice" } else { "slice" };
    let mut task = lowering.task(name.into(), SetKind::Exchange).fallible();
    for (tile, rows) in lowering.machine.partition(outer, part.elements() * part.dtype.bytes() / 16) {
        let [whole, part] = [whole.rows(&rows, size * position), part.rows(&rows, length * position)];
        let [source, target] = if stores { [part, whole] } else { [whole, part] };
        let kernel = CopyAt { dtype: start.dtype, size, length, position_bytes: position * dtype.bytes(), stores };
        task.add(tile, kernel, vec![read(start.whole()), read(source), write(target)]);
    }
    lowering.push(task);
}

impl Operator for SliceAt {
    fn name(&self) -> String {
        "slice_at".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::SliceAt { axis: self.0 })
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let (start, seed) = (backward.input(1)?, backward.seed());
        let graph = &mut *backward.graph;
        let shape = graph.shape(backward.node.inputs[0]).to_vec();
        let zeros = graph.zeros(graph.dtype(seed), &shape)?;
        Ok(vec![Some(graph.with_slice_at(zeros, self.0, start, seed)?), None])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = lowering.view_of(node.inputs[0]).order();
        let whole = lowering.dense(node.inputs[0], &order);
        let part = lowering.output(node.outputs[0], &order);
        copy_at(lowering, self.0, node.inputs[1], &order, [&whole, &part], false);
        Ok(())
    }
}

impl Operator for WithSliceAt {
    fn name(&self) -> String {
        "with_slice_at".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::WithSliceAt { axis: self.0 })
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, index| {
            let (start, seed) = (backward.input(1)?, backward.seed());
            let graph = &mut *backward.graph;
            let shape = graph.shape(backward.node.inputs[2]).to_vec();
            if index == 2 {
                return graph.slice_at(seed, self.0, start, shape[self.0]);
            }
            let zeros = graph.zeros(graph.dtype(seed), &shape)?;
            graph.with_slice_at(seed, self.0, start, zeros)
        })
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let source = lowering.view_of(node.inputs[0]).clone();
        let order = source.order();
        let whole = lowering.copy_to_change(&source, &order);
        let part = lowering.dense(node.inputs[2], &order);
        copy_at(lowering, self.0, node.inputs[1], &order, [&whole, &part], true);
        lowering.keep(node.outputs[0], whole);
        Ok(())
    }
}

impl Operator for AssignSliceAt {
    fn name(&self) -> String {
        "assign slice".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let variable = lowering.view_of(node.writes[0]).clone();
        let order = variable.order();
        let part = lowering.part_for(&variable, node.inputs[1]);
        copy_at(lowering, self.0, node.inputs[0], &order, [&variable, &part], true);
        Ok(())
    }
}
