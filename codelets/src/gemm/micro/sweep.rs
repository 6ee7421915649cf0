//! Sweeps a block of rows over a panel, in micro-tiles.

use tilewright_runtime::Cpu;
use tilewright_runtime::simd::{MAX_LANES, Simd, is_common, prefetch};

use super::tile::{CHANNELS, COLUMNS, RAGGED_CHANNELS, TERMS, Tile};
use super::{FLAT_TILE, MAX_TILE_ROWS, PanelPass, RowBlock};
use crate::gemm::epilogue::{FixedWriter, RegisterWriter};
use crate::gemm::kernel::MultiplyAdd;
use crate::gemm::prefetch::PanelPrefetcher;
use crate::gemm::{Format, Panel, VectorAxis};

const LINE_WORDS: usize = tilewright_runtime::ALIGNMENT / size_of::<f32>();

/// The micro-tiles of one block and panel.
pub struct Sweep<'a, 'b> {
    a: *const f32,
    b: *const f32,
    rows: &'a RowBlock<'a>,
    panel: &'a Panel,
    pass: PanelPass<'a>,
    sums: &'a mut [f32],
    fixed: Option<&'a mut FixedWriter<'b>>,
}

/// Runs `sweep` in micro-tiles of up to `ROWS` by `WIDEST` vectors.
///
/// Each combination of axis, width and height is a function to compile. `if const` leaves out those that are not needed.
pub fn sweep<M: MultiplyAdd, const ROWS: usize, const WIDEST: usize>(cpu: Cpu, sweep: Sweep<'_, '_>) {
    // The block's bounds were checked for vectors and tiles of these sizes.
    assert!(sweep.rows.kernel.lanes == M::Simd::LANES && sweep.rows.kernel.tile.vectors == WIDEST);
    let instruction = M::of(cpu);
    match sweep.rows.axis {
        VectorAxis::Columns => sweep.dispatch::<M, COLUMNS, ROWS, WIDEST>(instruction),
        VectorAxis::Terms => sweep.dispatch::<M, TERMS, ROWS, WIDEST>(instruction),
        VectorAxis::Channels => {
            if const { !matches!(M::FORMAT, Format::F32) } {
                unreachable!("a depthwise sum has one term in each word");
            } else if const { is_common::<M::Simd>() } && sweep.panel.width.is_multiple_of(M::Simd::LANES) {
                sweep.dispatch::<M, CHANNELS, ROWS, WIDEST>(instruction);
            } else {
                sweep.dispatch::<M, RAGGED_CHANNELS, ROWS, WIDEST>(instruction);
            }
        }
    }
}

impl<'a, 'b> Sweep<'a, 'b> {
    #[inline(always)]
    pub(super) fn new(
        rows: &'a RowBlock<'a>,
        pass: PanelPass<'a>,
        sums: &'a mut [f32],
        fixed: Option<&'a mut FixedWriter<'b>>,
    ) -> Self {
        let panel = &rows.job.panels()[pass.panel];
        let a = rows.a.as_ptr().wrapping_add(panel.a);
        let b = rows.b.as_ptr().wrapping_add(panel.b);
        Self { a, b, rows, panel, pass, sums, fixed }
    }

    /// Turns the panel's width into a constant.
    #[inline(always)]
    #[allow(clippy::collapsible_match)] // Only an `if const` keeps the wider kernels from being compiled.
    fn dispatch<M: MultiplyAdd, const AXIS: u8, const ROWS: usize, const WIDEST: usize>(self, instruction: M) {
        macro_rules! kernels {
            ($($vectors:literal)*) => {
                match if AXIS == TERMS { self.panel.width } else { self.panel.width.div_ceil(M::Simd::LANES) } {
                    $($vectors => if const { $vectors <= WIDEST || AXIS == COLUMNS } {
                        return instruction.enable(#[inline(always)] || {
                            self.run::<M, AXIS, ROWS, $vectors, WIDEST>(instruction)
                        });
                    })*
                    _ => {}
                }
            };
        }
        kernels!(1 2 3 4);
        unreachable!("a panel has {} columns", self.panel.width);
    }

    #[inline(always)]
    fn run<M: MultiplyAdd, const AXIS: u8, const ROWS: usize, const VECTORS: usize, const WIDEST: usize>(
        mut self,
        instruction: M,
    ) {
        let tallest = const { full_height(ROWS, VECTORS, WIDEST) };
        // Each height is a kernel to compile, and only matrix products often have few rows.
        let has_every_height = const { AXIS == COLUMNS && is_common::<M::Simd>() };
        let blocks = self.rows.job.depth_blocks();
        let count = self.rows.count;
        let PanelPass { depths, pitch, resumes, next, prefetcher, .. } = self.pass;
        // Sums that go to the epilogue at once need not be kept, so all micro-tiles use the same few cache lines.
        let reuses_memory = blocks.len() == 1 && self.fixed.is_some() && !resumes;
        let lines = (VECTORS * M::Simd::LANES).div_ceil(LINE_WORDS);
        let sources = &self.rows.sources[..count];
        let targets = &self.rows.targets[..count];
        // Where the next block is likely to be, if its rows are spaced as these are.
        let sources_ahead = sources[count - 1] - sources[0] + sources[count.min(2) - 1] - sources[0];
        let rows_ahead = targets[count - 1].wrapping_sub(targets[0]).wrapping_add(1);
        let is_whole = const { AXIS != TERMS && AXIS != RAGGED_CHANNELS && is_common::<M::Simd>() }
            && self.panel.width == VECTORS * M::Simd::LANES;
        let registers = self.fixed.as_deref_mut().filter(|fixed| is_whole && fixed.suits_registers());
        let registers = registers.map(|fixed| {
            RegisterWriter::<M::Simd, VECTORS>::new(instruction.simd(), fixed, self.rows.row_limit, self.panel.column)
        });
        for (depth, segments) in depths.clone().zip(&blocks[depths.clone()]) {
            let is_last = depth + 1 == blocks.len();
            let mut start = 0;
            let resume = resumes || depth > depths.start;
            let tile = Tile {
                a: self.a,
                b: self.b,
                second_half: self.rows.job.panel_pitch,
                segments,
                width: self.panel.width,
                resume,
                pitch,
            };
            let registers = registers.as_ref().filter(|_| is_last);
            let next = if depth + 1 < depths.end { self.rows.job.start_in_b(self.pass.panel, depth + 1) } else { next };
            let mut upcoming =
                PanelPrefetcher::new(self.rows.b.as_ptr().wrapping_add(next), VECTORS * M::Simd::LANES, count / ROWS);
            while start < count {
                let height = tile_height(count - start, tallest, has_every_height);
                let end = start + height;
                let registers = registers.filter(|_| height == tallest);
                let memory = &mut self.sums[if reuses_memory { 0 } else { start * pitch }..];
                let sources = &sources[start..end];
                let targets = &targets[start..end];
                if self.rows.job.prefetches {
                    let newest = self.a.wrapping_offset(self.rows.job.furthest_a() + sources_ahead);
                    for (&source, row) in sources.iter().zip(targets) {
                        if let Some(fixed) = &self.fixed {
                            fixed.prefetch(row.wrapping_add(rows_ahead), self.panel, lines);
                        }
                        for line in 0..if AXIS >= CHANNELS { lines } else { 1 } {
                            prefetch(newest.wrapping_offset(source).wrapping_add(line * LINE_WORDS));
                        }
                    }
                }
                if is_last {
                    prefetcher.prefetch(targets, self.panel);
                }
                macro_rules! tiles {
                    ($($rows:tt)*) => {$(
                        if let (Ok(sources), Ok(targets)) = (sources.try_into(), targets.try_into()) {
                            let upcoming = (AXIS == COLUMNS && $rows + 1 >= ROWS).then_some(&mut upcoming);
                            // SAFETY: `RowBlock::start` checked the job's reach from each panel.
                            let sums = unsafe {
                                tile.run::<M, AXIS, $rows, VECTORS, WIDEST>(instruction, sources, memory, upcoming)
                            };
                            match registers {
                                Some(registers) if const { $rows == full_height(ROWS, VECTORS, WIDEST) } => {
                                    // SAFETY: `advance` keeps `row_limit` above every target, and `fixed` is not in use.
                                    unsafe { registers.write(instruction.simd(), sums, targets) };
                                }
                                _ => tile.store(instruction.simd(), sums, memory),
                            }
                        }
                    )else*};
                }
                if const { VECTORS > WIDEST } {
                    tiles!(2 1);
                } else if height == ROWS {
                    tiles!(ROWS);
                } else if const { AXIS == COLUMNS && is_common::<M::Simd>() } {
                    cold_path();
                    tiles!(5 4 3 2 1);
                } else {
                    cold_path();
                    tiles!(3 1);
                }
                if is_last && AXIS == TERMS {
                    add_lanes::<_, VECTORS>(instruction.simd(), memory, end - start, pitch);
                }
                if let (true, None, Some(fixed)) = (is_last, registers, &mut self.fixed) {
                    match AXIS {
                        TERMS => fixed.write::<_, 1>(instruction.simd(), memory, pitch, targets, self.panel),
                        _ => fixed.write::<_, VECTORS>(instruction.simd(), memory, pitch, targets, self.panel),
                    }
                }
                start = end;
            }
        }
    }
}

/// The height of a whole micro-tile of so many `vectors`, for a kernel whose largest is `rows` by `widest`.
const fn full_height(rows: usize, vectors: usize, widest: usize) -> usize {
    if vectors <= widest { rows } else { FLAT_TILE.rows }
}

/// The height of the next micro-tile, with so many rows `left`. It is `tallest`, or one that [`Sweep::run`] has code for.
#[inline(always)]
fn tile_height(left: usize, tallest: usize, has_every_height: bool) -> usize {
    const TALLEST_PARTIAL: usize = 5;
    if has_every_height {
        // Two tiles of middling height are faster than a full one and a thin one.
        let height = if left > tallest { left.div_ceil(2) } else { left };
        return if height >= tallest { tallest } else { height.min(TALLEST_PARTIAL) };
    }
    match left {
        _ if left >= tallest => tallest,
        3.. => 3,
        _ => 1,
    }
}

/// Tells the optimiser that a branch is rare.
#[cold]
#[inline(always)]
fn cold_path() {}

/// Replaces the vectors of each row by their sums. Each sum's order is the same wherever its row is in the tile.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_lanes<S: Simd, const VECTORS: usize>(simd: S, memory: &mut [f32], rows: usize, pitch: usize) {
    let mut totals = [0.0; 4 * MAX_TILE_ROWS + MAX_LANES];
    for first in (0..rows * VECTORS).step_by(S::LANES) {
        let mut vectors = [simd.splat(0.0); MAX_LANES];
        for lane in 0..S::LANES {
            let index = (first + lane).min(rows * VECTORS - 1);
            vectors[lane] = simd.load(&memory[index / VECTORS * pitch + index % VECTORS * S::LANES..][..S::LANES]);
        }
        for level in 1..=S::LANES.ilog2() {
            let half = S::LANES >> level;
            for index in 0..half {
                let (low, high) = simd.interleave(vectors[index], vectors[index + half]);
                vectors[index] = simd.add(low, high);
            }
        }
        simd.store(vectors[0], &mut totals[first..first + S::LANES]);
    }
    for row in 0..rows {
        simd.store(simd.load(&totals[row * VECTORS..][..S::LANES]), &mut memory[row * pitch..][..S::LANES]);
    }
}
