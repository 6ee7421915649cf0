//! The vertices of a product.

use tilewright_codelets::gemm::{Epilogue, FIRST_OUTPUT, InitialSums, Job, RowProduct, Segment};
use tilewright_codelets::long_sum::Spans;
use tilewright_runtime::{Result, SetKind};

use super::Matmul;
use super::operands::{Left, MatrixRows, Right, STAGED_WIDTH};
use crate::graph::Node;
use crate::lower::{Lowering, Partition, ProductResults, read, row_major};
use crate::machine::blocks;
use crate::plan::{Arithmetic, Columns, Limits, Part, Workload, open_panels};

/// The most blocks in which a tile stages the left side. Larger products get larger blocks, and no more vertices.
const MAX_STAGED_BLOCKS: usize = 16;

pub fn lower(op: &Matmul, node: &Node, lowering: &mut Lowering<'_>) -> Result {
    let machine = lowering.machine;
    let shape = lowering.graph.shape(node.outputs[0]);
    let a = lowering.view_of(node.inputs[0]).clone();
    let b = lowering.view_of(node.inputs[1]).clone();
    let rank = shape.len();
    let depth = a.shape[shape.len() - 1];
    let arithmetic = Arithmetic::new(machine.target, op.round, op.over_steps.map_or(depth, |steps| steps.terms));
    let words = depth / arithmetic.terms_per_word();
    let rows = shape[..rank - 1].to_vec();
    let row_count = rows.iter().product::<usize>();
    let width = shape[rank - 1];
    let row_parts = if let Some(Partition::Rows(tiles)) = lowering.partition { Some(tiles) } else { None };
    let left = Left::new(lowering, a, b.shape.len() == 2, arithmetic);
    let kernel = arithmetic.kernel;
    // Packing for one row pays only if it is hoisted out of the runs.
    let suits_one_row = op.suits_one_row(lowering.graph, node) && left.is_in_place && lowering.is_invariant(&b);
    let row_columns = Columns::for_one_row(kernel, width).filter(|_| suits_one_row);
    let is_one_row = row_columns.is_some();
    // A loop may have fixed the panels of its gates, and each tile's share of them.
    let gates = lowering.partition.filter(|_| rank == 2).and_then(|partition| partition.panels(row_count, width));
    let is_takeable = |columns: &Columns| columns.joined <= kernel.flat_tile.vectors / kernel.tile.vectors;
    let (gate_columns, gates) = gates.filter(|(columns, _)| is_one_row || is_takeable(columns)).unzip();
    let tile_rows = row_count.div_ceil(row_parts.unwrap_or(1));
    let columns = gate_columns.or(row_columns).unwrap_or_else(|| Columns::for_rows(kernel, tile_rows, width));
    let is_staged = !left.is_in_place;
    let workload = Workload { kernel, rows, columns, depth: words, steps: words as f64, row_words: words, is_staged };
    let tiling =
        workload.plan(&machine, &Limits { row_parts, column_parts: row_parts.and(Some(1)), ..Limits::default() });
    let parts = gates.unwrap_or_else(|| tiling.parts(&workload, &machine));
    let staged_rows = match machine.scratch_bytes {
        _ if left.is_in_place => usize::MAX,
        usize::MAX => tiling.block_rows.max(STAGED_WIDTH).max(row_count / tiling.row_parts / MAX_STAGED_BLOCKS),
        _ => tiling.block_rows.max(STAGED_WIDTH).min(tiling.vertex_rows),
    };
    let right = Right::new(lowering, b, &left, &workload, &parts);
    let initial = node.inputs.get(2).map(|&sums| lowering.dense_row_major(sums));
    let results = ProductResults::new(lowering, node, &row_major(rank), is_one_row);
    let sums = lowering.scratch();
    let staged = lowering.scratch();
    let mut task = lowering.task("matmul".into(), SetKind::Compute);
    task.set.alternates = left.is_in_place;
    if is_one_row {
        for Part { tile, rows, panels } in parts {
            let words = right.region([0].into_iter(), &panels).words;
            let has_bias = matches!(results.epilogue, Epilogue::Fixed { bias: true, .. });
            let operands = [vec![read(left.view.whole()), read(words)], results.operands(&rows, &columns.of(&panels))];
            task.add(tile, RowProduct { kernel, width: right.packed.words, has_bias }, operands.concat());
        }
        return results.close(lowering, task);
    }
    let spans = match op.over_steps {
        Some(steps) => {
            steps.span_terms.map(|terms| Spans { steps: terms / arithmetic.terms_per_word(), is_resumable: true })
        }
        None => Spans::of(words),
    };
    let is_backwards = op.over_steps.is_some_and(|steps| steps.is_backwards);
    let mut fetched = None;
    for part in parts {
        for rows in blocks(part.rows, staged_rows) {
            // The gates of a tile share their left side.
            let key = (part.tile, rows.clone());
            fetched.take_if(|(own, _)| *own != key);
            let (_, a) = fetched.get_or_insert_with(|| (key, left.fetch(&mut task, part.tile, &rows, staged)));
            let b = right.region(a.matrices.iter().map(|rows| rows.matrix), &part.panels);
            let job = |MatrixRows { matrix, runs }: &MatrixRows| {
                let panels = columns.list(&part.panels, |panel| [0, right.offset(*matrix, panel) - b.origin]);
                let segment = Segment { a: 0, a_step: a.term_step, b: 0, b_step: b.term_step, length: words };
                let segment = if is_backwards { segment.reversed() } else { segment };
                let mut job = Job::in_spans(runs.clone(), &[segment], panels, tiling.block_depth, spans);
                job.panel_pitch = right.panel_pitch;
                job
            };
            let mut gemm = tiling.gemm(a.matrices.iter().map(job).collect(), kernel, columns, results.epilogue.clone());
            let own = columns.of(&part.panels);
            gemm.block_rows = gemm.block_rows.min(rows.len());
            open_panels(&mut gemm, &machine, words, part.panels.len());
            let mut rest = results.operands(&rows, &own);
            if let Some(initial) = &initial {
                gemm.initial = Some(InitialSums { operand: FIRST_OUTPUT + rest.len(), row_stride: width });
                rest.push(read(initial.sliced(0, &rows).sliced(1, &own).whole()));
            }
            task.multiply(part.tile, gemm, sums, [a.words, b.words], rest);
        }
    }
    results.close(lowering, task)
}
