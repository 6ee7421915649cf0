//! The micro-kernels, and the bounds that let them read without checks.

use std::ops::Range;

use tilewright_runtime::Cpu;
use tilewright_runtime::simd::Simd;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::{Avx512, Avx512Bf16};

use super::MAX_BLOCK_ROWS;
use crate::rows::Run;

/// The most rows in a micro-tile.
pub const TILE_ROWS: usize = 6;

/// How a word of A meets a vector of B.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Product {
    /// One `f32` of A times each of B.
    Float,
    /// One pair of bf16 times each pair, with `dpbf16`.
    Pairs,
    /// Column by column: A too has a word for each column of the panel. This is a depthwise convolution.
    Lanewise,
}

/// Equally spaced terms of a sum. Offsets are in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The first word of A, from the source of the row.
    pub a: isize,
    /// From one term to the next in A.
    pub a_step: isize,
    /// The first word of B, from the start of the panel.
    pub b: usize,
    /// From one term to the next in B.
    pub b_step: usize,
    /// How many terms there are.
    pub length: usize,
}

/// Neighbouring columns of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panel {
    /// Added to each offset in A.
    pub a: usize,
    /// Where its words of B start. Except in a lanewise product, they are padded to whole vectors.
    pub b: usize,
    /// Its first column in the outputs.
    pub column: usize,
    /// How many columns it has.
    pub width: usize,
}

/// Rows that share their segments, over some panels.
#[derive(Debug)]
pub struct Job {
    runs: Vec<Run>,
    /// The segments, cut so that a panel's share of B stays in the cache. There is at least one block.
    blocks: Vec<Vec<Segment>>,
    panels: Vec<Panel>,
    /// The highest offsets in A and B from a panel's start, unless the job reads nothing.
    reach: Option<(usize, usize)>,
}

/// The lowest and highest of some progressions, each given by its start, step and positive length.
fn extremes(progressions: impl Iterator<Item = (i128, i128, usize)> + Clone) -> Option<(i128, i128)> {
    let ends = progressions.flat_map(|(start, step, length)| [start, start + step * (length as i128 - 1)]);
    ends.clone().min().zip(ends.max())
}

impl Job {
    /// A depth block has about `depth` terms. No offset in A may be negative.
    pub fn new(mut runs: Vec<Run>, segments: &[Segment], panels: Vec<Panel>, depth: usize) -> Self {
        runs.retain(|run| run.count > 0);
        let total: usize = segments.iter().map(|segment| segment.length).sum();
        let depth = total.div_ceil(total.div_ceil(depth).max(1));
        let (mut blocks, mut room) = (vec![Vec::new()], depth);
        for mut segment in segments.iter().copied() {
            while segment.length > 0 {
                if room == 0 {
                    blocks.push(Vec::new());
                    room = depth;
                }
                let length = segment.length.min(room);
                blocks.last_mut().into_iter().for_each(|block| block.push(Segment { length, ..segment }));
                segment.a += length as isize * segment.a_step;
                segment.b += length * segment.b_step;
                segment.length -= length;
                room -= length;
            }
        }
        let segments = || blocks.iter().flatten();
        let rows = extremes(runs.iter().map(|run| (run.source as i128, run.source_step as i128, run.count)));
        let a = extremes(segments().map(|segment| (segment.a as i128, segment.a_step as i128, segment.length)));
        let b = extremes(segments().map(|segment| (segment.b as i128, segment.b_step as i128, segment.length)));
        let reach = rows.zip(a).zip(b).map(|((rows, a), b)| {
            assert!(rows.0 + a.0 >= 0, "a job reads before its operand");
            let saturated = |offset: i128| usize::try_from(offset).unwrap_or(usize::MAX);
            (saturated(rows.1 + a.1), saturated(b.1))
        });
        Self { runs, blocks, panels, reach }
    }

    pub(super) fn panels(&self) -> &[Panel] {
        &self.panels
    }

    pub(super) fn depth_blocks(&self) -> usize {
        self.blocks.len()
    }

    /// Checks that the job stays inside `a` and `b`, and starts on its rows.
    pub(super) fn rows<'a>(&'a self, cpu: Cpu, product: Product, a: &'a [f32], b: &'a [f32]) -> Rows<'a> {
        for (panel, (last_a, last_b)) in self.panels.iter().filter_map(|panel| Some((panel, self.reach?))) {
            let (a_width, b_width) = match product {
                Product::Lanewise => (panel.width, panel.width),
                Product::Float | Product::Pairs => (1, panel.width.next_multiple_of(cpu.target().lanes())),
            };
            let end = |start: usize, last: usize, width: usize| start.saturating_add(last).saturating_add(width);
            let inside = end(panel.a, last_a, a_width) <= a.len() && end(panel.b, last_b, b_width) <= b.len();
            assert!(inside, "a job reads beyond its operands");
        }
        Rows { job: self, cpu, product, a, b, next: (0, 0), count: 0, sources: [0; _], targets: [0; _] }
    }
}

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
    sources: [isize; MAX_BLOCK_ROWS],
    targets: [usize; MAX_BLOCK_ROWS],
}

impl Rows<'_> {
    /// Moves on to the next `limit` rows. Returns false at the end.
    pub(super) fn advance(&mut self, limit: usize) -> bool {
        self.count = 0;
        while let Some(run) = self.job.runs.get(self.next.0).filter(|_| self.count < limit) {
            let end = run.count.min(self.next.1 + limit - self.count);
            for index in self.next.1..end {
                self.sources[self.count] = run.source + index as isize * run.source_step;
                self.targets[self.count] = run.row + index * run.row_step;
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

    /// Adds one depth block to `sums`, whose rows are `pitch` apart. The first block starts from zero.
    #[inline(always)]
    pub(super) fn multiply(&self, rows: Range<usize>, panel: usize, depth: usize, sums: &mut [f32], pitch: usize) {
        let panel = &self.job.panels[panel];
        let tile = Tile {
            a: self.a.as_ptr().wrapping_add(panel.a),
            b: self.b.as_ptr().wrapping_add(panel.b),
            sources: &self.sources[..self.count][rows],
            segments: &self.job.blocks[depth],
            width: panel.width,
            resume: depth > 0,
            pitch,
        };
        match (self.cpu, self.product) {
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(_, Some(pairs)), Product::Pairs) => tile.dispatch::<_, 4>(pairs, sums),
            (_, Product::Pairs) => unreachable!("the verifier checks for dpbf16"),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), _) => tile.dispatch_floats::<_, 4>(simd, self.product, sums),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), _) => tile.dispatch_floats::<_, 2>(simd, self.product, sums),
            (Cpu::Portable(simd), _) => tile.dispatch_floats::<_, 2>(simd, self.product, sums),
        }
    }
}

/// A multiply-accumulate instruction.
trait Dot: Copy {
    type Simd: Simd;
    /// Whether A has a word for each column.
    const LANEWISE: bool = false;
    /// Whether the last vector of a panel may be short, and nothing beyond it may be read.
    const RAGGED: bool = false;

    fn simd(self) -> Self::Simd;

    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        self.simd().enable(work);
    }

    #[inline(always)]
    fn dot(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add(a, b, sum)
    }
}

type Vector<D> = <<D as Dot>::Simd as Simd>::Vector;

#[derive(Clone, Copy)]
struct Floats<S, const LANEWISE: bool, const RAGGED: bool>(S);

impl<S: Simd, const LANEWISE: bool, const RAGGED: bool> Dot for Floats<S, LANEWISE, RAGGED> {
    type Simd = S;
    const LANEWISE: bool = LANEWISE;
    const RAGGED: bool = RAGGED;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }
}

#[cfg(target_arch = "x86_64")]
impl Dot for Avx512Bf16 {
    type Simd = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        Avx512Bf16::simd(self)
    }
    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        Avx512Bf16::enable(self, work);
    }
    #[inline(always)]
    fn dot(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs(a, b, sum)
    }
}

/// The arguments of a micro-kernel. Only [`Rows::multiply`] makes one.
struct Tile<'a> {
    a: *const f32,
    b: *const f32,
    sources: &'a [isize],
    segments: &'a [Segment],
    width: usize,
    resume: bool,
    pitch: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn dispatch_floats<S: Simd, const WIDEST: usize>(&self, simd: S, product: Product, sums: &mut [f32]) {
        match product {
            Product::Lanewise if self.width.is_multiple_of(S::LANES) => {
                self.dispatch::<_, WIDEST>(Floats::<S, true, false>(simd), sums)
            }
            Product::Lanewise => self.dispatch::<_, WIDEST>(Floats::<S, true, true>(simd), sums),
            _ => self.dispatch::<_, WIDEST>(Floats::<S, false, false>(simd), sums),
        }
    }

    #[inline(always)]
    fn dispatch<D: Dot, const WIDEST: usize>(&self, dot: D, sums: &mut [f32]) {
        macro_rules! kernels {
            ($($vectors:literal)*) => {
                match self.width.div_ceil(D::Simd::LANES) {
                    $($vectors if const { $vectors <= WIDEST } => kernels!(@rows $vectors: 1 2 3 4 5 6),)*
                    _ => unreachable!("a panel has {} columns", self.width),
                }
            };
            (@rows $vectors:literal: $($rows:literal)*) => {
                match self.sources.len() {
                    $($rows => dot.enable(#[inline(always)] || self.run::<D, $rows, $vectors>(dot, sums)),)*
                    rows => unreachable!("a tile has {rows} rows"),
                }
            };
        }
        kernels!(1 2 3 4)
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    fn run<D: Dot, const ROWS: usize, const VECTORS: usize>(&self, dot: D, memory: &mut [f32]) {
        let (simd, lanes) = (dot.simd(), D::Simd::LANES);
        assert!((ROWS - 1) * self.pitch.min(1 << 16) + VECTORS * lanes <= memory.len() && self.pitch < 1 << 16);
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let mut rows = [self.a; ROWS];
        for row in 0..ROWS {
            rows[row] = self.a.wrapping_offset(self.sources[row]);
            for vector in 0..VECTORS {
                if self.resume {
                    // SAFETY: the assertion above covers every row and vector.
                    sums[row][vector] =
                        unsafe { load(simd, memory.as_ptr().add(row * self.pitch + vector * lanes), lanes) };
                }
            }
        }
        let last_lanes = if D::RAGGED { self.width - (VECTORS - 1) * lanes } else { lanes };
        for segment in self.segments {
            let (mut at, mut b) = (segment.a, self.b.wrapping_add(segment.b));
            for _ in 0..segment.length {
                let mut columns = [simd.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    // SAFETY: `Job::rows` found the panel's last term, at this width, inside B.
                    columns[vector] = unsafe {
                        load(simd, b.add(vector * lanes), if vector + 1 < VECTORS { lanes } else { last_lanes })
                    };
                }
                for row in 0..ROWS {
                    let a = rows[row].wrapping_offset(at);
                    for vector in 0..VECTORS {
                        // SAFETY: `Job::new` and `Job::rows` found the extremes of rows and terms inside A.
                        let a = unsafe {
                            match D::LANEWISE {
                                true => load(
                                    simd,
                                    a.add(vector * lanes),
                                    if vector + 1 < VECTORS { lanes } else { last_lanes },
                                ),
                                false => simd.splat(*a),
                            }
                        };
                        sums[row][vector] = dot.dot(a, columns[vector], sums[row][vector]);
                    }
                }
                at = at.wrapping_add(segment.a_step);
                b = b.wrapping_add(segment.b_step);
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: the assertion above covers every row and vector.
                let target =
                    unsafe { memory.get_unchecked_mut(row * self.pitch + vector * lanes..).get_unchecked_mut(..lanes) };
                simd.store(sums[row][vector], target);
            }
        }
    }
}

/// # Safety
/// `count` floats at `start` must be readable.
#[inline(always)]
unsafe fn load<S: Simd>(simd: S, start: *const f32, count: usize) -> S::Vector {
    // SAFETY: the caller's promise.
    simd.load(unsafe { std::slice::from_raw_parts(start, count) })
}
