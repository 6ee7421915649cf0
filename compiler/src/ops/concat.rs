//! Joining tensors along an axis, and padding.

use crate::ops::Primitive;
use serde::{Deserialize, Serialize};
use tilewright_codelets::index;
use tilewright_runtime::{MAX_OPERANDS, Result, SetKind, fail};

use super::{Operator, Stacked, replaced};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, parts_of, read, write};
use crate::passes::layout::Layouts;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Concat {
    axis: usize,
}

impl Graph {
    /// Joins tensors that differ only in the size of `axis`.
    pub fn concat(&mut self, values: &[Value], axis: usize) -> Result<Value> {
        let Some(&first) = values.first() else { fail!(Graph, "there are no tensors to join") };
        self.check_axis(first, axis)?;
        let Type { dtype, shape } = self.ty(first).clone();
        let mut total = 0usize;
        for &value in values {
            let size = self.check_axis(value, axis)?;
            if *self.ty(value) != Type::new(dtype, &replaced(&shape, axis, size)) {
                fail!(Graph, "{} and {} may differ only in axis {axis}", self.ty(first), self.ty(value));
            }
            total = total.saturating_add(size);
        }
        let mut parts: Vec<Value> = values.iter().copied().filter(|&value| self.shape(value)[axis] > 0).collect();
        while parts.len() >= MAX_OPERANDS {
            parts = parts.chunks(MAX_OPERANDS - 1).map(|group| self.concat(group, axis)).collect::<Result<_>>()?;
        }
        match parts[..] {
            [] => Ok(first),
            [only] => Ok(only),
            _ => self.apply(Concat { axis }, &parts, Type::new(dtype, &replaced(&shape, axis, total))),
        }
    }

    /// Adds so many zeros before and after along `axis`.
    pub fn pad(&mut self, value: Value, axis: usize, [before, after]: [usize; 2]) -> Result<Value> {
        self.check_axis(value, axis)?;
        let Type { dtype, shape } = self.ty(value).clone();
        let before = self.zeros(dtype, &replaced(&shape, axis, before))?;
        let after = self.zeros(dtype, &replaced(&shape, axis, after))?;
        self.concat(&[before, value, after], axis)
    }
}

impl Concat {
    /// Copies the parts that are not in `joined` already, as the `earlier` ones are and those that products have written
    /// there. The axis is then its innermost.
    fn fill_the_rest(&self, node: &Node, joined: &BufferView, earlier: usize, lowering: &mut Lowering<'_>) {
        let mut order = joined.order();
        order.sort_by_cached_key(|&axis| axis == self.axis);
        let name = if earlier > 0 { "concat onto an earlier one".into() } else { self.name() };
        let mut task = lowering.task(name, SetKind::Exchange);
        for (part, range) in parts_of(lowering.graph, node, self.axis).skip(earlier) {
            let (own, target) = (lowering.view_of(part), joined.sliced(self.axis, &range));
            if (own.buffer, own.offset) != (target.buffer, target.offset) {
                let source = lowering.dense(part, &order);
                lowering.copy_rows_into(&mut task, &source, &target, &order);
            }
        }
        lowering.push(task);
    }
}

impl Operator for Concat {
    fn name(&self) -> String {
        "concat".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Concat { axis: self.axis })
    }

    fn joins(&self) -> Option<usize> {
        Some(self.axis)
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, _: &[bool]) -> Option<Stacked> {
        Stacked::new(Self { axis: self.axis + 1 }, None)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, index| {
            let size = |input: &Value| backward.graph.shape(*input)[self.axis];
            let start: usize = backward.node.inputs[..index].iter().map(size).sum();
            let end = start + size(&backward.node.inputs[index]);
            backward.graph.slice(backward.seed(), self.axis, start..end)
        })
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.unite(node.inputs.iter().chain(&node.outputs).copied());
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        // In a loop, the parts of a matrix have been written in place.
        if lowering.is_partitioned(lowering.graph.shape(node.outputs[0])) {
            return Ok(());
        }
        let earlier = lowering.place_growing_join(node, self.axis).unwrap_or(0);
        if let Some(joined) = lowering.views[node.outputs[0].0].clone() {
            self.fill_the_rest(node, &joined, earlier, lowering);
            return Ok(());
        }
        let views: Vec<BufferView> = node.inputs.iter().map(|&input| lowering.view_of(input).clone()).collect();
        let order = lowering.preferred_order(node.outputs[0], &views);
        let inputs: Vec<BufferView> = node.inputs.iter().map(|&input| lowering.dense(input, &order)).collect();
        let output = lowering.output(node.outputs[0], &order);
        let position = order.iter().take_while(|&&axis| axis != self.axis).count();
        let width = |tensor: &BufferView| order[position..].iter().map(|&axis| tensor.shape[axis]).product::<usize>();
        let bytes = output.dtype.bytes();
        let total = width(&output);
        let row_bytes: Vec<usize> = inputs.iter().map(|input| width(input) * bytes).collect();
        let cycles = output.elements() * bytes / 16 + output.elements() / total * inputs.len() * 10;
        let mut task = lowering.task(self.name(), SetKind::Exchange);
        for (input, (_, range)) in inputs.iter().zip(parts_of(lowering.graph, node, self.axis)) {
            lowering.note_copy(&mut task, input, &output.sliced(self.axis, &range));
        }
        for (tile, elements) in lowering.machine.partition(&output.permuted(&order).shape, cycles) {
            let rows = elements.start / total..elements.end.div_ceil(total);
            let mut operands = vec![write(output.rows(&elements, 1))];
            operands.extend(inputs.iter().map(|input| read(input.rows(&rows, width(input)))));
            task.add(
                tile,
                index::Concat { row_bytes: row_bytes.clone(), skipped: elements.start % total * bytes },
                operands,
            );
        }
        lowering.push(task);
        Ok(())
    }
}
