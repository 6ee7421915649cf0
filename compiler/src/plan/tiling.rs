//! The cost model of a product, and the blocking and split over tiles that it picks. None of it changes a result.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tilewright_codelets::gemm::{Epilogue, Gemm, Job, MAX_BLOCK_ROWS, MicroKernel};
use tilewright_codelets::strip::STRIP;

use super::Columns;
use crate::Machine;
use crate::machine::{evenly, split};

/// The bytes of a packed word, in any format.
pub const WORD: usize = size_of::<f32>();
/// Bytes that reach a core in a cycle from beyond its own caches.
pub const FAR_BANDWIDTH: f64 = 12.0;
/// The fixed cost of starting a vertex.
pub const VERTEX_CYCLES: f64 = 600.0;
/// The cost of a barrier between threads.
pub const BARRIER_CYCLES: f64 = 3000.0;
/// How much later the slowest thread finishes than the others, as a share of one part's time.
const STRAGGLING: f64 = 0.15;

/// The cycles until `parts` equal parts are done.
pub fn parallel_cycles(machine: &Machine, part: f64, parts: usize) -> f64 {
    match parts.min(machine.threads) {
        1 => part * parts as f64,
        threads => part * (parts.div_ceil(threads) as f64 + STRAGGLING) + BARRIER_CYCLES,
    }
}

/// What the user has fixed of a [`Tiling`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Limits {
    pub row_parts: Option<usize>,
    pub column_parts: Option<usize>,
    pub vertex_rows: Option<usize>,
    pub vertex_panels: Option<usize>,
    pub block_rows: Option<usize>,
    pub block_depth: Option<usize>,
}

impl Limits {
    /// Each field with its name, in the order of [`Tiling::fields`].
    pub fn fields(&mut self) -> [(&'static str, &mut Option<usize>); 6] {
        [
            ("row_parts", &mut self.row_parts),
            ("column_parts", &mut self.column_parts),
            ("vertex_rows", &mut self.vertex_rows),
            ("vertex_panels", &mut self.vertex_panels),
            ("block_rows", &mut self.block_rows),
            ("block_depth", &mut self.block_depth),
        ]
    }

    /// The row parts and column parts that take the fewest `cycles`. A count that the user has fixed is clamped to
    /// the rows, panels and tiles that there are.
    pub(crate) fn best_split(
        &self,
        machine: &Machine,
        [rows, panels]: [usize; 2],
        cycles: impl Fn(usize, usize) -> f64,
    ) -> [usize; 2] {
        let is_free = self.row_parts.is_none() && self.column_parts.is_none();
        let tiles = if is_free { machine.most_parts(cycles(1, 1) as usize) } else { machine.tiles };
        let counts = |fixed: Option<usize>, limit: usize| {
            let limit = limit.min(tiles).max(1);
            let multiples = (0..=limit.ilog2()).flat_map(|power| [1 << power, machine.threads << power]);
            let mut counts = SmallVec::<[usize; 16]>::from_iter(fixed.map(|count| count.clamp(1, limit)));
            for count in multiples.chain([limit]).filter(|_| fixed.is_none()) {
                if count <= limit && !counts.contains(&count) {
                    counts.push(count);
                }
            }
            counts
        };
        let reserved = self.column_parts.unwrap_or(1).clamp(1, panels.max(1));
        let with_columns = |rows: usize| {
            counts(self.column_parts, panels.min(tiles / rows)).into_iter().map(move |columns| [rows, columns])
        };
        // A split by rows alone gets a discount: the next operation then needs no barrier, and reads from the cache.
        let cost = |&[rows, columns]: &[usize; 2]| cycles(rows, columns) * if rows == tiles { 0.96 } else { 1.0 };
        let splits = counts(self.row_parts, rows.min(tiles / reserved)).into_iter().flat_map(with_columns);
        let costed = splits.map(|split| (cost(&split), split));
        costed.min_by(|(a, _), (b, _)| a.total_cmp(b)).map_or([1, 1], |(_, split)| split)
    }
}

/// A product of rows of A with packed panels of B.
#[derive(Clone, Debug)]
pub struct Workload {
    pub kernel: &'static MicroKernel,
    /// The axes that the rows are made of.
    pub rows: Vec<usize>,
    pub columns: Columns,
    /// The steps that a panel holds.
    pub depth: usize,
    /// The steps of one sum. They are fewer than `depth` where taps are skipped.
    pub steps: f64,
    /// The words of A that one more row brings in.
    pub row_words: usize,
    /// Whether they are converted first.
    pub is_staged: bool,
}

/// How a product is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiling {
    /// Over tiles.
    pub row_parts: usize,
    /// Over tiles.
    pub column_parts: usize,
    /// The rows of one vertex, whose A and B share the second-level cache.
    pub vertex_rows: usize,
    /// The panels of one vertex.
    pub vertex_panels: usize,
    /// The rows that pass over part of a panel while that is in the cache.
    pub block_rows: usize,
    /// The steps in that part.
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

    pub fn panel_bytes(&self) -> usize {
        self.depth.max(1) * self.columns.words * WORD
    }

    /// The cycles that the slowest thread takes.
    pub fn cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let rows = self.row_count().div_ceil(row_parts);
        let panels = self.columns.panels().div_ceil(column_parts);
        let compute = panels as f64 * self.columns.panel_cycles(self.kernel, rows as f64, self.steps);
        let sharing = if self.is_staged { 1 } else { column_parts.min(self.columns.groups) };
        let a_words = rows * self.row_words / sharing;
        let b_bytes = panels * self.panel_bytes();
        let b_stays = self.columns.panels() * self.panel_bytes() <= machine.l2_bytes / 2;
        let result_bytes = rows * panels * self.columns.width * WORD;
        let traffic =
            (a_words * WORD + result_bytes + if b_stays { b_bytes / 8 } else { b_bytes }) as f64 / FAR_BANDWIDTH;
        let staging = if self.is_staged { (a_words / machine.lanes()) as f64 } else { 0.0 };
        parallel_cycles(machine, compute + traffic + staging + VERTEX_CYCLES, row_parts * column_parts)
    }

    pub fn plan(&self, machine: &Machine, limits: &Limits) -> Tiling {
        self.plan_with(machine, limits, |_, _| 0.0)
    }

    /// As [`plan`](Self::plan), where a part of so many rows and panels takes some `extra` cycles.
    pub fn plan_with(&self, machine: &Machine, limits: &Limits, extra: impl Fn(usize, usize) -> f64) -> Tiling {
        let Machine { l1_bytes, l2_bytes, .. } = *machine;
        let panels = self.columns.panels();
        let tile_rows = self.kernel.tile.rows;
        let [row_parts, column_parts] = limits.best_split(machine, [self.row_count(), panels], |rows, columns| {
            let extra = extra(self.row_count().div_ceil(rows), panels.div_ceil(columns));
            self.cycles(machine, rows, columns) + extra * (rows * columns).div_ceil(machine.threads) as f64
        });
        let row_bytes = (self.row_words * WORD).max(1);
        let block_rows = match panels.div_ceil(column_parts) * self.panel_bytes() <= l1_bytes / 2 {
            true => 8 * tile_rows,
            false => (l2_bytes / 3 / row_bytes / tile_rows * tile_rows).max(8 * tile_rows),
        };
        let staged_rows = if self.is_staged { machine.scratch_bytes / 2 / row_bytes } else { usize::MAX };
        Tiling {
            row_parts,
            column_parts,
            vertex_rows: (l2_bytes / 2 / row_bytes).max(MAX_BLOCK_ROWS).min(staged_rows),
            vertex_panels: (l2_bytes / 2 / self.panel_bytes()).max(4),
            block_rows,
            block_depth: 0,
        }
        .completed(machine, self.columns, limits)
    }
}

impl Tiling {
    /// Its fields, in the order of [`Limits::fields`].
    pub fn fields(&self) -> [usize; 6] {
        [self.row_parts, self.column_parts, self.vertex_rows, self.vertex_panels, self.block_rows, self.block_depth]
    }

    /// Sets the depth of a block, and brings the rest within the memory limit and the user's `limits`.
    pub(crate) fn completed(self, machine: &Machine, columns: Columns, limits: &Limits) -> Self {
        let row_bytes = columns.words * WORD;
        let block_rows = limits.block_rows.unwrap_or(self.block_rows.min(machine.scratch_bytes / 2 / row_bytes));
        Self {
            vertex_rows: limits.vertex_rows.unwrap_or(self.vertex_rows).max(1),
            vertex_panels: limits.vertex_panels.unwrap_or(self.vertex_panels).clamp(1, columns.panels().max(1)),
            block_rows: block_rows.clamp(1, MAX_BLOCK_ROWS),
            // Streaming a panel from the second-level cache beats resuming the sums more often.
            block_depth: limits.block_depth.unwrap_or(machine.l2_bytes / 8 / row_bytes).max(1),
            ..self
        }
    }

    /// The parts that have work. Neighbouring tiles, which share a thread, share the larger operand's blocks.
    pub(crate) fn parts(&self, workload: &Workload, machine: &Machine) -> Vec<Part> {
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

    /// A product with this blocking.
    pub(crate) fn gemm(
        &self,
        jobs: Vec<Job>,
        kernel: &'static MicroKernel,
        columns: Columns,
        epilogue: Epilogue,
    ) -> Gemm {
        Gemm {
            jobs,
            kernel,
            axis: columns.axis,
            block_rows: self.block_rows,
            panel_width: columns.words,
            epilogue,
            initial: None,
            open_panels: 1,
        }
    }
}

/// Sets [`Gemm::open_panels`] where that pays, which is in two cases. A block of A that is too deep for the cache is then
/// read once for all open panels, and an expression epilogue gets long rows, on which it is much faster.
pub fn open_panels(gemm: &mut Gemm, machine: &Machine, depth: usize, panels: usize) {
    let cache_words = machine.l2_bytes / WORD;
    let has_expression = matches!(gemm.epilogue, Epilogue::Expression { .. });
    if (has_expression || gemm.block_rows * depth > cache_words / 2) && machine.scratch_bytes == usize::MAX {
        gemm.open_panels = panels.min(STRIP / gemm.panel_width);
        let tile_rows = gemm.kernel.tile.rows;
        let fitting = (cache_words / 4 / gemm.pitch()).max(8 * tile_rows);
        gemm.block_rows = gemm.block_rows.min(fitting / tile_rows * tile_rows);
    }
}
