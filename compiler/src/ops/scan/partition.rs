//! The cost model of a loop, which splits it by batch, by hidden units, or by both.

use tilewright_codelets::gemm::MicroKernel;

use super::{Split, looped::Loop};
use crate::Machine;
use crate::graph::Node;
use crate::lower::Partition;
use crate::ops::{map::Map, matmul::Matmul};
use crate::plan::{BARRIER_CYCLES, Columns, WORD};

/// Bytes that reach a core in a cycle, just after another has written them.
const EXCHANGE_BANDWIDTH: f64 = 4.0;
/// A barrier between threads that are already spinning.
const STEP_BARRIER_CYCLES: f64 = 1500.0;
const ROW_VERTEX_CYCLES: f64 = 300.0;
/// If an operator that the model does not know has so many elements, each operation partitions its own work.
const LARGE_ELEMENTS: usize = 16 << 10;

/// The sizes of a matrix product in a loop's body.
struct Product {
    rows: usize,
    depth: usize,
    width: usize,
}

/// The partition of the loop's body over tiles that takes the fewest cycles in a step.
pub(super) fn choose(machine: &Machine, op: &Loop, nodes: &[Node]) -> Partition {
    let graph = &op.body.graph;
    let elements = |node: &Node| {
        node.inputs.iter().chain(&node.outputs).map(|&value| graph.ty(value).elements()).max().unwrap_or(0)
    };
    let mut products = Vec::new();
    let mut vectors = 0;
    let mut others = 0;
    for node in nodes.iter().filter(|node| !node.op.is_view() && node.op.joins().is_none()) {
        match (node.op::<Map>(), node.op::<Matmul>().map(|_| graph.shape(node.inputs[1]))) {
            (Some(Map(expr)), _) => vectors += elements(node).div_ceil(machine.lanes()) * expr.cost(),
            (_, Some(&[depth, width])) => {
                products.push(Product { rows: graph.ty(node.outputs[0]).elements() / width.max(1), depth, width });
            }
            _ if elements(node) >= LARGE_ELEMENTS && op.settings.split.is_none() => return Partition::PerOperation,
            _ => {
                vectors += elements(node);
                others += 1;
            }
        }
    }
    let leading = op.body.states.iter().map(|[state, _]| state).chain(&op.body.outputs).next();
    let shape = leading.map_or(&[][..], |&value| graph.shape(value));
    let batch = shape.first().copied().unwrap_or(1);
    let hidden = shape.last().copied().unwrap_or(1);
    let is_one_row =
        nodes.iter().all(|node| node.op::<Matmul>().is_none_or(|product| product.suits_one_row(graph, node)));
    // All products of the body share one partition, so the model takes one kernel for them all.
    let kernel = MicroKernel::for_f32(machine.target);
    let gate = Columns::for_one_row(kernel, hidden)
        .filter(|_| is_one_row)
        // The routine for one row takes any number of packed panels, which share out more evenly.
        .map(Columns::packed)
        .unwrap_or_else(|| Columns::for_rows(kernel, batch, hidden));

    let cycles = |partition: &Partition| {
        let (row_parts, column_parts) = match *partition {
            Partition::Rows(tiles) => (tiles, 1),
            Partition::Grid([rows, columns], _) => (rows, columns),
            Partition::PerOperation => (1, 1),
        };
        let share = gate.panels().div_ceil(column_parts) as f64 / gate.panels().max(1) as f64;
        let bytes = products.iter().map(|product| (product.depth * product.width * WORD) as f64).sum::<f64>() * share;
        let cached = bytes.min(machine.l2_bytes as f64 * 0.6);
        let multiplying: f64 = (products.iter())
            .map(|&Product { rows, depth, width }| {
                let columns = Columns::for_rows(kernel, rows.div_ceil(row_parts), width);
                columns.panels() as f64
                    * share
                    * columns.panel_cycles(kernel, rows.div_ceil(row_parts) as f64, depth as f64)
            })
            .sum();
        let synchronising = match *partition {
            Partition::Grid(..) => {
                let rows = batch.div_ceil(row_parts) as f64
                    * (ROW_VERTEX_CYCLES + (hidden * WORD) as f64 / EXCHANGE_BANDWIDTH);
                (products.len().max(1) + 2 * others) as f64 * STEP_BARRIER_CYCLES + rows
            }
            Partition::Rows(2..) => 2.0 * BARRIER_CYCLES / op.steps as f64,
            _ => 0.0,
        };
        // Loads from beyond the cache overlap the multiplications only in part.
        let far = (bytes - cached) / machine.bandwidth((bytes as usize).max(machine.l2_bytes + 1));
        let products = multiplying.max(cached / machine.bandwidth(cached as usize) + far) + 0.3 * far;
        products + vectors as f64 * share * batch.div_ceil(row_parts) as f64 / batch.max(1) as f64 + synchronising
    };
    let counts = |limit: usize| {
        let limit = limit.min(machine.threads).min(machine.tiles).max(1);
        (0..=limit.ilog2()).map(|power| 1 << power).chain([limit])
    };
    let mut by_batch = counts(batch).map(Partition::Rows);
    let mut by_hidden = counts(if shape.len() == 2 { gate.panels() } else { 1 })
        .filter(|&tiles| tiles > 1)
        .map(|tiles| Partition::Grid([(machine.threads.min(machine.tiles) / tiles).min(batch).max(1), tiles], gate));
    let chosen = match op.settings.split {
        Some(Split::Batch) => by_batch.next_back(),
        Some(Split::Hidden) => by_hidden.next_back(),
        None => by_batch.chain(by_hidden).min_by(|a, b| cycles(a).total_cmp(&cycles(b))),
    };
    chosen.unwrap_or(Partition::Rows(1))
}
