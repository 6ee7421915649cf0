//! Batched matrix products.

mod lower;
mod narrow;
mod operands;
mod wide;

pub(super) use narrow::ScaledMatmul;
use serde::{Deserialize, Serialize};
use tilewright_codelets::long_sum;
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};
pub(super) use wide::WideMatmul;

use super::map::common_shape;
use super::view::{View, last_two_swapped};
use super::{Operator, Primitive, Stacked};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::Lowering;
use crate::plan::most_chunks;

/// The gradient of a right side sums over rows, in chunks of at least so many.
const MIN_CHUNK_ROWS: usize = 128;

/// The right side has the left's batch axes, or none. Both are rounded to `round`, and sums are `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Matmul {
    pub round: DType,
    pub over_steps: Option<Steps>,
}

/// A sum over the steps of a loop, which can be cut between any two. A third input holds the sum so far.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Steps {
    /// The terms of one step.
    pub terms: usize,
    pub is_backwards: bool,
    /// If given, spans of so many terms are each summed from zero, and then added to the sum so far.
    #[serde(default)]
    pub span_terms: Option<usize>,
}

impl Graph {
    /// Multiplies the matrices in the last two axes, after broadcasting the others.
    pub fn matmul(&mut self, left: Value, right: Value, round: DType, dtype: DType) -> Result<Value> {
        self.check_float(left)?;
        self.check_float(right)?;
        self.product(Matmul { round, over_steps: None }, left, right, dtype)
    }

    /// Checks the shapes of a product and broadcasts its sides, then adds `op`.
    fn product(&mut self, op: impl Operator, mut left: Value, mut right: Value, dtype: DType) -> Result<Value> {
        let a = self.shape(left).to_vec();
        let b = self.shape(right).to_vec();
        let (Some((a_batch, &[rows, columns])), Some((b_batch, &[depth, width]))) =
            (a.split_last_chunk(), b.split_last_chunk())
        else {
            fail!(Graph, "it needs matrices, or a vector on the left, but the sides are {a:?} and {b:?}");
        };
        if columns != depth {
            fail!(Graph, "the left side {a:?} has {columns} columns, but the right side {b:?} has {depth} rows");
        }
        let batch = common_shape([a_batch, b_batch])?;
        if !b_batch.is_empty() {
            left = self.broadcast(left, &[&batch[..], &[rows, depth]].concat())?;
            right = self.broadcast(right, &[&batch[..], &[depth, width]].concat())?;
        }
        self.apply(op, &[left, right], Type::new(dtype, &[&batch[..], &[rows, width]].concat()))
    }

    /// The transpose of `left` times `right`. Many rows are summed in chunks, which only the shapes fix. The tile that
    /// made some rows then reads them from its own cache, and only the chunks' sums move between tiles.
    fn sum_over_rows(&mut self, mut sides: [Value; 2], round: DType, dtype: DType) -> Result<Value> {
        let mut chunks = 1;
        if let (&[rows, height], &[_, width]) = (self.shape(sides[0]), self.shape(sides[1])) {
            // The chunks' sums take no more memory than the sides.
            let least_rows = (height.saturating_mul(width) / (height + width).max(1)).max(MIN_CHUNK_ROWS);
            chunks = (1..=most_chunks(rows, least_rows, height.saturating_mul(width)))
                .rfind(|&chunks| rows.is_multiple_of(chunks))
                .unwrap_or(1);
            if chunks > 1 {
                sides = [
                    self.reshape(sides[0], &[chunks, rows / chunks, height])?,
                    self.reshape(sides[1], &[chunks, rows / chunks, width])?,
                ];
            }
        }
        let left = self.transpose(sides[0])?;
        if chunks == 1 {
            return self.matmul(left, sides[1], round, dtype);
        }
        let sums = self.matmul(left, sides[1], round, DType::F32)?;
        self.reduce(Reduction::Sum, sums, &[0]).and_then(|sum| self.cast(sum, dtype))
    }

    /// Merges all axes but the last.
    pub(super) fn as_rows(&mut self, value: Value) -> Result<Value> {
        let (leading, last) = self.shape(value).split_at(self.shape(value).len() - 1);
        self.reshape(value, &[leading.iter().product(), last[0]])
    }

    pub(super) fn is_transposed(&self, value: Value) -> bool {
        let swap = View::Permute(last_two_swapped(self.shape(value).len()));
        self.producer(value).and_then(Node::op) == Some(&swap)
    }
}

impl Matmul {
    /// Whether it is one row of `f32` times one matrix, which has a kernel of its own unless the sums are long.
    pub(super) fn suits_one_row(&self, graph: &Graph, node: &Node) -> bool {
        let left = graph.ty(node.inputs[0]);
        let is_wide = graph.dtype(node.outputs[0]) == DType::F32 && self.round == DType::F32;
        is_wide
            && self.over_steps.is_none()
            && left.dtype == DType::F32
            && matches!(left.shape[..], [1, depth] if depth > 0 && !long_sum::is_long(depth))
    }
}

/// A multiplication and an addition for each term of each element of the result.
fn product_flops(node: &Node, graph: &Graph) -> f64 {
    let terms = graph.shape(node.inputs[0]).last().copied().unwrap_or(1);
    2.0 * graph.ty(node.outputs[0]).elements() as f64 * terms as f64
}

impl Operator for Matmul {
    fn name(&self) -> String {
        "matmul".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        product_flops(node, graph)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Matmul { round: self.round })
    }

    fn takes_epilogue(&self) -> bool {
        true
    }

    fn for_all_steps(&self, node: &Node, graph: &Graph, differs: &[bool]) -> Option<Stacked> {
        Stacked::new(*self, Some(1)).filter(|_| !differs[1] && graph.shape(node.inputs[1]).len() == 2)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, index| {
            let mut other = backward.input(1 - index)?;
            let mut seed = backward.seed();
            let graph = &mut *backward.graph;
            let input = backward.node.inputs[index];
            let dtype = graph.gradient_type(input);
            if index == 0 {
                let right = graph.transpose(other)?;
                return graph.matmul(seed, right, self.round, dtype);
            }
            if graph.shape(input).len() == 2 {
                other = graph.as_rows(other)?;
                seed = graph.as_rows(seed)?;
            }
            // The gradient of transposed weights comes out in the weights' own layout.
            let is_transposed = graph.is_transposed(input);
            let (left, right) = if is_transposed { (seed, other) } else { (other, seed) };
            let product = graph.sum_over_rows([left, right], self.round, dtype)?;
            if is_transposed { graph.transpose(product) } else { Ok(product) }
        })
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        match self.narrow_weights(node, lowering) {
            Some(weights) => narrow::lower(node, lowering, self.round, &[weights], None),
            None => lower::lower(self, node, lowering),
        }
    }
}
