//! Cumulative sums.

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_runtime::{DType, Result, fail};

use super::{Operator, Primitive, Stacked};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Value, is_equal};
use crate::lower::Lowering;

const CYCLES_PER_ELEMENT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CumulativeSum {
    axis: usize,
    is_reversed: bool,
}

impl Graph {
    /// The sum of each element and those before it along `axis`, or those after it if it `is_reversed`. The result is
    /// `f32` for floats, and otherwise `i64`.
    pub fn cumulative_sum(&mut self, value: Value, axis: usize, is_reversed: bool) -> Result<Value> {
        self.check_axis(value, axis)?;
        let terms = match self.dtype(value) {
            DType::F64 => fail!(Graph, "it cannot add f64: cast to f32 first"),
            dtype => self.cast(value, if dtype.is_float() { DType::F32 } else { DType::I64 })?,
        };
        self.apply(CumulativeSum { axis, is_reversed }, &[terms], self.ty(terms).clone())
    }
}

impl Operator for CumulativeSum {
    fn name(&self) -> String {
        "cumulative_sum".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::CumulativeSum { axis: self.axis, is_reversed: self.is_reversed })
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, _: &[bool]) -> Option<Stacked> {
        Stacked::new(Self { axis: self.axis + 1, ..*self }, None)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, _| backward.graph.cumulative_sum(backward.seed(), self.axis, !self.is_reversed))
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = lowering.view_of(node.inputs[0]).order();
        let terms = lowering.dense(node.inputs[0], &order);
        let sums = lowering.output(node.outputs[0], &order);
        let sizes = terms.permuted(&order).shape;
        let (outer, row) = sizes.split_at(order.iter().take_while(|&&axis| axis != self.axis).count());
        let width: usize = row.iter().product();
        let codelet = built_in::cumulative_sum(terms.dtype, width / row[0], self.is_reversed);
        let mut calls = lowering.tile_calls(self.name());
        for (tile, rows) in lowering.machine.partition(outer, terms.elements() * CYCLES_PER_ELEMENT) {
            calls.add(tile, &codelet, &[terms.matrix_rows(&rows, width), sums.matrix_rows(&rows, width)]);
        }
        lowering.push(calls.task);
        Ok(())
    }
}
