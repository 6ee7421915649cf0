//! The rotary embedding, by angles that are given.

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_runtime::{DType, Result, fail};

use super::attention::ORDER;
use super::{Operator, Primitive};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering};
use crate::machine::in_groups;

/// Takes the heads, the cosines and the sines.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Rotary {
    is_reversed: bool,
}

impl Graph {
    /// Turns columns `i` and `i + n` of `[batch, heads, positions, width]` together. The `f32` cosines and sines are
    /// `[batch, positions, n]`, and have no gradient.
    pub fn rotary(&mut self, heads: Value, cosines: Value, sines: Value) -> Result<Value> {
        let (&[batch, _, positions, width], &[.., pairs]) = (self.shape(heads), self.shape(cosines)) else {
            fail!(Graph, "it needs [batch, heads, positions, width], not {:?}", self.shape(heads));
        };
        let angles = Type::new(DType::F32, &[batch, positions, pairs]);
        let is_common = matches!(self.dtype(heads), DType::F32 | DType::F16 | DType::Bf16);
        if !is_common || [self.ty(cosines), self.ty(sines)] != [&angles; 2] {
            fail!(Graph, "the heads {} and the angles {} do not agree", self.ty(heads), self.ty(cosines));
        }
        if 2 * pairs > width {
            fail!(Graph, "{pairs} frequencies turn {} columns, but a head has {width}", 2 * pairs);
        }
        self.apply(Rotary { is_reversed: false }, &[heads, cosines, sines], self.ty(heads).clone())
    }
}

impl Operator for Rotary {
    fn name(&self) -> String {
        "rotary".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Rotary { is_reversed: self.is_reversed })
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if backward.wanted[1..].contains(&true) {
            fail!(Graph, "the angles of the rotary embedding at {} have no gradient", backward.node.location);
        }
        let inputs = [backward.seed(), backward.input(1)?, backward.input(2)?];
        let ty = backward.graph.ty(inputs[0]).clone();
        Ok(vec![Some(backward.graph.apply(Self { is_reversed: !self.is_reversed }, &inputs, ty)?), None, None])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let heads = match lowering.view_of(node.inputs[0]) {
            view if view.merged_stride(&[1, 3]) == Some(1) => view.clone(),
            _ => lowering.dense(node.inputs[0], &ORDER),
        };
        let [cosines, sines] = [1, 2].map(|index| lowering.dense_row_major(node.inputs[index]));
        let result = lowering.output(node.outputs[0], &ORDER);
        let (positions, width) = (heads.shape[2], heads.shape[3]);
        let codelet = built_in::rotary(heads.dtype, width, if self.is_reversed { -1.0 } else { 1.0 });
        let mut calls = lowering.tile_calls(self.name());
        for (tile, rows) in lowering.machine.partition(&cosines.shape[..2], heads.elements() / 2) {
            for (sample, all) in in_groups(rows, positions) {
                let own = all.start - sample * positions..all.end - sample * positions;
                let [source, target] =
                    [&heads, &result].map(|view| view.heads_side_by_side(sample, &(0..heads.shape[1]), &own));
                let angles = |table: &BufferView| table.matrix_rows(&all, table.shape[2]);
                calls.add(tile, &codelet, &[source, angles(&cosines), angles(&sines), target]);
            }
        }
        lowering.push(calls.task);
        Ok(())
    }
}
