//! The vertices that all integer products have in common.

use tilewright_codelets::gemm::integer::{IntegerKernel, IntegerProduct, Store, Terms};
use tilewright_codelets::gemm::{MicroKernel, VectorAxis};
use tilewright_codelets::rows::Run;
use tilewright_codelets::strip::STRIP;
use tilewright_runtime::{BufferId, Region, Result, SetKind};

use crate::Machine;
use crate::graph::Node;
use crate::lower::{BufferView, IntegerResults, Lowering, Task, read, write};
use crate::machine::blocks;
use crate::plan::{Columns, Limits, Part, Tiling, Workload};

/// Rows of bytes are short, so more of them fit the cache than a tiling for floats expects.
const MIN_BLOCK_ROWS: usize = 60;

/// The panels of an integer product. Its micro-tiles are as wide as those of `f32`, so it is planned as they are.
pub fn columns(machine: &Machine, axis: VectorAxis, groups: usize, per_group: usize) -> Columns {
    Columns::new(MicroKernel::for_f32(machine.target), axis, groups, per_group)
}

/// An integer product that is being lowered.
pub struct Vertices<'a> {
    pub task: Task,
    machine: Machine,
    tile_rows: usize,
    terms: Terms,
    workload: Workload,
    tiling: Tiling,
    /// B, and then what is packed beside it. Each has a row for each panel.
    packed: Vec<BufferView>,
    results: IntegerResults<'a>,
    sums: BufferId,
}

impl<'a> Vertices<'a> {
    /// The results are dense in `order`.
    pub fn new(
        lowering: &mut Lowering<'_>,
        node: &'a Node,
        order: &[usize],
        workload: Workload,
        terms: Terms,
        packed: Vec<BufferView>,
    ) -> Self {
        let machine = lowering.machine;
        // Each part of the channels would stage all of them.
        let column_parts = (workload.columns.axis == VectorAxis::Channels).then_some(1);
        let tile_rows = IntegerKernel(machine.target).tile_rows(&terms);
        // The rows that whole micro-tiles leave over take about twice as long.
        let left_over = |rows: usize, panels: usize| {
            let row_cycles = workload.columns.panel_cycles(workload.kernel, 6.0, workload.steps) / 6.0;
            (rows % tile_rows * panels) as f64 * row_cycles
        };
        let tiling = workload.plan_with(&machine, &Limits { column_parts, ..Limits::default() }, left_over);
        let results = IntegerResults::new(lowering, node, order);
        let task = lowering.task(node.op.name(), SetKind::Compute);
        Self { task, machine, tile_rows, terms, workload, tiling, packed, results, sums: lowering.scratch() }
    }

    /// Each tile's share, in blocks of rows whose part of A stays in the cache.
    pub fn parts(&self) -> Vec<Part> {
        let cut = |Part { tile, rows, panels }: Part| {
            let length =
                rows.len().div_ceil(rows.len().div_ceil(self.tiling.vertex_rows)).next_multiple_of(self.tile_rows);
            let block =
                move |start: usize| Part { tile, rows: start..rows.end.min(start + length), panels: panels.clone() };
            (rows.start..rows.end).step_by(length).map(block)
        };
        self.tiling.parts(&self.workload, &self.machine).into_iter().flat_map(cut).collect()
    }

    /// Adds the vertices of `part`, whose rows have these `sources` in `a`. Each group of columns starts `group_bytes`
    /// further on in it.
    pub fn add(&mut self, part: &Part, a: Region, sources: &[Run], group_bytes: usize) {
        let columns = self.workload.columns;
        let offset_in_a = |panel: usize| match columns.axis {
            VectorAxis::Channels => panel * columns.width * size_of::<f32>(),
            _ => columns.group(panel) * group_bytes,
        };
        let has_tail = matches!(self.results.epilogue.store, Store::Tail(_));
        for panels in blocks(part.panels.clone(), self.tiling.vertex_panels) {
            // A tail is much faster on long rows, and fewer of those then fit the cache.
            let open_panels =
                if has_tail && self.machine.scratch_bytes == usize::MAX { STRIP / columns.width } else { 1 };
            let product = IntegerProduct {
                instruction: self.machine.target.bytes,
                terms: self.terms.clone(),
                rows: sources.to_vec(),
                panels: columns.list(&panels, |panel| [offset_in_a(panel), panel - panels.start]),
                panel_width: columns.width,
                block_rows: self.block_rows(part.rows.len(), open_panels.min(panels.len())),
                open_panels: open_panels.min(panels.len()),
                epilogue: self.results.epilogue.clone(),
            };
            let own = |packed: &BufferView| read(packed.rows(&panels, packed.shape[1]));
            let sums = Region::contiguous(self.sums, 0..product.scratch_bytes());
            let mut operands = vec![write(sums), read(a), own(&self.packed[0])];
            operands.extend(self.results.operands(&part.rows, &columns.of(&panels)));
            operands.extend(self.packed[1..].iter().map(own));
            self.task.add(part.tile, product, operands);
        }
    }

    /// The rows of a block: whole micro-tiles, in blocks that are about equal.
    fn block_rows(&self, rows: usize, open_panels: usize) -> usize {
        let tile_rows = self.tile_rows;
        let fitting = self.machine.l2_bytes / 4 / (open_panels * self.workload.columns.width * size_of::<f32>());
        let most = (self.tiling.block_rows.max(MIN_BLOCK_ROWS).min(fitting) / tile_rows).max(1) * tile_rows;
        rows.div_ceil(rows.div_ceil(most)).next_multiple_of(tile_rows)
    }

    pub fn close(self, lowering: &mut Lowering<'_>) -> Result {
        self.results.close(lowering, self.task)
    }
}
