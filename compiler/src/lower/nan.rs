//! Checks after every operation, for the option that finds the first NaN.

use tilewright_codelets::nan::FindNan;
use tilewright_runtime::{DType, SetKind};

use super::{Lowering, read, row_major};
use crate::graph::{Node, Role, Value};

impl Lowering<'_> {
    /// Checks the inputs, variables and constants that `node` is the first to read, so that it is not blamed for them.
    pub(super) fn check_leaves(&mut self, node: &Node) {
        // The leaves of a loop's body are results that have been checked.
        if self.partition.is_some() {
            return;
        }
        for &input in &node.inputs {
            if self.graph.producer(input).is_none() && self.checked_leaves.insert(input) {
                self.check_for_nan(input, format!("{} holds a NaN", self.graph.describe(input)));
            }
        }
    }

    /// Checks what `node` has computed or assigned.
    pub(super) fn check_results(&mut self, node: &Node) {
        if node.op.is_view() {
            return;
        }
        let name = node.op.name();
        let subject = match node.is_gradient() {
            true => format!("the gradient of the operation at {} ({name})", node.location),
            false => format!("{name} at {}", node.location),
        };
        let used = node.outputs.iter().filter(|&&output| self.is_used(output));
        for result in Vec::from_iter(used.chain(&node.writes).copied()) {
            let what = if self.graph.is_variable(result) { self.graph.describe(result) } else { "its result".into() };
            self.check_for_nan(result, format!("{subject} made a NaN in {what}, {}", self.graph.ty(result)));
        }
    }

    fn check_for_nan(&mut self, value: Value, message: String) {
        let ty = self.graph.ty(value);
        let is_in_one_piece = !self.is_mapped(value) && self.graph.values()[value.0].role != Role::Remote;
        if !ty.dtype.is_float() || ty.dtype.is_wide() || ty.elements() == 0 || !is_in_one_piece {
            return;
        }
        let mut elements = self.view_of(value).clone();
        if elements.dtype != DType::F32 || !elements.is_row_major() {
            elements = self.copy_because(&elements, &row_major(ty.shape.len()), DType::F32, "it is searched for NaN");
        }
        let mut task = self.task("find NaN".into(), SetKind::Compute).fallible();
        task.add(0, FindNan(message), vec![read(elements.whole())]);
        self.push(task);
    }
}
