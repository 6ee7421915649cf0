//! A matmul of rows that have been rounded in chunks, with groups of four-bit weights.

use serde::{Deserialize, Serialize};
use tilewright_codelets::gemm::integer::Terms;
use tilewright_codelets::gemm::{MicroKernel, VectorAxis};
use tilewright_codelets::quantise::{CHUNK_BYTES, CHUNK_TERMS};
use tilewright_runtime::{DType, Result};

use super::StoredWeights;
use super::field::Field;
use super::vertices::{Vertices, columns};
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Lowering, Packing, row_major};
use crate::ops::{Operator, replaced};
use crate::plan::{WORD, Workload};

/// A chunk takes about as long as so many steps of `f32`.
const CHUNK_COST: f64 = 12.0;

/// Its inputs are the chunks, and the tensors of the weights. Those have groups of so many chunks.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct NibbleMatmul {
    chunks_per_group: usize,
}

impl Graph {
    /// The rows of `chunks` times the transposed `weights`, whose groups are whole chunks.
    pub(crate) fn nibble_matmul(&mut self, chunks: Value, weights: StoredWeights) -> Result<Value> {
        let shape = replaced(self.shape(chunks), self.shape(chunks).len() - 1, self.shape(weights.codes)[0]);
        let op = NibbleMatmul { chunks_per_group: weights.format.group / CHUNK_TERMS };
        self.apply(op, &[vec![chunks], weights.tensors()].concat(), Type { dtype: DType::F32, shape })
    }
}

impl Operator for NibbleMatmul {
    fn name(&self) -> String {
        "int4 matmul".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        let chunks = graph.ty(node.inputs[0]).elements() / CHUNK_BYTES;
        2.0 * (chunks * CHUNK_TERMS) as f64 * graph.shape(node.inputs[1])[0] as f64
    }

    fn takes_epilogue(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let a = lowering.dense_row_major(node.inputs[0]);
        let (rows, row_bytes) = (&a.shape[..a.shape.len() - 1], a.shape[a.shape.len() - 1]);
        let chunks = row_bytes / CHUNK_BYTES;
        let codes = lowering.view_of(node.inputs[1]).clone();
        let columns = columns(&lowering.machine, VectorAxis::Columns, 1, codes.shape[0]);
        let packing = Packing::of_rows(&codes, columns, chunks * CHUNK_TERMS / 2, WORD);
        let mut packed = vec![lowering.pack_unchanged(&codes, packing)];
        for &parameters in &node.inputs[2..] {
            let view = lowering.view_of(parameters).clone();
            packed.push(lowering.pack_unchanged(&view, Packing::of_rows(&view, columns, view.shape[1], 1)));
        }
        let workload = Workload {
            kernel: MicroKernel::for_f32(lowering.machine.target),
            rows: rows.to_vec(),
            columns,
            depth: packing.steps() + packed[1..].iter().map(|view| view.shape[1] / columns.width).sum::<usize>(),
            steps: chunks as f64 * CHUNK_COST,
            row_words: row_bytes / WORD,
            is_staged: false,
        };
        let terms = Terms::Nibbles { chunks, chunks_per_group: self.chunks_per_group, has_zeros: packed.len() > 2 };
        let field = Field::of_rows(rows.iter().product());
        let mut vertices = Vertices::new(lowering, node, &row_major(a.shape.len()), workload, terms, packed);
        for part in vertices.parts() {
            vertices.add(&part, a.rows(&part.rows, row_bytes), &field.rows(&part.rows, row_bytes), 0);
        }
        vertices.close(lowering)
    }
}
