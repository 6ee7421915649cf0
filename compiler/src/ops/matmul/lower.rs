//! The vertices of a product.

use tilewright_codelets::gemm::{Finish, Job, OUTPUTS, RowProduct, Segment, Store, WIDE_VECTORS};
use tilewright_codelets::long_sum::Spans;
use tilewright_codelets::rows::Run;
use tilewright_runtime::{Result, SetKind};

use super::Matmul;
use super::operands::{Left, Right, STAGED_WIDTH};

use crate::graph::Node;
use crate::lower::{Arithmetic, Columns, Deal, Limits, Lowering, Part, Sink, Workload, open_panels, read, row_major};
use crate::machine::blocks;

/// Beyond so many blocks on a tile, they grow instead, so that the executable does not.
const MAX_STAGED_BLOCKS: usize = 16;

pub fn lower(op: &Matmul, node: &Node, lowering: &mut Lowering<'_>) -> Result {
    let (machine, shape) = (lowering.machine, lowering.graph.shape(node.outputs[0]));
    let (a, b) = (lowering.place(node.inputs[0]).clone(), lowering.place(node.inputs[1]).clone());
    let (rank, depth) = (shape.len(), a.shape[shape.len() - 1]);
    let arithmetic = Arithmetic::new(machine.target, op.round, op.over_steps.map_or(depth, |steps| steps.terms));
    let (words, rows) = (depth / arithmetic.terms_per_word(), shape[..rank - 1].to_vec());
    let (row_count, width) = (rows.iter().product::<usize>(), shape[rank - 1]);
    let row_parts = if let Some(Deal::Rows(tiles)) = lowering.deal { Some(tiles) } else { None };
    let left = Left::new(lowering, a, b.shape.len() == 2, arithmetic);
    // Packing pays for one row only if it is not done in every run.
    let is_one_row = op.suits_one_row(lowering.graph, node) && left.is_in_place && lowering.is_steady(&b);
    let gates = lowering.deal.filter(|_| rank == 2).and_then(|deal| deal.panels(row_count, width));
    let (columns, gates) =
        gates.filter(|(columns, _)| is_one_row || columns.words <= WIDE_VECTORS * machine.lanes()).unzip();
    let columns = columns.unwrap_or(match is_one_row {
        true => Columns::for_one_row(machine.target, 1, width),
        false => Columns::for_rows(machine.target, row_count.div_ceil(row_parts.unwrap_or(1)), width),
    });
    let workload =
        Workload { rows, columns, depth: words, steps: words as f64, row_words: words, is_staged: !left.is_in_place };
    let tiling =
        workload.plan(&machine, &Limits { row_parts, column_parts: row_parts.and(Some(1)), ..Limits::default() });
    let parts = gates.unwrap_or_else(|| tiling.parts(&workload, &machine));
    let staged_rows = match machine.scratch_bytes {
        _ if left.is_in_place => usize::MAX,
        usize::MAX => tiling.block_rows.max(STAGED_WIDTH).max(row_count / tiling.row_parts / MAX_STAGED_BLOCKS),
        _ => tiling.block_rows.max(STAGED_WIDTH).min(tiling.vertex_rows),
    };
    let right = Right::new(lowering, b, &left, &workload, &parts);
    let earlier = node.inputs.get(2).map(|&sums| lowering.dense_row_major(sums));
    let sink = Sink::new(lowering, node, &row_major(rank), is_one_row);
    let (sums, staged, mut task) =
        (lowering.scratch(), lowering.scratch(), lowering.task("matmul".into(), SetKind::Compute));
    task.set.alternates = left.is_in_place;
    if is_one_row {
        for Part { tile, rows, panels } in parts {
            let (words, _, _) = right.region(&[(0, Vec::new())], &panels);
            let kernel = RowProduct {
                width: columns.words,
                has_bias: matches!(sink.finish, Finish::Store(Store { bias: true, .. })),
            };
            task.add(
                tile,
                kernel,
                [vec![read(left.place.whole()), read(words)], sink.operands(&rows, &columns.of(&panels))].concat(),
            );
        }
        return sink.close(lowering, task);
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
            let (a, a_step, pieces) =
                fetched.get_or_insert_with(|| (key, left.fetch(&mut task, part.tile, &rows, staged))).1.clone();
            let (b, b_step, origin) = right.region(&pieces, &part.panels);
            let job = |(matrix, runs): (usize, Vec<Run>)| {
                let panels = columns.list(&part.panels, |panel| [0, right.offset(matrix, panel) - origin]);
                let segment = Segment { a: 0, a_step, b: 0, b_step, length: words };
                let segment = if is_backwards { segment.reversed() } else { segment };
                Job::in_spans(runs, &[segment], panels, tiling.block_depth, spans)
            };
            let mut kernel =
                tiling.kernel(pieces.into_iter().map(job).collect(), columns, arithmetic.pairs, sink.finish.clone());
            let own = columns.of(&part.panels);
            kernel.block_rows = kernel.block_rows.min(rows.len());
            open_panels(&mut kernel, &machine, words, part.panels.len());
            let mut rest = sink.operands(&rows, &own);
            if let Some(earlier) = &earlier {
                kernel.earlier = Some([OUTPUTS + rest.len(), width]);
                rest.push(read(earlier.sliced(0, &rows).sliced(1, &own).whole()));
            }
            task.multiply(part.tile, kernel, sums, [a, b], rest);
        }
    }
    sink.close(lowering, task)
}
