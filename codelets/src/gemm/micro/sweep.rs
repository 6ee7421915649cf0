//! Sweeps a block of rows over a panel, in micro-tiles.

use tilewright_runtime::Cpu;
use tilewright_runtime::simd::{MAX_LANES, Simd, is_common, prefetch};

use super::tile::{CHANNELS, COLUMNS, RAGGED_CHANNELS, TERMS, Tile};
use super::{FLAT_TILE, MAX_TILE_ROWS, ODD_TILE, PanelPass, RowBlock};
use crate::gemm::epilogue::{FixedWriter, RegisterWriter};
use crate::gemm::kernel::MultiplyAdd;
use crate::gemm::prefetch::{EpiloguePrefetcher, PanelPrefetcher};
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
            if const { !cfg!(feature = "depthwise") } {
                panic!("this build has no kernels for depthwise products");
            } else if const { !matches!(M::FORMAT, Format::F32) } {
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
                    $($vectors => if const { has_width(AXIS, $vectors, WIDEST) } {
                        return instruction.enable(#[inline(always)] || {
                            self.run::<M, AXIS, ROWS, $vectors, WIDEST>(instruction)
                        });
                    })*
                    _ => {}
                }
            };
        }
        kernels!(1 2 3 4);
        panic!("this build has no kernels for a panel of {} columns", self.panel.width);
    }

    #[inline(always)]
    #[allow(clippy::collapsible_if)] // Only an `if const` of its own keeps a kernel from being compiled.
    fn run<M: MultiplyAdd, const AXIS: u8, const ROWS: usize, const VECTORS: usize, const WIDEST: usize>(
        mut self,
        instruction: M,
    ) {
        let tallest = const { full_height(ROWS, VECTORS, WIDEST) };
        // Each height is a kernel to compile, and only matrix products often have few rows.
        let has_every_height = const { AXIS == COLUMNS && is_common::<M::Simd>() };
        let RowBlock { job, count, row_limit, .. } = *self.rows;
        let blocks = job.depth_blocks();
        let (depths, resumes) = (self.pass.depths.clone(), self.pass.resumes);
        let is_whole = const { AXIS != TERMS && AXIS != RAGGED_CHANNELS && is_common::<M::Simd>() }
            && self.panel.width == VECTORS * M::Simd::LANES;
        let columns = self.panel.column..self.panel.column.saturating_add(self.panel.width);
        let registers = self.fixed.as_deref_mut().filter(|_| is_whole);
        let registers = registers.map(|fixed| RegisterWriter::new(fixed, row_limit, columns));
        // Two tiles of middling height are faster than a full one and a thin one.
        let is_thin = has_every_height && (1..tallest - 1).contains(&(count % tallest));
        let whole_rows = (count / tallest).saturating_sub(usize::from(is_thin)) * tallest;
        let [sources_ahead, rows_ahead] = if job.prefetches { self.rows.distance_to_next() } else { [0; 2] };
        for (depth, segments) in depths.clone().zip(&blocks[depths.clone()]) {
            let is_last = depth + 1 == blocks.len();
            let next = if depth + 1 < depths.end { job.start_in_b(self.pass.panel, depth + 1) } else { self.pass.next };
            let step = DepthStep {
                tile: Tile {
                    a: self.a,
                    b: self.b,
                    second_half: job.panel_pitch,
                    segments,
                    width: self.panel.width,
                    resume: resumes || depth > depths.start,
                    pitch: self.pass.pitch,
                },
                is_last,
                // Sums that go to the epilogue at once need not be kept, so all micro-tiles use the same few cache lines.
                reuses_memory: blocks.len() == 1 && self.fixed.is_some() && !resumes,
                registers: registers.as_ref().filter(|_| is_last),
                next_sources: job.prefetches.then(|| self.a.wrapping_offset(job.furthest_a() + sources_ahead)),
                epilogue: match is_last {
                    true => self.pass.prefetcher.from(rows_ahead as usize, self.panel.column),
                    false => EpiloguePrefetcher::default(),
                },
            };
            let next = self.rows.b.as_ptr().wrapping_add(next);
            let mut upcoming = PanelPrefetcher::new(next, VECTORS * M::Simd::LANES, count / tallest);
            if segments.first().is_some_and(|segment| (segment.b_step as isize) < 0) {
                upcoming = upcoming.downwards();
            }
            macro_rules! tile {
                ($height:tt, $start:ident) => {
                    self.tile::<M, AXIS, $height, VECTORS, ROWS, WIDEST>(instruction, &step, $start, &mut upcoming)
                };
            }
            let mut start = 0;
            while start < whole_rows {
                if const { VECTORS <= WIDEST } {
                    tile!(ROWS, start);
                } else if const { VECTORS == ODD_TILE.vectors } {
                    tile!({ ODD_TILE.rows }, start);
                } else {
                    tile!({ FLAT_TILE.rows }, start);
                }
                start += tallest;
            }
            while start < count {
                cold_path();
                let height = partial_height(count - start, tallest, has_every_height);
                macro_rules! tiles {
                    ($($height:literal)*) => {$(
                        if const { has_partial_tile::<M::Simd, AXIS>($height, full_height(ROWS, VECTORS, WIDEST)) } {
                            if height == $height {
                                tile!($height, start);
                            }
                        }
                    )*};
                }
                tiles!(5 4 3 2 1);
                start += height;
            }
        }
    }

    /// Sums the `HEIGHT` rows from `start` on, and stores them or hands them to the epilogue.
    #[inline(always)]
    fn tile<
        M: MultiplyAdd,
        const AXIS: u8,
        const HEIGHT: usize,
        const VECTORS: usize,
        const ROWS: usize,
        const WIDEST: usize,
    >(
        &mut self,
        instruction: M,
        step: &DepthStep<'_>,
        start: usize,
        upcoming: &mut PanelPrefetcher,
    ) {
        const BLOCK: &str = "a micro-tile lies within its block";
        let simd = instruction.simd();
        let DepthStep { tile, is_last, .. } = step;
        let tallest = const { full_height(ROWS, VECTORS, WIDEST) };
        let lines = (VECTORS * M::Simd::LANES).div_ceil(LINE_WORDS);
        let sources: &[isize; HEIGHT] = self.rows.sources[start..].first_chunk().expect(BLOCK);
        let targets: &[usize; HEIGHT] = self.rows.targets[start..].first_chunk().expect(BLOCK);
        if let Some(next) = step.next_sources {
            for &source in sources {
                for line in 0..if AXIS >= CHANNELS { lines } else { 1 } {
                    prefetch(next.wrapping_offset(source).wrapping_add(line * LINE_WORDS));
                }
            }
        }
        step.epilogue.prefetch(targets, lines);
        let memory = &mut self.sums[if step.reuses_memory { 0 } else { start * tile.pitch }..];
        let upcoming = (AXIS == COLUMNS && HEIGHT + 1 >= tallest).then_some(upcoming);
        // SAFETY: `RowBlock::start` checked the job's reach from each panel, and these are rows of the job.
        let sums = unsafe { tile.run::<M, AXIS, HEIGHT, VECTORS, WIDEST>(instruction, sources, memory, upcoming) };
        if const { HEIGHT == full_height(ROWS, VECTORS, WIDEST) }
            && let Some(registers) = step.registers
        {
            // SAFETY: `advance` keeps `row_limit` above every target, the panel has whole vectors, and `fixed` is not in use.
            return unsafe { registers.write(simd, sums, targets, 0) };
        }
        tile.store(simd, sums, memory);
        if *is_last && AXIS == TERMS {
            add_lanes::<_, VECTORS>(simd, memory, HEIGHT, tile.pitch);
        }
        if let (true, Some(fixed)) = (is_last, &mut self.fixed) {
            match AXIS {
                TERMS => fixed.write::<_, 1>(simd, memory, tile.pitch, targets, self.panel),
                _ => fixed.write::<_, VECTORS>(simd, memory, tile.pitch, targets, self.panel),
            }
        }
    }
}

/// What the micro-tiles of one depth block share.
struct DepthStep<'a> {
    tile: Tile<'a>,
    /// Whether the sums are complete after it.
    is_last: bool,
    reuses_memory: bool,
    registers: Option<&'a RegisterWriter>,
    /// Added to a row's source, it gives the words of A that the next block of rows is the first to read.
    next_sources: Option<*const f32>,
    epilogue: EpiloguePrefetcher,
}

/// The height of a whole micro-tile of so many `vectors`, for a kernel whose largest is `rows` by `widest`.
pub const fn full_height(rows: usize, vectors: usize, widest: usize) -> usize {
    match vectors {
        _ if vectors <= widest => rows,
        3 => ODD_TILE.rows,
        _ => FLAT_TILE.rows,
    }
}

/// Whether [`Sweep::dispatch`] has code for a panel of so many `vectors`. Along the terms, each is a column.
const fn has_width(axis: u8, vectors: usize, widest: usize) -> bool {
    match axis {
        COLUMNS => true,
        TERMS if vectors == 1 => cfg!(feature = "one-column"),
        TERMS => cfg!(feature = "few-columns") && (vectors <= widest || vectors == ODD_TILE.vectors),
        _ => vectors <= widest,
    }
}

/// Whether [`Sweep::run`] has code for a partial micro-tile of this height.
const fn has_partial_tile<S: Simd, const AXIS: u8>(height: usize, tallest: usize) -> bool {
    height < tallest && (AXIS == COLUMNS && is_common::<S>() || height == 1 || height == 3)
}

/// The height of the next partial micro-tile, with so many rows `left`.
#[inline(always)]
fn partial_height(left: usize, tallest: usize, has_every_height: bool) -> usize {
    const TALLEST_PARTIAL: usize = 5;
    match left {
        _ if has_every_height && left > tallest => left.div_ceil(2).min(TALLEST_PARTIAL),
        _ if has_every_height => left.min(TALLEST_PARTIAL),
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
