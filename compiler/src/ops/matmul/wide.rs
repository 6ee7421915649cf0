//! Matrix products of `f64` and of integers. They read both sides in place, and have no gradient.

use serde::{Deserialize, Serialize};
use tilewright_codelets::gemm::wide::{BLOCK_DEPTH, TILE_COLUMNS, TILE_ROWS, WideProduct};
use tilewright_codelets::gemm::{Job, Panel, Segment};
use tilewright_codelets::rows::Run;
use tilewright_runtime::{DType, Result, SetKind, fail};

use super::operands::matrices;
use crate::graph::{Graph, Node, Value};
use crate::lower::{Lowering, read, row_major, write};
use crate::machine::evenly;
use crate::ops::{Operator, Primitive};

/// The right side has the left's batch axes, or none.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::ops) struct WideMatmul {
    dtype: DType,
}

impl Graph {
    /// As [`matmul`](Self::matmul), for two sides of `f64`, or of one integer type of 32 or 64 bits, which wraps around.
    pub fn wide_matmul(&mut self, left: Value, right: Value) -> Result<Value> {
        let dtype = self.wide_type(left, right)?;
        self.product(WideMatmul { dtype }, left, right, dtype)
    }

    /// The type of two operands, if it is one that the wide kernel multiplies.
    pub(in crate::ops) fn wide_type(&self, left: Value, right: Value) -> Result<DType> {
        let dtype = self.dtype(left);
        let other = self.dtype(right);
        if dtype != other || !dtype.is_wide() || dtype.bytes() < 4 {
            fail!(Graph, "it needs f64 or integers of 32 or 64 bits, alike on both sides, not {dtype} and {other}");
        }
        Ok(dtype)
    }
}

impl Operator for WideMatmul {
    fn name(&self) -> String {
        format!("matmul of {}", self.dtype)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        super::product_flops(node, graph)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Matmul { round: self.dtype })
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let left = lowering.view_of(node.inputs[0]).clone();
        let right = lowering.view_of(node.inputs[1]).clone();
        let rank = left.shape.len();
        let depth = left.shape[rank - 1];
        if depth == 0 {
            lowering.zeros(node.outputs[0], &row_major(rank));
            return Ok(());
        }
        // With one right side, the left's matrices are best taken as one.
        let as_one = left.reshaped(&[left.elements() / depth, depth]).filter(|_| right.shape.len() == 2);
        let left = as_one.unwrap_or(left);
        let height = left.shape[left.shape.len() - 2];
        let (left_offsets, [row_step, a_step]) = matrices(&left);
        let (right_offsets, [b_step, column_step]) = matrices(&right);
        let segment = Segment { a: 0, a_step: a_step as isize, b: 0, b_step, length: depth };

        let result = lowering.output_row_major(node.outputs[0]);
        let width = result.shape[rank - 1];
        let row_count = result.elements() / width;
        let strips = width.div_ceil(TILE_COLUMNS);
        let parts = lowering.machine.parts((row_count * strips).saturating_mul(depth));
        let row_parts = parts.min(row_count.div_ceil(TILE_ROWS));
        let column_parts = (parts / row_parts).min(strips);

        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (row_part, rows) in evenly(0..row_count, row_parts).enumerate() {
            for (column_part, strips) in evenly(0..strips, column_parts).enumerate() {
                let columns = strips.start * TILE_COLUMNS..width.min(strips.end * TILE_COLUMNS);
                let job = |matrix: usize| {
                    let own = rows.start.max(matrix * height)..rows.end.min((matrix + 1) * height);
                    let run = Run {
                        source: (left_offsets[matrix] + own.start % height * row_step) as isize,
                        source_step: row_step as isize,
                        row: own.start - rows.start,
                        row_step: 1,
                        count: own.len(),
                    };
                    let b = right_offsets[matrix % right_offsets.len()] + columns.start * column_step;
                    Job::new(
                        vec![run],
                        &[segment],
                        vec![Panel { a: 0, b, column: 0, width: columns.len() }],
                        BLOCK_DEPTH,
                    )
                };
                let jobs = (rows.start / height..rows.end.div_ceil(height)).map(job).collect();
                let tile = lowering.machine.tile(row_part * column_parts + column_part, row_parts * column_parts);
                let operands =
                    vec![read(left.whole()), read(right.whole()), write(result.block(&rows, &columns, width))];
                task.add(tile, WideProduct { dtype: self.dtype, jobs, column_step }, operands);
            }
        }
        lowering.push(task);
        Ok(())
    }
}
