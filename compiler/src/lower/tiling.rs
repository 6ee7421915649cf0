//! The cost model of a product, and the blocking and split over tiles that it picks. None of it changes a result.

use std::ops::Range;

use tilewright_codelets::gemm::{Finish, Gemm, Job, MAX_BLOCK_ROWS, Product, TILE_ROWS};
use tilewright_runtime::{BufferId, Operand, Region};

use super::{Columns, Task, read, write};
use crate::Machine;
use crate::machine::{evenly, split};

const WORD: usize = size_of::<f32>();
/// Bytes that reach a core in a cycle from beyond its own caches.
const FAR_BANDWIDTH: f64 = 12.0;
const VERTEX_CYCLES: f64 = 600.0;
const BARRIER_CYCLES: f64 = 3000.0;
/// The share of one part by which threads finish apart.
const STRAGGLING: f64 = 0.15;

/// A product of rows of A with packed panels of B.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    /// The axes that the rows are made of.
    pub rows: Vec<usize>,
    pub columns: Columns,
    /// The words in a panel's column.
    pub depth: usize,
    /// The words in one sum. It is less than `depth` where taps are skipped.
    pub terms: usize,
    /// The words of A that one more row brings in.
    pub row_words: usize,
    pub product: Product,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub row_parts: usize,
    pub column_parts: usize,
    /// The rows and the panels of one vertex, whose A and B share the second-level cache.
    pub vertex_rows: usize,
    pub vertex_panels: usize,
    /// The rows that pass over a panel's `block_depth` words while those are in the first-level cache.
    pub block_rows: usize,
    pub block_depth: usize,
}

/// One tile's share of a product.
pub struct Part {
    pub tile: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl Workload {
    fn row_count(&self) -> usize {
        self.rows.iter().product()
    }

    fn panel_bytes(&self) -> usize {
        self.depth.max(1) * self.columns.width * WORD
    }

    /// The cycles that the slowest thread takes.
    pub fn cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let (rows, panels) = (self.row_count().div_ceil(row_parts), self.columns.panels().div_ceil(column_parts));
        let vectors = (self.columns.width / machine.lanes()) as f64;
        let tiles = rows.div_ceil(TILE_ROWS).max(1) as f64;
        // Two multiplications start in a cycle, and each takes four.
        let step = (rows as f64 / tiles * vectors / 2.0).max(4.0);
        let compute = panels as f64 * (tiles * (self.terms as f64 * step + 30.0) + rows as f64 * vectors * 2.0);
        let a_bytes = rows * self.row_words * WORD / column_parts.min(self.columns.groups);
        let b_bytes = panels * self.panel_bytes();
        let b_stays = self.columns.panels() * self.panel_bytes() <= machine.cache_bytes[1] / 2;
        let traffic = (a_bytes + if b_stays { b_bytes / 8 } else { b_bytes }) as f64 / FAR_BANDWIDTH;
        let (part, parts) = (compute + traffic + VERTEX_CYCLES, row_parts * column_parts);
        match parts.min(machine.threads) {
            1 => part * parts as f64,
            threads => part * (parts.div_ceil(threads) as f64 + STRAGGLING) + BARRIER_CYCLES,
        }
    }

    pub fn plan(&self, machine: &Machine) -> Tiling {
        let (rows, panels) = (self.row_count(), self.columns.panels());
        let counts = |limit: usize| {
            let limit = limit.min(machine.tiles).max(1);
            let multiples = (0..=limit.ilog2()).flat_map(|power| [1 << power, machine.threads << power]);
            multiples.filter(move |&count| count <= limit).chain([limit])
        };
        let splits = counts(rows).flat_map(|row_parts| {
            counts(panels.min(machine.tiles / row_parts)).map(move |columns| (row_parts, columns))
        });
        // Whole rows on every tile let the next operation go on without a barrier, and from the cache.
        let cost = |&(row_parts, column_parts): &(usize, usize)| {
            let bonus = if row_parts == machine.tiles { 0.96 } else { 1.0 };
            self.cycles(machine, row_parts, column_parts) * bonus
        };
        let (row_parts, column_parts) = splits.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or((1, 1));
        self.blocked(machine, row_parts, column_parts)
    }

    fn blocked(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> Tiling {
        let [near, far] = machine.cache_bytes;
        let row_bytes = (self.row_words * WORD).max(1);
        let in_tiles = |rows: usize| (rows / TILE_ROWS * TILE_ROWS).clamp(8 * TILE_ROWS, MAX_BLOCK_ROWS);
        let block_rows = match self.columns.panels().div_ceil(column_parts) * self.panel_bytes() <= near / 2 {
            true => 2 * TILE_ROWS,
            false => in_tiles(far / 3 / (self.terms * WORD).max(1)),
        };
        Tiling {
            row_parts,
            column_parts,
            vertex_rows: (far / 2 / row_bytes).max(MAX_BLOCK_ROWS),
            vertex_panels: (far / 2 / self.panel_bytes()).max(4),
            block_rows,
            block_depth: near / 2 / (self.columns.width * WORD),
        }
    }
}

impl Tiling {
    /// The parts that have work. Neighbouring tiles, which share a thread, share the larger operand's blocks.
    pub fn parts(&self, workload: &Workload, machine: &Machine) -> Vec<Part> {
        let panels = workload.columns.panels();
        let by_columns = panels * workload.panel_bytes() > workload.row_count() * workload.row_words * WORD;
        let mut parts = Vec::new();
        for (row_part, rows) in split(&workload.rows, self.row_parts).enumerate().filter(|(_, rows)| !rows.is_empty()) {
            for (column_part, panels) in evenly(0..panels, self.column_parts).enumerate() {
                let position = match by_columns {
                    true => column_part * self.row_parts + row_part,
                    false => row_part * self.column_parts + column_part,
                };
                let tile = machine.tile(position, self.row_parts * self.column_parts);
                parts.push(Part { tile, rows: rows.clone(), panels });
            }
        }
        parts
    }

    /// A kernel with this blocking.
    pub fn kernel(&self, jobs: Vec<Job>, product: Product, columns: Columns, finish: Finish) -> Gemm {
        Gemm { jobs: jobs.into(), product, block_rows: self.block_rows, panel_width: columns.width, finish }
    }
}

impl Task {
    /// Adds a product of the words `a` and `b`. `rest` are the operands of its finish.
    pub fn multiply(&mut self, tile: usize, kernel: Gemm, scratch: BufferId, [a, b]: [Region; 2], rest: Vec<Operand>) {
        let mut operands = vec![write(Region::contiguous(scratch, 0..kernel.scratch_bytes())), read(a), read(b)];
        operands.extend(rest);
        self.add(tile, kernel, operands);
    }
}
