//! Sorting.

use serde::{Deserialize, Serialize};
use tilewright_codelets::rank;
use tilewright_runtime::{DType, Region, Result, SetKind, fail};

use super::reduce::accumulator;
use super::{Operator, Primitive, replaced};
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Lowering, read, write};

const CYCLES_PER_ELEMENT: usize = 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Rank {
    smallest: bool,
}

impl Graph {
    /// The positions, as `u32`, of the `count` largest or smallest elements of each row, from the most extreme.
    pub fn top_k(&mut self, value: Value, count: usize, smallest: bool) -> Result<Value> {
        let axis = self.shape(value).len().saturating_sub(1);
        let size = self.check_axis(value, axis)?;
        if count > size || size > u32::MAX as usize {
            fail!(Graph, "{count} elements cannot be picked from a row of {size}");
        }
        let wide = self.cast(value, accumulator(self.dtype(value)))?;
        self.apply(Rank { smallest }, &[wide], Type::new(DType::U32, &replaced(self.shape(value), axis, count)))
    }
}

impl Operator for Rank {
    fn name(&self) -> String {
        "rank".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Rank { smallest: self.smallest })
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let input = lowering.dense_row_major(node.inputs[0]);
        let output = lowering.output_row_major(node.outputs[0]);
        let axis = input.shape.len() - 1;
        let size = input.shape[axis];
        let count = output.shape[axis];
        let positions = Region::contiguous(lowering.scratch(), 0..size * size_of::<u32>());
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, rows) in lowering.machine.partition(&input.shape[..axis], input.elements() * CYCLES_PER_ELEMENT) {
            let operands = vec![write(positions), read(input.rows(&rows, size)), write(output.rows(&rows, count))];
            task.add(tile, rank::Rank { dtype: input.dtype, count, smallest: self.smallest }, operands);
        }
        lowering.push(task);
        Ok(())
    }
}
