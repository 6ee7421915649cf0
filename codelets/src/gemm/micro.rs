//! The micro-kernels, and the bounds that let them read without checks.

#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::{Avx512, Avx512Bf16};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, prefetch};
use tilewright_runtime::{Cpu, DType, with_float};

use super::finish::Plain;
use super::{Job, MAX_BLOCK_ROWS, Panel, Product, Segment, Spread, TILE_ROWS};
use crate::expr::ops::relu;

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

    /// Sums one panel for the block, into `sums`, whose rows are `pitch` apart, and from there into `plain` if given.
    pub(super) fn multiply(&self, panel: usize, sums: &mut [f32], pitch: usize, plain: Option<&mut Plain<'_>>) {
        let panel = &self.job.panels()[panel];
        let sweep = Sweep {
            a: self.a.as_ptr().wrapping_add(panel.a),
            b: self.b.as_ptr().wrapping_add(panel.b),
            rows: self,
            panel,
            sums,
            pitch,
            plain,
        };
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

const LINE_WORDS: usize = tilewright_runtime::ALIGNMENT / size_of::<f32>();

// A `Spread`, as a const parameter.
const COLUMNS: u8 = 0;
const TERMS: u8 = 1;
const CHANNELS: u8 = 2;
/// As `CHANNELS`, with a short last vector, beyond which nothing may be read.
const RAGGED_CHANNELS: u8 = 3;

/// A multiply-accumulate instruction.
trait Dot: Copy {
    type Simd: Simd;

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
struct Floats<S>(S);

impl<S: Simd> Dot for Floats<S> {
    type Simd = S;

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

/// The micro-tiles of one block and panel. Only [`Rows::multiply`] makes one.
struct Sweep<'a, 'b> {
    a: *const f32,
    b: *const f32,
    rows: &'a Rows<'a>,
    panel: &'a Panel,
    sums: &'a mut [f32],
    pitch: usize,
    plain: Option<&'a mut Plain<'b>>,
}

impl Sweep<'_, '_> {
    #[inline(always)]
    fn dispatch_floats<S: Simd, const WIDEST: usize>(self, simd: S) {
        match self.rows.product.spread {
            Spread::Columns => self.dispatch::<_, COLUMNS, WIDEST>(Floats(simd)),
            Spread::Terms => self.dispatch::<_, TERMS, WIDEST>(Floats(simd)),
            Spread::Channels if self.panel.width.is_multiple_of(S::LANES) => {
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
                    $($vectors => if const { $vectors <= WIDEST } {
                        return dot.enable(#[inline(always)] || self.run::<D, SPREAD, $vectors>(dot));
                    })*
                    _ => {}
                }
            };
        }
        kernels!(1 2 3 4);
        unreachable!("a panel has {} columns", self.panel.width);
    }

    #[inline(always)]
    fn run<D: Dot, const SPREAD: u8, const VECTORS: usize>(mut self, dot: D) {
        let (blocks, count, pitch) = (self.rows.job.depth_blocks(), self.rows.count, self.pitch);
        // Sums that are finished at once take the same few cache lines each time.
        let is_fleeting = blocks.len() == 1 && self.plain.is_some();
        let lines = (VECTORS * D::Simd::LANES).div_ceil(LINE_WORDS);
        // The next block is likely to go on as this one does.
        let (sources, targets) = (&self.rows.sources[..count], &self.rows.targets[..count]);
        let ahead = sources[count - 1] - sources[0] + sources[count.min(2) - 1] - sources[0];
        let rows_ahead = targets[count - 1].wrapping_sub(targets[0]).wrapping_add(1);
        let is_whole = SPREAD != TERMS && self.panel.width == VECTORS * D::Simd::LANES;
        let direct = self.plain.as_deref_mut().filter(|_| is_whole);
        let direct = direct
            .map(|plain| Direct::<D::Simd, VECTORS>::new(dot.simd(), plain, self.rows.row_limit, self.panel.column));
        for (depth, segments) in blocks.iter().enumerate() {
            let (is_last, mut start) = (depth + 1 == blocks.len(), 0);
            let tile = Tile { a: self.a, b: self.b, segments, width: self.panel.width, resume: depth > 0, pitch };
            let direct = direct.as_ref().filter(|_| is_last);
            while start < count {
                // Two middling tiles beat a full one and a thin one.
                let left = count - start;
                let end = start + if left > TILE_ROWS { TILE_ROWS.min(left.div_ceil(2)) } else { left };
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
                macro_rules! tiles {
                    ($($rows:literal)*) => {$(
                        if let (Ok(sources), Ok(targets)) = (sources.try_into(), targets.try_into()) {
                            let sums = tile.run::<D, SPREAD, $rows, VECTORS>(dot, sources, memory);
                            match direct {
                                Some(direct) => direct.store(dot.simd(), sums, targets),
                                None => tile.store(dot.simd(), sums, memory),
                            }
                        }
                    )else*};
                }
                if end - start == TILE_ROWS {
                    tiles!(6);
                } else {
                    std::hint::cold_path();
                    tiles!(5 4 3 2 1);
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

/// A plain finish of whole vectors, straight from the registers.
struct Direct<S: Simd, const VECTORS: usize> {
    start: *mut u8,
    /// In elements.
    pitch: usize,
    dtype: DType,
    scale: f32,
    biases: Option<[S::Vector; VECTORS]>,
    relu: bool,
    adds: bool,
}

#[allow(clippy::needless_range_loop)]
impl<S: Simd, const VECTORS: usize> Direct<S, VECTORS> {
    #[inline(always)]
    fn new(simd: S, plain: &mut Plain<'_>, row_limit: usize, column: usize) -> Self {
        let (start, pitch) = with_float!(plain.dtype, |T| {
            let (start, pitch) = plain.output.grid::<T>(row_limit, column.saturating_add(VECTORS * S::LANES));
            (start.wrapping_add(column).cast(), pitch)
        });
        // Adding -0 changes nothing, not even the sign of a zero.
        let mut biases = (plain.scale != 1.0).then_some([simd.splat(-0.0); VECTORS]);
        if let Some(bias) = plain.bias {
            let vectors = biases.insert([simd.splat(0.0); VECTORS]);
            for vector in 0..VECTORS {
                vectors[vector] = simd.load(&bias[column + vector * S::LANES..][..S::LANES]);
            }
        }
        Self { start, pitch, dtype: plain.dtype, scale: plain.scale, biases, relu: plain.relu, adds: plain.adds }
    }

    #[inline(always)]
    fn store<const ROWS: usize>(&self, simd: S, mut sums: [[S::Vector; VECTORS]; ROWS], targets: &[usize; ROWS]) {
        macro_rules! each {
            (|$row:ident, $vector:ident| $body:expr) => {
                for $row in 0..ROWS {
                    for $vector in 0..VECTORS {
                        $body;
                    }
                }
            };
        }
        macro_rules! place {
            ($T:ty, $row:ident, $vector:ident) => {{
                let start = self.start.cast::<$T>().wrapping_add(targets[$row] * self.pitch + $vector * S::LANES);
                // SAFETY: `new` found the columns, and rows up to the block's limit, inside an output of this type, and
                // the sweep uses that in no other way meanwhile.
                unsafe { std::slice::from_raw_parts_mut(start, S::LANES) }
            }};
        }
        if self.adds && self.dtype == DType::F32 {
            each!(|row, vector| sums[row][vector] = simd.add(sums[row][vector], simd.load(place!(f32, row, vector))));
        } else if let Some(biases) = &self.biases {
            each!(|row, vector| sums[row][vector] =
                simd.mul_add(sums[row][vector], simd.splat(self.scale), biases[vector]));
        }
        if self.relu {
            each!(|row, vector| sums[row][vector] = relu(simd, sums[row][vector]));
        }
        with_float!(self.dtype, |T| each!(|row, vector| T::store(simd, sums[row][vector], place!(T, row, vector))));
    }
}

/// Words of A with any strides.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub words: &'a [f32],
    pub row_step: usize,
    pub column_step: usize,
}

/// A product for kernels that make their own operands. B and the sums come with their pitches, and their rows have
/// whole vectors. `sizes` are the rows, the terms and the columns, none of which is 0.
pub(crate) fn multiply(
    cpu: Cpu,
    a: Matrix<'_>,
    b: (&[f32], usize),
    sums: (&mut [f32], usize),
    sizes: [usize; 3],
    adds: bool,
) {
    let widest = super::max_vectors(cpu.target());
    tilewright_runtime::with_simd!(cpu, |simd| multiply_panels(simd, widest, a, b, sums, sizes, adds));
}

#[inline(always)]
fn multiply_panels<S: Simd>(
    simd: S,
    widest: usize,
    a: Matrix<'_>,
    (b, b_step): (&[f32], usize),
    (sums, pitch): (&mut [f32], usize),
    [rows, length, columns]: [usize; 3],
    resume: bool,
) {
    let (last, vectors) = (|count: usize, step: usize| (count - 1).saturating_mul(step), columns.div_ceil(S::LANES));
    assert!(
        rows > 0 && length > 0 && last(rows, a.row_step).saturating_add(last(length, a.column_step)) < a.words.len()
    );
    assert!(last(length, b_step).saturating_add(vectors.saturating_mul(S::LANES)) <= b.len());
    let segments = &[Segment { a: 0, a_step: a.column_step as isize, b: 0, b_step, length }];
    let mut vector = 0;
    while vector < vectors {
        let (column, count) = (vector * S::LANES, 1 << (vectors - vector).min(widest).ilog2());
        let tile =
            Tile { a: a.words.as_ptr(), b: b[column..].as_ptr(), segments, width: count * S::LANES, resume, pitch };
        let mut row = 0;
        macro_rules! tiles {
            ($($rows:literal)*) => {$(
                while rows - row >= $rows {
                    let sources = &std::array::from_fn(|index| ((row + index) * a.row_step) as isize);
                    let memory = &mut sums[row * pitch + column..];
                    match count {
                        1 => tile.store(simd, tile.run::<_, COLUMNS, $rows, 1>(Floats(simd), sources, memory), memory),
                        4 if S::LANES == MAX_LANES => tile.store(simd, tile.run::<_, COLUMNS, $rows, 4>(Floats(simd), sources, memory), memory),
                        _ => tile.store(simd, tile.run::<_, COLUMNS, $rows, 2>(Floats(simd), sources, memory), memory),
                    }
                    row += $rows;
                }
            )*};
        }
        tiles!(6 2 1);
        vector += count;
    }
}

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

/// The arguments of a micro-kernel. Whoever makes one has found every term of its rows inside A and B.
struct Tile<'a> {
    a: *const f32,
    b: *const f32,
    segments: &'a [Segment],
    width: usize,
    resume: bool,
    pitch: usize,
}

impl Tile<'_> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
    fn run<D: Dot, const SPREAD: u8, const ROWS: usize, const VECTORS: usize>(
        &self,
        dot: D,
        sources: &[isize; ROWS],
        memory: &[f32],
    ) -> [[Vector<D>; VECTORS]; ROWS] {
        let (simd, lanes) = (dot.simd(), D::Simd::LANES);
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        if self.resume {
            self.check::<ROWS>(VECTORS * lanes, memory);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    // SAFETY: `check` covers every row and vector.
                    sums[row][vector] =
                        unsafe { load(simd, memory.as_ptr().add(row * self.pitch + vector * lanes), lanes) };
                }
            }
        }
        let last_lanes = if SPREAD == RAGGED_CHANNELS { self.width - (VECTORS - 1) * lanes } else { lanes };
        let filled = |vector: usize| if vector + 1 < VECTORS { lanes } else { last_lanes };
        let sources = *sources;
        for segment in self.segments {
            let (mut a, mut b) = (self.a.wrapping_offset(segment.a), self.b.wrapping_add(segment.b));
            for _ in 0..segment.length {
                let mut columns = [simd.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    // SAFETY: the tile's maker found the last term, at this width, inside B.
                    columns[vector] = unsafe { load(simd, b.add(vector * lanes), filled(vector)) };
                }
                for row in 0..ROWS {
                    let a = a.wrapping_offset(sources[row]);
                    for vector in 0..VECTORS {
                        // SAFETY: the tile's maker found the extremes of rows and terms inside A.
                        let a = unsafe {
                            match SPREAD {
                                COLUMNS => simd.splat(*a),
                                TERMS => load(simd, a, lanes),
                                _ => load(simd, a.add(vector * lanes), filled(vector)),
                            }
                        };
                        sums[row][vector] = dot.dot(a, columns[vector], sums[row][vector]);
                    }
                }
                a = a.wrapping_offset(segment.a_step);
                b = b.wrapping_add(segment.b_step);
            }
        }
        sums
    }

    #[inline(always)]
    fn check<const ROWS: usize>(&self, width: usize, memory: &[f32]) {
        assert!(self.pitch <= usize::MAX / 8 && (ROWS - 1) * self.pitch + width <= memory.len());
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        sums: [[S::Vector; VECTORS]; ROWS],
        memory: &mut [f32],
    ) {
        let lanes = S::LANES;
        self.check::<ROWS>(VECTORS * lanes, memory);
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: `check` covers every row and vector.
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
