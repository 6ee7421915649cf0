//! The integer micro-kernels. They read without bounds checks, so [`Sweep`] checks whole operands beforehand.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use std::hint::black_box;

use tilewright_runtime::simd::{self, Bytes, Dot, DotVector, MAX_LANES, Simd, is_common, prefetch};
use tilewright_runtime::{ALIGNMENT, ByteProduct, Operands};

use super::epilogue::{Finisher, Place};
use super::staging::{StagedRows, Staging};
use super::{IntegerProduct, Terms, step_bytes, tallest, widest};
use crate::gemm::Panel;
use crate::gemm::prefetch::PanelPrefetcher;
use crate::quantise::{CHUNK_BYTES, CHUNK_TERMS, NIBBLE_ZERO};

pub(super) const WORD: usize = size_of::<f32>();
/// The steps of a panel of nibbles that one chunk takes.
const CHUNK_STEPS: usize = CHUNK_TERMS / 8;
/// With so few rows, the weights come from memory as fast as it gives them.
pub(super) const FEW_ROWS: usize = 2;
/// How far ahead such a tile prefetches. Hardware prefetchers stop at the end of each page.
const STREAM_AHEAD_BYTES: usize = 2048;

// The kinds of `Terms`, as a const parameter.
const BYTES: u8 = 0;
const CHANNELS: u8 = 1;
const NIBBLES: u8 = 2;

pub(super) type Sums<D, const ROWS: usize, const VECTORS: usize> = [[DotVector<D>; VECTORS]; ROWS];

/// The operands of a product, other than its epilogue's.
pub struct Packed<'a> {
    product: &'a IntegerProduct,
    a: &'a [u8],
    b: &'a [f32],
    /// What is packed beside B, if anything is.
    beside: [&'a [f32]; 2],
    /// The offset in A of each step. Nibbles have none.
    offsets: &'a [u32],
    steps: usize,
    /// The words that a column has in a step.
    step_words: usize,
    /// The bytes of A that a row reads for a panel's first column.
    reach: usize,
}

impl<'a> Packed<'a> {
    /// `rest` is the index of the first operand after the epilogue's.
    pub fn new(product: &'a IntegerProduct, operands: &'a Operands<'a>, rest: usize) -> Self {
        let step_bytes = if matches!(product.terms, Terms::Bytes(_)) { step_bytes(product.instruction) } else { WORD };
        let (offsets, steps, reach) = match &product.terms {
            Terms::Bytes(offsets) | Terms::Channels(offsets) => {
                let last = offsets.iter().max().map_or(0, |&last| last as usize);
                (&offsets[..], offsets.len(), last.saturating_add(step_bytes))
            }
            Terms::Nibbles { chunks, .. } => {
                (&[][..], chunks.saturating_mul(CHUNK_STEPS), chunks.saturating_mul(CHUNK_BYTES))
            }
        };
        let beside =
            [rest, rest + 1].map(|index| if index < operands.count() { operands.read(index) } else { &[][..] });
        let step_words = step_bytes / WORD;
        Self { product, a: operands.read(1), b: operands.read(2), beside, offsets, steps, step_words, reach }
    }

    /// The rows that start at `sources` in A, and from `first_row` on in the outputs.
    pub fn block(&'a self, sources: &'a [usize], first_row: usize) -> Block<'a> {
        let end = sources.iter().max().map_or(0, |last| last.saturating_add(self.reach));
        Block { packed: self, sources, first_row, end }
    }
}

/// Rows that pass over each panel together.
pub struct Block<'a> {
    packed: &'a Packed<'a>,
    sources: &'a [usize],
    first_row: usize,
    /// Where its reads of A end, for a panel's first column.
    end: usize,
}

impl<'a> Block<'a> {
    pub fn sweep(&'a self, panel: &'a Panel) -> Sweep<'a> {
        let Packed { product, a, b, offsets, steps, step_words, .. } = *self.packed;
        let pitch = product.panel_width.saturating_mul(step_words);
        let other_columns = if matches!(product.terms, Terms::Channels(_)) { pitch.saturating_sub(1) } else { 0 };
        let words = steps.saturating_mul(pitch);
        let a = &a[panel.a..][..self.end.saturating_add(other_columns.saturating_mul(WORD))];
        let b = &b[panel.b.saturating_mul(words)..][..words];
        Sweep { block: self, sources: self.sources, is_staged: false, offsets, steps, panel, a, b, pitch }
    }

    /// The same, on a copy of the rows.
    pub fn staged_sweep(&'a self, panel: &'a Panel, staged: &'a mut StagedRows<'_>) -> Sweep<'a> {
        let sweep = self.sweep(panel);
        let group_bytes = staged.staging.bytes(1);
        let (a, sources) = staged.fill([self.first_row, panel.a], sweep.a, self.sources);
        let end = sources.iter().max().map_or(0, |&last| last + group_bytes);
        Sweep { sources, is_staged: true, a: &a[..end], ..sweep }
    }
}

/// A block of rows and a panel. Every row finds all its steps inside `a`, and `b` has `pitch` words for each step.
#[derive(Clone, Copy)]
pub struct Sweep<'a> {
    block: &'a Block<'a>,
    /// Where each row starts in `a`.
    sources: &'a [usize],
    /// Whether `a` is [`StagedRows`], so that only the number of `offsets` applies.
    is_staged: bool,
    offsets: &'a [u32],
    steps: usize,
    panel: &'a Panel,
    a: &'a [u8],
    b: &'a [f32],
    pitch: usize,
}

/// What is packed beside the words of one panel.
#[derive(Clone, Copy, Default)]
pub(super) struct Beside<'a> {
    /// The result of [`SumColumns`](super::SumColumns).
    column_sums: &'a [f32],
    /// The steps on which the kernel cannot saturate, and those on which it can.
    safe: &'a [u32],
    risky: &'a [u32],
    /// For nibbles, a step of the panel for each group.
    scales: &'a [f32],
    zeros: &'a [f32],
    chunks_per_group: usize,
}

impl<'a> Sweep<'a> {
    /// Multiplies, and gives the sums to `finisher`.
    pub(super) fn run<D: ByteSteps>(&self, dot: D, finisher: &mut Finisher<'_>) {
        let IntegerProduct { instruction, terms, .. } = self.block.packed.product;
        // The operands were checked for the planned instruction.
        let needs_staging = Staging::is_needed(D::PRODUCT) && matches!(terms, Terms::Bytes(_));
        assert!(*instruction == D::PRODUCT && self.is_staged == needs_staging);
        match terms {
            Terms::Bytes(_) => self.dispatch::<D, BYTES>(dot, finisher),
            Terms::Channels(_) => self.dispatch::<D, CHANNELS>(dot, finisher),
            Terms::Nibbles { .. } => self.dispatch::<D, NIBBLES>(dot, finisher),
        }
    }

    /// Turns the panel's width into a constant.
    #[inline(always)]
    #[allow(clippy::collapsible_match)] // Only an `if const` keeps the wider kernels from being compiled.
    fn dispatch<D: ByteSteps, const KIND: u8>(&self, dot: D, finisher: &mut Finisher<'_>) {
        macro_rules! kernels {
            ($($vectors:literal)*) => {
                match self.panel.width.div_ceil(D::Simd::LANES) {
                    $($vectors => if const { $vectors <= widest(D::REGISTERS) } {
                        return dot.enable_dot(#[inline(always)] || self.tiles::<D, KIND, $vectors>(dot, finisher));
                    })*
                    _ => {}
                }
            };
        }
        kernels!(1 2 3 4);
        unreachable!("a panel has {} columns", self.panel.width);
    }

    #[inline(always)]
    fn beside<D: Dot>(&self) -> Beside<'a> {
        let Packed { product, beside, steps, .. } = *self.block.packed;
        match product.terms {
            Terms::Bytes(_) if D::PRODUCT == ByteProduct::SignedQuads => {
                Beside { column_sums: &beside[0][self.panel.b * self.pitch..][..self.pitch], ..Beside::default() }
            }
            Terms::Bytes(_) if D::PRODUCT == ByteProduct::Pairs => {
                let order = bytemuck::cast_slice::<_, u32>(&beside[0][self.panel.b * (1 + steps)..][..1 + steps]);
                let (safe, risky) = order[1..].split_at(order[0] as usize);
                Beside { safe, risky, ..Beside::default() }
            }
            Terms::Nibbles { chunks, chunks_per_group, has_zeros } => {
                let words = chunks.div_ceil(chunks_per_group) * self.pitch;
                let own = |index: usize| &beside[index][self.panel.b * words..][..words];
                let zeros = if has_zeros { own(1) } else { &[] };
                Beside { scales: own(0), zeros, chunks_per_group, ..Beside::default() }
            }
            _ => Beside::default(),
        }
    }

    #[inline(always)]
    fn tiles<D: ByteSteps, const KIND: u8, const VECTORS: usize>(&self, dot: D, finisher: &mut Finisher<'_>) {
        macro_rules! heights {
            ($($rows:literal)*) => {$(
                if const { tallest(D::PRODUCT, D::REGISTERS, KIND == NIBBLES) == $rows } {
                    self.tiles_of::<D, KIND, $rows, VECTORS>(dot, finisher);
                }
            )*};
        }
        heights!(4 5 6);
    }

    #[inline(always)]
    fn tiles_of<D: ByteSteps, const KIND: u8, const ROWS: usize, const VECTORS: usize>(
        self,
        dot: D,
        finisher: &mut Finisher<'_>,
    ) {
        let simd = dot.simd();
        let (sources, first_row) = (self.sources, self.block.first_row);
        let Panel { column, width, .. } = *self.panel;
        assert!(VECTORS * D::Simd::LANES <= self.block.packed.product.panel_width);
        let beside = self.beside::<D>();
        let mut initial = finisher.initial::<D::Simd, VECTORS>(simd, self.panel);
        if const { KIND == BYTES && matches!(D::PRODUCT, ByteProduct::SignedQuads) } {
            for vector in 0..VECTORS {
                let sums = simd.load(&beside.column_sums[vector * D::Simd::LANES..]);
                initial[vector] = simd.bits_add(initial[vector], sums);
            }
        }
        let (whole, rest) = sources.as_chunks::<ROWS>();
        let (pairs, single) = rest.as_chunks::<FEW_ROWS>();
        let mut upcoming = PanelPrefetcher::new(self.b.as_ptr_range().end, self.pitch, whole.len());
        let mut place = Place { first_row, column, width };
        // Only AVX-512 has cheap loads and stores of part of a vector.
        let has_masks = D::Simd::LANES == MAX_LANES;
        let finishes_here = const { is_common::<D::Simd>() } && (has_masks || width == VECTORS * D::Simd::LANES);
        for &starts in whole {
            let sums = self.tile::<D, KIND, ROWS, VECTORS>(dot, starts, initial, beside, &mut upcoming);
            if finishes_here {
                let width = if has_masks { width } else { VECTORS * D::Simd::LANES };
                finisher.finish(simd, sums, Place { width, ..place });
            } else {
                // A copy, so that the other path need not store the sums.
                let spilled = sums;
                finisher.finish_rows(simd, &spilled, place);
            }
            place.first_row += ROWS;
        }
        for &starts in pairs {
            let sums = self.tile::<D, KIND, FEW_ROWS, VECTORS>(dot, starts, initial, beside, &mut upcoming);
            finisher.finish_rows(simd, &sums, place);
            place.first_row += FEW_ROWS;
        }
        if let &[start] = single {
            let sums = self.tile::<D, KIND, 1, VECTORS>(dot, [start], initial, beside, &mut upcoming);
            finisher.finish_rows(simd, &sums, place);
        }
    }

    /// The sums of the rows that start at `starts` in A, which must be sources of the block.
    #[inline(always)]
    fn tile<D: ByteSteps, const KIND: u8, const ROWS: usize, const VECTORS: usize>(
        &self,
        dot: D,
        starts: [usize; ROWS],
        initial: [DotVector<D>; VECTORS],
        beside: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<D, ROWS, VECTORS> {
        let mut rows = [self.a.as_ptr(); ROWS];
        for row in 0..ROWS {
            rows[row] = rows[row].wrapping_add(starts[row]);
        }
        let tile = Tile::<D, ROWS, VECTORS> { dot, rows, b: self.b.as_ptr(), pitch: self.pitch };
        let Self { offsets, steps, .. } = *self;
        // SAFETY: `Block::sweep` found every step of every source inside `a`, and as many steps in `b`. `tiles` checked
        // that a step has the vectors.
        unsafe {
            match KIND {
                BYTES => D::add_bytes(tile, [initial; ROWS], offsets, beside, upcoming),
                CHANNELS => tile.channels([initial; ROWS], offsets),
                _ => tile.nibbles(steps / CHUNK_STEPS, beside, upcoming),
            }
        }
    }
}

/// How an instruction set takes the steps of [`Terms::Bytes`].
pub(super) trait ByteSteps: Dot {
    /// Adds all steps to `sums`.
    ///
    /// # Safety
    /// The tile must have rows and vectors of a sweep with these `offsets`.
    #[inline(always)]
    unsafe fn add_bytes<const ROWS: usize, const VECTORS: usize>(
        tile: Tile<Self, ROWS, VECTORS>,
        sums: Sums<Self, ROWS, VECTORS>,
        offsets: &[u32],
        beside: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<Self, ROWS, VECTORS> {
        // SAFETY: the caller's promise.
        unsafe { tile.bytes(sums, offsets, beside, upcoming) }
    }
}

impl ByteSteps for simd::Portable {}
#[cfg(target_arch = "x86_64")]
impl ByteSteps for simd::Avx2 {}
#[cfg(target_arch = "x86_64")]
impl ByteSteps for simd::AvxVnni {}
#[cfg(target_arch = "x86_64")]
impl ByteSteps for simd::Avx512 {}
#[cfg(target_arch = "x86_64")]
impl ByteSteps for simd::Avx512Vnni {}
#[cfg(all(target_family = "wasm", target_feature = "simd128"))]
impl ByteSteps for simd::Simd128 {}

/// A few rows times a few vectors.
///
/// Its methods are unsafe: each row must be readable at the offsets or chunks that they are given, and `b` must have
/// `VECTORS` vectors for each of their steps.
#[derive(Clone, Copy)]
pub(super) struct Tile<D, const ROWS: usize, const VECTORS: usize> {
    pub dot: D,
    pub rows: [*const u8; ROWS],
    pub b: *const f32,
    pub pitch: usize,
}

impl<D: Dot, const ROWS: usize, const VECTORS: usize> Tile<D, ROWS, VECTORS> {
    /// The word at `offset` in a row, in every lane.
    #[inline(always)]
    unsafe fn word(self, row: usize, offset: usize) -> DotVector<D> {
        // SAFETY: the caller's promise.
        self.dot.simd().splat(unsafe { self.rows[row].add(offset).cast::<f32>().read_unaligned() })
    }

    #[inline(always)]
    pub unsafe fn vector(self, start: *const f32) -> DotVector<D> {
        // SAFETY: the caller's promise. A vector is plain bits.
        unsafe { start.cast::<DotVector<D>>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn weights(self, step: usize) -> [DotVector<D>; VECTORS] {
        let mut weights = [self.dot.simd().splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: the caller's promise.
            weights[vector] = unsafe { self.vector(self.b.add(step * self.pitch + vector * D::Simd::LANES)) };
        }
        weights
    }

    #[inline(always)]
    pub fn prefetch(self, step: usize, upcoming: &mut PanelPrefetcher) {
        if ROWS > FEW_ROWS {
            return upcoming.advance();
        }
        let ahead = self.b.wrapping_add(step * self.pitch).cast::<u8>().wrapping_add(STREAM_AHEAD_BYTES);
        for line in 0..(VECTORS * D::Simd::LANES * WORD).div_ceil(ALIGNMENT) {
            prefetch(ahead.wrapping_add(line * ALIGNMENT));
        }
    }

    /// Adds a step to `sums`. `multiply` takes a word of A, a vector of B and a vector of sums.
    #[inline(always)]
    pub unsafe fn step(
        self,
        sums: &mut Sums<D, ROWS, VECTORS>,
        [step, offset]: [usize; 2],
        multiply: impl Fn(DotVector<D>, DotVector<D>, DotVector<D>) -> DotVector<D>,
    ) {
        // SAFETY: the caller's promise.
        let weights = unsafe { self.weights(step) };
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let word = unsafe { self.word(row, offset) };
            for vector in 0..VECTORS {
                sums[row][vector] = self.dot.simd().settled(multiply(word, weights[vector], sums[row][vector]));
            }
        }
    }

    #[inline(always)]
    unsafe fn bytes(
        self,
        mut sums: Sums<D, ROWS, VECTORS>,
        offsets: &[u32],
        Beside { safe, risky, .. }: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<D, ROWS, VECTORS> {
        let Self { dot, .. } = self;
        let simd = dot.simd();
        macro_rules! step {
            ($step:expr, |$a:ident, $b:ident, $sum:ident| $multiply:expr) => {{
                let at = [$step, offsets[$step] as usize];
                // SAFETY: the step has an offset, so the caller's promise covers it.
                unsafe {
                    self.step(
                        &mut sums,
                        at,
                        #[inline(always)]
                        |$a, $b, $sum| $multiply,
                    )
                };
            }};
        }
        // One row waits for memory, which is fastest in order.
        let saturates = D::PRODUCT == ByteProduct::Pairs;
        if !saturates || ROWS == 1 {
            for step in 0..offsets.len() {
                self.prefetch(step, upcoming);
                step!(step, |a, b, sum| if saturates {
                    simd.dot_by_halves(a, b, sum)
                } else {
                    dot.dot_bytes(a, b, sum)
                });
            }
            return sums;
        }
        for &step in safe {
            self.prefetch(step as usize, upcoming);
            step!(step as usize, |a, b, sum| dot.dot_bytes(a, b, sum));
        }
        // The even bytes and the odd ones take a loop each, as the registers cannot hold both.
        for &step in risky {
            self.prefetch(step as usize, upcoming);
            step!(step as usize, |a, b, sum| dot.dot_halves(simd.split_unsigned(a)[0], simd.split_signed(b)[0], sum));
        }
        for &step in risky {
            step!(step as usize, |a, b, sum| dot.dot_halves(simd.split_unsigned(a)[1], simd.split_signed(b)[1], sum));
        }
        sums
    }

    #[inline(always)]
    unsafe fn channels(self, mut sums: Sums<D, ROWS, VECTORS>, offsets: &[u32]) -> Sums<D, ROWS, VECTORS> {
        for (step, &offset) in offsets.iter().enumerate() {
            // SAFETY: the caller's promise.
            let weights = unsafe { self.weights(step) };
            for row in 0..ROWS {
                let words = self.rows[row].wrapping_add(offset as usize).cast::<f32>();
                for vector in 0..VECTORS {
                    // SAFETY: the caller's promise, which for channels covers a word for each column.
                    let words = unsafe { self.vector(words.add(vector * D::Simd::LANES)) };
                    let sum = self.dot.dot_halves(words, weights[vector], sums[row][vector]);
                    sums[row][vector] = self.dot.simd().settled(sum);
                }
            }
        }
        sums
    }

    /// The totals are floats.
    #[inline(always)]
    unsafe fn nibbles(
        self,
        chunks: usize,
        beside: Beside<'_>,
        upcoming: &mut PanelPrefetcher,
    ) -> Sums<D, ROWS, VECTORS> {
        let Self { dot, pitch, .. } = self;
        let simd = dot.simd();
        let lanes = D::Simd::LANES;
        let mask = simd.splat_bits(0x0F0F_0F0F);
        let mut totals = [[simd.splat(0.0); VECTORS]; ROWS];
        // Unrolled steps and totals in registers would both push the partial sums out of theirs.
        let totals = black_box(&mut totals);
        let chunk_steps = black_box(CHUNK_STEPS).min(CHUNK_STEPS);
        let mut group = 0;
        let mut left_in_group = beside.chunks_per_group;
        for chunk in 0..chunks {
            let start = chunk * CHUNK_BYTES;
            let mut partial = [[simd.splat(0.0); VECTORS]; ROWS];
            for word in 0..chunk_steps {
                let step = chunk * CHUNK_STEPS + word;
                self.prefetch(step, upcoming);
                for half in 0..2 {
                    // SAFETY: the caller's promise covers the chunk, and its steps of B.
                    unsafe {
                        self.step(
                            &mut partial,
                            [step, start + (2 * word + half) * WORD],
                            #[inline(always)]
                            |a, b, sum| {
                                dot.dot_nibbles(simd.bits_and(simd.shift_right(b, 4 * half as u32), mask), a, sum)
                            },
                        );
                    }
                }
            }
            let scales = &beside.scales[group * pitch..][..VECTORS * lanes];
            let zeros = beside.zeros.get(group * pitch..).and_then(|zeros| zeros.get(..VECTORS * lanes));
            for vector in 0..VECTORS {
                let scale = simd.load(&scales[vector * lanes..]);
                let zero = match zeros {
                    Some(zeros) => simd.load(&zeros[vector * lanes..]),
                    None => simd.splat(NIBBLE_ZERO),
                };
                for row in 0..ROWS {
                    // SAFETY: these two words end the chunk.
                    let [own_scale, negated_sum] =
                        unsafe { [self.word(row, start + CHUNK_TERMS), self.word(row, start + CHUNK_TERMS + WORD)] };
                    let sum = simd.mul_add(zero, negated_sum, simd.int_to_float(dot.total(partial[row][vector])));
                    totals[row][vector] = simd.mul_add(sum, simd.mul(own_scale, scale), totals[row][vector]);
                }
            }
            left_in_group -= 1;
            if left_in_group == 0 {
                group += 1;
                left_in_group = beside.chunks_per_group;
            }
        }
        *totals
    }
}
