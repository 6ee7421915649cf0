//! A matmul of floats whose weights stay narrow in memory: floats of 8 or 16 bits, or integers with scales.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tilewright_codelets::gemm::narrow::{NarrowPanels, NarrowRows, WidenPanels};
use tilewright_codelets::gemm::{Epilogue, Format, Job, MicroKernel, Segment, VectorAxis};
use tilewright_codelets::long_sum::{self, Spans};
use tilewright_runtime::{DType, Operand, Region, Result, SetKind};

use super::operands::{Left, MatrixRows};
use super::{Matmul, product_flops};
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, Packing, ProductResults, read, row_major, write};
use crate::machine::blocks;
use crate::ops::quantised::{Bits, StoredWeights, WeightsFormat};
use crate::ops::{Operator, replaced};
use crate::plan::{Arithmetic, Columns, Limits, Part, WORD, Workload, open_panels};

/// Up to so many rows widen the weights in registers.
const FEW_ROWS: usize = 2;
/// About the cycles that widening a vector into the cache takes.
const WIDENING_CYCLES: f64 = 2.0;

/// Its inputs are `f32` rows, and the tensors of the transposed weights.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct ScaledMatmul(WeightsFormat);

impl Graph {
    /// `x` times the transposed `weights`, with the bits of a product with the widened weights.
    pub(crate) fn scaled_matmul(&mut self, x: Value, weights: StoredWeights, dtype: DType) -> Result<Value> {
        let shape = replaced(self.shape(x), self.shape(x).len() - 1, self.shape(weights.codes)[0]);
        self.apply(ScaledMatmul(weights.format), &[vec![x], weights.tensors()].concat(), Type { dtype, shape })
    }
}

impl Operator for ScaledMatmul {
    fn name(&self) -> String {
        "matmul".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        product_flops(node, graph)
    }

    fn takes_epilogue(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let tensors = Vec::from_iter(node.inputs[1..].iter().map(|&input| lowering.view_of(input).clone()));
        lower(node, lowering, DType::F32, &tensors, Some(self.0))
    }
}

impl Matmul {
    /// The transposed right side, if that is weights which the micro-kernel would hold in a wider type.
    pub(super) fn narrow_weights(&self, node: &Node, lowering: &mut Lowering<'_>) -> Option<BufferView> {
        let weights = lowering.view_of(node.inputs[1]).clone();
        let &[terms, _] = &weights.shape[..] else { return None };
        let kernel = Arithmetic::new(lowering.machine.target, self.round, terms).kernel;
        let is_exact = weights.dtype.is_fp8() || self.round == DType::F32 || self.round == weights.dtype;
        let dtype = if is_exact { weights.dtype } else { self.round };
        // A loop keeps its weights in the cache, where widening them in every step would only cost time.
        let suits = lowering.is_invariant(&weights) && lowering.partition.is_none() && self.over_steps.is_none();
        let rows = lowering.graph.ty(node.inputs[0]).elements() / terms.max(1);
        // Widening a small model for each product would take up to half of the time, and save little memory.
        let is_cached = rows > FEW_ROWS && lowering.fits_the_cache();
        if !suits || is_cached || kernel.format != Format::F32 || dtype == DType::F32 || terms == 0 {
            return None;
        }
        Some(if is_exact { weights } else { lowering.copy(&weights, &weights.order(), dtype) }.permuted(&[1, 0]))
    }
}

/// The weights in panels, and their scales and zero points likewise.
struct Packed {
    layout: NarrowPanels,
    tensors: Vec<BufferView>,
}

impl Packed {
    fn new(
        lowering: &mut Lowering<'_>,
        tensors: &[BufferView],
        format: Option<WeightsFormat>,
        columns: Columns,
        terms: usize,
    ) -> Self {
        let pack = |view: &BufferView| lowering.pack_unchanged(view, Packing::of_rows(view, columns, view.shape[1], 1));
        let tensors = Vec::from_iter(tensors.iter().map(pack));
        let layout = NarrowPanels {
            dtype: tensors[0].dtype,
            has_nibbles: format.is_some_and(|format| format.bits == Bits::Four),
            terms,
            group: format.map_or(terms, |format| format.group),
            has_zeros: tensors.len() > 2,
            width: columns.width,
            pitch: tensors[0].shape[1],
        };
        Self { layout, tensors }
    }

    fn operands(&self, panels: &Range<usize>) -> impl Iterator<Item = Operand> {
        self.tensors.iter().map(move |view| read(view.rows(panels, view.shape[1])))
    }
}

/// Lowers the product of the node's first input, rounded to `round`, with the transposed weights in `tensors`.
pub(super) fn lower(
    node: &Node,
    lowering: &mut Lowering<'_>,
    round: DType,
    tensors: &[BufferView],
    format: Option<WeightsFormat>,
) -> Result {
    let machine = lowering.machine;
    let kernel = MicroKernel::for_f32(machine.target);
    let a = lowering.view_of(node.inputs[0]).clone();
    let (rows, terms) = (a.shape[..a.shape.len() - 1].to_vec(), a.shape[a.shape.len() - 1]);
    let row_count: usize = rows.iter().product();
    let order = row_major(a.shape.len());
    let left = Left::new(lowering, a, true, Arithmetic { round, kernel });
    let columns = Columns::new(kernel, VectorAxis::Columns, 1, tensors[0].shape[0]);
    let packed = Packed::new(lowering, tensors, format, columns, terms);
    let in_registers = row_count <= FEW_ROWS && !long_sum::is_long(terms);

    let is_staged = !left.is_in_place;
    let workload = Workload { kernel, rows, columns, depth: terms, steps: terms as f64, row_words: terms, is_staged };
    let panel_words = terms * columns.width;
    let widening = |_, panels: usize| (panels * panel_words / kernel.lanes) as f64 * WIDENING_CYCLES;
    let tiling = workload.plan_with(&machine, &Limits::default(), widening);

    // The kernel for few rows stores only `f32`.
    let in_registers = in_registers && lowering.graph.dtype(node.outputs[0]) == DType::F32;
    let results = ProductResults::new(lowering, node, &order, in_registers);
    let [staged, widened, sums] = [(); 3].map(|()| lowering.scratch());
    let mut task = lowering.task("matmul".into(), SetKind::Compute);
    let at_once = (machine.l2_bytes / 4).min(machine.scratch_bytes / 2) / (panel_words * WORD);
    for Part { tile, rows, panels } in tiling.parts(&workload, &machine) {
        for rows in blocks(
            rows,
            if is_staged { tiling.vertex_rows.max(machine.scratch_bytes / 2 / (terms * WORD)) } else { usize::MAX },
        ) {
            let a = left.fetch(&mut task, tile, &rows, staged);
            let runs = Vec::from_iter(a.matrices.iter().flat_map(|MatrixRows { runs, .. }| runs).copied());
            if in_registers {
                let kernel = NarrowRows {
                    panels: packed.layout,
                    rows: runs.iter().flat_map(|run| run.rows()).map(|(source, _)| source as usize).collect(),
                    term_step: a.term_step as usize,
                    has_bias: matches!(results.epilogue, Epilogue::Fixed { bias: true, .. }),
                };
                let operands = [read(a.words)].into_iter().chain(results.operands(&rows, &columns.of(&panels)));
                task.add(tile, kernel, operands.chain(packed.operands(&panels)).collect());
                continue;
            }
            for panels in blocks(panels.clone(), at_once) {
                let b = Region::contiguous(widened, 0..panels.len() * panel_words * WORD);
                let operands = [write(b)].into_iter().chain(packed.operands(&panels)).collect();
                task.add(tile, WidenPanels { panels: packed.layout }, operands);
                let list = columns.list(&panels, |panel| [0, (panel - panels.start) * panel_words]);
                let segment = Segment { a: 0, a_step: a.term_step, b: 0, b_step: columns.width, length: terms };
                let job = Job::in_spans(runs.clone(), &[segment], list, tiling.block_depth, Spans::of(terms));
                let mut gemm = tiling.gemm(vec![job], kernel, columns, results.epilogue.clone());
                gemm.block_rows = gemm.block_rows.min(rows.len());
                open_panels(&mut gemm, &machine, terms, panels.len());
                task.multiply(tile, gemm, sums, [a.words, b], results.operands(&rows, &columns.of(&panels)));
            }
        }
    }
    results.close(lowering, task)
}
