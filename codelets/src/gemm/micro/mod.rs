//! Walks a job's rows in micro-tiles, after checking the bounds that let those read without checks.

mod dense;
mod direct;
mod tile;

use std::ops::Range;

pub(crate) use dense::{Matrix, multiply, multiply_before};
use direct::Direct;
use tile::{CHANNELS, COLUMNS, Dot, Floats, RAGGED_CHANNELS, TERMS, Tile};
use tilewright_runtime::Cpu;
use tilewright_runtime::simd::{MAX_LANES, Simd, is_common, prefetch};

use super::ahead::{Streams, Walker};
use super::finish::Plain;
use super::{Job, MAX_BLOCK_ROWS, Panel, Product, Spread, TILE_ROWS, WIDE_ROWS};

/// A block of a job's rows, whose reads are known to be in bounds.
pub(super) struct Rows<'a> {
    job: &'a Job,
    cpu: Cpu,
    product: Product,
    a: &'a [f32],
    b: &'a [f32],
    /// The run, and the row in it, where the next block starts.
    next: (usize, usize),
    count: usize,
    /// Above every target.
    row_limit: usize,
    sources: [isize; MAX_BLOCK_ROWS],
    targets: [usize; MAX_BLOCK_ROWS],
}

impl<'a> Rows<'a> {
    /// No rows yet, of a job that stays inside `a` and `b`.
    pub(super) fn new(job: &'a Job, cpu: Cpu, product: Product, a: &'a [f32], b: &'a [f32]) -> Self {
        let mut rows =
            Self { job, cpu, product, a, b, next: (0, 0), count: 0, row_limit: 0, sources: [0; _], targets: [0; _] };
        rows.start(job);
        rows
    }

    /// Moves on to another job, after checking that it stays inside the operands.
    pub(super) fn start(&mut self, job: &'a Job) {
        let lanes = self.cpu.target().lanes();
        for (panel, (last_a, last_b)) in job.panels().iter().filter_map(|panel| Some((panel, job.reach()?))) {
            let (a_width, b_width) = match self.product.spread {
                Spread::Columns => (1, panel.width.next_multiple_of(lanes)),
                Spread::Channels => (panel.width, panel.width),
                Spread::Terms => (lanes, panel.width.saturating_mul(lanes)),
            };
            let end = |start: usize, last: usize, width: usize| start.saturating_add(last).saturating_add(width);
            let inside = end(panel.a, last_a, a_width) <= self.a.len() && end(panel.b, last_b, b_width) <= self.b.len();
            assert!(inside, "a job reads beyond its operands");
        }
        (self.job, self.next, self.count) = (job, (0, 0), 0);
    }

    /// Moves on to the next `limit` rows. Returns false at the end.
    pub(super) fn advance(&mut self, limit: usize) -> bool {
        self.count = 0;
        while let Some(run) = self.job.runs().get(self.next.0).filter(|_| self.count < limit) {
            let end = run.count.min(self.next.1 + limit - self.count);
            for index in self.next.1..end {
                self.sources[self.count] = run.source + index as isize * run.source_step;
                self.targets[self.count] = run.row + index * run.row_step;
                self.row_limit = self.row_limit.max(self.targets[self.count].saturating_add(1));
                self.count += 1;
            }
            self.next = if end == run.count { (self.next.0 + 1, 0) } else { (self.next.0, end) };
        }
        self.count > 0
    }

    /// The output row of each row of the block.
    pub(super) fn targets(&self) -> &[usize] {
        &self.targets[..self.count]
    }

    /// Whether the job has rows after this block.
    pub(super) fn has_more(&self) -> bool {
        self.next.0 < self.job.runs().len()
    }

    /// Sums some depth blocks of one panel for the block, into `sums`, and from there into `plain` if given.
    pub(super) fn multiply(&self, turn: Turn<'_>, sums: &mut [f32], plain: Option<&mut Plain<'_>>) {
        let panel = &self.job.panels()[turn.panel];
        let (a, b) = (self.a.as_ptr().wrapping_add(panel.a), self.b.as_ptr().wrapping_add(panel.b));
        let sweep = Sweep { a, b, rows: self, panel, turn, sums, plain };
        match (self.cpu, self.product.pairs) {
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(_, Some(pairs)), true) => match self.product.spread {
                Spread::Columns => sweep.dispatch::<_, COLUMNS, 4>(pairs),
                Spread::Terms => sweep.dispatch::<_, TERMS, 4>(pairs),
                Spread::Channels => unreachable!("channels are never paired"),
            },
            (_, true) => unreachable!("the verifier checks for dpbf16"),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), false) => sweep.dispatch_floats::<_, 4>(simd),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), false) => sweep.dispatch_floats::<_, 2>(simd),
            (Cpu::Portable(simd), false) => sweep.dispatch_floats::<_, 2>(simd),
        }
    }
}

/// What a block of rows is multiplied with, and how.
pub(super) struct Turn<'a> {
    pub panel: usize,
    pub depths: Range<usize>,
    /// From one row of sums to the next.
    pub pitch: usize,
    /// Whether the first of those blocks goes on from the sums in memory, and not from zero.
    pub resumes: bool,
    /// Where in B the next turn is likely to start.
    pub next: usize,
    pub streams: &'a Streams,
}

const LINE_WORDS: usize = tilewright_runtime::ALIGNMENT / size_of::<f32>();

/// The micro-tiles of one block and panel. Only [`Rows::multiply`] makes one.
struct Sweep<'a, 'b> {
    a: *const f32,
    b: *const f32,
    rows: &'a Rows<'a>,
    panel: &'a Panel,
    turn: Turn<'a>,
    sums: &'a mut [f32],
    plain: Option<&'a mut Plain<'b>>,
}

impl Sweep<'_, '_> {
    #[inline(always)]
    fn dispatch_floats<S: Simd, const WIDEST: usize>(self, simd: S) {
        match self.rows.product.spread {
            Spread::Columns => self.dispatch::<_, COLUMNS, WIDEST>(Floats(simd)),
            Spread::Terms => self.dispatch::<_, TERMS, WIDEST>(Floats(simd)),
            Spread::Channels if const { is_common::<S>() } && self.panel.width.is_multiple_of(S::LANES) => {
                self.dispatch::<_, CHANNELS, WIDEST>(Floats(simd))
            }
            Spread::Channels => self.dispatch::<_, RAGGED_CHANNELS, WIDEST>(Floats(simd)),
        }
    }

    #[inline(always)]
    #[allow(clippy::collapsible_match)] // Only an `if const` keeps the wider kernels from being compiled.
    fn dispatch<D: Dot, const SPREAD: u8, const WIDEST: usize>(self, dot: D) {
        macro_rules! kernels {
            ($($vectors:literal)*) => {
                match if SPREAD == TERMS { self.panel.width } else { self.panel.width.div_ceil(D::Simd::LANES) } {
                    $($vectors => if const { $vectors <= WIDEST || SPREAD == COLUMNS } {
                        return dot.enable(#[inline(always)] || self.run::<D, SPREAD, $vectors, WIDEST>(dot));
                    })*
                    _ => {}
                }
            };
        }
        kernels!(1 2 3 4);
        unreachable!("a panel has {} columns", self.panel.width);
    }

    #[inline(always)]
    fn run<D: Dot, const SPREAD: u8, const VECTORS: usize, const WIDEST: usize>(mut self, dot: D) {
        let tallest = if VECTORS <= WIDEST { TILE_ROWS } else { WIDE_ROWS };
        // Each height is a kernel to compile, and only matrix products often have few rows.
        let has_every_height = const { SPREAD == COLUMNS && is_common::<D::Simd>() };
        let (blocks, count) = (self.rows.job.depth_blocks(), self.rows.count);
        let Turn { depths, pitch, resumes, next, streams, .. } = self.turn;
        // Sums that are finished at once take the same few cache lines each time.
        let is_fleeting = blocks.len() == 1 && self.plain.is_some() && !resumes;
        let lines = (VECTORS * D::Simd::LANES).div_ceil(LINE_WORDS);
        // The next block is likely to go on as this one does.
        let (sources, targets) = (&self.rows.sources[..count], &self.rows.targets[..count]);
        let ahead = sources[count - 1] - sources[0] + sources[count.min(2) - 1] - sources[0];
        let rows_ahead = targets[count - 1].wrapping_sub(targets[0]).wrapping_add(1);
        let is_whole = const { SPREAD != TERMS && SPREAD != RAGGED_CHANNELS && is_common::<D::Simd>() }
            && self.panel.width == VECTORS * D::Simd::LANES;
        let direct = self.plain.as_deref_mut().filter(|_| is_whole);
        let direct = direct
            .map(|plain| Direct::<D::Simd, VECTORS>::new(dot.simd(), plain, self.rows.row_limit, self.panel.column));
        for (depth, segments) in depths.clone().zip(&blocks[depths.clone()]) {
            let (is_last, mut start) = (depth + 1 == blocks.len(), 0);
            let resume = resumes || depth > depths.start;
            let tile = Tile { a: self.a, b: self.b, segments, width: self.panel.width, resume, pitch };
            let direct = direct.as_ref().filter(|_| is_last);
            let next = if depth + 1 < depths.end { self.rows.job.start_in_b(self.turn.panel, depth + 1) } else { next };
            let mut walker =
                Walker::new(self.rows.b.as_ptr().wrapping_add(next), VECTORS * D::Simd::LANES, count / TILE_ROWS);
            while start < count {
                // Two middling tiles beat a full one and a thin one.
                let left = count - start;
                let height = match left {
                    _ if has_every_height => {
                        if left > tallest {
                            tallest.min(left.div_ceil(2))
                        } else {
                            left
                        }
                    }
                    _ if left >= tallest => tallest,
                    3.. => 3,
                    _ => 1,
                };
                let (end, direct) = (start + height, direct.filter(|_| height == tallest));
                let memory = &mut self.sums[if is_fleeting { 0 } else { start * pitch }..];
                let (sources, targets) = (&sources[start..end], &targets[start..end]);
                if self.rows.job.prefetches {
                    let newest = self.a.wrapping_offset(self.rows.job.furthest_a() + ahead);
                    for (&source, row) in sources.iter().zip(targets) {
                        self.plain
                            .iter()
                            .for_each(|plain| plain.prefetch(row.wrapping_add(rows_ahead), self.panel, lines));
                        for line in 0..if SPREAD >= CHANNELS { lines } else { 1 } {
                            prefetch(newest.wrapping_offset(source).wrapping_add(line * LINE_WORDS));
                        }
                    }
                }
                if is_last {
                    streams.ask(targets, self.panel);
                }
                macro_rules! tiles {
                    ($($rows:literal)*) => {$(
                        if let (Ok(sources), Ok(targets)) = (sources.try_into(), targets.try_into()) {
                            let walker = (SPREAD == COLUMNS && $rows + 1 >= TILE_ROWS).then_some(&mut walker);
                            // SAFETY: `Rows::start` checked the job's reach from each panel.
                            let sums = unsafe { tile.run::<D, SPREAD, $rows, VECTORS>(dot, sources, memory, walker) };
                            match direct {
                                Some(direct) if const { $rows == TILE_ROWS || VECTORS > WIDEST && $rows == WIDE_ROWS } => {
                                    // SAFETY: `advance` keeps `row_limit` above every target, and `plain` is idle meanwhile.
                                    unsafe { direct.store(dot.simd(), sums, targets) };
                                }
                                _ => tile.store(dot.simd(), sums, memory),
                            }
                        }
                    )else*};
                }
                if const { VECTORS > WIDEST } {
                    tiles!(2 1);
                } else if height == TILE_ROWS {
                    tiles!(6);
                } else if const { SPREAD == COLUMNS && is_common::<D::Simd>() } {
                    cold_path();
                    tiles!(5 4 3 2 1);
                } else {
                    cold_path();
                    tiles!(3 1);
                }
                if is_last && SPREAD == TERMS {
                    add_lanes::<_, VECTORS>(dot.simd(), memory, end - start, pitch);
                }
                if let (true, None, Some(plain)) = (is_last, direct, &mut self.plain) {
                    match SPREAD {
                        TERMS => plain.finish::<_, 1>(dot.simd(), memory, pitch, targets, self.panel),
                        _ => plain.finish::<_, VECTORS>(dot.simd(), memory, pitch, targets, self.panel),
                    }
                }
                start = end;
            }
        }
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
    let mut totals = [0.0; 4 * TILE_ROWS + MAX_LANES];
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
