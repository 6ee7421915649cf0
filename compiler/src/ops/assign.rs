//! Assignments that do not write a whole variable in every run.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::{Builder, Expr, Id};
use tilewright_codelets::index::CopyRows;
use tilewright_runtime::{Result, SetKind};

use super::Operator;
use super::map::Map;
use crate::graph::{Graph, Node, Value};
use crate::lower::{BufferView, Lowering, Work, read, write};

/// Takes a scalar `bool` and then the inputs of a map, which it assigns only if that is true.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct AssignIf(Expr);

/// Writes its one input over part of an axis of a variable.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AssignSlice {
    pub axis: usize,
    pub start: usize,
}

impl Graph {
    /// As [`Self::update`]. In a run in which the scalar `condition` is false, it does no work at all.
    pub fn update_when(
        &mut self,
        condition: Value,
        target: Value,
        inputs: &[Value],
        body: impl FnOnce(&mut Builder, &[Id]) -> Id,
    ) -> Result {
        let shape = self.shape(target).to_vec();
        let (expr, inputs) = self.trace(inputs, &shape, Box::new(|builder, inputs| vec![body(builder, inputs)]))?;
        self.add(Arc::new(AssignIf(expr)), &[&[condition], &inputs[..]].concat(), Vec::new(), &[target]).map(drop)
    }
}

impl Operator for AssignIf {
    fn name(&self) -> String {
        self.0.to_string()
    }

    fn category(&self) -> String {
        "elementwise".into()
    }

    fn varies(&self, inputs: &[bool], results: usize) -> Vec<bool> {
        Map(self.0.clone()).varies(&inputs[1..], results)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let test = lowering.test_buffer(node.inputs[0]);
        let map = Node { op: Arc::new(Map(self.0.clone())), inputs: node.inputs[1..].into(), ..node.clone() };
        let mut outcome = Ok(());
        let work = lowering.work_of(|lowering| outcome = map.op.lower(&map, lowering));
        lowering.push_work(Work::If(test, [work, Vec::new()]));
        outcome
    }
}

impl Lowering<'_> {
    /// `part`, dense in the order of the `variable` that it is written to, and not in that one's memory.
    pub(super) fn part_for(&mut self, variable: &BufferView, part: Value) -> BufferView {
        let order = variable.order();
        match self.dense(part, &order) {
            part if part.buffer != variable.buffer => part,
            part => self.copy_because(&part, &order, part.dtype, "a part of a variable is written to another"),
        }
    }
}

impl Operator for AssignSlice {
    fn name(&self) -> String {
        "assign slice".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let variable = lowering.view_of(node.writes[0]).clone();
        let order = variable.order();
        let part = lowering.part_for(&variable, node.inputs[0]);
        let target = variable.sliced(self.axis, &(self.start..self.start + part.shape[self.axis]));
        let [part, target] = [part, target].map(|view| view.permuted(&order));
        let outermost = part.shape.iter().position(|&size| size > 1).unwrap_or(0);
        let cycles = part.elements() * part.dtype.bytes() / 16;
        let mut task = lowering.task(self.name(), SetKind::Exchange);
        for (tile, share) in lowering.machine.partition(&part.shape[outermost..=outermost], cycles) {
            for [from, to] in part.sliced(outermost, &share).regions_with(&target.sliced(outermost, &share)) {
                task.add(tile, CopyRows, vec![read(from), write(to)]);
            }
        }
        lowering.push(task);
        Ok(())
    }
}
