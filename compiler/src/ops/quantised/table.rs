//! A gather of bytes from a table of 256. It cannot fail, and keeps any layout.

use serde::{Deserialize, Serialize};
use tilewright_codelets::quantise;
use tilewright_runtime::{DType, Result, SetKind, fail};

use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Lowering, read, write};
use crate::ops::{Operator, Primitive};
use crate::passes::layout::Layouts;

const ENTRIES: usize = 256;

/// Its inputs are the table and the codes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct LookUp;

impl Graph {
    /// The entry of `table` for each of `codes`. All are `u8`.
    pub fn look_up(&mut self, table: Value, codes: Value) -> Result<Value> {
        if *self.ty(table) != Type::new(DType::U8, &[ENTRIES]) || self.dtype(codes) != DType::U8 {
            fail!(
                Graph,
                "it needs a table of {ENTRIES} u8 and codes of u8, not {} and {}",
                self.ty(table),
                self.ty(codes)
            );
        }
        self.apply(LookUp, &[table, codes], self.ty(codes).clone())
    }
}

impl Operator for LookUp {
    fn name(&self) -> String {
        "look up".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Gather)
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.unite([node.inputs[1], node.outputs[0]].into_iter());
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = lowering.preferred_order(node.outputs[0], &[lowering.view_of(node.inputs[1]).clone()]);
        let table = lowering.dense_row_major(node.inputs[0]).rows(&(0..ENTRIES), 1);
        let codes = lowering.dense(node.inputs[1], &order);
        let results = lowering.output(node.outputs[0], &order);
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, own) in lowering.machine.partition(&codes.permuted(&order).shape, codes.elements()) {
            task.add(
                tile,
                quantise::LookUp,
                vec![read(table), read(codes.rows(&own, 1)), write(results.rows(&own, 1))],
            );
        }
        lowering.push(task);
        Ok(())
    }
}
