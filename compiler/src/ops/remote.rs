//! Loading and storing one entry of a remote buffer, which is a variable whose first axis counts the entries.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::index;
use tilewright_runtime::{Result, SetKind, fail};

use super::{Operator, index::IndexCheck};
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Lowering, read, write};

/// Its inputs are the offset, and the buffer to load from or the value to store.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Remote(IndexCheck);

impl Graph {
    fn remote(&self, operation: &str, buffer: Value, offset: Value) -> Result<(Remote, Type)> {
        if self.ty(offset).elements() != 1 {
            fail!(Graph, "the offset must have one element, but is {}", self.ty(offset));
        }
        let check = self.index_check(&format!("{operation} of {}", self.describe(buffer)), offset, "entries")?;
        Ok((Remote(check), Type::new(self.dtype(buffer), &self.shape(buffer)[1..])))
    }

    /// The entry at `offset`.
    pub fn remote_load(&mut self, buffer: Value, offset: Value) -> Result<Value> {
        let (op, ty) = self.remote("remote_load", buffer, offset)?;
        self.apply(op, &[offset, buffer], ty)
    }

    /// Replaces the entry at `offset`.
    pub fn remote_store(&mut self, buffer: Value, offset: Value, value: Value) -> Result {
        let (op, ty) = self.remote("remote_store", buffer, offset)?;
        if *self.ty(value) != ty {
            fail!(Graph, "an entry of {} is {ty}, but the value is {}", self.describe(buffer), self.ty(value));
        }
        self.add(Arc::new(op), &[offset, value], Vec::new(), &[buffer]).map(drop)
    }
}

impl Operator for Remote {
    fn name(&self) -> String {
        "remote transfer".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let offset = lowering.view_of(node.inputs[0]).whole();
        let stores = !node.writes.is_empty();
        let (buffer, tensor) = match node.writes[..] {
            [buffer] => (lowering.view_of(buffer).clone(), lowering.dense_row_major(node.inputs[1])),
            _ => (lowering.view_of(node.inputs[1]).clone(), lowering.output_row_major(node.outputs[0])),
        };
        let entries = buffer.shape[0];
        let width = tensor.elements();
        let bytes = tensor.dtype.bytes();
        let mut task = lowering
            .task(if stores { "remote_store" } else { "remote_load" }.into(), SetKind::Exchange)
            .because("the tensor lies in a remote buffer")
            .fallible();
        for (tile, elements) in lowering.machine.partition(&tensor.shape, width * bytes / 8) {
            let operands = match stores {
                true => vec![
                    read(offset),
                    write(buffer.block(&(0..entries), &elements, width)),
                    read(tensor.rows(&elements, 1)),
                ],
                false => vec![read(offset), read(buffer.whole()), write(tensor.rows(&elements, 1))],
            };
            let loads = (!stores).then_some([elements.start * bytes, width * bytes]);
            task.add(tile, index::Entry { index: self.0.indices(entries, 0), loads }, operands);
        }
        lowering.push(task);
        Ok(())
    }
}
